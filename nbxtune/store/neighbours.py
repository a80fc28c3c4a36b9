"""Which of a folder's keys a new one may overlap, at a cost that does not grow with the folder."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from nbxtune.core.keys import Bucket, Key


class Neighbours:
    """Used under the folder's lock. A file's name fixes its key, so each is added once."""

    def __init__(self, folder: Path) -> None:
        self.names: set[str] = set()
        self._folder = folder
        self._seal: int | None = None
        self._by_exact_parts: dict[tuple[str, ...], dict[tuple[object, ...], dict[str, Key]]] = {}

    def add(self, name: str, key: Key) -> None:
        self.names.add(name)
        exact = _exact_parts(key)
        self._by_exact_parts.setdefault(tuple(exact), {}).setdefault(tuple(exact.values()), {})[name] = key

    def overlapping(self, key: Key) -> Iterator[str]:
        exact = _exact_parts(key)
        for names, groups in self._by_exact_parts.items():
            alike = [groups.get(tuple(exact.values()), {})] if names == tuple(exact) else groups.values()
            yield from (name for group in alike for name, other in group.items() if other.overlaps(key))

    @property
    def is_sealed(self) -> bool:
        """Whether nobody has added a file since `seal`."""
        return self._folder.stat().st_mtime_ns == self._seal

    def seal(self) -> None:
        """The folder's own time will not do, since two writes can fall within one tick of its clock.

        Where this cannot be set to the nanosecond, the folder is never found sealed, and is listed each time.
        """
        self._seal = time.time_ns() | 1
        with contextlib.suppress(OSError):
            os.utime(self._folder, ns=(self._seal, self._seal))


def _exact_parts(key: Key) -> dict[str, object]:
    return {name: part for name, part in sorted(key.parts) if not isinstance(part, Bucket)}
