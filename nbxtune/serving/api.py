"""`serve` and `install`. They import Triton only when called, so that `import nbxtune` stays light."""

from __future__ import annotations

import contextlib
import importlib

from nbxtune.model import process_mode
from nbxtune.serving.on_miss import ON_MISS, OnMiss


def serve(on_miss: OnMiss = "default") -> contextlib.AbstractContextManager[object]:
    """Launches this process's Triton kernels with their stored winners, until the `with` block ends, if any.

    A launch that no winner was proven for is a miss. By `on_miss`, it goes ahead untuned ("default"), raises
    `KeyNotCertified` ("error"), or is tuned by Triton's autotuner as under `install` ("tune").
    """
    if on_miss not in ON_MISS:
        raise ValueError(f"on_miss must be one of {', '.join(map(repr, ON_MISS))}, not {on_miss!r}")
    _import_triton()
    serving = contextlib.ExitStack()
    if not process_mode.in_worker and not process_mode.is_capturing:
        from nbxtune.serving.server import Server

        serving.callback(Server(on_miss).close)
    return serving


def install() -> bool:
    """Makes `@triton.autotune` skip configs that do not build, are very slow, or do not fit in memory.

    Returns False if Triton is missing, or is a version whose autotuner cannot be wrapped.
    """
    try:
        _import_triton()
        from nbxtune.serving.server import install_rules
    except ImportError:
        return False
    return install_rules(permanently=True)


def _import_triton() -> None:
    """Under `run` or `capture` this starts the hook, which must not find the server half imported."""
    importlib.import_module("triton")
