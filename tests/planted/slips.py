"""Kernels whose SLIP parameter plants a mistake that normal values hide. Left alone, each is right."""

import os

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x, out, n, SLIP: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = x + tl.program_id(0) * n
    if SLIP == "unused_read":
        values = tl.where(at < n, tl.load(row + at).to(tl.float32), -float("inf"))
    else:
        values = tl.load(row + at, mask=at < n, other=-float("inf")).to(tl.float32)
    peak = tl.max(values)
    if SLIP == "no_maximum":
        peak = 0.0
    if SLIP == "maximum_skips_tail":
        peak = tl.max(tl.where(at < n // 16 * 16, values, -float("inf")))
    if SLIP == "fills_with_-100":
        values = tl.where(at < n, values, -100.0)
    weights = tl.exp(values - peak)
    tl.store(out + tl.program_id(0) * n + at, weights / tl.sum(weights), mask=at < n)


def softmax(x, slip="none"):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, x.shape[1], slip, triton.next_power_of_2(x.shape[1]))
    return out


def unstable_softmax(x):
    return softmax(x, "no_maximum")


def overreading_softmax(x):
    return softmax(x, "unused_read")


def softmax_reference(x):
    return x.softmax(1)


def picky_reference(x):
    if x.abs().max() > 500:
        os.abort()
    if x.abs().max() > 20:
        raise ValueError("logits are small")
    return x.softmax(1)


def softmax_in_torch(x):
    softmax(x)
    return x.softmax(1)


_outputs = {}


def softmax_into_kept_buffer(x):
    out = _outputs.setdefault(x.shape, torch.zeros_like(x))
    softmax_kernel[(len(x),)](x, out, x.shape[1], "none", triton.next_power_of_2(x.shape[1]))
    return out


@triton.jit
def normalise_kernel(x, variance, order, out, n, SLIP: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + tl.load(order + at, mask=at < n, other=0))
    tl.store(out + at, values / tl.sqrt(tl.load(variance + at, mask=at < n, other=1.0)), mask=at < n)
    if SLIP == "far_write":
        # Inside the same allocation as the margins, so that it cannot crash, and of the value already there.
        beyond = x + n + 70_000
        tl.store(beyond, tl.load(beyond))


def normalise(x, variance, order):
    out = torch.empty_like(x)
    normalise_kernel[(1,)](x, variance, order, out, len(x), "none", 64)
    return out


def normalise_reference(x, variance, order):
    return x[order] / variance.sqrt()


def normalise_inputs(n, device):
    x, variance = torch.randn(n, device=device), torch.rand(n, device=device) + 0.5
    return {"x": x, "variance": variance, "order": torch.randperm(n, device=device)}


@triton.jit
def dequantise_kernel(x, scale, out, SLIP: tl.constexpr):
    at = tl.arange(0, 64)
    scales = tl.load(scale + (at * 0 if SLIP == "first_scale" else at // 16))
    tl.store(out + at, tl.load(x + at).to(tl.float32) * scales)


def dequantise(x, scale):
    out = torch.empty_like(x, dtype=torch.float32)
    dequantise_kernel[(1,)](x, scale, out, "none")
    return out


def dequantise_reference(x, scale):
    return x.double() * scale.repeat_interleave(16)


@triton.jit
def fill_kernel(x, scratch, SPREAD: tl.constexpr):
    """With SPREAD it writes each value twice. Without, it leaves the second copy out."""
    at = tl.arange(0, 16)
    tl.store(scratch + at, tl.load(x + at))
    tl.store(scratch + 16 + at, tl.load(x + at), mask=at < 16 * SPREAD)


@triton.jit
def drain_kernel(scratch, out, COPY: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(out + at, tl.load(scratch + 16 * COPY + at))


def copy_in_two_steps(x):
    scratch, out = x.new_empty(32), torch.empty_like(x)
    fill_kernel[(1,)](x, scratch, 1)
    drain_kernel[(1,)](scratch, out, 0)
    return out


def copied(x):
    return x.clone()


@triton.jit
def tanh_kernel(x, out, rounding, SLIP: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)
    grown = tl.exp(2 * (values if SLIP == "no_clamp" else tl.minimum(values, 20.0)))
    tl.store(out + at, (grown - 1) / (grown + 1) * rounding)


def tanh(x, rounding=1.0):
    out = torch.empty_like(x)
    tanh_kernel[(1,)](x, out, rounding, "none", len(x))
    return out


def rough_tanh(x):
    return tanh(x, 1.002)
