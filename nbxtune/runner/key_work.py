"""The steps that put entrants through one key on a device: build, screen, race and prove."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nbxtune.core.coverage import Coverage
from nbxtune.core.events import CandidateResult, KeyFinished, KeyResult
from nbxtune.core.keys import describe
from nbxtune.core.plan import KernelPlan, KeyPlan, Problem
from nbxtune.core.trials import Checked, Rival, Subject
from nbxtune.core.verdicts import Cause, ExcludedError, Exclusion, Tag, Verdict
from nbxtune.rules.noise import ControlWatch
from nbxtune.rules.slowness import Pace
from nbxtune.rules.swap import SwapWatch
from nbxtune.runner.crew import Crew
from nbxtune.runner.entrants import Entrant
from nbxtune.runner.jobs import Steps, Wait
from nbxtune.runner.roster import Case, Failure
from nbxtune.runner.selection import reproducing_command
from nbxtune.runner.stations import Station
from nbxtune.search.race import Race
from nbxtune.store.entry import Proof
from nbxtune.workers.rig import Rig, SampleFailedError

# A config that is wrong on one launch in three survives these with a chance of 1 in 17,000.
_LAUNCHES_AT_TIMED_SIZE = 24
_LAUNCHES_AT_OTHER_SIZES = 3
_SAMPLES_TO_FIND_A_FAULT = 8


class KeyWork:
    """A step raises ExcludedError where the whole key is out, and ReferredError where its card may be."""

    def __init__(self, crew: Crew, plan: KernelPlan, key_plan: KeyPlan) -> None:
        self.crew, self.run, self.key_plan, self.key = crew, crew.run, key_plan, key_plan.key
        self.station: Station | None = None
        self.case = Case()
        # The plan travels with every request, and no worker needs its grid.
        self.plan = replace(plan, configs=None, config_conditions=(), shape_conditions=(), open_conditions=())
        self.subject = self._subject(key_plan.timed, "race")
        self.oracle_us: float | None = None
        self.swap = SwapWatch()
        self.control = ControlWatch()
        self.clocks_mhz: dict[str, int] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        self._rng = random.Random(self.subject.seed)
        self._checks_passed = 0

    @property
    def rig(self) -> Rig:
        assert self.station is not None
        return self.station.rig

    def move_to(self, station: Station) -> None:
        """Times from two cards are never compared, so the caller's entrants must forget theirs."""
        self.station, self._checks_passed = station, 0
        self.oracle_us, self.swap, self.control, self.clocks_mhz = None, SwapWatch(), ControlWatch(), {}

    def at(self, problem: Problem) -> KeyWork:
        """The same key on the same card, for a race at another of its sizes."""
        other = copy.copy(self)
        other.subject = self._subject(problem, "another race")
        return other

    def doubt(self, charge: object, text: str, *, is_of_one_trial: bool = False) -> None:
        """Comes before anything is blamed for a failure that may be the card's. Returns if it stands."""
        assert self.station is not None
        failure = Failure(self.station, (self.plan.name, charge), text, self._checks_passed, is_of_one_trial)
        self.crew.doubt(self.key, self.case, failure)

    def build(self, entrants: Sequence[Entrant]) -> Steps[None]:
        needs = self._trace(self.subject, entrants, urgent=False)
        if first := next((entrant for entrant in entrants if not entrant.exclusion), None):
            warm_up = functools.partial(self.rig.warm_up, self.subject, first.trial)
            yield Wait(set().union(*needs.values()), self.plan.name, warm_up)
        self.swap.restart()
        for entrant, binaries in needs.items():
            if exclusion := self._failure_among(binaries):
                self.exclude(entrant, exclusion)

    def screen(self, entrants: Sequence[Entrant], fastest_us: float | None = None) -> None:
        if not (entrants := [entrant for entrant in entrants if not entrant.exclusion]):
            return
        with self._timing("oracle"):
            opened = self.rig.open(self.subject)
        self.oracle_us = opened.oracle_us
        self.swap.read(opened.swap_bytes)
        with self._timing("screen"):
            answers = self.rig.screen(
                self.subject, [e.trial for e in entrants], Pace(self.oracle_us, fastest_us)
            )
            for entrant, checked in zip(entrants, answers, strict=True):
                self.swap.read(checked.swap_bytes)
                if checked.exclusion:
                    self.exclude(entrant, checked.exclusion)
                else:
                    entrant.deviation = checked.deviation
                    self._checks_passed += 1

    def race(self, contenders: Sequence[Entrant], guests: Sequence[Entrant]) -> list[Entrant]:
        """The contenders that are still running, fastest first. A disturbed race is run once more."""
        entrants = [entrant for entrant in dict.fromkeys([*contenders, *guests]) if entrant.is_running]
        places = {entrant: place for place, entrant in enumerate(entrants)}
        with self._timing("race"):
            for is_last_try in (False, True):
                self.control = ControlWatch()
                standings = Race(functools.partial(self._sample, entrants), self._rng).run(
                    [places[e] for e in contenders if e.is_running],
                    [places[e] for e in guests if e.is_running],
                )
                if not self.control.fired:
                    break
                if is_last_try:
                    self.doubt((self.key, Tag.NOISE), "the card was disturbed")
                then = "so these times do not count" if is_last_try else "so the key is timed again"
                self.crew.say(
                    Tag.NOISE,
                    f"{self.key}: the card was disturbed (a fixed control took {self.control.slowdown:.1f} x "
                    f"its usual time), {then}. Is another process using it, or is it throttling?",
                )
        for entrant, place in places.items():
            entrant.samples_us += standings.samples_us.get(place, ())
            entrant.final = standings.finals.get(place)
        return [entrants[place] for place in standings.order]

    def prove_first(self, entrants: Sequence[Entrant]) -> Steps[None]:
        """Proves them in order until one passes. Their binaries for the other sizes are compiled together."""
        problems = (self.key_plan.timed, *self.key_plan.also_proven)
        subjects = [self._subject(problem, "proof", index) for index, problem in enumerate(problems)]
        obstacles: dict[tuple[Entrant, int], set[str] | Exclusion] = {}
        for index, subject in enumerate(subjects[1:], 1):
            stand_ins = [Entrant(entrant.trial, is_candidate=False) for entrant in entrants]
            needs = self._trace(subject, stand_ins, urgent=True)
            for entrant, stand_in in zip(entrants, stand_ins, strict=True):
                obstacles[entrant, index] = stand_in.exclusion or needs[stand_in]
        if binaries := set().union(*(needs for needs in obstacles.values() if isinstance(needs, set))):
            yield Wait(binaries)
            self.swap.restart()
        for entrant in entrants:
            with self._timing("proof"):
                self._prove(
                    entrant, subjects, [obstacles.get((entrant, i), set()) for i in range(len(subjects))]
                )
            if entrant.proof:
                return

    def exclude(self, entrant: Entrant, exclusion: Exclusion) -> None:
        if exclusion.reason == Cause.UNREHEARSABLE:
            raise ExcludedError(exclusion)
        if exclusion.verdict == Verdict.FAULT and (entrant.is_candidate or entrant.is_named):
            self.fault(exclusion, entrant)
        entrant.exclusion = exclusion

    def fault(self, exclusion: Exclusion, entrant: Entrant | None = None) -> None:
        text = f"{exclusion}, under {entrant}" if entrant else str(exclusion)
        self.doubt((str(entrant), exclusion.reason), text, is_of_one_trial=entrant is not None)
        if entrant:
            # The report below may end the run.
            entrant.exclusion = exclusion
        config = entrant.config if entrant and not isinstance(entrant.trial, Rival) else None
        command = reproducing_command(self.run.options, self.plan, self.key_plan, config)
        who = f", {'config ' if config is not None else ''}{entrant}" if entrant else ""
        self.crew.fault(
            f"{self.key}{who}: {exclusion}. To reproduce: {command}",
            go_on=self.run.options.keep_going or self.plan.rules.on_fault == "continue",
        )

    def finish(self, result: KeyResult, candidates: tuple[CandidateResult, ...]) -> None:
        result = replace(result, verdicts=dict(Counter(str(candidate.verdict) for candidate in candidates)))
        seconds = {step: round(spent, 4) for step, spent in self.seconds.items()}
        shelf, card = (self.station.shelf, self.station.place) if self.station else (None, "")
        compile_s = round(shelf.seconds_for((self.crew, self.key)), 4) if shelf else 0.0
        self.crew.report(
            KeyFinished(
                result, self.key_plan.timed.shape, candidates, self.oracle_us, seconds, compile_s, card
            )
        )

    def _subject(self, problem: Problem, *purpose: object) -> Subject:
        return Subject(self.plan, problem, self.run.seed(self.key.identity, *purpose))

    def _trace(
        self, subject: Subject, entrants: Sequence[Entrant], *, urgent: bool
    ) -> dict[Entrant, set[str]]:
        shelf = self.station.shelf if self.station else None
        try:
            with self._timing("trace"):
                traces = list(self.rig.trace(subject, [entrant.trial for entrant in entrants]))
        except ExcludedError as error:
            if error.exclusion.verdict != Verdict.FOOTPRINT:
                raise
            for entrant in entrants:
                self.exclude(entrant, error.exclusion)
            return {}
        if shelf:
            costed = [
                (binary, entrant.compile_cost)
                for entrant, traced in zip(entrants, traces, strict=True)
                for binary in traced.binaries
                if binary.id not in shelf.built
            ]
            shelf.pool.submit(shelf, self.plan, costed, owner=(self.crew, self.key), urgent=urgent)
        queued = shelf.known if shelf else set()
        needs = {}
        for entrant, traced in zip(entrants, traces, strict=True):
            needs[entrant] = {
                name for binary in traced.binaries for name in (binary.id, binary.launcher_id)
            } & queued
            if traced.exclusion:
                self.exclude(entrant, traced.exclusion)
        return needs

    def _failure_among(self, binaries: set[str]) -> Exclusion | None:
        built = self.station.shelf.built if self.station and self.station.shelf else {}
        for binary in sorted(binaries):
            if exclusion := built[binary].exclusion:
                return exclusion
        return None

    def _prove(
        self, entrant: Entrant, subjects: list[Subject], obstacles: list[set[str] | Exclusion]
    ) -> None:
        passed: list[Checked] = []
        proven, skipped = [], []
        for subject, obstacle in zip(subjects, obstacles, strict=True):
            is_timed = subject is subjects[0]
            exclusion = obstacle if isinstance(obstacle, Exclusion) else self._failure_among(obstacle)
            if exclusion is None:
                passed.append(self._prove_size(entrant, subject, is_timed=is_timed))
                exclusion = passed[-1].exclusion
            if exclusion is None:
                proven.append(subject.problem.shape)
                self._checks_passed += 1
            elif not is_timed and (
                exclusion.verdict == Verdict.FOOTPRINT or exclusion.reason == Cause.OUT_OF_MEMORY
            ):
                skipped.append(subject.problem.shape)
            else:
                where = f"in the proof at {describe(subject.problem.shape)}"
                if exclusion.verdict == Verdict.FAULT and not is_timed and not self.plan.captured:
                    where += " (if the code is not meant for that size, rule it out with `where`)"
                self.exclude(
                    entrant, replace(exclusion, detail=", ".join(filter(None, (exclusion.detail, where))))
                )
                return
        passed = [checked for checked in passed if not checked.exclusion]
        worst = max(
            passed, key=lambda checked: (checked.deviation / (checked.tolerance or 1), checked.tolerance)
        )
        witnessed = [launch for checked in passed for launch in checked.witnessed]
        entrant.proof = Proof(
            self.plan.judged_by,
            min(float(f"{worst.deviation:.3g}"), worst.tolerance),
            worst.tolerance,
            tuple(proven),
            tuple(skipped),
            sum(checked.launches for checked in passed),
            all(checked.bitwise for checked in passed),
            Coverage.of(witnessed, dict(self.key.parts), proven[0], entrant.config),
        )

    def _prove_size(self, entrant: Entrant, subject: Subject, *, is_timed: bool) -> Checked:
        try:
            launches = _LAUNCHES_AT_TIMED_SIZE if is_timed else _LAUNCHES_AT_OTHER_SIZES
            return self.rig.prove(subject, entrant.trial, launches)
        except ExcludedError as error:
            if error.exclusion.reason == Cause.OUT_OF_MEMORY and not is_timed:
                return Checked(error.exclusion)
            raise

    def _sample(self, entrants: list[Entrant], order: list[int]) -> list[float | None]:
        while running := [place for place in order if entrants[place].is_running]:
            places = list(dict.fromkeys(running))
            positions = {place: position for position, place in enumerate(places)}
            try:
                samples = self.rig.sample(
                    self.subject, [entrants[place].trial for place in places], [positions[p] for p in running]
                )
            except SampleFailedError as error:
                self._blame([entrants[place] for place in places], error)
                continue
            self.swap.read(samples.swap_bytes)
            self.control.read(samples)
            self.clocks_mhz = samples.clocks_mhz
            times = iter(samples.times_us)
            return [next(times) if entrants[place].is_running else None for place in order]
        return [None] * len(order)

    def _blame(self, suspects: list[Entrant], error: SampleFailedError) -> None:
        """A card reports a fault some launches late, so each suspect is run alone."""
        if self.rig.info.is_rehearsal or len(suspects) == 1:
            self.exclude(suspects[error.suspect], error.exclusion)
            return
        for suspect in suspects:
            try:
                self.rig.sample(self.subject, [suspect.trial], [0] * _SAMPLES_TO_FIND_A_FAULT)
            except SampleFailedError as again:
                self.exclude(suspect, again.exclusion)
        if all(suspect.is_running for suspect in suspects):
            detail = f"{error.exclusion.detail}, during the race; no config repeats it alone"
            raise ExcludedError(replace(error.exclusion, detail=detail))

    @contextlib.contextmanager
    def _timing(self, step: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.seconds[step] += time.monotonic() - began
