"""The state of the process that has a card open, and what is common to every call that it serves."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbxtune.devices.discovery import DeviceChoice
from nbxtune.executor.interface import WorkerContext
from nbxtune.model.errors import CampaignError
from nbxtune.model.spec import KernelSpec
from nbxtune.model.trials import Built, DeviceInfo, KernelFacts, Survey, Traced, Trial, Workload
from nbxtune.model.verdicts import Exclusion
from nbxtune.worker.activity import Activity, Note
from nbxtune.worker.runner import Runner
from nbxtune.worker.task import Task

# A crash loses at most this much work. Sending a checkpoint takes about a millisecond.
_CHECKPOINT_S = 0.5
# Few enough that a key which becomes ready does not wait long for the card.
_PRELOADED_AT_ONCE = 8


@dataclass
class CallFailedError(Exception):
    """The user's code raised, crashed or hung during a call to a device worker."""

    exclusion: Exclusion
    note: Note
    """What the worker was doing."""
    checkpoint: Task | None
    """The task as far as it had got, if it had got anywhere."""
    worker_survives: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return CallFailedError, (self.exclusion, self.note, self.checkpoint, self.worker_survives)


class DeviceWorker:
    """What a card's worker keeps between calls: its runner, and which binaries are compiled."""

    def __init__(
        self,
        open_runner: Callable[[DeviceChoice, Activity], Runner],
        choice: DeviceChoice,
        context: WorkerContext,
    ) -> None:
        self.activity = Activity(context.heartbeat)
        self.runner = open_runner(choice, self.activity)
        self.compiled: dict[str, Built | None] = {}
        """The binaries that this node's compile pool has been given, with None for those not yet built."""
        self.waiting_traces: dict[object, dict[str, Traced]] = {}
        """For each workload that waits for binaries, its trials' traces, to be used when it comes back."""
        self.to_preload: set[str] = set()
        self.to_warm_up: dict[str, tuple[Workload, Trial] | None] = {}
        """The warm-up that each kernel is waiting for, or None once it has had one."""
        self._send_checkpoint = context.send_checkpoint
        self._checkpoint: Task | None = None
        self._checkpoint_due = 0.0

    def serve(
        self, news: Sequence[tuple[str, Built | None]], function: Callable[..., Any], *arguments: object
    ) -> Any:
        """Runs one call from the main process, after noting the compile pool's progress in `news`.

        Returns `function(self, *arguments)`. If that fails, it raises `CallFailedError`.
        """
        self.compiled.update(news)
        self.activity.begin("")
        self._checkpoint, self._checkpoint_due = None, time.monotonic() + _CHECKPOINT_S
        with self.runner.hosting():
            try:
                return function(self, *arguments)
            except CampaignError:
                raise
            # The user's code may also call sys.exit.
            except BaseException as error:
                note = self.activity.note
                exclusion, survives = self.runner.recover(error)
                raise CallFailedError(exclusion, note, self._checkpoint, survives) from None

    def save(self, task: Task) -> Task:
        """Keeps the task's progress, so that a failure does not make it start again. Returns the task."""
        self._checkpoint = task
        if time.monotonic() > self._checkpoint_due:
            self._send_checkpoint(task)
            self._checkpoint_due = time.monotonic() + _CHECKPOINT_S
        return task

    def info(self) -> DeviceInfo:
        return self.runner.info

    def describe(self, spec: KernelSpec) -> KernelFacts:
        return self.runner.describe(spec)

    def survey(self, workload: Workload) -> Survey:
        return self.runner.survey(workload)

    def propose(self, workloads: list[Workload]) -> Survey:
        return self.runner.propose(workloads)

    def use_idle_time(self) -> bool:
        """Warms up a kernel or loads a few binaries for the waiting keys. Returns whether it had work."""
        for kernel, warm_up in self.to_warm_up.items():
            if warm_up:
                self.to_warm_up[kernel] = None
                self.runner.warm_up(*warm_up)
                return True
        ready = [(name, built) for name in self.to_preload if (built := self.compiled.get(name))]
        for name, built in ready[:_PRELOADED_AT_ONCE]:
            self.to_preload.remove(name)
            # One that took the pool no time was not compiled there, and must wait for the screen's deadline.
            if built.seconds and not built.exclusion:
                self.runner.load(name)
        return bool(ready)


@contextlib.contextmanager
def timing(task: Task, step: str) -> Iterator[None]:
    """Adds the time spent in the `with` block to the task's readings."""
    began = time.monotonic()
    try:
        yield
    finally:
        task.readings.seconds[step] += time.monotonic() - began
