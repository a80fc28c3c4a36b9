"""Code as a campaign names it. Nothing is imported here: only workers run users' code."""

from __future__ import annotations

import os
from pathlib import Path

from nbxtune.campaign.document import suggest_file
from nbxtune.core.plan import CodeRef, Source


def read_code_ref(written: str, source: Source) -> CodeRef:
    # The last colon, since a Windows path has one of its own.
    where, _, name = (part.strip() for part in written.rpartition(":"))
    if where.endswith(".py") and _is_dotted(name):
        return CodeRef(_existing_file(where, source), name, source)
    if not (_is_dotted(where) and _is_dotted(name)):
        module, _, last = written.rpartition(".")
        guess = f"Did you mean '{module}:{last}'? " if module and last != "py" and _is_dotted(written) else ""
        source.fail(f"{written!r} does not name code. {guess}Write file.py:name or package.module:name.")
    return CodeRef(where, name, source)


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _existing_file(written: str, source: Source) -> Path:
    home = source.file.resolve().parent
    file = home / os.path.expanduser(written.replace("\\", "/"))
    if not os.path.isfile(file):
        source.fail(f"there is no file {written!r}, starting from {home}. {suggest_file(file, '.py')}")
    return file.resolve()
