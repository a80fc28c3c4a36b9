"""Runs unedited host code with a candidate's values put into its launches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeAlias

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from nbxtune.core.keys import Config
from nbxtune.launch import intercept, interpreter, wrappers
from nbxtune.launch.route import Route

OthersValues: TypeAlias = Callable[[Any, CodeType, Any, dict[str, Any]], Config]
"""The values for a launch of any kernel but the tuned one, given the code that makes it."""


@dataclass
class Steering:
    """In force inside its `with` block, where it also notes what was launched."""

    function: Any
    """The Python function of the kernel that is tuned."""
    values: Config
    others: OthersValues
    compiling: Callable[[], contextlib.AbstractContextManager[None]] | None = None
    """Surrounds each compile. None: the call has been made before, and its launches need no watching."""
    witness: Callable[[Any, CodeType, Any, dict[str, Any]], None] | None = None
    """Hears of each launch as the host code makes it."""

    launched: set[Any] = field(default_factory=set)
    grid: Any = None
    """Of the tuned kernel's last launch."""

    def __enter__(self) -> Steering:
        intercept.handler = self._steer
        return self

    def __exit__(self, *_: object) -> None:
        intercept.handler = None

    @property
    def used_dot(self) -> bool:
        return any("dot" in function.__code__.co_names for function in self.launched)

    def _steer(self, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        function = wrappers.python_function(kernel)
        self.launched.add(function)
        if self.witness:
            self.witness(kernel, intercept.calling_code(), args, kwargs)
        if function is self.function:
            self.grid = kwargs.get("grid")
            values = self.values
        else:
            values = self.others(kernel, intercept.calling_code(), args, kwargs)
        arrive = self._launch if self.compiling else intercept.pass_on
        return Route(values, arrive)(stock, kernel, args, kwargs)

    def _launch(self, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(kernel, InterpretedFunction):
            interpreter.require_computable((*args, *kwargs.values()))
            return stock(kernel, *args, **kwargs)
        kernel._do_compile = lambda *specialisation: self._compile(kernel, specialisation)
        try:
            return stock(kernel, *args, **kwargs)
        finally:
            del kernel._do_compile

    def _compile(self, kernel: Any, specialisation: tuple[Any, ...]) -> Any:
        assert self.compiling is not None
        with self.compiling():
            return JITFunction._do_compile(kernel, *specialisation)
