"""The code that the docs' demo campaign names."""

import torch
import triton
import triton.language as tl


@triton.jit
def gemm_kernel(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, 32):
        depth = start + tl.arange(0, 32)
        left = tl.load(a + rows * K + depth[None, :], mask=rows < M, other=0.0)
        total += tl.dot(left, tl.load(b + columns * K + depth[:, None], mask=columns < N, other=0.0))
    tl.store(c + rows * N + columns, total, mask=(rows < M) & (columns < N))


def grid(meta):
    return triton.cdiv(meta["M"], meta["BLOCK_M"]), triton.cdiv(meta["N"], meta["BLOCK_N"])


def run(a, b):
    c = a.new_empty(len(a), len(b))
    gemm_kernel[grid](a, b, c, *c.shape, a.shape[1], BLOCK_M=16, BLOCK_N=16)
    return c


def reference(a, b):
    return a @ b.T


def problem():
    """What the docs' Python examples take for granted."""
    device, (M, N, K) = ("cuda", (1000, 256, 4096)) if torch.cuda.is_available() else ("cpu", (8, 64, 32))
    a, b, c = (torch.randn(shape, device=device).half() for shape in ((M, K), (N, K), (M, N)))
    return {"a": a, "b": b, "c": c, "M": M, "N": N, "K": K, "MY_DEFAULT": None}
