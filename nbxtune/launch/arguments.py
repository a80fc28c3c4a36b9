"""A launch's arguments and grid as JSON data, and back. Tensors are left to the caller."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from nbxtune.core.forms import key_value
from nbxtune.core.recording import NotCapturableError, RecordedGrid
from nbxtune.launch import intercept, wrappers
from nbxtune.launch.route import Route


def encode(name: str, value: Any, other: Callable[[str, Any], Any]) -> Any:
    """`other` takes what is not Triton's or Python's, and returns None if it does not know it either."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, tl.constexpr):
        return {"constexpr": encode(name, value.value, other)}
    if type(value) is tl.dtype:
        return {"triton_dtype": value.name}
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return [encode(f"{name}[{index}]", item, other) for index, item in enumerate(value)]
    if type(value) is TensorDescriptor:
        fields = {field: tuple(v) if isinstance(v, list) else v for field, v in vars(value).items()}
        return {"descriptor": {field: encode(name, item, other) for field, item in fields.items()}}
    if (encoded := other(name, value)) is None:
        raise NotCapturableError(f"its argument {name} is a {type(value).__name__}, which cannot be saved")
    return encoded


def decode(data: Any, other: Callable[[dict[str, Any]], Any]) -> Any:
    match data:
        case list():
            return tuple(decode(item, other) for item in data)
        case {"float": text}:
            return float(text)
        case {"constexpr": value}:
            return tl.constexpr(decode(value, other))
        case {"triton_dtype": name}:
            return tl.dtype(name)
        case {"descriptor": fields}:
            decoded = {field: decode(item, other) for field, item in fields.items()}
            return TensorDescriptor(**{f: list(v) if isinstance(v, tuple) else v for f, v in decoded.items()})
        case dict():
            return other(data)
    return data


def record_grid(kernel: Any, args: Any, kwargs: dict[str, Any]) -> RecordedGrid:
    """The launch grid under each config that the kernel's pruning keeps."""
    grid = kwargs["grid"]
    if not callable(grid):
        return RecordedGrid((), {"[]": [int(size) for size in grid]})
    metas = []
    for live in wrappers.own_live_configs(kernel, args, kwargs) or [None]:
        route = Route({}, lambda _, *launch: _Noting(wrappers.by_name(*launch)), only_looking=True)
        route.choose = wrappers.always(live)
        metas.append(route(intercept.stock_run(kernel), kernel, args, kwargs))
    sizes = [[int(size) for size in grid(meta)] for meta in metas]
    plain = [n for n, value in metas[0].items() if value is None or isinstance(value, numbers.Real | str)]
    read = {name for meta in metas for name in meta.read}
    parameters = wrappers.parameters_of(wrappers.python_function(kernel))
    reads = tuple(
        name
        for name in plain
        if name in parameters and (name in read or any(meta.get(name) != metas[0][name] for meta in metas))
    )
    return RecordedGrid(
        reads, {grid_question(reads, meta): size for meta, size in zip(metas, sizes, strict=True)}
    )


def fixed_grid(grid: Any, meta: Mapping[str, Any], tuned: Collection[str]) -> tuple[int, ...] | None:
    """None if it is a function that reads one of the tuned parameters."""
    noting = _Noting(meta)
    sizes = grid(noting) if callable(grid) else grid or ()
    return tuple(map(int, sizes)) if noting.read.isdisjoint(tuned) else None


def grid_question(reads: tuple[str, ...], meta: Mapping[str, Any]) -> str:
    # The interpreter hands over integers that are not constexprs as its own tensors.
    values: Any = (getattr(meta.get(name), "value", meta.get(name)) for name in reads)
    return json.dumps([key_value(v.handle.data.item() if hasattr(v, "handle") else v) for v in values])


class _Noting(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)
