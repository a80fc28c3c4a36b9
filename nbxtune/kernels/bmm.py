"""Batched matrix products, with a choice of precision for fp32 and with mixed operands."""

from typing import Any

import torch

import nbxtune
from nbxtune.kernels._arguments import check_operands, check_rank
from nbxtune.kernels._product import DEFAULT, empty_product, multiply_into, product_kernel

__all__ = ["DEFAULT", "PRECISIONS", "baddbmm", "baseline", "bmm", "product_kernel", "reference"]

PRECISIONS = ("ieee", "tf32", "tf32x3")


def bmm(a: torch.Tensor, b: torch.Tensor, *, precision: str = "ieee") -> torch.Tensor:
    """`a[i] @ b[i]` for two batches with any strides. See `baddbmm` for dtypes and precisions."""
    return baddbmm(None, a, b, precision=precision)


def baddbmm(
    bias: torch.Tensor | None,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    precision: str = "ieee",
) -> torch.Tensor:
    """`beta * bias + alpha * a[i] @ b[i]`, as `torch.baddbmm`.

    One operand may be 16-bit where the other is fp32; the bias and the result are then fp32.
    `precision` applies to fp32 results: "ieee" is plain fp32, "tf32" keeps 10 bits of each
    mantissa for the tensor cores, and "tf32x3" recovers most of the lost bits with three such products.
    """
    check_rank(3, a=a, b=b)
    check_operands(a.dtype, a.device)
    check_operands(b.dtype, a.device, b=b)
    if a.dtype != b.dtype and torch.float32 not in (a.dtype, b.dtype):
        raise ValueError(f"operands of different dtypes must include float32, not {a.dtype} and {b.dtype}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    out = empty_product(a, b, torch.promote_types(a.dtype, b.dtype))
    if out.dtype != torch.float32:
        precision = "ieee"  # It changes nothing here, and would only make more binaries.
    config = _stored_config(a, b, precision, has_bias=bias is not None)
    return multiply_into(out, a, b, bias, alpha=alpha, beta=beta, precision=precision, config=config)


def _stored_config(a: torch.Tensor, b: torch.Tensor, precision: str, *, has_bias: bool) -> Any:
    """Looks up the winner under whichever kernel of the bundled campaigns tunes this kind of call."""
    shape: dict[str, Any] = {"batch": a.shape[0], "M": a.shape[1], "N": b.shape[2], "K": a.shape[2]}
    if torch.float32 in (a.dtype, b.dtype):
        name = "bmm/mixed" if a.dtype != b.dtype else "bmm/tf32" if precision == "tf32" else "bmm/fp32"
        return nbxtune.lookup(name, dtype=a.dtype, default=DEFAULT, precision=precision, **shape)
    attention = "sr/attention_scores" if b.stride(1) == 1 else "sr/attention_values"
    fallback = nbxtune.lookup(attention, dtype=a.dtype, default=DEFAULT, **shape)
    return nbxtune.lookup("bmm/baddbmm" if has_bias else "bmm/half", dtype=a.dtype, default=fallback, **shape)


def reference(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    precision: str = "ieee",
) -> torch.Tensor:
    """Computes `bmm` or `baddbmm` in torch. Every precision is checked against the same result."""
    if bias is None:
        product = torch.bmm(a, b)
        return product if alpha == 1 else alpha * product
    return torch.baddbmm(bias, a, b, beta=beta, alpha=alpha)


def baseline(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    precision: str = "ieee",
) -> torch.Tensor:
    """Calls cuBLAS at the same accuracy. torch lacks tf32x3 and mixed dtypes, so those run in fp32."""
    dtype = torch.promote_types(a.dtype, b.dtype)
    settings = torch.backends.cuda.matmul
    # Not `allow_tf32`, which raises once a program has set `fp32_precision`.
    previous = settings.fp32_precision
    settings.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        return reference(a.to(dtype), b.to(dtype), bias, beta=beta, alpha=alpha)
    finally:
        settings.fp32_precision = previous
