"""Matrix products, with and without a bias. fp32 is multiplied at IEEE precision."""

import torch

import nbxtune
from nbxtune.kernels._arguments import check_operands, check_rank
from nbxtune.kernels._product import DEFAULT, empty_product, multiply_into, product_kernel

__all__ = ["DEFAULT", "addmm", "baseline", "matmul", "product_kernel", "reference"]


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` for two matrices with any strides."""
    return addmm(None, a, b)


def addmm(
    bias: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor, *, beta: float = 1.0, alpha: float = 1.0
) -> torch.Tensor:
    """`beta * bias + alpha * a @ b`, as `torch.addmm`. A linear layer is `addmm(bias, x, weight.T)`."""
    check_rank(2, a=a, b=b)
    check_operands(a.dtype, a.device, b=b)
    out = empty_product(a, b, a.dtype)
    (M, K), N = a.shape, b.shape[1]
    config = nbxtune.lookup("sr/linear", dtype=a.dtype, default=DEFAULT, M=M, N=N, K=K)
    return multiply_into(out, a, b, bias, alpha=alpha, beta=beta, precision="ieee", config=config)


def reference(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
) -> torch.Tensor:
    """Computes the same in torch: the reference when given fp64, and the cuBLAS baseline otherwise."""
    if bias is None:
        bias, beta = a.new_empty(()), 0.0
    return torch.addmm(bias, a, b, beta=beta, alpha=alpha)


baseline = reference
