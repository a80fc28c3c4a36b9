"""Writes entries, the journal and the console's lines on a thread of its own, while the devices go on."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from nbxtune.runner.jobs import Steps

# If the disk cannot keep up, the lanes wait: a kill loses all that is in this line.
_MOST_WAITING = 32


class Clerk:
    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._line: queue.Queue[Steps[None] | None] = queue.Queue(_MOST_WAITING)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def take_over(self, steps: Steps[None]) -> None:
        self._line.put(steps)

    def close(self) -> None:
        """Finishes what it was given, even in a run that has been halted."""
        self._line.put(None)
        self._thread.join()

    def _work(self) -> None:
        try:
            for steps in iter(self._line.get, None):
                next(steps, None)
        except BaseException as error:
            self._on_error(error)
            # The rest would fail in the same way, but no lane may be left waiting for room.
            while self._line.get() is not None:
                pass
