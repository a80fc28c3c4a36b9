"""Spares the tests' processes the seconds that importing torch takes.

Every Python that a test starts calls `hand_over` first. If it is nbxtune's fork server, or a program that
imports torch, `server.py` runs its code in a fork of a process that has torch already. The first process
stays as a stand-in for that fork: it passes on signals, and ends as the fork ends.

The `nbxtune` command itself always starts afresh, and Triton and nbxtune are always imported afresh.
"""

import os
import sys

ADDRESS = "NBXTUNE_TEST_WARM_START"
"""The variable that names the server's socket. Without it, every process starts afresh."""

is_fork = False


def hand_over():
    options = set(sys.orig_argv[1 : -len(sys.argv)])
    # A fork cannot change its encoding or the interpreter's options.
    if is_fork or not os.getenv(ADDRESS) or os.getenv("LC_ALL") == "C" or options - {"-P", "-c"}:
        return
    source = sys.orig_argv[-len(sys.argv)]
    if "-c" not in options:
        if not os.path.isfile(source):
            return
        with open(source, errors="replace") as script:
            source = script.read()
    imports = (line for line in source.splitlines() if line.startswith(("import ", "from ")))
    if any(
        {"torch", "nbxtune.executor.fork_server"} & set(each.replace(",", " ").split()) for each in imports
    ):
        _stand_in(source)


def _stand_in(source):
    import marshal
    import signal
    import socket

    # The listing's own descriptor is closed by now.
    handles = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
    request = source, sys.argv, sys.orig_argv, sys.flags.safe_path, os.getcwd(), dict(os.environ), handles
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(os.environ[ADDRESS])
    socket.send_fds(server, [marshal.dumps(request)], handles)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    code = int(server.recv(16))
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)
