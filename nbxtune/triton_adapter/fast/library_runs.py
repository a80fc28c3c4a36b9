"""Recognises libraries' own `run` functions that do so little that generated code can stand in for them."""

from __future__ import annotations

import ast
import functools
import threading
from types import FunctionType
from typing import Any

from triton.runtime.autotuner import Autotuner

from nbxtune.triton_adapter.fast.tree import Path
from nbxtune.triton_adapter.fingerprint import nodes_of
from nbxtune.triton_adapter.references import cells_of

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


@functools.lru_cache(64)
def lock_and_inner_run(run: Any) -> tuple[str, Any] | None:
    """Returns the lock's global name and `inner`, if the whole of `run` is this:

    with LOCK:
        return inner(self, *args, **kwargs)
    """
    match nodes_of(run.__code__) if type(run) is FunctionType else None:
        case [
            ast.FunctionDef(
                args=parameters,
                body=[
                    ast.With(
                        [ast.withitem(ast.Name(lock), None)], [ast.Return(ast.Call(ast.Name(inner)) as call)]
                    )
                ],
            )
        ] if (
            ast.unparse(call) == f"{inner}({ast.unparse(parameters)})"
            and parameters.vararg
            and parameters.kwarg
        ):
            cells = cells_of(run)
            if inner in cells and lock not in cells and type(run.__globals__.get(lock)) in _LOCKS:
                return lock, cells[inner]
    return None


def is_same_as_autotuner_run(path: Path, run: Any, layer: Any) -> bool:
    """Returns whether `Autotuner.run` can be used in place of `run`, and has the generated code test that.

    That holds for flash-linear-attention's subclass while `FLA_CACHE_MODE` is disabled, as it is by default.
    Its `run` then only builds a key that it never uses, which takes longer than a whole generated launch.
    """
    if (check := _config_files_check(run, layer.__class__)) is None:
        return False
    scope = path.constant(check.__globals__)
    is_known = f"{path.constant(type(layer))}.{check.__name__} is {path.constant(check)}"
    is_known += f" and {check.__name__!r} not in {path.constant(vars(layer))}"
    is_off = f"{scope}['FLA_CACHE_MODE'] is {path.constant(check.__globals__['FlaCacheMode'].DISABLED)}"
    if not path.is_true(f"{is_off} and {is_known}"):
        return False
    path.key_identity(f"{path.constant(Autotuner)}.run")
    path.branch()
    return True


@functools.lru_cache(64)
def _config_files_check(run: Any, kind: type) -> Any:
    """Returns the class's `should_check_fla_cache`, if it and `run` have the form of fla 0.6's."""
    check = getattr(kind, "should_check_fla_cache", None)
    if kind.__bases__ != (Autotuner,) or not (type(run) is type(check) is FunctionType):
        return None
    match _statements_of(run), _statements_of(check):
        case (
            [
                ast.Assign([ast.Name("key")], ast.Call(ast.Attribute(ast.Name("AutotuneKey"), "build"))),
                ast.If(ast.Call(ast.Attribute(ast.Name("self"), "should_check_fla_cache")), _, []),
                ast.Return(ast.Call() as call),
            ],
            [ast.If(is_off, [ast.Return(ast.Constant(False))]), *_],
        ) if (
            ast.unparse(call) == "super().run(*args, **kwargs)"
            and ast.unparse(is_off) == "FLA_CACHE_MODE is FlaCacheMode.DISABLED"
        ):
            return check
    return None


def _statements_of(function: Any) -> list[ast.stmt]:
    definitions = (each for each in nodes_of(function.__code__) if isinstance(each, ast.FunctionDef))
    return [statement for each in definitions for statement in each.body]
