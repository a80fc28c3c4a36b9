"""Kernels that are right under the program's own config, and under others only for some of their integers."""

import torch
import triton
import triton.language as tl
from library import launched


def tiles(size, name):
    return lambda meta: launched.append(meta[name]) or (triton.cdiv(size, meta[name]),)


@triton.jit
def window_kernel(x, out, n, window, dilation, ROWS: tl.constexpr, SPAN: tl.constexpr):
    """Sums every `dilation`-th of the elements up to each one. They all have to lie within SPAN."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    back = tl.arange(0, SPAN)[None, :]
    at = rows[:, None] - back
    is_used = (back < window * dilation) & (back % dilation == 0) & (at >= 0) & (at < n)
    tl.store(out + rows, tl.sum(tl.load(x + at, mask=is_used, other=0.0), 1), mask=rows < n)


def window(x, window, dilation):
    out = torch.empty_like(x)
    window_kernel[tiles(len(x), "ROWS")](x, out, len(x), window, dilation, ROWS=128, SPAN=128)
    return out


def window_reference(x, window, dilation):
    padded = torch.nn.functional.pad(x, ((window - 1) * dilation, 0))
    return padded.unfold(0, (window - 1) * dilation + 1, 1)[:, ::dilation].sum(1)


@triton.jit
def total_kernel(x, out, K, STEP: tl.constexpr, UNROLL: tl.constexpr, MASKED: tl.constexpr):
    total = tl.zeros((STEP,), tl.float32)
    for start in range(0, K, STEP * UNROLL):
        for part in tl.static_range(UNROLL):
            at = start + part * STEP + tl.arange(0, STEP)
            # A signed sum would cancel on a rare seed, and leave an output that is all rounding error.
            total += tl.abs(tl.load(x + at, mask=at < K, other=0.0) if MASKED else tl.load(x + at))
    tl.store(out + tl.arange(0, 16), tl.full((16,), tl.sum(total), tl.float32))


def total(x, count, masked):
    out = x.new_empty(16)
    total_kernel[tiles(1, "STEP")](x, out, count, 64, 1, masked)
    return out


def total_reference(x, count, masked):
    return x[:count].abs().sum().expand(16)


@triton.jit
def noisy_kernel(x, out, n, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + seed % 7, mask=at < n)


def noisy(x, seed, out=None):
    out = torch.empty_like(x) if out is None else out
    noisy_kernel[tiles(len(x), "BLOCK")](x, out, len(x), seed, BLOCK=256)
    return out


def noisy_reference(x, seed, out=None):
    return x + seed % 7


def unaligned_inputs(n, dtype, device):
    return {"x": torch.randn(n + 1, dtype=dtype, device=device)[1:], "seed": 3}


@triton.jit
def picky_kernel(x, out, LENGTH: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK == 16 or LENGTH != 44)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, -tl.load(x + at, mask=at < LENGTH), mask=at < LENGTH)


def picky(x):
    out = torch.empty_like(x)
    picky_kernel[tiles(len(x), "BLOCK")](x, out, len(x), BLOCK=16)
    return out


def picky_reference(x):
    return -x


def estimate(n, BLOCK, **_):
    return abs(n / BLOCK - 8)


@triton.autotune(
    [triton.Config({"BLOCK": block}) for block in (16, 32, 512)],
    key=["n"],
    prune_configs_by={"perf_model": estimate, "top_k": 1},
)
@triton.jit
def modelled_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, -tl.load(x + at, mask=at < n), mask=at < n)


def modelled(x):
    out = torch.empty_like(x)
    modelled_kernel[tiles(len(x), "BLOCK")](x, out, len(x))
    return out


modelled_reference = picky_reference


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16384, 2)], key=[])
@triton.jit
def tall_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, -tl.load(x + at, mask=at < n), mask=at < n)


def tall(x):
    out = torch.empty_like(x)
    tall_kernel[lambda meta: (1, triton.cdiv(len(x), meta["BLOCK"]))](x, out, len(x))
    return out


tall_reference = picky_reference
