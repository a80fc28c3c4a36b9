"""Walks the containers that inputs and results come in."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

_OPAQUE = {"triton", "numpy", "nbxtune", *sys.stdlib_module_names}


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value that is not a container, with a name such as `result[1]`."""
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
        if isinstance(tree, torch.Tensor):
            yield path, tree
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
    """Returns the attributes to search for tensors. Triton's, numpy's and Python's objects have none."""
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


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Views a complex tensor as pairs of floats, which is how it is compared. Returns any other as it is."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def real_tensors(tree: Any) -> dict[str, torch.Tensor]:
    """Like `tensors`, with each complex one viewed as pairs of floats."""
    return {name: as_real(tensor) for name, tensor in tensors(tree).items()}


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Copies a tree with `change` applied to each tensor. Classes, attributes and shared objects are kept."""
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
