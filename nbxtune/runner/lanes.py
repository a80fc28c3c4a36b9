"""Keeps each device busy: while one key waits for its binaries, another is traced, checked or timed."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

from nbxtune.runner.backlog import Backlog, OpenJob
from nbxtune.runner.clerk import Clerk
from nbxtune.runner.crew import Crew
from nbxtune.runner.jobs import PAPERWORK, Job, Steps, Wait
from nbxtune.runner.roster import ReferredError
from nbxtune.runner.run import Run
from nbxtune.runner.stations import Station
from nbxtune.workers.nursery import Halted, NoWorkersError

_PRELOADED_AT_ONCE = 8
_TICK_S = 0.1


def run_jobs(run: Run, jobs: Mapping[Crew, Iterable[Job]]) -> None:
    """Raises Halted if the run was halted before all were done. A crew that is gone leaves its own undone."""
    errors: list[BaseException] = []

    def fail(error: BaseException) -> None:
        errors.append(error)
        run.halt.set()

    def drive(lane: _Lane) -> None:
        try:
            lane.drive()
        except BaseException as error:
            fail(error)

    clerk = Clerk(fail)
    backlogs = {crew: Backlog(crew.roster, its_jobs) for crew, its_jobs in jobs.items()}
    threads = [
        threading.Thread(target=drive, args=(_Lane(crew, station, backlog, clerk),), daemon=True)
        for crew, backlog in backlogs.items()
        for station in crew.roster.serving
    ]
    try:
        for thread in threads:
            thread.start()
        while running := next(filter(threading.Thread.is_alive, threads), None):
            running.join(_TICK_S)
            run.show_progress()
    except BaseException:
        run.halt.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        raise
    finally:
        clerk.close()
    if errors:
        raise next((error for error in errors if not isinstance(error, Halted)), errors[0])


class _Lane:
    def __init__(self, crew: Crew, station: Station, backlog: Backlog, clerk: Clerk) -> None:
        self._crew, self._station, self._backlog, self._clerk = crew, station, backlog, clerk
        self._offered: set[str] = set()
        self._unloaded: set[str] = set()
        self._warmed: set[str] = set()

    def drive(self) -> None:
        while self._station.place not in self._crew.roster.retired:
            if self._backlog.is_done:
                return
            if self._crew.run.halt.is_set():
                raise Halted
            try:
                self._step()
            except NoWorkersError as error:
                self._crew.lose(self._station, error)
        self._backlog.vacate(self._station)

    def _step(self) -> None:
        station, backlog = self._station, self._backlog
        pool = station.shelf.pool if station.shelf else None
        if pool and pool.lost:
            raise pool.lost
        finished_so_far = pool.finished if pool else 0
        taken = backlog.take(station, wants_more=pool is not None and pool.unfinished < 2 * pool.size)
        if isinstance(taken, Job):
            steps = taken.steps(station)
            if wait := self._advance(taken, steps):
                backlog.park(station, taken, steps, wait)
        elif taken:
            self._resume(taken)
        elif not (pool and (waiting := backlog.open_at(station))):
            backlog.await_change(station, _TICK_S)
        elif not self._use_idle_time(waiting):
            pool.await_news(finished_so_far, _TICK_S)

    def _resume(self, opened: OpenJob) -> None:
        if wait := self._advance(opened.job, opened.steps):
            opened.wait, opened.missing = wait, list(wait.binaries)
        else:
            self._backlog.release(self._station, opened)

    def _advance(self, job: Job, steps: Steps[None]) -> Wait | None:
        """None once the job has left this lane."""
        try:
            wait = next(steps, None)
        except ReferredError as referral:
            self._backlog.move(job, referral.station)
            return None
        except NoWorkersError as error:
            self._crew.lose(self._station, error)
            self._backlog.move(job, None)
            return None
        if wait is None or wait is PAPERWORK:
            if wait:
                self._clerk.take_over(steps)
            self._crew.close(job.case, self._station)
            self._backlog.finish()
            return None
        unseen = wait.binaries - self._offered
        self._unloaded |= unseen
        self._offered |= unseen
        return wait

    def _use_idle_time(self, waiting: list[OpenJob]) -> bool:
        for wait in (opened.wait for opened in waiting):
            if wait.warm_up and wait.kernel not in self._warmed:
                self._warmed.add(wait.kernel)
                wait.warm_up()
                return True
        built = self._station.shelf.built if self._station.shelf else {}
        batch = [binary for binary in self._unloaded if binary in built][:_PRELOADED_AT_ONCE]
        self._unloaded.difference_update(batch)
        # One that the pool spent no time on is still to be compiled, which needs the screen's deadline.
        if usable := [binary for binary in batch if built[binary].seconds and not built[binary].exclusion]:
            self._station.rig.preload(usable)
        return bool(batch)
