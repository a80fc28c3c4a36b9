"""What `sweep` and `certify` share: the workers, the record, and the ways in which a run ends."""

from __future__ import annotations

import contextlib
import gc
import random
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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
    Progress,
    RunFinished,
    RunResult,
    RunStarted,
)
from nbxtune.core.keys import digest
from nbxtune.core.verdicts import Tag
from nbxtune.runner.crew import Crew
from nbxtune.runner.journal import USUAL_FOLDER, Journal
from nbxtune.runner.shards import Shard
from nbxtune.runner.sites import Site
from nbxtune.runner.stations import Opening, Station, open_stations
from nbxtune.workers.machine import Machine
from nbxtune.workers.nursery import Halted, NoWorkersError
from nbxtune.workers.pool import CompilePool

_MOST_JOBS = 1024
# A key makes thousands of objects and hardly a cycle. Collecting as usual took a sixth of its time.
_OBJECTS_PER_COLLECTION = 100_000


@dataclass(frozen=True)
class RunOptions:
    store: Path | None = None
    out: Path | None = None
    device: str = "auto"
    only: tuple[str, ...] = ()
    keep_going: bool = False
    jobs: int | None = None
    shard: Shard | None = None
    ray: str | None = None
    seed: int = field(default_factory=lambda: random.SystemRandom().randrange(2**31))
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.jobs is not None and not 1 <= self.jobs <= _MOST_JOBS:
            raise UsageError(f"--jobs must be from 1 to {_MOST_JOBS}. Leave it out to use every core.")

    @property
    def runs_folder(self) -> Path:
        return self.out or USUAL_FOLDER


class Run:
    def __init__(
        self, command: Literal["sweep", "certify"], options: RunOptions, site: Site | None, listener: Listener
    ) -> None:
        self.options = options
        self._site = site
        self.halt = site.halt if site else threading.Event()
        self.crews: list[Crew] = []
        self.retired: list[str] = []
        self.total_keys = 0
        self._pools: list[CompilePool] = []
        self._command, self._listener = command, listener
        self._journal: Journal | None = Journal(options.runs_folder, command, options.began)
        self.directory = self._journal.directory
        self._lock = threading.RLock()
        self._finished_keys = 0
        self._faults = 0
        self._interrupted = False

    def start_workers(self, keys: int) -> None:
        assert self._site is not None
        openings = self._open(self._site.machines(self.directory, self.options.jobs), keys)
        stations = [station for opening in openings for station in opening.stations]
        unusable = [pair for opening in openings for pair in opening.unusable.items()]
        if not stations:
            place, error = unusable[0]
            raise NoWorkersError(f"{place}: {error}") if unusable[1:] or self.options.ray else error
        self.start(stations, self._site.remark)
        for place, error in unusable:
            self.note_retired(place, str(error))

    def start(self, stations: Sequence[Station], remark: str) -> None:
        kinds: dict[tuple[str, str], list[Station]] = {}
        for station in stations:
            kinds.setdefault((station.rig.info.name, station.rig.info.triton), []).append(station)
        for kind, alike in kinds.items():
            self.crews.append(Crew(self, alike, is_only_kind=len(kinds) == 1))
            self.emit(RunStarted(*kind, remark, tuple(dict.fromkeys(s.place for s in alike if s.place))))

    def _open(self, machines: Sequence[Machine], keys: int) -> list[Opening]:
        def open_one(machine: Machine) -> Opening:
            return open_stations(machine, self.options.jobs, keys, self._pools)

        if len(machines) == 1:
            return [open_one(machines[0])]
        with ThreadPoolExecutor(len(machines)) as threads:
            try:
                return list(threads.map(open_one, machines))
            except BaseException:
                self.halt.set()
                raise

    def note_retired(self, place: str, why: str) -> None:
        self.retired.append(place)
        self.say(Tag.DEVICE, f"{place} is retired, and its keys go to the others. {why}")

    def show_progress(self) -> None:
        compiling = sum(pool.unfinished for pool in self._pools if not pool.lost)
        self.emit(Progress(self._finished_keys, self.total_keys, compiling))

    def seed(self, *purpose: object) -> int:
        return int(digest([self.options.seed, *purpose]), 16) % 2**62

    def emit(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, KeyFinished):
                self._finished_keys += 1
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
        usual_pace = gc.get_threshold()
        try:
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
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
            gc.set_threshold(*usual_pace)
            alarm.cancel()
            self.halt.set()
            for pool in self._pools:
                pool.close()

    def finish(self, store: Path | None, keys: list[KeyResult], unreadable: int = 0) -> RunResult:
        device = " + ".join(dict.fromkeys(crew.device.name for crew in self.crews)) or "no device"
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
            tuple(self.retired),
            str(self.options.shard) if self.options.shard else None,
        )
        self.emit(RunFinished(result))
        if self._journal:
            self._journal.close()
        return result
