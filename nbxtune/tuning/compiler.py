"""Compiles binaries for one kind of card, each once, in a node's pool of compile workers."""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections.abc import Iterable

from nbxtune.devices.discovery import DeviceChoice
from nbxtune.executor.interface import Node, WorkerContext, WorkerLostError
from nbxtune.executor.pool import Job, ProcessPool
from nbxtune.model.spec import KernelSpec
from nbxtune.model.trials import Binary, Built, CompileJob, DeviceInfo
from nbxtune.model.verdicts import Cause, Exclusion, Verdict
from nbxtune.rules import slowness
from nbxtune.worker.runtime import Runtime

_IMPORT_PRIORITY, _LAUNCHER_PRIORITY = (-2,), (-1,)
_AFTER_ALL_OTHERS = 2


def compile_pool(node: Node, size: int) -> ProcessPool:
    return ProcessPool(node, size, _keep_context)


class Compiler:
    """Queues binaries in the compile pool, and keeps the result of each."""

    def __init__(self, pool: ProcessPool, runtime: Runtime, choice: DeviceChoice, card: DeviceInfo) -> None:
        assert card.target is not None
        self.pool, self._target, self._card_name = pool, card.target, card.name
        self._compile = functools.partial(_compile, runtime, choice)
        self.built: dict[str, Built] = {}
        self.news: list[tuple[str, Built | None]] = []
        """A log that device workers are sent: each binary when submitted, with None, and again when built."""
        self._jobs: dict[str, Job] = {}
        self._first_of_family: dict[str, Job] = {}
        self._submissions = itertools.count()
        self._changed = asyncio.Event()
        self._error: Exception | None = None

    def import_code(self, spec: KernelSpec) -> None:
        """Has the idle workers import a kernel's code, so that its first compiles need not."""
        for _ in range(self.pool.size):
            self._submit(spec, None, _IMPORT_PRIORITY)

    def submit(self, spec: KernelSpec, binaries: Iterable[Binary], *, urgent: bool = False) -> list[str]:
        """Queues binaries for compiling, slowest first. Returns the ids of those that are new."""
        new, turn = [], next(self._submissions)
        for binary in binaries:
            priority = _LAUNCHER_PRIORITY if binary.is_launcher else (not urgent, turn, -binary.cost)
            if job := self._jobs.get(binary.id):
                if urgent:
                    self.pool.hurry(job, priority)
                continue
            job = self._jobs[binary.id] = self._submit_after_family(spec, binary, priority)
            job.result.add_done_callback(functools.partial(self._record, spec, binary.id))
            self._announce(binary.id, None)
            new.append(binary.id)
        return new

    async def wait_for(self, binaries: Iterable[Binary], *, all_of_them: bool = True) -> None:
        """Waits for these binaries. Raises NoWorkersError if the node can compile no more.

        Unless `all_of_them`, half will do, or any one once a compile worker would be left idle.
        """
        results = {self._jobs[binary.id].result for binary in binaries}
        for done, result in enumerate(asyncio.as_completed(results), 1):
            await result
            if not all_of_them and (2 * done >= len(results) or self.pool.unfinished <= self.pool.size):
                break
        if self._error:
            raise self._error

    def long_compiles_among(self, binaries: Iterable[Binary]) -> set[str]:
        """Returns the ids of the unbuilt binaries if all have been compiling for long, and else none."""
        jobs = {each.id: job for each in binaries if not (job := self._jobs[each.id]).result.done()}
        long_ago = time.monotonic() - slowness.LONG_COMPILE_S
        are_long = all(job.started_at is not None and job.started_at < long_ago for job in jobs.values())
        return set(jobs) if are_long else set()

    async def wait_for_news(self, known: int) -> None:
        while len(self.news) <= known:
            self._changed.clear()
            await self._changed.wait()

    def _submit_after_family(self, spec: KernelSpec, binary: Binary, priority: tuple[float, ...]) -> Job:
        """Queues a binary, at the lowest priority until the first of its `family` is compiled."""
        first = self._first_of_family.get(binary.family)
        if first and not first.result.done():
            job = self._submit(spec, binary, (_AFTER_ALL_OTHERS, *priority))
            first.result.add_done_callback(lambda _: self.pool.hurry(job, priority))
            return job
        job = self._submit(spec, binary, priority)
        if binary.family:
            self._first_of_family.setdefault(binary.family, job)
        return job

    def _submit(self, spec: KernelSpec, binary: Binary | None, priority: tuple[float, ...]) -> Job:
        job = CompileJob(spec.without_grid, self._target, self._card_name, binary)
        return self.pool.submit(functools.partial(self._compile, job), priority)

    def _record(self, spec: KernelSpec, name: str, result: asyncio.Future[Built | Exception]) -> None:
        built = result.result()
        if isinstance(built, WorkerLostError):
            crash = Exclusion(Verdict.FAULT, Cause.CRASH, f"{built.how}, while compiling")
            overran = slowness.compile_overran(spec.rules, built.took_s)
            built = Built(overran if built.overran else crash, built.took_s)
        if isinstance(built, Exception):
            self._error = built
        else:
            self.built[name] = built
            self._announce(name, built)

    def _announce(self, name: str, built: Built | None) -> None:
        self.news.append((name, built))
        self._changed.set()


def _keep_context(context: WorkerContext) -> WorkerContext:
    return context


def _compile(runtime: Runtime, choice: DeviceChoice, job: CompileJob, context: WorkerContext) -> Built:
    return runtime.compile(choice, job, context.heartbeat)
