"""Starts workers, talks to them, and ends those that pass their deadlines."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbxtune.core.errors import NbxtuneError
from nbxtune.devices.discovery import DeviceChoice
from nbxtune.workers import batches
from nbxtune.workers.board import Board, Note, Stage
from nbxtune.workers.machine import Role
from nbxtune.workers.packing import RequestPacker

_POLL_MS = 50
_PATIENCE_S = 10.0
# A worker's own pages, and an assembler at work on a large tile.
_BYTES_PER_WORKER = 600 * 2**20
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from nbxtune.workers.zygote import main; main(int(sys.argv[2]), sys.argv[3])"
)


class Halted(BaseException):
    """The run is ending. Not an Exception, so that nothing on the way up takes it for a failure."""


class NoWorkersError(NbxtuneError):
    """Nothing can run on this card or this machine."""


class WorkerLostError(Exception):
    def __init__(self, how: str, note: Note, took_s: float, overran: bool) -> None:
        # All of them, so that it can be pickled on a cluster's node.
        super().__init__(how, note, took_s, overran)
        self.stage, self.position = Stage(note.stage), note.position
        self.took_s, self.overran = took_s, overran

    def __str__(self) -> str:
        return str(self.args[0])


class Nursery:
    """Make it first: its process needs seconds for imports, during which the campaign can be read."""

    name = ""

    def __init__(self, choice: DeviceChoice) -> None:
        self.choice = choice
        self.halt = threading.Event()
        self.log: Path | None = None
        """Where the workers' own output goes."""
        self._lock = threading.Lock()
        self._has_answered = False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        environment = {
            **os.environ,
            "TRITON_INTERPRET": "1" if choice.kind == "interpreter" else "0",
            "PYTHONUNBUFFERED": "1",
            # A thread pool does not survive a fork, and every core has a process of its own anyway.
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _BOOT,
                    json.dumps(sys.path),
                    str(theirs.fileno()),
                    choice.backend,
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._complaints,
                stderr=self._complaints,
                env=environment,
                # Ctrl-C is for the main process alone, which then ends the rest in order.
                start_new_session=True,
            )

    def await_start(self) -> int:
        # Not at the top, where psutil's import would hold up the start of this nursery's process.
        from nbxtune.devices import host

        memory = host.available_bytes()
        return max(1, min(host.usable_cores(), 2**16 if memory is None else memory // _BYTES_PER_WORKER))

    def spawn(self, role: Role, argument: object) -> Worker:
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as stack:
            stack.enter_context(ours)
            stack.enter_context(theirs)
            board = Board.new_handle()
            stack.callback(os.close, board)
            log = stack.enter_context(open(self.log or os.devnull, "ab"))
            pid = self._ask(role, argument, [theirs.fileno(), board, log.fileno()])
            return Worker(self, pid, Connection(ours.detach()), Board(board))

    def end(self, pid: int) -> int | None:
        code: int | None = self._ask("end", pid, [])
        return code

    def close(self) -> None:
        self.halt.set()
        with self._lock:
            self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            # While it is still importing it has no workers, and need not be waited for.
            self._process.wait(_PATIENCE_S if self._has_answered else 0)
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._complaints.close()

    def _ask(self, verb: str, argument: object, handles: list[int]) -> Any:
        with self._lock:
            if self.halt.is_set():
                raise Halted
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._socket, [pickle.dumps((verb, argument))], handles)
                while not _await_readable(self._socket.fileno(), self.halt):
                    pass
                if reply := self._socket.recv(1024):
                    self._has_answered = True
                    return pickle.loads(reply)
            self._complaints.seek(0)
            last_words = self._complaints.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise NoWorkersError(
                f"The process that starts the workers has died: {last_words or 'it was killed'}. "
                'Check that `python -c "import torch, triton"` works.'
            )


class Worker:
    def __init__(self, nursery: Nursery, pid: int, connection: Connection, board: Board) -> None:
        self._nursery, self._pid, self._connection, self._board = nursery, pid, connection, board
        self._packer = RequestPacker()
        self._answers: deque[Any] = deque()
        self._batches_received = 0
        self._lost: WorkerLostError | None = None

    def send(self, message: object) -> None:
        # A worker that has died is found out by the next `receive`.
        with contextlib.suppress(OSError):
            self._connection.send_bytes(self._packer.pack(message))

    def receive(self, give_up_at: float = float("inf")) -> Any:
        """Raises WorkerLostError once the worker is gone, by its own doing or for passing a deadline."""
        while not self._answers:
            if self._lost:
                raise self._lost
            if _await_readable(self._connection.fileno(), self._nursery.halt):
                self._read()
            else:
                self._end_if_overdue(give_up_at)
        return self._answers.popleft()

    def end(self) -> int | None:
        if self._connection.closed:
            return None
        try:
            return self._nursery.end(self._pid)
        finally:
            self._connection.close()

    def _read(self) -> None:
        try:
            batch = self._connection.recv_bytes()
            self._batches_received += 1
        except (EOFError, OSError):
            note, batch = self._board.read(), self._board.read_tray(self._batches_received) or b""
            how = _cause_of_death(self.end())
            self._lost = WorkerLostError(how, note, time.monotonic() - note.began, overran=False)
        self._answers += batches.unpack(batch)

    def _end_if_overdue(self, give_up_at: float) -> None:
        note = self._board.read()
        if time.monotonic() <= (give_up_at if note.stage == Stage.IDLE else min(give_up_at, note.deadline)):
            return
        unsent = self._board.read_tray(self._batches_received)
        # Unless it has moved on in this very moment.
        if unsent is not None and self._board.read() == note:
            self._lost = WorkerLostError("it was ended", note, time.monotonic() - note.began, overran=True)
            self.end()
            self._answers += batches.unpack(unsent)


def _await_readable(handle: int, halt: threading.Event) -> bool:
    """Waits a moment at most."""
    poller = select.poll()
    poller.register(handle, select.POLLIN)
    if halt.is_set():
        raise Halted
    return bool(poller.poll(_POLL_MS))


def _cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exit code {code}"
    return f"{signal.Signals(-code).name} ({signal.strsignal(-code)})"
