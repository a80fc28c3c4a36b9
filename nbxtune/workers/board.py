"""Memory shared with a worker: what it is doing, by when that must end, and the answers that it has not sent.

It can be read while the worker hangs and after it has died, and writing it costs no system call.
"""

from __future__ import annotations

import enum
import math
import mmap
import os
import struct
import time
from typing import NamedTuple

_LAYOUT = struct.Struct("qqdd")
# How many batches have left, and the size of the one that has not.
_TRAY_LABEL = struct.Struct("qq")
_TRAY_START = _LAYOUT.size + _TRAY_LABEL.size
_BYTES = 2**16


class Stage(enum.IntEnum):
    IDLE = 0
    SETUP = 1
    """Importing, making inputs or asking the oracle: no config is to blame."""
    COMPILE = 2
    LAUNCH = 3
    BUDGETED_LAUNCH = 4


class Note(NamedTuple):
    stage: int
    position: int
    began: float
    deadline: float


class Board:
    def __init__(self, handle: int) -> None:
        self._memory = mmap.mmap(handle, _BYTES)
        self._batches_sent = 0

    @staticmethod
    def new_handle() -> int:
        handle = os.memfd_create("nbxtune-board")
        os.ftruncate(handle, _BYTES)
        return handle

    def post(self, stage: Stage, limit_s: float = math.inf, position: int = 0) -> None:
        now = time.monotonic()
        self._memory[: _LAYOUT.size] = _LAYOUT.pack(stage, position, now, now + limit_s)

    def read(self) -> Note:
        while True:
            # Two equal readings cannot be half of one note and half of the next.
            first = self._memory[: _LAYOUT.size]
            if first == self._memory[: _LAYOUT.size]:
                return Note(*_LAYOUT.unpack(first))

    def add_to_tray(self, offset: int, answer: bytes) -> bool:
        """False if there is no room."""
        size = offset + len(answer)
        if _TRAY_START + size > _BYTES:
            return False
        self._memory[_TRAY_START + offset : _TRAY_START + size] = answer
        self._label_tray(size)
        return True

    def clear_tray(self, batches_sent: int) -> None:
        self._batches_sent = batches_sent
        self._label_tray(0)

    def read_tray(self, batches_received: int) -> bytes | None:
        """None if the worker's count is another, and so the tray does not hold what comes next."""
        batches_sent, size = _TRAY_LABEL.unpack_from(self._memory, _LAYOUT.size)
        return self._memory[_TRAY_START : _TRAY_START + size] if batches_sent == batches_received else None

    def _label_tray(self, size: int) -> None:
        self._memory[_LAYOUT.size : _TRAY_START] = _TRAY_LABEL.pack(self._batches_sent, size)
