"""The process that imports torch and Triton once, runs nothing, and forks every worker.

multiprocessing's fork server would import the user's `__main__` again, and leaves orphans when it is killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from nbxtune.workers.batches import BatchingConnection
from nbxtune.workers.board import Board

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(handle: int, backend: str) -> NoReturn:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    parent = socket.socket(fileno=handle)
    parent.set_inheritable(False)
    roles = _import_everything(backend)
    children: set[int] = set()
    with contextlib.suppress(OSError):
        while (request := socket.recv_fds(parent, 65_536, 3))[0]:
            verb, argument = pickle.loads(request[0])
            if verb == "end":
                children.discard(argument)
                reply = _end([argument])
            else:
                reply = _fork(parent, roles[verb], argument, request[1])
                children.add(reply)
            parent.send(pickle.dumps(reply))
    # The parent has gone, however that came about.
    _end(list(children))
    os._exit(0)


def _import_everything(backend: str) -> dict[str, Callable[..., None]]:
    gc.disable()
    from nbxtune.launch import startup

    threads = startup.start_paying(backend) if backend else []
    from nbxtune.workers import census, compile_worker, device_worker

    for thread in threads:
        thread.join()
    # Keeps the collector off these pages, so that the workers go on sharing them.
    gc.freeze()
    gc.enable()
    # Python takes a file that is edited within a second, at the same size, for its cached bytecode.
    sys.dont_write_bytecode = True
    return {"compile": compile_worker.serve, "device": device_worker.serve, "census": census.serve}


def _fork(parent: socket.socket, serve: Callable[..., None], argument: Any, handles: list[int]) -> int:
    zygote = os.getpid()
    if child := os.fork():
        # Its own group, so that ending a worker ends the compilers that it started.
        os.setpgid(child, child)
        for handle in handles:
            os.close(handle)
        return child
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == zygote:
            parent.close()
            connection, board, log = handles
            for handle in handles:
                os.set_inheritable(handle, False)
            os.dup2(log, 1)
            os.dup2(log, 2)
            faulthandler.enable()
            shared = Board(board)
            line = BatchingConnection(connection, shared)
            serve(line, shared, argument)
            line.flush()
    except (EOFError, BrokenPipeError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _end(workers: list[int]) -> int | None:
    """Returns the last one's exit code, which for a worker that had already died tells how."""
    code = None
    for worker in workers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGKILL)
    for worker in workers:
        with contextlib.suppress(ChildProcessError):
            code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
            while True:
                os.waitpid(-worker, 0)
    return code


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
