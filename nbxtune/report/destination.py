"""Where a report or an export goes, and in which format."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from nbxtune.core.errors import UsageError, did_you_mean


def choose_format(asked: str | None, out: Path | None, suffixes: Mapping[str, tuple[str, ...]]) -> str:
    """`suffixes` has each format's, the usual format first. A suffix also does for its format's name."""
    if asked is None and out is None:
        return next(iter(suffixes))
    word = (asked if asked is not None else out.suffix if out else "").lower().lstrip(".")
    if found := next((name for name, endings in suffixes.items() if word in (name, *endings)), None):
        return found
    if asked is None:
        raise UsageError(f"Cannot tell the format from the name {out}. Add --format {'|'.join(suffixes)}.")
    raise UsageError(f"Unknown format {asked!r}. {did_you_mean(asked, suffixes)}")


def deliver(text: str, out: Path | None) -> None:
    """To a file, or else to standard output. Always in UTF-8, as the formats declare."""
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
            _replace(out.resolve(), content)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}. Name another place with --out.") from None


def _replace(file: Path, content: bytes) -> None:
    """A full disk must not cost the file that was there."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".draft-{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
