"""Shares one crew's jobs among its stations."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nbxtune.core.trials import Built
from nbxtune.runner.jobs import Job, Steps, Wait
from nbxtune.runner.roster import Roster
from nbxtune.runner.stations import Station

# Keys traced ahead, so that a machine's pool has work. More would only hold memory.
_MOST_KEYS_OPEN = 128
_LEAST_FOR_A_STATION = 8


@dataclass(eq=False)
class OpenJob:
    job: Job
    steps: Steps[None]
    wait: Wait
    missing: list[str]
    is_movable: bool
    """It has only been traced, so little is lost if another card takes it."""

    def is_ready(self, built: Mapping[str, Built]) -> bool:
        while self.missing and self.missing[-1] in built:
            self.missing.pop()
        return not self.missing


class Backlog:
    def __init__(self, roster: Roster, jobs: Iterable[Job]) -> None:
        self._roster, self._new = roster, iter(jobs)
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._has_new = True
        self._unfinished = 0
        self._orphans: deque[Job] = deque()
        self._inboxes: dict[Station, deque[Job]] = {station: deque() for station in roster.serving}
        # Oldest first, so that a key is finished and stored before later ones are raced.
        self._open: dict[Station, list[OpenJob]] = {station: [] for station in self._inboxes}
        neighbours = Counter(station.machine for station in self._open)
        self._most_open = {
            station: max(_LEAST_FOR_A_STATION, _MOST_KEYS_OPEN // neighbours[station.machine])
            for station in self._open
        }

    @property
    def is_done(self) -> bool:
        """Until then an idle station may yet be handed another's key."""
        with self._lock:
            return not self._has_new and not self._unfinished

    def open_at(self, station: Station) -> list[OpenJob]:
        with self._lock:
            return list(self._open[station])

    def take(self, station: Station, *, wants_more: bool) -> Job | OpenJob | None:
        """A job to open if the station has none that is ready, or `wants_more`; else its oldest ready one."""
        built = station.shelf.built if station.shelf else {}
        with self._lock:
            opened, inbox = self._open[station], self._inboxes[station]
            if inbox and inbox[0].case.failures:
                return inbox.popleft()
            ready = next((each for each in opened if each.is_ready(built)), None)
            # Others are waiting to hear how a referred key fares.
            may_open = ready is None or (wants_more and not ready.job.case.failures)
            if may_open and len(opened) < self._most_open[station] and (job := self._unopened(station)):
                return job
            if ready:
                ready.is_movable = False
            return ready if opened else self._stolen(station, built)

    def park(self, station: Station, job: Job, steps: Steps[None], wait: Wait) -> None:
        """For a job's first wait."""
        is_movable = job.home is None and not job.case.failures
        with self._lock:
            opened = self._open[station]
            place = 0 if job.case.failures else len(opened)
            opened.insert(place, OpenJob(job, steps, wait, list(wait.binaries), is_movable))

    def release(self, station: Station, opened: OpenJob) -> None:
        with self._lock:
            self._open[station].remove(opened)

    def finish(self) -> None:
        with self._lock:
            self._unfinished -= 1
            if not self._unfinished:
                self._changed.notify_all()

    def move(self, job: Job, station: Station | None) -> None:
        """To the front of that station's line, or to whichever is free first."""
        with self._lock:
            job.home = station
            if station and station.place not in self._roster.retired:
                self._inboxes[station].appendleft(job)
            else:
                self._orphans.append(job)
            self._changed.notify_all()

    def vacate(self, station: Station) -> None:
        with self._lock:
            self._orphans += [*(each.job for each in self._open[station]), *self._inboxes[station]]
            self._open[station].clear()
            self._inboxes[station].clear()
            self._changed.notify_all()

    def await_change(self, station: Station, timeout_s: float) -> None:
        with self._lock:
            if (self._has_new or self._unfinished) and not self._orphans and not self._inboxes[station]:
                self._changed.wait(timeout_s)

    def _unopened(self, station: Station) -> Job | None:
        if line := self._inboxes[station] or self._orphans:
            return line.popleft()
        if self._roster.is_suspect(station):
            return None
        for job in self._new:
            self._unfinished += 1
            if job.home is None or job.home is station or job.home.place in self._roster.retired:
                return job
            self._inboxes[job.home].append(job)
            self._changed.notify_all()
        self._has_new = False
        return None

    def _stolen(self, thief: Station, built: Mapping[str, Built]) -> Job | None:
        """The last in the longest line, if the thief would have nothing to compile for it."""
        if self._roster.is_suspect(thief):
            return None
        for opened in sorted(self._open.values(), key=len, reverse=True):
            for each in opened[:0:-1]:
                if each.is_movable and built.keys() >= each.wait.binaries:
                    opened.remove(each)
                    return each.job
        return None
