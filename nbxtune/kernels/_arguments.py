"""Argument checks and output allocation shared by the host functions."""

from collections.abc import Sequence

import torch

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

Pair = tuple[int, int]
IntOrPair = int | tuple[int, ...] | list[int]


def check_rank(rank: int, **tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != rank:
            raise ValueError(f"{name} must be {rank}-dimensional, but has shape {tuple(tensor.shape)}")


def check_operands(dtype: torch.dtype, device: torch.device, **tensors: torch.Tensor | None) -> None:
    """Requires a supported dtype, and that every tensor given has it and is on the device."""
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"the dtype must be float16, bfloat16 or float32, not {dtype}")
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.dtype, tensor.device) != (dtype, device):
            raise ValueError(f"{name} must be {dtype} on {device}, not {tensor.dtype} on {tensor.device}")


def as_pair(name: str, value: IntOrPair, *, minimum: int) -> Pair:
    """Reads an option that is one integer for both axes, or (height, width)."""
    values = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(values) != 2 or not all(isinstance(each, int) and each >= minimum for each in values):
        raise ValueError(f"{name} must be one or two integers of at least {minimum}, not {value!r}")
    return values[0], values[1]


def window_positions(
    image: Sequence[int], window: Sequence[int], stride: Pair, padding: Pair, dilation: Pair = (1, 1)
) -> Pair:
    """Returns the height and width of the output when a window slides over an image."""
    padded = tuple(size + 2 * pad for size, pad in zip(image, padding, strict=True))
    reach = tuple((taps - 1) * gap + 1 for taps, gap in zip(window, dilation, strict=True))
    if min(window) < 1 or reach[0] > padded[0] or reach[1] > padded[1]:
        raise ValueError(f"a window that spans {reach} does not fit the padded image of {padded}")
    return (padded[0] - reach[0]) // stride[0] + 1, (padded[1] - reach[1]) // stride[1] + 1


def empty_images(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Allocates an NCHW output. It is channels-last if `like` is, or is a slice of such a buffer."""
    channels_last = like.stride(1) == 1 and (like.shape[1] > 1 or like.stride(3) > 1)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)
