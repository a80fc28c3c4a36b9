"""A worker's answers travel in batches, since waking the driver costs more than most answers do.

Until a batch leaves, it also lies on the board. So no answer dies with its worker, and the driver can still
tell which trial the worker was at.
"""

from __future__ import annotations

import io
import os
import pickle
import select
import time
from multiprocessing.connection import Connection
from typing import Any

from nbxtune.workers.board import Board

_GATHERING_S = 0.05
_AWAKE_S = 0.005


class BatchingConnection(Connection):
    """The worker's end. What has gathered is sent before it waits for the next request."""

    def __init__(self, handle: int, board: Board) -> None:
        super().__init__(handle)
        self._board = board
        self._batches_sent = 0
        self._begin()

    def send(self, obj: Any) -> None:
        start = self._batch.tell()
        try:
            self._pickler.dump(obj)
        except BaseException:
            # The pickler now remembers things that were never written.
            self._batch.truncate(start)
            self.flush()
            raise
        self._batch.seek(start)
        if time.monotonic() > self._leaves_at or not self._board.add_to_tray(start, self._batch.read()):
            self.flush()

    def recv(self) -> Any:
        self.flush()
        request = super().recv()
        self._leaves_at = time.monotonic() + _GATHERING_S
        return request

    def stay_awake(self) -> None:
        """Until the next request comes, if it comes soon: a core that has slept is slow to start again."""
        self.flush()
        poller = select.poll()
        poller.register(self, select.POLLIN)
        until = time.monotonic() + _AWAKE_S
        while not poller.poll(0) and time.monotonic() < until:
            os.sched_yield()

    def flush(self) -> None:
        if batch := self._batch.getvalue():
            self.send_bytes(batch)
            self._batches_sent += 1
            self._board.clear_tray(self._batches_sent)
        self._begin()

    def _begin(self) -> None:
        self._batch = io.BytesIO()
        # One for the whole batch, so that each class is named once.
        self._pickler = pickle.Pickler(self._batch)
        self._leaves_at = time.monotonic() + _GATHERING_S


def unpack(batch: bytes) -> list[Any]:
    stream = io.BytesIO(batch)
    unpickler = pickle.Unpickler(stream)
    answers = []
    while stream.tell() < len(batch):
        answers.append(unpickler.load())
    return answers
