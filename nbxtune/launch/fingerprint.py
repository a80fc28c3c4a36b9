"""A digest of what code means: its syntax and all that it refers to, but not its place, layout or comments.

Triton's own cache key will not do, since it changes with line numbers and between Python versions.
"""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import linecache
import os
import types
from typing import Any

import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITCallable

from nbxtune.core.forms import Caller
from nbxtune.core.keys import digest
from nbxtune.launch import wrappers
from nbxtune.launch.references import autocast_of, held_by, is_users, named_by

_BOOKKEEPING = {"_abc_impl", "_field_defaults", "_fields", "_is_protocol", "_backward_cls"}
_NO_MEANING = {"decorator_list", "type_comment", "kind", "returns", "ctx"}
_DEEPEST_DATA = 6
_LARGEST_TABLE = 65_536


def fingerprint(thing: object) -> str:
    return digest(_Reader().read(thing))


@functools.cache
def mentions(kernel: Any, name: str) -> bool:
    """Whether the name stands in a kernel, or in anything that it refers to."""
    return repr(name) in str(_Reader().read(kernel))


def own_grid_fingerprint(kernel: Any) -> str:
    if (tuner := wrappers.autotuner(kernel)) is None:
        return ""
    configs = [live.all_kwargs() for live in tuner.configs]
    return fingerprint([configs, tuner.early_config_prune, tuner.perf_model, tuner.configs_top_k])


@functools.cache
def caller_of(code: types.CodeType) -> Caller:
    """By its own text alone: what it refers to may be a running program's state."""
    return Caller(code.co_qualname, digest(_own_syntax(code)))


def _own_syntax(code: types.CodeType) -> Any:
    if code.co_name == "<module>":
        # A script is edited all the time, and nothing else in it shows where one launch's code ends.
        return [code.co_name, os.path.basename(code.co_filename)]
    if nodes := _nodes_of(code):
        return [[_syntax(node.args), _syntax(node.body)] for node in nodes]
    return [code.co_qualname, code.co_names, [repr(c) for c in code.co_consts if not inspect.iscode(c)]]


class _Reader:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, object]] = {}

    def read(self, thing: Any, depth: int = 0) -> Any:
        if thing is None or isinstance(thing, bool | int | float | str | bytes | enum.Enum):
            return repr(thing)
        if isinstance(thing, tl.constexpr):
            return self.read(thing.value, depth)
        if isinstance(thing, tl.dtype) or type(thing).__name__ == "dtype":
            return str(thing)
        if isinstance(thing, types.ModuleType):
            return "module" if is_users(thing.__name__) else thing.__name__
        if wrappers.is_kernel(thing) or isinstance(thing, JITCallable):
            return self._kernel(thing)
        if isinstance(thing, functools.partial):
            return self.read([thing.func, thing.args, thing.keywords], depth)
        if inspect.ismethod(thing):
            return self.read([thing.__func__, thing.__self__], depth)
        if inspect.isroutine(thing) or inspect.isclass(thing) or hasattr(thing, "__wrapped__"):
            return self._code(thing)
        return self._data(thing, depth + 1) if depth < _DEEPEST_DATA else "..."

    def _kernel(self, layer: Any) -> Any:
        """The config list is left out: changing it calls for more racing, and voids no proof."""
        inner = self.read(layer.fn)
        if isinstance(layer, Heuristics):
            return [inner, self.read(layer.values)]
        if isinstance(layer, Autotuner):
            hooks = {fingerprint(live.pre_hook) for live in layer.configs if live.pre_hook}
            return [inner, sorted(hooks)] if hooks else inner
        return inner

    def _data(self, thing: Any, depth: int) -> Any:
        if isinstance(thing, dict):
            return sorted(
                ([str(self.read(k, depth)), self.read(v, depth)] for k, v in thing.items()), key=str
            )
        if isinstance(thing, list | tuple):
            return [self.read(item, depth) for item in thing]
        if isinstance(thing, set | frozenset):
            return sorted(str(self.read(item, depth)) for item in thing)
        if hasattr(thing, "tolist") and hasattr(thing, "shape"):
            # A module's weights are data, and are often drawn anew in each process.
            is_weight = any(kind.__name__ == "Parameter" for kind in type(thing).__mro__)
            flat = thing.reshape(-1)[: 0 if is_weight else _LARGEST_TABLE]
            return [str(thing.dtype), list(thing.shape), flat.tolist()]
        if is_users(type(thing).__module__) or isinstance(thing, types.SimpleNamespace):
            return [self._code(type(thing)), self.read(_state_of(thing), depth)]
        return self._foreign(thing, type(thing).__name__)

    def _foreign(self, thing: Any, name: str) -> Any:
        """A library's own code changes with its version, and is left out."""
        return self.read(held) if (held := held_by(thing)) else name

    def _code(self, thing: Any) -> Any:
        if id(thing) in self._seen:
            return self._seen[id(thing)][0]
        self._seen[id(thing)] = (len(self._seen), thing)
        wrapped = getattr(thing, "__wrapped__", None)
        home = (
            thing.__globals__.get("__name__")
            if inspect.isfunction(thing)
            else getattr(thing, "__module__", "")
        )
        if not is_users(home) or not (inspect.isfunction(thing) or inspect.isclass(thing)):
            name = getattr(thing, "__name__", type(thing).__name__)
            if casts := autocast_of(thing):
                return [casts, self.read(wrapped)]
            return self.read(wrapped) if wrapped else self._foreign(thing, name)
        if inspect.isclass(thing):
            members = {name: getattr(v, "__func__", getattr(v, "fget", v)) for name, v in vars(thing).items()}
            own = {name: member for name, member in members.items() if _is_written(name, member)}
            return self.read([thing.__bases__, own])
        nodes = _nodes_of(thing.__code__)
        referred = {name: self.read(value) for node in nodes for name, value in named_by(node, thing)}
        defaults = self.read([thing.__defaults__, thing.__kwdefaults__])
        return [_own_syntax(thing.__code__), referred, defaults]


def _is_written(name: str, member: Any) -> bool:
    """Python's own bookkeeping in a class differs between its versions."""
    return inspect.isfunction(member) or not (name[0] == name[-1] == "_" or name in _BOOKKEEPING)


def _state_of(instance: Any) -> dict[str, Any] | None:
    slots = {
        name: getattr(instance, name, None)
        for kind in type(instance).__mro__
        for name, member in vars(kind).items()
        if is_users(kind.__module__) and inspect.ismemberdescriptor(member)
    }
    state = getattr(instance, "__dict__", None)
    return {**slots, **(state or {})} if slots else state


def _nodes_of(code: types.CodeType) -> list[Any]:
    """Several only for lambdas that share a line."""
    return _functions_in("".join(linecache.getlines(code.co_filename))).get(
        (code.co_firstlineno, code.co_name), []
    )


@functools.cache
def _functions_in(source: str) -> dict[tuple[int, str], list[Any]]:
    found: dict[tuple[int, str], list[Any]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found[first_line, node.name] = [node]
    return found


def _syntax(node: Any) -> Any:
    """Unlike `ast.dump`, the same in every Python version: fields that are empty are left out."""
    if isinstance(node, list):
        return [_syntax(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _NO_MEANING and value}
    if isinstance(node, ast.JoinedStr):
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    return [type(node).__name__, {name: _syntax(value) for name, value in fields.items()}]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
