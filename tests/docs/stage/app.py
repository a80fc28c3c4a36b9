"""The program that the docs capture."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": size}) for size in (1024, 4096)], key=["n"])
@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


device = "cuda" if torch.cuda.is_available() else "cpu"
for _ in range(12):
    x, y, out = (torch.randn(4096, device=device) for _ in range(3))
    add_kernel[lambda meta: (triton.cdiv(4096, meta["BLOCK"]),)](x, y, out, 4096)
    assert torch.equal(out, x + y)
