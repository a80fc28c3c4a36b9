"""What `sweep` and `certify` share: the workers, the record, and the ways in which a run ends."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nbxtune.core.errors import UsageError
from nbxtune.core.events import (
    Event,
    KeyFinished,
    KeyResult,
    Listener,
    Notice,
    RunFinished,
    RunResult,
    RunStarted,
)
from nbxtune.core.keys import digest
from nbxtune.core.plan import KernelPlan
from nbxtune.core.trials import DeviceInfo, KernelFacts
from nbxtune.core.verdicts import ExcludedError, Tag
from nbxtune.runner.journal import Journal
from nbxtune.workers import pool
from nbxtune.workers.nursery import Halted, NoWorkersError, Nursery
from nbxtune.workers.rig import Rig, WorkerRig

_MOST_JOBS = 1024


@dataclass(frozen=True)
class RunOptions:
    store: Path | None = None
    out: Path | None = None
    device: str = "auto"
    only: tuple[str, ...] = ()
    keep_going: bool = False
    jobs: int | None = None
    seed: int = field(default_factory=lambda: random.SystemRandom().randrange(2**31))
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.jobs is not None and not 1 <= self.jobs <= _MOST_JOBS:
            raise UsageError(f"--jobs must be from 1 to {_MOST_JOBS}. Leave it out to use every core.")


class Run:
    def __init__(
        self,
        command: Literal["sweep", "certify"],
        options: RunOptions,
        nursery: Nursery | None,
        listener: Listener,
    ) -> None:
        self.options = options
        self._nursery = nursery
        self.halt = nursery.halt if nursery else threading.Event()
        self.rigs: list[Rig] = []
        self.pool: pool.CompilePool | None = None
        self.total_keys = 0
        self.results: list[KeyResult] = []
        self._command, self._listener = command, listener
        self._journal: Journal | None = Journal(options.out, command, options.began)
        self.directory = self._journal.directory
        self._lock = threading.RLock()
        self._faults = 0
        self._interrupted = False

    @property
    def device(self) -> DeviceInfo:
        return self.rigs[0].info

    def start_workers(self) -> None:
        nursery = self._nursery
        assert nursery is not None
        nursery.log = self.directory / "workers.log"
        jobs = self.options.jobs or pool.default_size()
        # The interpreter compiles nothing and its times mean nothing, so every core can take a key.
        lanes = max(1, min(jobs, self.total_keys)) if nursery.choice.kind == "interpreter" else 1
        rigs = [WorkerRig(nursery) for _ in range(lanes)]
        if nursery.choice.kind != "interpreter":
            self.pool = pool.CompilePool(nursery, jobs)
            self.pool.start()
        for rig in rigs:
            rig.await_device()
        self.start(list(rigs), nursery.choice.remark)

    def start(self, rigs: list[Rig], remark: str) -> None:
        self.rigs = rigs
        self.emit(RunStarted(self.device.name, self.device.triton, remark))

    def describe(self, plan: KernelPlan) -> KernelFacts:
        try:
            return self.rigs[0].describe(plan)
        except ExcludedError as error:
            plan.source.fail(
                f"the code of {plan.name} cannot be loaded: {error.exclusion}. Try importing it by hand."
            )

    def seed(self, *purpose: object) -> int:
        return int(digest([self.options.seed, *purpose]), 16) % 2**62

    def emit(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, KeyFinished):
                self.results.append(event.result)
            if isinstance(event, Notice) and event.tag == Tag.FAULT:
                self._faults += 1
            self._listener(event)
            try:
                if self._journal:
                    self._journal.write(event)
            except OSError as error:
                self._journal = None
                self.halt.set()
                self.say(Tag.FAULT, f"Cannot write the journal in {self.directory}: {error.strerror}.")

    def say(self, tag: Tag | None, text: str) -> None:
        self.emit(Notice(tag, text))

    def fault(self, text: str, *, go_on: bool) -> None:
        """Does not return unless the run is to go on."""
        self.say(Tag.FAULT, text)
        if not go_on:
            self.halt.set()
            raise Halted

    @contextlib.contextmanager
    def ending_early(self, deadline: float | None = None) -> Iterator[None]:
        """Around the work. Whatever stops it, the keys that are done are still reported."""
        alarm = threading.Timer(min((deadline or 0) - time.monotonic(), threading.TIMEOUT_MAX), self.halt.set)
        try:
            if deadline is not None:
                alarm.start()
            yield
        except Halted:
            pass
        except KeyboardInterrupt:
            self._interrupted = True
        except NoWorkersError as error:
            self.say(Tag.FAULT, str(error))
        finally:
            alarm.cancel()
            self.halt.set()
            if self.pool:
                self.pool.close()

    def finish(self, store: Path | None, keys: list[KeyResult], unreadable: int = 0) -> RunResult:
        device = self.device.name if self.rigs else "no device"
        seconds = time.monotonic() - self.options.began
        result = RunResult(
            self._command,
            device,
            store,
            self.directory,
            tuple(keys),
            self._faults,
            self._interrupted,
            seconds,
            unreadable,
        )
        self.emit(RunFinished(result))
        if self._journal:
            self._journal.close()
        return result
