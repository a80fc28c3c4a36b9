"""`lookup`: a stored winner by its kernel's name and sizes."""

from __future__ import annotations

import operator
import time
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from nbxtune.core import tuning
from nbxtune.core.dtypes import dtype_name
from nbxtune.core.errors import KeyNotCertified
from nbxtune.core.verdicts import Tag
from nbxtune.devices import discovery
from nbxtune.serving.notices import explained
from nbxtune.store import settings
from nbxtune.store.entry import Entry
from nbxtune.store.index import KernelIndex
from nbxtune.store.store import Store

_NO_DEFAULT: Any = object()
_REMEMBERED_ANSWERS = 65_536
_RECHECK_S = 1.0


class _Shelf:
    """A kernel's index with the answers given from it, read again when its folder changes."""

    def __init__(self, root: Path, device: str, kernel: str) -> None:
        self._place = (device, discovery.triton_version(), kernel)
        self._store = Store(root)
        self._folder = self._store.folder(*self._place)
        self._stamp = self._read_stamp()
        self._checked_at = time.monotonic()
        self.index = KernelIndex(self._store, *self._place)
        self.answers: dict[Hashable, Entry | None] = {}

    def is_outdated(self, *, look_now: bool) -> bool:
        now = time.monotonic()
        if not look_now and now - self._checked_at < _RECHECK_S:
            return self._stamp[0] != Store.writes
        self._checked_at = now
        return self._read_stamp() != self._stamp

    def _read_stamp(self) -> tuple[int, int]:
        try:
            return Store.writes, self._folder.stat().st_mtime_ns
        except OSError:
            return Store.writes, 0


_shelves: dict[tuple[Path, str, str], _Shelf] = {}
last_answers: dict[str, Entry | None] = {}
"""By kernel, so that `serve` can tell a launch whose host code has fetched its own winner."""


def lookup(
    kernel: str, /, *, dtype: object = None, device: object = None, default: Any = _NO_DEFAULT, **shape: Any
) -> Any:
    """The stored winner of `campaign/kernel` at these sizes, as a dict.

    A miss raises `KeyNotCertified`, unless `default` is given. `device` is a card's name, its index or a
    torch device; without it, the current one is meant.
    """
    has_default = default is not _NO_DEFAULT
    if has_default and tuning.in_worker:
        return default
    place = (settings.directory(), discovery.device_name(device), kernel)
    question = (dtype, *shape.items())
    shelf = _shelves.get(place)
    entry = shelf.answers.get(question) if shelf else None
    # A caller with no default is about to fail on a miss, so it is worth a look at the disk.
    if shelf is None or shelf.is_outdated(look_now=not (has_default or entry)):
        shelf, entry = _Shelf(*place), None
        _shelves[place] = shelf
    if entry is None and question not in shelf.answers:
        if len(shelf.answers) >= _REMEMBERED_ANSWERS:
            shelf.answers.clear()
        entry = shelf.answers[question] = shelf.index.find(_spell(dtype), _plain(shape))
    last_answers[kernel] = entry
    if entry:
        return entry.config.copy()
    if has_default:
        return default
    miss = f"{Tag.MISS.label} {shelf.index.explain_miss(_spell(dtype), _plain(shape))}"
    raise KeyNotCertified(explained(miss, kernel, {"dtype": _spell(dtype), **shape}, place[1]))


def _spell(dtype: object) -> str | None:
    return None if dtype is None else dtype_name(dtype) or str(dtype)


def _plain(shape: dict[str, Any]) -> dict[str, object]:
    """numpy's integers are sizes too."""
    return {
        name: operator.index(value) if hasattr(value, "__index__") and not isinstance(value, int) else value
        for name, value in shape.items()
    }
