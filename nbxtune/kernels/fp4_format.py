"""The block-scaled FP4 format in plain torch: random operands, decoding, and the products to compare with.

A matrix of [rows, K] is two tensors. Its e2m1 values are uint8 of [rows, K / 2], two to a byte with the
earlier one in the low four bits. Its scales are e4m3 of [rows, K / 16], one for each 16 values of a row.
"""

import torch

VALUES_PER_SCALE = 16


def random_operands(
    M: int, N: int, K: int, dtype: torch.dtype, device: torch.device | str
) -> dict[str, torch.Tensor | torch.dtype]:
    """Makes random arguments for `fp4_gemm`, for a result of `dtype`."""

    def values(rows: int) -> torch.Tensor:
        return torch.randint(256, (rows, K // 2), dtype=torch.uint8, device=device)

    def scales(rows: int) -> torch.Tensor:
        # Varied enough that a misplaced scale shows, and small enough that no sum overflows fp16.
        exponents = -5 * torch.rand((rows, K // VALUES_PER_SCALE), device=device)
        return exponents.exp2().to(torch.float8_e4m3fn)

    return {"a": values(M), "a_scales": scales(M), "b": values(N), "b_scales": scales(N), "out_dtype": dtype}


def decode(packed: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Unpacks and scales a matrix. The result is exact in fp16, bf16 and anything wider."""
    # The table is computed on the device, since copying one there would make the host wait.
    code = torch.arange(16, device=packed.device)
    exponent, half = code >> 1 & 3, (code & 1) / 2
    magnitude = torch.where(exponent == 0, half, (1 + half) * (exponent - 1.0).exp2())
    table = torch.where(code < 8, magnitude, -magnitude).to(dtype)

    codes = torch.stack((packed & 15, packed >> 4), dim=-1)
    blocks = table[codes.int()].reshape(*scales.shape, VALUES_PER_SCALE)
    return (blocks * scales.to(dtype)[..., None]).flatten(-2)


def decode_then_gemm(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    """The baseline on a card whose libraries have no FP4 product: decode with torch, then call cuBLAS."""
    return decode(a, a_scales, out_dtype) @ decode(b, b_scales, out_dtype).T


def exact_gemm(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    """The reference: the product in fp64, not rounded to `out_dtype`."""
    return decode_then_gemm(a, a_scales, b, b_scales, torch.float64)
