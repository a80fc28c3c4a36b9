"""Converts dataclasses to JSON data and back, checking types as it reads.

pydantic could do this, but a program that only reads the store must need nothing but the standard library.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from nbxtune.model.keys import Bucket, Key

T = TypeVar("T")


def to_data(value: Any) -> Any:
    """Converts a value to JSON data. A field that is a `Key` becomes `kernel`, `dtype` and `key`."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(name): to_data(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return str(value) if isinstance(value, Path) else value
    data: dict[str, Any] = {}
    for name, item in vars(value).items():
        if isinstance(item, Key):
            data |= {"kernel": item.kernel, "dtype": item.dtype, "key": to_data(dict(item.parts))}
        else:
            data[name] = to_data(item)
    return data


def from_data(kind: type[T], data: Any) -> T:
    """Reverses `to_data`. Raises ValueError for data that does not fit the type."""
    return typing.cast(T, _reader(typing.cast(Any, kind))(data))


def read_key(data: dict[str, Any]) -> Key:
    parts = tuple(
        (name, Bucket(*from_data(list[int], part)) if _is_pair(part) else _read_scalar(part))
        for name, part in _expect(data.get("key"), dict).items()
    )
    return Key(_expect(data.get("kernel"), str), _expect(data.get("dtype"), str), parts)


def _is_pair(part: Any) -> bool:
    return isinstance(part, list) and len(part) == 2


def _read_scalar(value: Any) -> Any:
    return _expect(value, int, float, str, bool, type(None))


def _read_scalar_or_tuple(value: Any) -> Any:
    return tuple(map(_read_scalar_or_tuple, value)) if type(value) is list else _read_scalar(value)


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError(f"expected {kinds[0].__name__}, found {value!r:.40}")
    return value


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Builds the function that checks and converts data for one type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if dataclasses.is_dataclass(kind):
        return _record_reader(kind)
    if origin is dict:
        item = _reader(arguments[1])
        return lambda data: {name: item(value) for name, value in _expect(data, dict).items()}
    if origin in (list, tuple):
        item = _reader(arguments[0])
        return lambda data: origin(map(item, _expect(data, list)))
    if origin is typing.Literal:
        return lambda data: data if data in arguments else _unknown(data)
    if origin in (types.UnionType, typing.Union):
        if len(arguments) > 2:
            has_tuple = any(getattr(each, "__origin__", None) is tuple for each in arguments)
            return _read_scalar_or_tuple if has_tuple else _read_scalar
        item = _reader(arguments[0])
        return lambda data: None if data is None else item(data)
    return (lambda data: _expect(data, float, int)) if kind is float else (lambda data: _expect(data, kind))


def _unknown(data: Any) -> typing.NoReturn:
    raise ValueError(f"unknown value {data!r:.40}")


def _record_reader(kind: Any) -> Callable[[Any], Any]:
    hints = typing.get_type_hints(kind)
    readers = {name: _reader(hint) for name, hint in hints.items() if hint is not Key}

    def read(data: Any) -> Any:
        _expect(data, dict)
        values = {name: reader(data[name]) for name, reader in readers.items() if name in data}
        if hints.get("key") is Key:
            values["key"] = read_key(data)
        try:
            return kind(**values)
        except TypeError:
            missing = ", ".join(name for name in hints if name not in values)
            raise ValueError(f"fields are missing: {missing}") from None

    return read
