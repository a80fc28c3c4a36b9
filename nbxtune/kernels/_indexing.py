"""Index helpers shared by the kernels: when offsets need 64 bits, and how far loads can be vectorised."""

import math

import torch
import triton
import triton.language as tl

# A little under 2^31, since the last tile of an axis computes offsets past the end before masking them.
_INT32_REACH = 2**31 - 2**16


def needs_int64(*tensors: torch.Tensor | None) -> bool:
    """Tells whether an index or an offset into any of the tensors could overflow 32 bits."""
    return any(_reach(tensor) >= _INT32_REACH for tensor in tensors if tensor is not None)


def _reach(tensor: torch.Tensor) -> int:
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(last_offset, *tensor.shape)


def alignment(*values: int) -> int:
    """Returns the largest power of two that divides all the values, up to 8: a 16-byte load of fp16."""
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
