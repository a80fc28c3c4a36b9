"""Compiles each binary once, on all cores, into the disk cache that the device worker reads."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace

from nbxtune.core.plan import KernelPlan
from nbxtune.core.trials import Binary, Built, Target
from nbxtune.core.verdicts import Cause, Exclusion, Verdict
from nbxtune.devices import host
from nbxtune.rules import slowness
from nbxtune.workers.nursery import Halted, NoWorkersError, Nursery, Worker, WorkerLostError

# A worker's own pages, and an assembler at work on a large tile.
_BYTES_PER_WORKER = 600 * 2**20
# The compiler leaks a little with each binary.
_COMPILES_PER_WORKER = 250


def default_size() -> int:
    memory = host.available_bytes()
    return max(1, min(host.usable_cores(), 2**16 if memory is None else memory // _BYTES_PER_WORKER))


@dataclass(frozen=True)
class CompileJob:
    plan: KernelPlan
    recipe: bytes
    target: Target
    launcher_only: bool = False


class CompilePool:
    def __init__(self, nursery: Nursery, size: int) -> None:
        self.size = size
        self.built: dict[str, Built] = {}
        self._nursery = nursery
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._has_news = threading.Condition(self._lock)
        self._queue: list[tuple[tuple[float, ...], str]] = []
        self._waiting: dict[str, CompileJob] = {}
        self._known: set[str] = set()
        self._batches = itertools.count()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(size)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Comes after the nursery's halt."""
        with self._lock:
            self._has_work.notify_all()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    @property
    def unfinished(self) -> int:
        return len(self._known) - len(self.built)

    def submit(
        self,
        plan: KernelPlan,
        target: Target,
        binaries: Iterable[tuple[Binary, float]],
        *,
        urgent: bool = False,
    ) -> set[str]:
        """Takes each binary with a guess at its cost, and returns the ids to wait for.

        The dearest go first, so that no core is left alone with a long compile at the end.
        """
        needed = set()
        with self._lock:
            turn = (0 if urgent else 1, next(self._batches))
            for binary, cost in binaries:
                if binary.recipe is not None and binary.id not in self._known:
                    job = CompileJob(plan, binary.recipe, target)
                    self._add(binary.id, job, (*turn, -cost))
                    if binary.launcher_id and binary.launcher_id not in self._known:
                        self._add(binary.launcher_id, replace(job, launcher_only=True), (-1,))
                elif urgent and binary.id in self._waiting:
                    heapq.heappush(self._queue, (turn, binary.id))
                needed |= {binary.id, binary.launcher_id} & self._known
            self._has_work.notify_all()
        return needed

    def await_news(self, built_so_far: int, timeout_s: float) -> None:
        with self._lock:
            self._has_news.wait_for(lambda: len(self.built) != built_so_far, timeout_s)

    def _add(self, name: str, job: CompileJob, priority: tuple[float, ...]) -> None:
        self._known.add(name)
        self._waiting[name] = job
        heapq.heappush(self._queue, (priority, name))

    def _next(self) -> tuple[str, CompileJob]:
        with self._lock:
            while not self._nursery.halt.is_set():
                if not self._queue:
                    self._has_work.wait()
                elif (name := heapq.heappop(self._queue)[1]) in self._waiting:
                    return name, self._waiting.pop(name)
        raise Halted

    def _work(self) -> None:
        with contextlib.suppress(Halted):
            while True:
                try:
                    self._use_up(self._nursery.spawn("compile", self._nursery.choice))
                except (NoWorkersError, OSError) as error:
                    self._finish(
                        self._next()[0], Built(Exclusion(Verdict.FAULT, "no compile worker", str(error)))
                    )

    def _use_up(self, worker: Worker) -> None:
        for _ in range(_COMPILES_PER_WORKER):
            name, job = self._next()
            worker.send(job)
            try:
                self._finish(name, worker.receive())
            except (WorkerLostError, NoWorkersError) as lost:
                if isinstance(lost, WorkerLostError) and lost.overran:
                    self._finish(
                        name, Built(slowness.compile_overran(job.plan.rules, lost.took_s), lost.took_s)
                    )
                else:
                    self._finish(
                        name, Built(Exclusion(Verdict.FAULT, Cause.CRASH, f"{lost}, while compiling"))
                    )
                return
        worker.end()

    def _finish(self, name: str, built: Built) -> None:
        with self._lock:
            self.built[name] = built
            self._has_news.notify_all()
