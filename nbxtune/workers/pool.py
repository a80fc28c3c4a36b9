"""Compiles each binary once, on all cores, into the disk cache that a machine's device workers read."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from nbxtune.core.plan import KernelPlan
from nbxtune.core.trials import Binary, Built, Target
from nbxtune.core.verdicts import Cause, Exclusion, Verdict
from nbxtune.rules import slowness
from nbxtune.workers.machine import Link, Machine
from nbxtune.workers.nursery import Halted, NoWorkersError, WorkerLostError

# The compiler leaks a little with each binary.
_COMPILES_PER_WORKER = 250


@dataclass(frozen=True)
class CompileJob:
    plan: KernelPlan
    recipe: bytes
    """Empty where the job is only to import the plan's code."""
    target: Target
    launcher_only: bool = False


class Shelf:
    """A pool's binaries for one target. Unlike cards give the same id to different binaries."""

    def __init__(self, pool: CompilePool, target: Target) -> None:
        self.pool, self.target = pool, target
        self.built: dict[str, Built] = {}
        self.known: set[str] = set()
        self.waiting: dict[str, CompileJob] = {}
        self.first_needed_by: dict[Hashable, list[str]] = {}

    def seconds_for(self, owner: Hashable) -> float:
        """The pool's time on the binaries that this owner was the first to need."""
        names = self.first_needed_by.get(owner, ())
        return sum(self.built[name].seconds for name in names if name in self.built)


class CompilePool:
    def __init__(self, machine: Machine, size: int) -> None:
        self.size = size
        self.finished = 0
        self.unfinished = 0
        self.lost: NoWorkersError | None = None
        """Why nothing more will be built."""
        self._machine = machine
        self._shelves: dict[Target, Shelf] = {}
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._has_news = threading.Condition(self._lock)
        self._queue: list[tuple[tuple[float, ...], int, Shelf, str]] = []
        self._tickets = itertools.count()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(size)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Comes after the machine's halt."""
        with self._lock:
            self._has_work.notify_all()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def shelf(self, target: Target) -> Shelf:
        return self._shelves.setdefault(target, Shelf(self, target))

    def submit(
        self,
        shelf: Shelf,
        plan: KernelPlan,
        binaries: Iterable[tuple[Binary, float]],
        *,
        owner: Hashable = None,
        urgent: bool = False,
    ) -> None:
        """Takes each binary with a guess at its cost. Those that will be built are then `known` to the shelf.

        The dearest go first, so that no core is left alone with a long compile at the end.
        """
        with self._lock:
            turn = (0 if urgent else 1, next(self._tickets))
            for binary, cost in binaries:
                if binary.recipe is not None and binary.id not in shelf.known:
                    job = CompileJob(plan, binary.recipe, shelf.target)
                    self._add(shelf, binary.id, job, (*turn, -cost))
                    shelf.first_needed_by.setdefault(owner, []).append(binary.id)
                    if binary.launcher_id and binary.launcher_id not in shelf.known:
                        self._add(shelf, binary.launcher_id, replace(job, launcher_only=True), (-1,))
                elif urgent and binary.id in shelf.waiting:
                    heapq.heappush(self._queue, (turn, next(self._tickets), shelf, binary.id))

    def prime(self, shelf: Shelf, plan: KernelPlan) -> None:
        """A library can take seconds to import, which the workers may as well spend before any is needed."""
        with self._lock:
            for index in range(self.size if not shelf.known else 0):
                self._add(shelf, f"import {index}", CompileJob(plan, b"", shelf.target), (-2,))

    def await_news(self, finished_so_far: int, timeout_s: float) -> None:
        with self._lock:
            self._has_news.wait_for(lambda: self.finished != finished_so_far, timeout_s)

    def _add(self, shelf: Shelf, name: str, job: CompileJob, priority: tuple[float, ...]) -> None:
        shelf.known.add(name)
        shelf.waiting[name] = job
        self.unfinished += 1
        heapq.heappush(self._queue, (priority, next(self._tickets), shelf, name))
        self._has_work.notify()

    def _next(self) -> tuple[Shelf, str, CompileJob]:
        with self._lock:
            while not self._machine.halt.is_set():
                if not self._queue:
                    self._has_work.wait()
                    continue
                *_, shelf, name = heapq.heappop(self._queue)
                if name in shelf.waiting:
                    return shelf, name, shelf.waiting.pop(name)
        raise Halted

    def _work(self) -> None:
        with contextlib.suppress(Halted):
            while self.lost is None:
                try:
                    self._use_up(self._machine.spawn("compile", self._machine.choice))
                except NoWorkersError as error:
                    self.lost = error
                except OSError as error:
                    shelf, name, _ = self._next()
                    failure = Exclusion(Verdict.FAULT, "no compile worker", str(error))
                    self._finish(shelf, name, Built(failure))
                except Exception as error:
                    # Otherwise the lanes would wait for ever for this thread's binary.
                    self.lost = NoWorkersError(f"The compile pool has failed: {error!r}.")

    def _use_up(self, worker: Link) -> None:
        for _ in range(_COMPILES_PER_WORKER):
            shelf, name, job = self._next()
            worker.send(job)
            try:
                self._finish(shelf, name, worker.receive())
            except WorkerLostError as lost:
                if lost.overran:
                    built = Built(slowness.compile_overran(job.plan.rules, lost.took_s), lost.took_s)
                else:
                    built = Built(Exclusion(Verdict.FAULT, Cause.CRASH, f"{lost}, while compiling"))
                self._finish(shelf, name, built)
                return
        worker.end()

    def _finish(self, shelf: Shelf, name: str, built: Built) -> None:
        with self._lock:
            shelf.built[name] = built
            self.finished += 1
            self.unfinished -= 1
            self._has_news.notify_all()
