"""Walks the containers that inputs and results come in, and cuts large tensors into pieces."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

# In fp64 this is 256 MiB, which bounds what a comparison needs beside the tensors themselves.
PIECE_ELEMENTS = 2**25
_OPAQUE = {"triton", "numpy", "nbxtune", *sys.stdlib_module_names}


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is not a container, under a name such as `result[1]`."""
    return _leaves(tree, path, set())


def _leaves(tree: Any, path: str, entered: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for name, item in tree.items():
            yield from _leaves(item, f"{path}[{name!r}]" if path else str(name), entered)
    elif isinstance(tree, list | tuple):
        for index, item in enumerate(tree):
            yield from _leaves(item, f"{path}[{index}]", entered)
    elif not (attributes := _attributes(tree)):
        yield path, tree
    elif id(tree) in entered:
        # Objects may refer to each other.
        yield from [(path, tree)] * isinstance(tree, torch.Tensor)
    else:
        entered.add(id(tree))
        inside = [
            leaf for name, item in attributes.items() for leaf in _leaves(item, f"{path}.{name}", entered)
        ]
        entered.remove(id(tree))
        held = [leaf for leaf in inside if isinstance(leaf[1], torch.Tensor)]
        if isinstance(tree, torch.Tensor):
            yield from [(path, tree), *held]
        else:
            yield from inside if held or dataclasses.is_dataclass(tree) else [(path, tree)]


def _attributes(thing: Any) -> dict[str, Any]:
    """Of a tensor, a dataclass, a module of torch's, or an object of the user's own."""
    if isinstance(thing, torch.Tensor):
        return (
            {**vars(thing), "grad": thing.grad} if thing.is_leaf and thing.grad is not None else vars(thing)
        )
    if isinstance(thing, type):
        return {}
    if dataclasses.is_dataclass(thing):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    is_opaque = type(thing).__module__.partition(".")[0] in _OPAQUE and not isinstance(thing, SimpleNamespace)
    return {} if is_opaque else getattr(thing, "__dict__", {})


def tensors(tree: Any, path: str = "") -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves(tree, path) if isinstance(leaf, torch.Tensor)}


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """A copy, in which everything keeps its class and its attributes, and what was one object still is."""
    return _mapped(change, tree, {})


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], tree: Any, copies: dict[int, Any]) -> Any:
    if id(tree) in copies:
        return copies[id(tree)]
    if isinstance(tree, dict):
        changed: Any = copy.copy(tree)
        dict.update(changed, {name: _mapped(change, item, copies) for name, item in tree.items()})
        return changed
    if isinstance(tree, list | tuple):
        items = [_mapped(change, item, copies) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, torch.Tensor):
        changed = change(tree)
        if isinstance(tree, torch.nn.Parameter):
            changed = torch.Tensor._make_subclass(type(tree), changed, changed.requires_grad)
    elif tensors(tree):
        changed = copy.copy(tree)
    else:
        return tree
    copies[id(tree)] = changed
    for name, item in _attributes(tree).items():
        object.__setattr__(changed, name, _mapped(change, item, copies))
    return changed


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
