"""The cards of one kind under one Triton. They share a run's keys, and any of them can take any key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nbxtune.core.events import KeyFinished, KeyResult, Outcome, kind_label
from nbxtune.core.keys import Key
from nbxtune.core.plan import KernelPlan
from nbxtune.core.trials import KernelFacts
from nbxtune.core.verdicts import ExcludedError, Tag
from nbxtune.runner.roster import Case, Failure, ReferredError, Roster
from nbxtune.runner.stations import Station
from nbxtune.workers.nursery import Halted, NoWorkersError

if TYPE_CHECKING:
    from nbxtune.runner.run import Run


class Crew:
    def __init__(self, run: Run, stations: Sequence[Station], *, is_only_kind: bool) -> None:
        self.run = run
        self.device = stations[0].rig.info
        self.roster = Roster(stations)
        self.results: dict[Key, KeyResult] = {}
        self._prefix = "" if is_only_kind else f"{kind_label(self.device.name, self.device.triton)}: "

    @property
    def is_gone(self) -> bool:
        return not self.roster.serving

    def describe(self, plan: KernelPlan) -> KernelFacts | None:
        """None once there is no card left to ask."""
        for shelf in filter(None, (station.shelf for station in self.roster.serving)):
            shelf.pool.prime(shelf, replace(plan, configs=None))
        for station in self.roster.serving:
            try:
                return station.rig.describe(plan)
            except NoWorkersError as error:
                self.lose(station, error)
            except ExcludedError as error:
                plan.source.fail(
                    f"the code of {plan.name} cannot be loaded: {error.exclusion}. Try importing it by hand."
                )
        return None

    def say(self, tag: Tag | None, text: str) -> None:
        self.run.say(tag, self._prefix + text)

    def fault(self, text: str, *, go_on: bool) -> None:
        self.run.fault(self._prefix + text, go_on=go_on)

    def report(self, event: KeyFinished) -> None:
        result = self.results[event.result.key] = self._stamped(event.result)
        self.run.emit(replace(event, result=result))

    def result_of(self, key: Key, why_unfinished: str) -> KeyResult:
        return self.results.get(key) or self._stamped(KeyResult(key, Outcome.UNFINISHED, why_unfinished))

    def doubt(self, key: Key, case: Case, failure: Failure) -> None:
        """Returns if the failure stands, and raises ReferredError if another card is to be asked."""
        if other := self.roster.hear(case, failure):
            self.say(None, f"{key} moves from {failure.station.place} to {other.place}: {failure.text}.")
            raise ReferredError(other)

    def close(self, case: Case, station: Station) -> None:
        for failure in self.roster.close(case, station):
            if self.roster.retire(failure.station.place, even_the_last=False):
                why = f"It keeps failing where others do not, last with: {failure.text}."
                self.run.note_retired(failure.station.place, why)

    def lose(self, station: Station, error: NoWorkersError) -> None:
        """Raises Halted if that was the last card of the whole run."""
        if self.run.halt.is_set():
            raise Halted
        if not self.roster.retire(station.place, even_the_last=True):
            return
        if self.is_gone:
            where = f"{station.place}: " if station.machine or self.run.retired else ""
            self.fault(f"{where}{error}", go_on=not all(crew.is_gone for crew in self.run.crews))
        else:
            self.run.note_retired(station.place, str(error))

    def _stamped(self, result: KeyResult) -> KeyResult:
        return replace(result, device=self.device.name, triton=self.device.triton)
