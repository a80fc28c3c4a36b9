"""Keeps each device busy: while one key waits for its binaries, another is traced, checked or timed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from nbxtune.core.events import Progress
from nbxtune.runner.run import Run
from nbxtune.workers.nursery import Halted
from nbxtune.workers.rig import Rig

T = TypeVar("T")

# Keys traced ahead, so that the pool has work. More would only hold memory.
_MOST_KEYS_OPEN = 128
_PRELOADED_AT_ONCE = 8
_TICK_S = 0.1


@dataclass
class Wait:
    binaries: set[str]
    kernel: str = ""
    warm_up: Callable[[], None] | None = None
    """Worth doing once for each kernel, if the device would otherwise be idle."""


Steps: TypeAlias = Generator[Wait, None, T]
Job: TypeAlias = Callable[[Rig], Steps[None]]


def run_jobs(run: Run, jobs: Iterable[Job]) -> None:
    """Raises Halted if the run was halted before all were done."""
    queue = iter(jobs)
    taking = threading.Lock()
    errors: list[BaseException] = []

    def take() -> Job | None:
        with taking:
            return next(queue, None)

    def drive(rig: Rig) -> None:
        try:
            _Lane(run, rig, iter(take, None)).drive()
        except BaseException as error:
            errors.append(error)
            run.halt.set()

    threads = [threading.Thread(target=drive, args=(rig,), daemon=True) for rig in run.rigs]
    try:
        for thread in threads:
            thread.start()
        while running := [thread for thread in threads if thread.is_alive()]:
            running[0].join(_TICK_S)
            run.emit(Progress(len(run.results), run.total_keys, run.pool.unfinished if run.pool else 0))
    except BaseException:
        run.halt.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        raise
    if errors:
        raise next((error for error in errors if not isinstance(error, Halted)), errors[0])


@dataclass
class _Lane:
    run: Run
    rig: Rig
    jobs: Iterator[Job]
    waiting: dict[Steps[None], Wait] = field(default_factory=dict)
    """Oldest first, so that a key is finished and stored before later ones are raced."""
    offered: set[str] = field(default_factory=set)
    unloaded: set[str] = field(default_factory=set)
    warmed: set[str] = field(default_factory=set)

    def drive(self) -> None:
        pool = self.run.pool
        while not self.run.halt.is_set():
            built_so_far = len(pool.built) if pool else 0
            pool_is_hungry = pool is not None and pool.unfinished < 2 * pool.size
            ready = next((steps for steps, wait in self.waiting.items() if self._is_over(wait)), None)
            if (pool_is_hungry or ready is None) and self._open_another():
                continue
            if ready is not None:
                self._advance(ready)
            elif not self.waiting or pool is None:
                return
            elif not self._use_idle_time():
                pool.await_news(built_so_far, _TICK_S)
        raise Halted

    def _is_over(self, wait: Wait) -> bool:
        return self.run.pool is None or self.run.pool.built.keys() >= wait.binaries

    def _open_another(self) -> bool:
        if len(self.waiting) >= _MOST_KEYS_OPEN or (job := next(self.jobs, None)) is None:
            return False
        self._advance(job(self.rig))
        return True

    def _advance(self, steps: Steps[None]) -> None:
        if (wait := next(steps, None)) is None:
            self.waiting.pop(steps, None)
            return
        self.waiting[steps] = wait
        self.unloaded |= wait.binaries - self.offered
        self.offered |= wait.binaries

    def _use_idle_time(self) -> bool:
        for wait in self.waiting.values():
            if wait.warm_up and wait.kernel not in self.warmed:
                self.warmed.add(wait.kernel)
                wait.warm_up()
                return True
        built = self.run.pool.built if self.run.pool else {}
        batch = [binary for binary in self.unloaded if binary in built][:_PRELOADED_AT_ONCE]
        self.unloaded.difference_update(batch)
        # One that the pool spent no time on is still to be compiled, which needs the screen's deadline.
        if usable := [binary for binary in batch if built[binary].seconds and not built[binary].exclusion]:
            self.rig.preload(usable)
        return bool(batch)
