"""Compares tensors bit for bit, and cuts large ones into pieces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

# In fp64 this is 256 MiB, which bounds what a comparison needs beside the tensors themselves.
PIECE_ELEMENTS = 2**25


def pieces(shape: Sequence[int]) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover a tensor once. They give views, whatever its strides."""
    if math.prod(shape) <= PIECE_ELEMENTS:
        yield ()
    elif (row := math.prod(shape[1:])) <= PIECE_ELEMENTS:
        rows = PIECE_ELEMENTS // row
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((index, *rest) for index in range(shape[0]) for rest in pieces(shape[1:]))


_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, under which a NaN equals itself."""
    if tensor.dtype == torch.int64:
        return tensor
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.detach().view(_INTEGER_OF_SIZE[real.element_size()])


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether `one` is `other` converted to its dtype."""
    if one.dtype == other.dtype and one.numel() <= PIECE_ELEMENTS:
        return torch.equal(bits(one), bits(other))
    return one.shape == other.shape and all(
        torch.equal(bits(one[piece]), bits(other[piece].to(one.dtype))) for piece in pieces(one.shape)
    )


def any_differ(pairs: Sequence[tuple[torch.Tensor, torch.Tensor | int]]) -> torch.Tensor | None:
    """Left on the device, so that nothing waits yet. None if they are large, or on several devices."""
    starts = [0, *itertools.accumulate(one.numel() for one, _ in pairs)]
    device = pairs[0][0].device
    if starts[-1] > 2 * PIECE_ELEMENTS or any(one.device != device for one, _ in pairs):
        return None
    differs = torch.empty(starts[-1], dtype=torch.bool, device=device)
    for (one, other), start in zip(pairs, starts, strict=False):
        torch.ne(one, other, out=differs.as_strided(one.shape, _dense_strides(one), start))
    return differs.any()


def _dense_strides(tensor: torch.Tensor) -> list[int]:
    """With the axes in the tensor's own order in memory."""
    shape, own = tensor.shape, tensor.stride()
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=own.__getitem__):
        strides[axis], step = step, step * max(shape[axis], 1)
    return strides
