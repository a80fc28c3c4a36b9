"""A matmul with optional split-K, and a layer norm, for `bits.py`."""

import torch
import triton
import triton.language as tl


@triton.jit
def product_kernel(
    a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr
):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(tl.program_id(2) * BK, K, SPLIT * BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + k[None, :], mask=(rows < M) & (k[None, :] < K), other=0.0)
        right = tl.load(b + columns * K + k[:, None], mask=(columns < N) & (k[:, None] < K), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(out + (tl.program_id(2) * M + rows) * N + columns, total, mask=(rows < M) & (columns < N))


def _grid(M, N):
    return lambda meta: (triton.cdiv(M, meta["BM"]), triton.cdiv(N, meta["BN"]), meta["SPLIT"])


def matmul(a, b):
    (M, K), N = a.shape, len(b)
    out = a.new_empty(M, N)
    product_kernel[_grid(M, N)](a, b, out, M, N, K, BM=64, BN=64, BK=32, SPLIT=1)
    return out


def split_k(a, b, config=None):
    config = config or {"BM": 64, "BN": 64, "BK": 32, "SPLIT": 1}
    (M, K), N = a.shape, len(b)
    partials = a.new_empty(config["SPLIT"], M, N, dtype=torch.float32)
    product_kernel[_grid(M, N)](a, b, partials, M, N, K, **config)
    return partials.sum(0).to(a.dtype)


def product_reference(a, b):
    return a @ b.T


@triton.jit
def norm_kernel(x, out, N, BLOCK: tl.constexpr):
    row, at = tl.program_id(0) * N, tl.arange(0, BLOCK)
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        sums += tl.load(x + row + start + at, mask=start + at < N, other=0.0)
    mean = tl.sum(sums) / N
    for start in range(0, N, BLOCK):
        centred = tl.load(x + row + start + at, mask=start + at < N, other=0.0) - mean
        squares += tl.where(start + at < N, centred * centred, 0.0)
    scale = tl.rsqrt(tl.sum(squares) / N + 1e-5)
    for start in range(0, N, BLOCK):
        values = tl.load(x + row + start + at, mask=start + at < N)
        tl.store(out + row + start + at, (values - mean) * scale, mask=start + at < N)


def layer_norm(x):
    out = torch.empty_like(x)
    norm_kernel[(len(x),)](x, out, x.shape[1], BLOCK=1024, num_warps=4)
    return out


def norm_reference(x):
    return torch.layer_norm(x, x.shape[1:])
