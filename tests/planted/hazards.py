"""A kernel whose HAZARD parameter makes it refuse, dawdle, hang, crash or hog. "none" is a plain copy."""

import os
from pathlib import Path

import torch
import triton
import triton.language as tl
from pace import dawdle


class UnsupportedError(Exception):
    """Stands for another backend's way to refuse a config."""


@triton.constexpr_function
def while_compiling(hazard):
    # By name, since Triton refuses to hash a function that refers to these.
    if hazard == "abort":
        __import__("os").abort()
    if hazard == "endless_compile":
        __import__("time").sleep(60)
    return 0


@triton.jit
def small_tiles_only(BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 1024, "tiles are small")


@triton.jit(debug=True)
def copy_kernel(x, out, n, steps, HAZARD: tl.constexpr, BLOCK: tl.constexpr):
    small_tiles_only(BLOCK)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) + while_compiling(HAZARD)
    values = tl.load(x + at, mask=at < n)
    if HAZARD == "slow":
        values = dawdle(values, steps)
    if HAZARD == "hang":
        values = dawdle(values, steps * 1000)
    if HAZARD == "typo":
        values = tl.laod(x + at)
    if HAZARD == "illegal_address":
        tl.store(out + at.to(tl.int64) + 2**44, values)
    if HAZARD == "assertion":
        tl.device_assert(n < 0, "planted")
    tl.store(out + at, values, mask=at < n)


def copy(x, config):
    """The config form, since some hazards are the host's."""
    hazard, block = config["HAZARD"], config.get("BLOCK", 256)
    if hazard == "unsupported":
        raise UnsupportedError("no such layout")
    if hazard == "huge_scratch":
        torch.zeros(2**40, device=x.device)
    if hazard == "scratch":
        torch.zeros(2**26, device=x.device)
    if hazard.startswith("out_of_memory"):
        _run_out_of_memory(once=hazard.endswith("once"))
    out = torch.empty_like(x)
    # "hang" ends by itself, after some seconds.
    steps = 300_000 if x.is_cuda else 1_500
    launch = copy_kernel[(triton.cdiv(len(x), block),)]
    launch(x, out, len(x), steps, hazard, block, num_warps=config.get("num_warps", 4))
    return out


def _run_out_of_memory(once):
    """With `once`, only the first worker that gets here is short."""
    marker = Path("short-worker")
    if not marker.exists():
        marker.write_text(str(os.getpid()))
    if not once or marker.read_text() == str(os.getpid()):
        raise torch.OutOfMemoryError("planted")


def copied(x):
    return x.clone()


@triton.jit
def tile_product_kernel(a, b, out, K, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    side, depth = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, K, DEPTH):
        left = tl.load(a + side[:, None] * K + start + depth[None, :])
        total += tl.dot(left, tl.load(b + (start + depth[:, None]) * SIDE + side[None, :]))
    tl.store(out + side[:, None] * SIDE + side[None, :], total)


def tile_product(a, b):
    out = a.new_empty(len(a), len(a))
    tile_product_kernel[(1,)](a, b, out, len(b), len(a), 32)
    return out
