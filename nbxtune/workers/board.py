"""A few bytes shared with a worker, on which it notes what it is doing and by when that must end.

They can be read while the worker hangs and after it has died, and writing them costs no system call.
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
        self._memory = mmap.mmap(handle, _LAYOUT.size)

    @staticmethod
    def new_handle() -> int:
        handle = os.memfd_create("nbxtune-board")
        os.ftruncate(handle, _LAYOUT.size)
        return handle

    def post(self, stage: Stage, limit_s: float = math.inf, position: int = 0) -> None:
        now = time.monotonic()
        self._memory[:] = _LAYOUT.pack(stage, position, now, now + limit_s)

    def read(self) -> Note:
        while True:
            # Two equal readings cannot be half of one note and half of the next.
            first = self._memory[:]
            if first == self._memory[:]:
                return Note(*_LAYOUT.unpack(first))
