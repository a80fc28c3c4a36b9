"""The one kernel behind matmul, addmm, bmm and baddbmm, and its launch."""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from nbxtune.kernels._arguments import check_operands
from nbxtune.kernels._indexing import aligned, alignment, needs_int64, widened

DEFAULT = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}

# Programs walk down this many tiles of rows before moving right, so both operands stay in L2.
BAND_TILES = tl.constexpr(8)


@triton.heuristics({"EVEN_K": lambda arguments: arguments["K"] % arguments["BLOCK_K"] == 0})
@triton.jit(do_not_specialize=["M"])
def product_kernel(
    a, b, bias, out, alpha, beta, M, N, K,
    a_stride_batch, a_stride_m, a_stride_k,
    b_stride_batch, b_stride_k, b_stride_n,
    bias_stride_batch, bias_stride_m, bias_stride_n,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, BIAS_IS_ROW: tl.constexpr,
    ALIGN: tl.constexpr, INT64: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr,
):  # fmt: skip
    """out = alpha * a @ b + beta * bias for each matrix of a batch, into a contiguous `out`."""
    N, K = aligned(N, ALIGN), aligned(K, ALIGN)
    a_stride_batch, b_stride_batch = aligned(a_stride_batch, ALIGN), aligned(b_stride_batch, ALIGN)
    if A_TRANSPOSED:
        M, a_stride_k = aligned(M, ALIGN), aligned(a_stride_k, ALIGN)
    else:
        a_stride_m = aligned(a_stride_m, ALIGN)
    if B_TRANSPOSED:
        b_stride_n = aligned(b_stride_n, ALIGN)
    else:
        b_stride_k = aligned(b_stride_k, ALIGN)

    # The batch shares axis 0 with the tiles, as the other axes end at 65535.
    program = widened(tl.program_id(0), INT64)
    row_tiles, column_tiles = tl.cdiv(widened(M, INT64), BLOCK_M), tl.cdiv(widened(N, INT64), BLOCK_N)
    matrix, tile = program // (row_tiles * column_tiles), program % (row_tiles * column_tiles)
    row_tile, column_tile = tl.swizzle2d(
        tile // column_tiles, tile % column_tiles, row_tiles, column_tiles, BAND_TILES
    )
    rows = (row_tile * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    is_row, is_column = rows < M, columns < N

    if bias is not None:
        bias_row = bias + (matrix * bias_stride_batch + columns * bias_stride_n)
        if BIAS_IS_ROW:
            # Small enough to hold in registers while the loop hides the trip to memory.
            addend = tl.load(bias_row, mask=is_column)

    k = widened(tl.arange(0, BLOCK_K), INT64)
    a_tile = a + (matrix * a_stride_batch + rows * a_stride_m + k[None, :] * a_stride_k)
    b_tile = b + (matrix * b_stride_batch + k[:, None] * b_stride_k + columns * b_stride_n)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, widened(K, INT64), BLOCK_K):
        a_mask, b_mask = is_row, is_column
        if not EVEN_K:
            a_mask &= k[None, :] < K - start
            b_mask &= k[:, None] < K - start
        # A 16-bit operand beside an fp32 one is widened here, after it has crossed memory.
        a_values = tl.load(a_tile, mask=a_mask, other=0.0).to(out.dtype.element_ty)
        b_values = tl.load(b_tile, mask=b_mask, other=0.0).to(out.dtype.element_ty)
        if PRECISION == "ieee" and a.dtype != b.dtype:
            # This changes no value, but has both tiles laid out afresh for the scalar dot, which
            # otherwise spills registers at nearly every tile size.
            a_values, b_values = tl.where(a_mask, a_values, 0.0), tl.where(b_mask, b_values, 0.0)
        total = tl.dot(a_values, b_values, total, input_precision=PRECISION)
        a_tile += widened(a_stride_k, INT64) * BLOCK_K
        b_tile += widened(b_stride_k, INT64) * BLOCK_K

    total *= alpha
    if bias is not None:
        if not BIAS_IS_ROW:
            addend = tl.load(bias_row + rows * bias_stride_m, mask=is_row & is_column)
        total += beta * addend.to(tl.float32)
    offsets = (matrix * M + rows) * N + columns
    tl.store(out + offsets, total.to(out.dtype.element_ty), mask=is_row & is_column)


def empty_product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Allocates the output for two matrices, or for two batches of them."""
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    return torch.empty((*a.shape[:-1], b.shape[-1]), dtype=dtype, device=a.device)


def multiply_into(
    out: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    alpha: float,
    beta: float,
    precision: str,
    config: Mapping[str, Any],
) -> torch.Tensor:
    """Computes `alpha * a @ b + beta * bias` into `out`, which `empty_product` made, and returns it."""
    if bias is not None:
        bias = _broadcast_bias(bias, out)
    if beta == 0:
        bias = None  # As in torch, it is not read, so its NaNs do not reach the result.
    if out.numel() == 0:
        return out

    (M, K), N = a.shape[-2:], b.shape[-1]
    matrices = out.numel() // (M * N)
    a_batch, a_m, a_k = _strides(a)
    b_batch, b_k, b_n = _strides(b)
    bias_strides = (0, 0, 0) if bias is None else _strides(bias)
    a_transposed, b_transposed = a_m == 1 and a_k != 1, b_k == 1 and b_n != 1
    a_alignment = alignment(a_batch, M, a_k) if a_transposed else alignment(a_batch, a_m)
    b_alignment = alignment(b_batch, b_n if b_transposed else b_k)

    def grid(meta: Mapping[str, int]) -> tuple[int]:
        return (matrices * triton.cdiv(M, meta["BLOCK_M"]) * triton.cdiv(N, meta["BLOCK_N"]),)

    product_kernel[grid](
        a, b, bias, out, float(alpha), float(beta), M, N, K,
        a_batch, a_m, a_k, b_batch, b_k, b_n, *bias_strides,
        A_TRANSPOSED=a_transposed,
        B_TRANSPOSED=b_transposed,
        BIAS_IS_ROW=bias_strides[1] == 0 or M == 1,
        ALIGN=alignment(N, K, a_alignment, b_alignment),
        INT64=needs_int64(a, b, bias, out),
        PRECISION=precision,
        **config,
    )  # fmt: skip
    return out


def _broadcast_bias(bias: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    check_operands(out.dtype, out.device, bias=bias)
    try:
        return bias.expand(out.shape)
    except RuntimeError:
        raise ValueError(f"a bias of {tuple(bias.shape)} does not broadcast to {tuple(out.shape)}") from None


def _strides(matrices: torch.Tensor) -> tuple[int, int, int]:
    """Returns the batch, row and column strides. A single matrix is a batch of one."""
    return matrices.stride(0) if matrices.dim() == 3 else 0, matrices.stride(-2), matrices.stride(-1)
