"""Shared memory in which a worker notes what it is doing, and by when that must end.

The main process can read it while the worker hangs and after it has died. Writing it takes no system call.
"""

from __future__ import annotations

import math
import mmap
import os
import pickle
import time
from typing import Any, NamedTuple

_BYTES = 1024


class Beat(NamedTuple):
    note: Any
    began: float
    deadline: float


class Heartbeat:
    def __init__(self, handle: int = -1) -> None:
        """`handle` is from `new_handle`. Without one, the memory is private to this process."""
        self._memory = mmap.mmap(handle, _BYTES)

    @staticmethod
    def new_handle() -> int:
        handle = os.memfd_create("nbxtune-heartbeat")
        os.ftruncate(handle, _BYTES)
        return handle

    def post(self, note: object, limit_s: float = math.inf) -> None:
        """The worker is ended unless it posts again, or returns, within `limit_s`."""
        now = time.monotonic()
        data = pickle.dumps((note, now, now + limit_s))
        self._memory[: len(data)] = data

    def read(self) -> Beat:
        # Two equal readings cannot be half of one post and half of the next.
        while (data := self._memory[:]) != self._memory[:]:
            pass
        return Beat(*pickle.loads(data))
