"""Describes a launch by what a proof has to have seen of it."""

from __future__ import annotations

import enum
import inspect
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import triton.language as tl

from nbxtune.core.dtypes import dtype_name
from nbxtune.core.forms import Caller, LaunchForm, key_value
from nbxtune.core.keys import Config, Shape
from nbxtune.launch import intercept, wrappers
from nbxtune.launch.fingerprint import fingerprint
from nbxtune.launch.route import Route

_ALIGNMENT = 16
_IN_A_KEY = (numbers.Real, str, type(None), enum.Enum, tl.dtype)


def final_arguments(
    kernel: Any, args: Any, kwargs: dict[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    """What the `@triton.jit` function would get with these values put in. Nothing is launched."""
    route = Route(values, lambda _, *launch: wrappers.by_name(*launch), only_looking=True)
    arguments: dict[str, Any] = route(intercept.stock_run(kernel), kernel, args, kwargs)
    return arguments


def form_of(kernel: Any, caller: Caller, arguments: Mapping[str, Any]) -> LaunchForm:
    function = wrappers.python_function(kernel)
    parameters = wrappers.parameters_of(function)
    described = {}
    for name, value in arguments.items():
        is_constant = name not in parameters or _is_constexpr(parameters[name])
        if is_constant or not _is_number(value):
            described[name] = _describe(value, is_constant)
    return LaunchForm(function.__name__, caller, described)


def shapes_of(arguments: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(v.shape) for name, v in arguments.items() if is_tensor(v) or is_descriptor(v)}


def integers_of(arguments: Mapping[str, Any], form: LaunchForm) -> dict[str, int]:
    """Those that the form leaves open."""
    return {name: v for name, v in arguments.items() if type(v) is int and name not in form.arguments}


def own_values(kernel: Any, args: Any, kwargs: Mapping[str, Any], tuned: Collection[str]) -> Config:
    """What the host code itself gives these parameters. Launch options size nothing, and are left out."""
    parameters = wrappers.parameters_of(wrappers.python_function(kernel))
    given = wrappers.by_name(kernel, args, kwargs)
    return {name: key_value(v) for name, v in given.items() if name in tuned and name in parameters}


def own_key(kernel: Any, named: Mapping[str, Any]) -> tuple[str, Shape]:
    """A launch's dtype, and the values that its autotuner goes by: without one, its constexprs."""
    parameters = wrappers.parameters_of(wrappers.python_function(kernel))
    tuner = wrappers.autotuner(kernel)
    names = tuner.keys if tuner else [name for name, each in parameters.items() if _is_constexpr(each)]
    shape = {
        name: key_value(named[name])
        for name in names
        if name in named and name not in ("dtype", "device") and isinstance(named[name], _IN_A_KEY)
    }
    tensors = [value.base if is_descriptor(value) else value for value in named.values()]
    dtypes = [spell_dtype(tensor.dtype) for tensor in tensors if is_tensor(tensor)]
    floats = [dtype for dtype in dtypes if dtype.startswith(("fp", "bf", "float"))]
    return (floats or dtypes or ["fp32"])[0], shape


def spell_dtype(dtype: Any) -> str:
    return dtype_name(dtype) or str(dtype).removeprefix("torch.")


def is_tensor(value: Any) -> bool:
    return hasattr(value, "data_ptr") and hasattr(value, "stride")


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and is_tensor(getattr(value, "base", None))


def _is_constexpr(parameter: inspect.Parameter) -> bool:
    return "constexpr" in str(parameter.annotation)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _describe(value: Any, is_constant: bool) -> str:
    if is_tensor(value):
        remark = ", unaligned" if value.data_ptr() % _ALIGNMENT else ""
        return f"{spell_dtype(value.dtype)} {_layout(value)}{remark}"
    if is_descriptor(value):
        return f"a descriptor of {_describe(value.base, False)}"
    if isinstance(value, tl.constexpr):
        return _describe(value.value, True)
    if isinstance(value, tuple | list):
        return f"({', '.join(_describe(item, is_constant) for item in value)})"
    if _is_number(value):
        return str(value) if is_constant else "a number"
    return str(value) if isinstance(value, _IN_A_KEY) else f"{type(value).__name__} {fingerprint(value)}"


def _layout(tensor: Any) -> str:
    """The same at every size. An axis of one element has no place in memory, and is left out."""
    rank = len(tensor.shape)
    axes = [(tensor.stride(axis), axis) for axis in range(rank) if tensor.shape[axis] > 1]
    words, dense_stride = [], 1
    for stride, axis in sorted(axes, key=lambda pair: (pair[0], -pair[1])):
        words.append(f"{axis}{' (broadcast)' if not stride else '' if stride == dense_stride else ' (gaps)'}")
        dense_stride = stride * tensor.shape[axis] or dense_stride
    words.reverse()
    is_contiguous = 0 in tensor.shape or words == [str(axis) for _, axis in axes]
    return f"{rank}-d {'contiguous' if is_contiguous else 'with axes ' + ', '.join(words)}"
