"""Turns `torch.compile` off, so that a compiled function's launches go through Triton and can be seen."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from nbxtune.torch_adapter.imports import DYNAMO, after_import


def force_eager() -> contextlib.ExitStack:
    """Makes compiled functions run as they are written, until the returned context is left, if ever."""
    stances = contextlib.ExitStack()
    is_wanted = True

    def set_stance() -> None:
        if is_wanted:
            stances.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))

    @stances.callback
    def stop_waiting() -> None:
        nonlocal is_wanted
        is_wanted = False

    after_import(DYNAMO, set_stance)
    return stances


def on_compile(action: Callable[[], None]) -> None:
    """Calls `action` whenever the program passes something to `torch.compile`."""

    def wrap() -> None:
        dynamo: Any = sys.modules[DYNAMO]
        stock = dynamo.optimize

        @functools.wraps(stock)
        def optimize(*args: Any, **kwargs: Any) -> Any:
            action()
            return stock(*args, **kwargs)

        dynamo.optimize = optimize

    after_import(DYNAMO, wrap)
