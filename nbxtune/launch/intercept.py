"""Hands every launch to one handler. Triton has no hook for that, so its classes' `run` is wrapped."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeAlias

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface

Handler: TypeAlias = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes Triton's own `run`, the kernel, and the launch's arguments and keywords."""

FAMILIES = (JITFunction, InterpretedFunction, Heuristics, Autotuner)
_BRACKETS = KernelInterface()[None].__code__

handler: Handler | None = None
tritons_own: set[Any] = set()
"""Each family's unwrapped `run`."""


class _Thread(threading.local):
    handler: Handler | None = None


_thread = _Thread()


def install() -> None:
    for kind in (kind for family in FAMILIES for kind in _with_subclasses(family)):
        _wrap(kind)
    for family in FAMILIES:
        tritons_own.add(family.run.stock)
        family.__init_subclass__ = classmethod(_wrap_newcomer)


def uninstall() -> None:
    for family in FAMILIES:
        if "__init_subclass__" in vars(family):
            del family.__init_subclass__
        for kind in _with_subclasses(family):
            if stock := getattr(vars(kind).get("run"), "stock", None):
                kind.run = stock


def stock_run(kernel: Any) -> Any:
    run = type(kernel).run
    return getattr(run, "stock", run)


def pass_on(stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return stock(kernel, *args, **kwargs)


def under(inner: Handler | None, run: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `run`, and gives the launches that this thread makes meanwhile to `inner`."""
    before, _thread.handler = _thread.handler, inner
    try:
        return run(kernel, *args, **kwargs)
    finally:
        _thread.handler = before


def calling_code() -> CodeType:
    """The code that made the launch. Only a handler itself may ask."""
    depth = 3
    while (code := sys._getframe(depth).f_code) is _BRACKETS or (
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


def _wrap_newcomer(kind: Any, /, **options: Any) -> None:
    super(KernelInterface, kind).__init_subclass__(**options)
    _wrap(kind)


def _wrap(kind: Any) -> None:
    stock = vars(kind).get("run")
    if stock is None or hasattr(stock, "stock"):
        return

    @functools.wraps(stock)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (_thread.handler or handler or pass_on)(stock, kernel, args, kwargs)

    vars(run)["stock"] = stock
    kind.run = run
