"""Works out whether two tensors share memory, from their addresses, sizes and strides."""

from __future__ import annotations

from typing import Any


def extent(tensor: Any, period: int = 0) -> int:
    """Returns the bytes from a tensor's first element to the end of its last.

    With a `period`, in bytes, it leaves out the axes whose strides are multiples of that.
    """
    size = tensor.element_size()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    steps = ((length - 1) * stride * size for length, stride in axes if not period or stride * size % period)
    return 0 if 0 in tensor.shape else size + sum(steps)


def distance_if_shared(one: Any, other: Any) -> int | None:
    """Returns how many bytes after `one` the `other` starts, or None if they have no element in common."""
    distance: int = other.data_ptr() - one.data_ptr()
    if not (extent(one) and extent(other) and -extent(other) < distance < extent(one)):
        return None
    # Slices such as x[:, :n] and x[:, n:] take turns in one buffer, each in its own part of every row.
    periods = (stride * one.element_size() for stride in one.stride() if stride)
    is_apart = any(extent(one, row) <= distance % row <= row - extent(other, row) for row in periods)
    return None if is_apart else distance
