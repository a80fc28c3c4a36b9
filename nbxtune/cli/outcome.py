"""How a command ends: its JSON document, its error message and its exit code."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

import typer

from nbxtune.core.errors import NbxtuneError, UsageError
from nbxtune.report.screen import Screen


def for_people(as_json: bool) -> TextIO:
    return sys.stderr if as_json else sys.stdout


def finish(exit_code: int, document: dict[str, Any] | None) -> NoReturn:
    try:
        if document is not None:
            print(json.dumps(document))
        sys.stdout.flush()
    except BrokenPipeError:
        # Otherwise Python tries again as it exits, and complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    raise typer.Exit(exit_code)


@contextlib.contextmanager
def reporting_errors(as_json: bool) -> Iterator[None]:
    # A job scheduler's polite kill is treated as Ctrl-C is.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (NbxtuneError, OSError, KeyboardInterrupt) as error:
        code = 130 if isinstance(error, KeyboardInterrupt) else 2 if isinstance(error, UsageError) else 3
        message = str(error) or "interrupted"
        Screen(sys.stderr).line(f"error: {message}", "red")
        finish(code, {"exit_code": code, "error": message} if as_json else None)
