"""The executor for this machine."""

import asyncio
import contextlib
import signal

import pytest

from nbxtune.devices.discovery import DeviceChoice
from nbxtune.executor.interface import WorkerLostError
from nbxtune.executor.local import LocalExecutor


class Signal:
    """Unpickling it sends a signal to the process, so the worker need not import this module."""

    def __init__(self, number):
        self.number = int(number)

    def __reduce__(self):
        return signal.raise_signal, (self.number,)


@pytest.mark.parametrize(
    ("number", "how"), [(signal.SIGKILL, "SIGKILL (Killed)"), (signal.SIGRTMIN + 1, "(Real-time signal 1)")]
)
def test_a_worker_that_a_signal_ends_is_reported_as_lost(number, how):
    async def lose_a_worker(node):
        worker = await node.spawn(repr)
        await worker.call(print, Signal(number))

    node = LocalExecutor(DeviceChoice("interpreter"), "builtins:str")
    with contextlib.closing(node), pytest.raises(WorkerLostError) as lost:
        asyncio.run(lose_a_worker(node))
    assert lost.value.how.endswith(how) and not lost.value.overran
