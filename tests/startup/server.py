"""Imports torch once, and forks a process for each stand-in that connects. See `stand_in.py`."""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import types

import numpy.random
import stand_in
import torch  # noqa: F401

LIBC = ctypes.CDLL(None)
LIBC.getenv.restype = ctypes.c_void_p


def accept(listener):
    """Returns a connection, in a new process each time. The server ends when its standard input does."""
    signal.signal(signal.SIGCHLD, reap)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def watch(child, connection):
    """Gives the child its stand-in's signals, SIGKILL too, and tells the stand-in how the child ended."""

    def pass_on_signals():
        with contextlib.suppress(OSError):
            while number := connection.recv(1):
                os.kill(child, number[0])
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=pass_on_signals).start()
    with contextlib.suppress(OSError):
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def take_over(handles, numbers, folder, environment):
    """Gives this process the stand-in's open files, working directory and environment."""
    out_of_the_way = [fcntl.fcntl(handle, fcntl.F_DUPFD, max(numbers) + 1) for handle in handles]
    for handle in handles:
        os.close(handle)
    for handle, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(handle, number)
        os.close(handle)
    os.chdir(folder)
    # `Project.processes` reads /proc, which shows only the memory that held the environment at the start.
    name, room = environment.get("NBXTUNE_TEST_FOLDER", ""), len(os.environ["NBXTUNE_TEST_FOLDER"])
    ctypes.memmove(LIBC.getenv(b"NBXTUNE_TEST_FOLDER"), os.fsencode(name).ljust(room), room)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    numpy.random.seed()


def run(source, argv, orig_argv, has_safe_path):
    """Does what Python does as it starts."""
    sys.argv, sys.orig_argv = argv, orig_argv
    sys.path[:1] = map(os.path.abspath, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)))
    stand_in.is_fork = True
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("sitecustomize")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if argv[0] != "-c":
        main.__file__ = os.path.abspath(argv[0])
    if not has_safe_path:
        sys.path.insert(0, "" if argv[0] == "-c" else os.path.dirname(os.path.realpath(argv[0])))
    exec(compile(source, vars(main).get("__file__", "<string>"), "exec"), vars(main))


def main():
    gc.freeze()
    connection = accept(socket.socket(fileno=int(sys.argv[1])))
    request, handles, *_ = socket.recv_fds(connection, 2**20, 64)
    # The stand-in may have been killed while it waited for this server's imports.
    if select.select([connection], [], [], 0)[0] and not connection.recv(1, socket.MSG_PEEK):
        os._exit(0)
    if child := os.fork():
        for handle in handles:
            os.close(handle)
        watch(child, connection)
    connection.close()
    os.setsid()
    *program, folder, environment, numbers = marshal.loads(request)
    take_over(handles, numbers, folder, environment)
    run(*program)


main()
