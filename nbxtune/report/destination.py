"""Chooses the format of a report or an export, and writes it to a file or to standard output."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path

from nbxtune.model.errors import UsageError, did_you_mean
from nbxtune.store.files import write_atomically


def choose_format(asked: str | None, out: Path | None, suffixes: Mapping[str, tuple[str, ...]]) -> str:
    """Picks a format by `--format`, or else by the suffix of `--out`, or else the first one.

    `suffixes` maps each format's name to the other words that choose it.
    """
    if asked is None and out is None:
        return next(iter(suffixes))
    word = (asked if asked is not None else out.suffix if out else "").lower().lstrip(".")
    if found := next((name for name, endings in suffixes.items() if word in (name, *endings)), None):
        return found
    if asked is None:
        raise UsageError(f"Cannot tell the format from the name {out}. Add --format {'|'.join(suffixes)}.")
    raise UsageError(f"Unknown format {asked!r}. {did_you_mean(asked, suffixes)}")


def deliver(text: str, out: Path | None) -> None:
    """Writes UTF-8 to a file, or to standard output if `out` is None. A failure leaves the old file whole."""
    content = text.encode("utf-8", "backslashreplace")
    if out is None:
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.buffer.write(content)
        return
    try:
        if out.exists() and not out.is_file():
            # A pipe or a terminal cannot be replaced, and a folder is an error.
            out.write_bytes(content)
        else:
            out.resolve().parent.mkdir(parents=True, exist_ok=True)
            write_atomically(out.resolve(), content)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}. Name another place with --out.") from None
