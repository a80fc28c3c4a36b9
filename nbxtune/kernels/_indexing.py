"""Index arithmetic shared by the kernels: how wide it must be, and what is aligned."""

import math

import torch
import triton
import triton.language as tl

# The last tile of an axis counts a little past the end before it is masked.
_INT32_REACH = 2**31 - 2**16


def needs_int64(*tensors: torch.Tensor | None) -> bool:
    """Whether an index or an offset into any of the tensors could overflow 32 bits."""
    return any(_reach(tensor) >= _INT32_REACH for tensor in tensors if tensor is not None)


def _reach(tensor: torch.Tensor) -> int:
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(last_offset, *tensor.shape)


def alignment(*values: int) -> int:
    """The largest power of two that divides all the values, up to the 8 halves of a 16-byte load."""
    return math.gcd(8, *values)


@triton.jit
def aligned(value, ALIGN: tl.constexpr):
    """Return `value`, a multiple of ALIGN, in a form from which the compiler can tell that it is.

    Triton itself notices only multiples of 16, so rows of 24 would be loaded one element at a time.
    """
    if ALIGN > 1:
        value = value // ALIGN * ALIGN
    return value


@triton.jit
def widened(index, INT64: tl.constexpr):
    """Every offset derives from a widened index, so ordinary sizes keep 32-bit arithmetic."""
    if INT64:
        index = tl.cast(index, tl.int64)
    return index


@triton.jit
def locate_pixels(pixels, height, width):
    """Split flat pixel numbers into (image, row, column)."""
    lines = pixels // width
    return lines // height, lines % height, pixels % width
