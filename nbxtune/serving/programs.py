"""Runs a user's command so that each of its Python processes is served or captured."""

from __future__ import annotations

import json
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbxtune.core.errors import UsageError
from nbxtune.core.text import count
from nbxtune.core.verdicts import Tag
from nbxtune.serving.notices import say
from nbxtune.serving.tally import HITS, MISSES, read_counters

UNSEEN = "Launches are seen only in Python 3.11 or later, started without -I, -E or -S"

_BOOT = Path(__file__).parent / "boot"
_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def run_served(command: Sequence[str], store: Path, on_miss: str, *, store_is_named: bool) -> int:
    """Returns the program's exit code."""
    with tempfile.TemporaryDirectory(prefix="nbxtune-run-", ignore_cleanup_errors=True) as folder:
        orders = {"on_miss": on_miss, "folder": folder, "store": str(store)}
        code = run(command, orders, {"NBXTUNE_STORE": str(store)} if store_is_named else {})
        counted = read_counters(Path(folder)).values()
    hits, misses = (sum(counts[slot] for counts in counted if counts) for slot in (HITS, MISSES))
    remark = "" if hits or misses else f". {UNSEEN}."
    say(Tag.SUMMARY, f"{count(hits, 'hit')}, {count(misses, 'miss', 'misses')}; store {store}{remark}")
    return code


def run(command: Sequence[str], orders: dict[str, Any], variables: dict[str, str] | None = None) -> int:
    """Returns its exit code, which is negative if a signal ended it."""
    if not command:
        raise UsageError("Name the program after `--`, as in: -- python app.py")
    environment = {
        **os.environ,
        **(variables or {}),
        "NBXTUNE_ORDERS": json.dumps(orders),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOT), os.environ.get("PYTHONPATH")])),
    }
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        child = _spawn(command, environment, before)
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            received = signal.sigwaitinfo(awaited)
            # What a terminal sends has reached the program already.
            if received.si_signo in _PASSED_ON and received.si_code <= 0:
                os.kill(child, received.si_signo)
        while signal.sigtimedwait(awaited, 0):
            pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return os.waitstatus_to_exitcode(ended[1])


def _spawn(command: Sequence[str], environment: dict[str, str], mask: set[Any]) -> int:
    try:
        # Python ignores these two, and a child would inherit that.
        usual = (signal.SIGPIPE, signal.SIGXFSZ)
        return os.posix_spawnp(command[0], list(command), environment, setsigmask=mask, setsigdef=usual)
    except (OSError, ValueError) as error:
        way_out = "Put `python` before it" if command[0].endswith(".py") else "Check its name and PATH"
        raise UsageError(
            f"Cannot run {command[0]!r}: {getattr(error, 'strerror', error)}. {way_out}."
        ) from None
