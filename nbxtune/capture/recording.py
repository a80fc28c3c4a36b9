"""One captured launch, as plain JSON: enough to make it again without the program."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbxtune.model.json_data import from_data, to_data
from nbxtune.model.keys import Config, digest
from nbxtune.model.signature import Caller
from nbxtune.store.files import write_atomically

FORMAT = 1
_LARGEST_BYTES = 4_000_000


class NotCapturableError(Exception):
    """A launch that cannot be recorded. The message is the reason, and follows "Not captured: KERNEL:"."""


@dataclass(frozen=True)
class RecordedStorage:
    """The memory under one or more tensors. One of the last three fields says what it holds."""

    dtype: str
    """torch's name for it, such as "float16"."""
    elements: int
    file: str = ""
    """The name of a file with its bytes, compressed with zlib."""
    pattern: str = ""
    """Bytes in hexadecimal, which repeat."""
    spread: tuple[float, ...] = ()
    """Mean, standard deviation, least and greatest."""


@dataclass(frozen=True)
class RecordedGrid:
    """What a launch grid's function returned for each config. The function itself cannot be saved."""

    reads: tuple[str, ...]
    """The kernel's parameters that it depends on."""
    answers: dict[str, list[int]]
    """The grid for each set of values of `reads`, which is spelt as a JSON list."""


@dataclass(frozen=True)
class RecordedLaunch:
    caller: Caller
    arguments: dict[str, Any]
    positional: int
    """How many of the arguments were passed by position. A kernel's pruning can depend on that."""
    storages: dict[str, RecordedStorage]
    grid: RecordedGrid
    config: Config = field(default_factory=dict)
    """What the program's autotuner launched it with."""

    @property
    def outline(self) -> str:
        """A digest of all but what its tensors hold, which differs between two runs of most programs."""
        storages = {name: RecordedStorage(each.dtype, each.elements) for name, each in self.storages.items()}
        return digest(to_data(replace(self, storages=storages)))

    def write(self, folder: Path) -> str:
        """Writes it under a name that is a digest of its content, and returns that name."""
        return write_data(folder, to_data(self))

    @staticmethod
    def read(folder: Path, name: str) -> RecordedLaunch:
        """Raises OSError if it is missing, and ValueError if it is damaged."""
        with open(folder / f"{checked_name(name)}.json", "rb") as file:
            content = file.read(_LARGEST_BYTES)
        data = json.loads(content)
        if not isinstance(data, dict) or not isinstance(data.get("format"), int):
            raise ValueError("it has no format number")
        if data["format"] > FORMAT:
            raise ValueError(f"it is of format {data['format']}, which needs a newer nbxtune")
        return from_data(RecordedLaunch, data)


def write_data(folder: Path, data: dict[str, Any]) -> str:
    """Writes NAME.json, where NAME is a digest of the content, and returns NAME."""
    data = {"format": FORMAT, **data}
    name = digest(data)[:10]
    if not (file := folder / f"{name}.json").exists():
        write_atomically(file, f"{json.dumps(data)}\n".encode())
    return name


def checked_name(name: str) -> str:
    """Refuses a name that could lead out of the recordings' folder."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"{name!r} is not the name of a file in its folder")
    return name
