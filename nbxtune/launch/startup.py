"""Triton's one-off costs, paid once before the workers are forked and while torch is still importing."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable

import triton
from triton.runtime.cache import triton_key


def start_paying(backend_name: str) -> list[threading.Thread]:
    """Neither opens a card, so it stays safe to fork once the threads are joined."""

    def build_driver_module() -> None:
        driver_module = inspect.getmodule(triton.backends.backends[backend_name].driver)
        for name, utilities in list(vars(driver_module).items()):
            if name.endswith("Utils"):
                utilities()

    threads = [threading.Thread(target=_quietly, args=(job,)) for job in (triton_key, build_driver_module)]
    for thread in threads:
        thread.start()
    return threads


def _quietly(job: Callable[[], object]) -> None:
    # A worker meets the same failure later, where it can be reported.
    with contextlib.suppress(Exception):
        job()
