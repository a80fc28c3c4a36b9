"""Compiles a program's own configs on the idle cores, while `tune` runs that program.

One process imports each kernel's module, and its forks compile into Triton's cache, where the sweep finds
the binaries. Nothing is reported from here: the sweep meets any failure again.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nbxtune.executor.fork_server import die_with_parent
from nbxtune.model.trials import EarlyCompiles, Target

_POLL_S = 0.1
_NICENESS = 19
_FORKING = multiprocessing.get_context("fork")
_BOOT = (
    f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as m; m.main(*sys.argv[2:])"
)


@contextlib.contextmanager
def compiling(jobs: int) -> Iterator[dict[str, str]]:
    """Starts the compiling process. Yields the environment that makes a program send it its configs."""
    if not jobs:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="nbxtune-", ignore_cleanup_errors=True) as folder:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, json.dumps(sys.path), folder, str(jobs)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # What an assembler leaves behind when it is ended goes with the folder.
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TMPDIR": folder},
            start_new_session=True,
        )
        try:
            yield {EarlyCompiles.VARIABLE: folder}
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main(folder: str, jobs: str) -> None:
    die_with_parent()
    os.nice(_NICENESS)
    sys.dont_write_bytecode = True
    importlib.import_module("nbxtune.devices.offline")
    from nbxtune.triton_adapter import startup

    for thread in startup.start_setup_threads(""):
        thread.join()
    waiting: list[_Work] = []
    while os.path.isdir(folder):
        for file in sorted(Path(folder).glob(f"*{EarlyCompiles.SUFFIX}")):
            waiting += _prepared(pickle.loads(file.read_bytes()))
            file.unlink()
        # The first of each family goes first, since the others may then take its binary.
        waiting.sort(key=lambda each: each.place_in_family)
        # A fork for each binary, so that one which takes a minute holds up no other.
        while waiting and len(multiprocessing.active_children()) < int(jobs):
            _, recipe, request = waiting.pop(0)
            _FORKING.Process(target=_compile, args=(recipe, request.target, request.card_name)).start()
        multiprocessing.connection.wait(
            [each.sentinel for each in multiprocessing.active_children()], _POLL_S
        )


class _Work(NamedTuple):
    place_in_family: int
    recipe: bytes
    request: EarlyCompiles


def _prepared(request: EarlyCompiles) -> list[_Work]:
    """Imports the kernel's module, and does what each fork would otherwise repeat."""
    from nbxtune.devices import offline
    from nbxtune.triton_adapter import binaries

    work, of_family = [], Counter[str]()
    with contextlib.suppress(Exception), offline.without_cards(request.target, request.card_name):
        importlib.import_module(request.module)
        binaries.prepare_compiler(request.target)
        for family, recipe in request.recipes:
            binaries.unpack(recipe)
            of_family[family] += 1
            work.append(_Work(of_family[family], recipe, request))
    return work


def _compile(recipe: bytes, target: Target, card_name: str) -> None:
    from nbxtune.devices import offline
    from nbxtune.triton_adapter import binaries

    die_with_parent()
    # The collector would write to the pages that all the forks share.
    gc.freeze()
    with contextlib.suppress(Exception), offline.without_cards(target, card_name):
        binaries.compile_recipe(recipe, target)
