"""`nbxtune run`: serves the stored winners to a program, and counts its hits and misses."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nbxtune.model.errors import NbxtuneError, UsageError
from nbxtune.model.text import count
from nbxtune.model.verdicts import Tag
from nbxtune.serving import counters, programs
from nbxtune.serving.notices import say


def run_served(command: Sequence[str], store: Path, on_miss: str, *, store_is_named: bool) -> int:
    """Returns the program's exit code. With `on_miss="error"`, raises if it passed without being checked.

    A store that the user named outranks the program's own `set_store`.
    """
    options = {"store": str(store), "on_miss": on_miss}
    variables = {"NBXTUNE_STORE": str(store)} if store_is_named else {}
    counts, remark = None, ""
    with contextlib.ExitStack() as stack:
        try:
            folder = _make_folder(stack)
        except OSError as error:
            folder, remark = None, _cannot_count(error)
            if on_miss == "error":
                raise NbxtuneError(f"--strict has to count launches, but {remark}.") from None
        ran = programs.run(command, "nbxtune.serving.inside", folder, options, variables)
        try:
            counts = counters.total_launch_counts(folder) if folder else None
        except OSError as error:
            remark = _cannot_count(error)

    if counts == (0, 0) or ran.hook_failed:
        remark = ran.why_no_launches()
    tally = f"{count(counts[0], 'hit')}, {count(counts[1], 'miss', 'misses')}" if counts else "no counts"
    is_unchecked = bool(remark) and on_miss == "error" and ran.exit.code == 0
    say(Tag.SUMMARY, f"{tally}; store {store}" + (f"; {remark}." if remark and not is_unchecked else ""))
    if is_unchecked:
        raise UsageError(f"--strict fails, since it could not check the launches: {remark}.")
    return ran.exit.code


def _make_folder(stack: contextlib.ExitStack) -> Path:
    scratch = tempfile.TemporaryDirectory(prefix="nbxtune-run-", ignore_cleanup_errors=True)
    folder = Path(stack.enter_context(scratch)).absolute()
    programs.prepare(folder)
    counters.create_launch_counts(folder)
    return folder


def _cannot_count(error: OSError) -> str:
    return f"the temporary folder cannot keep the counts ({error.strerror}). Set TMPDIR to another"
