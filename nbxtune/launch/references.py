"""Finds what a user's function refers to, also where a library stands between the two."""

from __future__ import annotations

import ast
import contextlib
import importlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

_LIBRARIES = {"torch", "triton", "numpy", "nbxtune", *sys.stdlib_module_names}
_DEEPEST_WRAPPING = 6
_ABSENT = object()


def is_users(module_name: str | None) -> bool:
    name = module_name or "builtins"
    return name.startswith("nbxtune.kernels") or name.partition(".")[0] not in _LIBRARIES


def named_by(node: Any, function: Any) -> Iterator[tuple[str, Any]]:
    """The globals, closure cells and imports that a function's body names, through the user's modules."""
    inside = [
        part for top in (node.body if isinstance(node.body, list) else [node.body]) for part in ast.walk(top)
    ]
    code = function.__code__
    scope = {
        name: v for name, v in function.__globals__.items() if name not in code.co_varnames + code.co_cellvars
    }
    scope |= _cells(function)
    for part in inside:
        scope |= _imported_by(part, function)
    for part in inside:
        if isinstance(part, ast.Name | ast.Attribute) and (value := _resolve(part, scope)) is not _ABSENT:
            yield ast.unparse(part), value


def held_by(thing: Any) -> list[Any]:
    """The user's functions inside a torch custom op, or inside a library's function that wraps them."""
    kind = type(thing).__name__
    if kind in ("OpOverloadPacket", "OpOverload"):
        return held_by(_custom_op(*str(thing).split(".")[:2]))
    if kind == "CustomOpDef":
        backends = [function for _, function in sorted(thing._backend_fns.items(), key=lambda p: str(p[0]))]
        return _users_among([thing._init_fn, *backends, thing._setup_context_fn, thing._backward_fn])
    return _users_among(_cells(thing).values()) if inspect.isfunction(thing) else []


def autocast_of(wrapper: Any) -> list[str]:
    """What a function that `@torch.autocast` made casts to. Empty for anything else."""
    held = _cells(wrapper).values() if inspect.isfunction(wrapper) else ()
    return [str(each.fast_dtype) for each in held if type(each).__name__ == "autocast" and each._enabled]


def _users_among(things: Iterable[Any], depth: int = 0) -> list[Any]:
    found = []
    for function in filter(inspect.isfunction, things):
        if is_users(function.__globals__.get("__name__")):
            found.append(function)
        elif depth < _DEEPEST_WRAPPING:
            found += _users_among(_cells(function).values(), depth + 1)
    return list(dict.fromkeys(found))


def _cells(function: Any) -> dict[str, Any]:
    filled = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            filled[name] = cell.cell_contents
    return filled


def _custom_op(namespace: str, name: str) -> Any:
    defined = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return defined.get(f"{namespace}::{name}", _ABSENT) if is_users(namespace) else _ABSENT


def _resolve(node: ast.AST, scope: dict[str, Any]) -> Any:
    match node:
        case ast.Name(id=name) if not name.startswith("__"):
            return scope.get(name, _ABSENT)
        case ast.Attribute(value=ast.Attribute(value=ops, attr=namespace), attr=name) if (
            ast.unparse(ops).rpartition(".")[2] == "ops"
            and (op := _custom_op(namespace, name)) is not _ABSENT
        ):
            return op
        case ast.Attribute():
            owner = _resolve(node.value, scope)
            if isinstance(owner, types.ModuleType) and is_users(owner.__name__):
                return getattr(owner, node.attr, _ABSENT)
    return _ABSENT


def _imported_by(node: ast.AST, function: Any) -> dict[str, Any]:
    """Goes through `__import__` as the statement would, so that submodules are loaded and bound alike."""
    with contextlib.suppress(ImportError):
        if isinstance(node, ast.ImportFrom) and (node.level or is_users(node.module)):
            names = [alias.name for alias in node.names]
            module = __import__(node.module or "", function.__globals__, None, names, node.level)
            return {alias.asname or alias.name: getattr(module, alias.name, None) for alias in node.names}
        if isinstance(node, ast.Import):
            return dict(map(_bind, (alias for alias in node.names if is_users(alias.name))))
    return {}


def _bind(alias: ast.alias) -> tuple[str, Any]:
    if alias.asname:
        return alias.asname, importlib.import_module(alias.name)
    return alias.name.partition(".")[0], __import__(alias.name)
