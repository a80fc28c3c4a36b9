"""Kernels whose FLAW parameter plants a defect. FLAW="none" is right, and slower than every other."""

import torch
import triton
import triton.language as tl
from pace import dawdle, detour

BLOCK = 128


@triton.jit(do_not_specialize=["luck"])
def double_kernel(x, out, n, luck, steps, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    values = tl.load(x + at, mask=inside) * 2
    if FLAW == "none":
        values = dawdle(values, steps)
    if FLAW == "hole":
        inside = inside & (at != 7)
    if FLAW == "after_output":
        tl.store(out + n, tl.load(x))
    if FLAW == "before_output":
        tl.store(out - 1, tl.load(x))
    if FLAW == "after_input":
        tl.store(x + n + 3, tl.load(x))
    if FLAW == "before_input":
        tl.store(x - 2, tl.load(x))
    if FLAW == "writes_input":
        tl.store(x + at, values + 1, mask=at == 5)
    if FLAW == "unmasked_copy":
        tl.store(out + n, tl.load(x + n))
    if FLAW == "bumps_margin":
        tl.store(x + n, tl.load(x + n) * 2)
    if FLAW == "reads_outside":
        values = tl.where(at == n - 1, values + tl.load(x + n), values)
    if FLAW == "round_sizes":
        inside = at < n // 16 * 16
    if FLAW == "top_of_bucket":
        values = tl.where(n == 256, values, values + 1)
    if FLAW == "one_in_three":
        values = tl.where(luck == 2, values + 1, values)
    if FLAW == "nan":
        values = tl.where(at == 9, float("nan"), values)
    if FLAW == "zeros":
        values = values * 0
    tl.store(out + at, values, mask=inside)


def double_into(x, out):
    luck = int(torch.randint(3, ()))
    double_kernel[(triton.cdiv(len(x), BLOCK),)](x, out, len(x), luck, detour(x), "none", BLOCK)


def double(x):
    out = torch.empty_like(x)
    double_into(x, out)
    return out


def doubled(x):
    return x * 2


def doubled_into(x, out):
    out.copy_(x * 2)


def tiny_values(n, dtype, device):
    return {"x": torch.randn(n, device=device, dtype=dtype) * 1e-12}


@triton.jit
def largest_kernel(x, out, n, steps, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    if FLAW == "none":
        values = dawdle(tl.load(x + at, mask=at < n, other=float("-inf")), steps)
    else:
        values = tl.load(x + at)
        # A maximum drops NaN, so NaN around a buffer does not give this one away.
        values = tl.where(values == values, values, float("-inf"))
    tl.store(out, tl.max(values))


def largest(x):
    out = x.new_empty(())
    largest_kernel[(1,)](x, out, len(x), detour(x), "none", BLOCK)
    return out


@triton.jit
def two_outputs_kernel(x, first, second, steps, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at).to(tl.float32)
    if FLAW == "none":
        values = dawdle(values, steps)
    tl.store(first + at, values * 1000)
    tl.store(second + at, values * (0.001 if FLAW == "none" else 0.00101))


def two_outputs(x):
    first, second = torch.empty_like(x), torch.empty_like(x)
    two_outputs_kernel[(1,)](x, first, second, detour(x), "none", len(x))
    return {"first": first, "second": second}


def both_scaled(x):
    return {"first": x * 1000, "second": x * 0.001}


@triton.jit
def masked_kernel(x, out, steps, FLAW: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at)
    values = dawdle(values, steps) if FLAW == "none" else values * 0
    tl.store(out + at, tl.where(at % 8 == 0, values, -1e9))


def masked(x):
    out = torch.empty_like(x)
    masked_kernel[(1,)](x, out, detour(x), "none", len(x))
    return out


def mostly_masked(x):
    return torch.where(torch.arange(len(x), device=x.device) % 8 == 0, x, -1e9)
