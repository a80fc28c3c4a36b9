"""Triton's interpreter as a device: real results, and times that mean nothing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nbxtune.devices import discovery, host
from nbxtune.devices.interface import Run
from nbxtune.model.spec import Timing
from nbxtune.model.trials import INTERPRETER, DeviceInfo, Samples
from nbxtune.triton_adapter import interpreter


class Interpreter:
    own_bytes = 0

    def __init__(self) -> None:
        interpreter.mend()
        self.info = DeviceInfo(INTERPRETER, discovery.triton_version())
        self.torch_device = torch.device("cpu")

    def available_bytes(self) -> int | None:
        return host.available_bytes()

    def synchronize(self) -> None:
        """Does nothing, since a launch has finished when it returns."""

    def tidy(self) -> None:
        """Does nothing, since torch does not cache host memory."""

    def timer(
        self, timing: Timing, restore: Callable[[], None] | None, *, may_graph: bool = True
    ) -> _WallClock:
        return _WallClock(restore)

    def hosting(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


@dataclass
class _WallClock:
    restore: Callable[[], None] | None
    is_warm: bool = False

    def sample(self, runs: Sequence[Run], at: Callable[[int], None]) -> Samples:
        times_us = []
        for position, run in enumerate(runs):
            at(position)
            if not self.is_warm:
                # A process's first launch is slow, and a worker that was just restarted has made none.
                self._time_us(run)
                self.is_warm = True
                at(position)
            times_us.append(self._time_us(run))
        return Samples(times_us)

    def _time_us(self, run: Run) -> float:
        if self.restore:
            self.restore()
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6
