"""Inputs for a QR, and the check of its result.

Signs are a matter of convention, and a rank-deficient matrix has many factorisations, so there is no
reference to compare with. A result is right if Q is orthogonal and Q R gives back the input.
"""

import torch

_REFLECTORS_AT_ONCE = 128


def mixed_rank_batch(
    batch: int, m: int, n: int, dtype: torch.dtype, device: torch.device | str
) -> dict[str, torch.Tensor]:
    """Makes random matrices. Of every four, the second has zero and repeated columns, the fourth rank 1."""
    a = torch.randn((batch, m, n), dtype=dtype, device=device)
    a[1::4, :, 1::3] = a[1::4, :, : n - 1 : 3]
    a[1::4, :, ::5] = 0
    a[3::4, :, 1:] = a[3::4, :, :1]
    return {"a": a}


def qr_deviation(inputs: dict[str, torch.Tensor], result: tuple[torch.Tensor, torch.Tensor]) -> float:
    """Returns the largest column norm of Q^T Q - I, or of Q R - A relative to A's column, in fp64."""
    a = inputs["a"].double()
    packed, taus = (part.double() for part in result)
    q = _form_q(packed, taus)
    r = packed[:, : taus.shape[1]].triu()

    # A zero column must come back as exactly zero, which any sequence of reflections leaves it.
    lengths = a.norm(dim=1).clamp_min(torch.finfo(torch.float32).tiny)
    residual = torch.baddbmm(a, q, r, beta=-1).norm(dim=1) / lengths
    gram = q.mT @ q
    gram.diagonal(dim1=1, dim2=2).sub_(1)
    # torch.maximum propagates a NaN, where Python's max might drop it.
    return torch.maximum(residual.max(), gram.norm(dim=1).max()).item()


def _form_q(packed: torch.Tensor, taus: torch.Tensor) -> torch.Tensor:
    """Builds Q for a whole batch. On a GPU, `torch.linalg.householder_product` takes one at a time."""
    batch, reflectors = taus.shape
    q = packed.new_zeros((batch, packed.shape[1], reflectors))
    q.diagonal(dim1=1, dim2=2).fill_(1)
    for start in reversed(range(0, reflectors, _REFLECTORS_AT_ONCE)):
        end = min(start + _REFLECTORS_AT_ONCE, reflectors)
        tau = taus[:, start:end]
        v = packed[:, start:, start:end].tril(-1)
        v.diagonal(dim1=1, dim2=2).fill_(1)
        # T^-1 is diag(1 / tau) plus V^T V above the diagonal. Scaling its rows by tau allows for tau = 0.
        t = torch.linalg.solve_triangular(
            tau[:, :, None] * (v.mT @ v), tau.diag_embed(), upper=True, unitriangular=True
        )
        corner = q[:, start:, start:]
        corner -= v @ (t @ (v.mT @ corner))
    return q
