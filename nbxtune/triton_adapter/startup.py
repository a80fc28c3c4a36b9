"""Does Triton's slow one-time setup before the workers are forked, while torch is still being imported."""

from __future__ import annotations

import contextlib
import pkgutil
import threading


def start_setup_threads(backend_name: str) -> list[threading.Thread]:
    """Starts the setup in threads. None of it opens a card, so it is safe to fork once they are joined."""
    jobs = ["triton.runtime.cache:triton_key"]
    # Loading NVIDIA's driver module calls nothing. Loading AMD's initialises HIP, which a fork breaks.
    if backend_name == "nvidia":
        jobs.append("triton.backends.nvidia.driver:CudaUtils")
    threads = [threading.Thread(target=_call_ignoring_errors, args=(job,)) for job in jobs]
    for thread in threads:
        thread.start()
    return threads


def _call_ignoring_errors(name: str) -> None:
    # This only saves time. A worker meets the same failure later, where it can be reported.
    with contextlib.suppress(Exception):
        pkgutil.resolve_name(name)()
