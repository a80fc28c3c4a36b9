"""Counters that outlive a process, however it ends, and that cost it no system call."""

from __future__ import annotations

import mmap
import os
import tempfile
from pathlib import Path

HITS, MISSES = 0, 1
_COUNTER_BYTES = 8


def new_counters(folder: Path, number: int) -> tuple[Path, memoryview]:
    handle, path = tempfile.mkstemp(".counts", dir=folder)
    try:
        os.ftruncate(handle, number * _COUNTER_BYTES)
        return Path(path), memoryview(mmap.mmap(handle, 0)).cast("q")
    finally:
        os.close(handle)


def read_counters(folder: Path) -> dict[Path, list[int]]:
    return {
        file: memoryview(file.read_bytes()).cast("q").tolist() for file in sorted(folder.glob("*.counts"))
    }
