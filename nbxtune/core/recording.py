"""One captured launch, as plain JSON: enough to make it again without the program."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbxtune.core.forms import Caller
from nbxtune.core.keys import Config, digest
from nbxtune.core.records import from_data, to_data

FORMAT = 1
NAME_IN_SHAPE = "recording"
_LARGEST_BYTES = 4_000_000


class NotCapturableError(Exception):
    """Its text completes "Not captured: ..."."""


@dataclass(frozen=True)
class RecordedStorage:
    """The memory under one or more tensors. One of the last three fields says what it holds."""

    dtype: str
    """As torch names it."""
    elements: int
    file: str = ""
    """Holds its bytes, compressed with zlib."""
    pattern: str = ""
    """Bytes in hexadecimal, which repeat."""
    spread: tuple[float, ...] = ()
    """Mean, standard deviation, least and greatest."""


@dataclass(frozen=True)
class RecordedGrid:
    """A launch grid's function cannot be saved, so its answers are."""

    reads: tuple[str, ...]
    answers: dict[str, list[int]]
    """By the values of the names that it reads, as a JSON list."""


@dataclass(frozen=True)
class RecordedLaunch:
    caller: Caller
    arguments: dict[str, Any]
    positional: int
    """How many of the arguments were passed by position. A kernel's pruning can tell."""
    storages: dict[str, RecordedStorage]
    grid: RecordedGrid
    config: Config = field(default_factory=dict)
    """What the program's autotuner launched it with."""

    def write(self, folder: Path) -> str:
        """Returns its name, which changes with its content."""
        data = {"format": FORMAT, **to_data(self)}
        name = digest(data)[:10]
        (folder / f"{name}.json").write_text(json.dumps(data) + "\n", encoding="utf-8")
        return name

    @staticmethod
    def read(folder: Path, name: str) -> RecordedLaunch:
        """Raises OSError or ValueError."""
        with open(folder / f"{checked_name(name)}.json", "rb") as file:
            content = file.read(_LARGEST_BYTES)
        data = json.loads(content)
        if not isinstance(data, dict) or not isinstance(data.get("format"), int):
            raise ValueError("it has no format number")
        if data["format"] > FORMAT:
            raise ValueError(f"it is of format {data['format']}, which needs a newer nbxtune")
        return from_data(RecordedLaunch, data)


def checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"{name!r} is not the name of a file in its folder")
    return name
