"""Sends every kernel launch to one handler. Triton has no hook for that, so each class's `run` is wrapped."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeAlias

from triton import knobs
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface

from nbxtune.triton_adapter import versions

Handler: TypeAlias = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the unwrapped `run` (called `stock`), the kernel, and the launch's arguments and keywords."""

_KERNEL_CLASSES = (JITFunction, InterpretedFunction, Heuristics, Autotuner)
# The lambda that `kernel[grid]` returns, which stands between the caller and `run`.
GRID_LAMBDA = KernelInterface()[None].__code__

handler: Handler | None = None
"""Gets the launches of every thread that has no handler of its own from `under`."""
stock_runs: set[Any] = set()
"""The unwrapped `run` of Triton's own classes, as opposed to those of libraries' subclasses."""


class _Thread(threading.local):
    handler: Handler | None = None


_thread = _Thread()


def install() -> None:
    """Wraps `run` on Triton's kernel classes, and on their present and future subclasses."""
    for kind in (kind for base in _KERNEL_CLASSES for kind in _with_subclasses(base)):
        _wrap(kind)
    for base in _KERNEL_CLASSES:
        stock_runs.add(base.run.stock)
        base.__init_subclass__ = classmethod(_wrap_new_subclass)
    # With no GPU, `tune` runs a program in the interpreter, where its kernels' loops have to work.
    if knobs.runtime.interpret and not versions.missing("rehearsing"):
        versions.allow_runtime_loop_bounds()


def uninstall() -> None:
    for base in _KERNEL_CLASSES:
        if "__init_subclass__" in vars(base):
            del base.__init_subclass__
        for kind in _with_subclasses(base):
            if stock := getattr(vars(kind).get("run"), "stock", None):
                kind.run = stock


def stock_run(kernel: Any) -> Any:
    """Returns the `run` of the kernel's class, without our wrapper."""
    run = type(kernel).run
    return getattr(run, "stock", run)


def pass_on(stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The handler that launches unchanged."""
    return stock(kernel, *args, **kwargs)


def under(inner: Handler | None, run: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `run`, and gives the launches that this thread makes meanwhile to `inner`."""
    before, _thread.handler = _thread.handler, inner
    try:
        return run(kernel, *args, **kwargs)
    finally:
        _thread.handler = before


def calling_code() -> CodeType:
    """Returns the code that made the launch. It counts stack frames, so call it directly from a handler."""
    depth = 3
    while (code := sys._getframe(depth).f_code) is GRID_LAMBDA or (
        code.co_name == "run"
        and code.co_qualname != "run"
        and _is_kernel(sys._getframe(depth).f_locals.get("self"))
    ):
        depth += 1
    return code


def _is_kernel(thing: object) -> bool:
    return isinstance(thing, KernelInterface)


def _with_subclasses(base: Any) -> Iterator[Any]:
    yield base
    for subclass in type.__subclasses__(base):
        yield from _with_subclasses(subclass)


def _wrap_new_subclass(kind: Any, /, **options: Any) -> None:
    super(KernelInterface, kind).__init_subclass__(**options)
    _wrap(kind)


def _wrap(kind: Any) -> None:
    stock = vars(kind).get("run")
    if stock is not None and not hasattr(stock, "stock"):
        kind.run = functools.update_wrapper(_wrapper_of(stock), stock)


def _is_traced() -> bool:
    """Is true where Dynamo traces it, which takes the function below instead. It needs no torch."""
    return False


vars(_is_traced)["_torchdynamo_inline"] = lambda: True


def _wrapper_of(stock: Any) -> Any:
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            return stock(kernel, *args, **kwargs)
        return (_thread.handler or handler or pass_on)(stock, kernel, args, kwargs)

    vars(run)["stock"] = stock
    return run


WRAPPER_CODE: CodeType = _wrapper_of(None).__code__
