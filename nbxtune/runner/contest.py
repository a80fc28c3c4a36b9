"""One key of a sweep, from its stored entry to its new one. A budget or a guided search takes rounds."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from nbxtune.campaign.candidates import meets_where, select
from nbxtune.core.errors import StoreError
from nbxtune.core.events import CandidateResult, KeyResult, Outcome
from nbxtune.core.keys import Config
from nbxtune.core.plan import KernelPlan, KeyPlan
from nbxtune.core.trials import KernelFacts, Survey
from nbxtune.core.units import format_duration, format_size
from nbxtune.core.verdicts import Cause, ExcludedError, Exclusion, Tag, Verdict
from nbxtune.runner import entries
from nbxtune.runner.crew import Crew
from nbxtune.runner.crowning import crown, slowness_of
from nbxtune.runner.entrants import Entrant
from nbxtune.runner.jobs import PAPERWORK, Steps
from nbxtune.runner.key_work import KeyWork
from nbxtune.runner.ledger import Ledger, fingerprint_of
from nbxtune.runner.lineup import Lineup, needs_survey
from nbxtune.runner.stations import Station
from nbxtune.store.entry import Entry, SearchRecord, join_marks, mark
from nbxtune.workers.rig import OutOfTimeError

_REHEARSAL_ALLOWANCE_S = 40.0
_MAYBE_THE_CARD = (Verdict.SCREEN, Verdict.FOOTPRINT)


@dataclass(frozen=True)
class SweptKernel:
    plan: KernelPlan
    facts: KernelFacts
    grid: str
    ledger: Ledger | None
    """None where nothing is stored."""
    fresh: bool
    proving: bool

    @functools.cached_property
    def marks(self) -> dict[int, str]:
        """Of the plan's configs, by their ids: hashing them anew for each key takes milliseconds."""
        return {id(config): mark(config) for config in self.plan.configs or ()}


class Contest:
    def __init__(self, crew: Crew, kernel: SweptKernel, key_plan: KeyPlan) -> None:
        self.kernel, self.key = kernel, key_plan.key
        self.work = KeyWork(crew, kernel.plan, key_plan)
        self.lineup = Lineup()
        self.is_finished = False
        self._crew = crew
        self._is_prepared = False
        self._stored: Entry | None = None
        self._tried_before: set[str] = set()
        self._dealt: set[str] = set()
        self._winner: Entrant | None = None
        self._result: KeyResult | None = None

    @property
    def untried(self) -> dict[str, Config]:
        return {m: e.config for m, e in self.lineup.candidates.items() if not e.admitted}

    @property
    def has_winner(self) -> bool:
        return self._winner is not None

    @property
    def home(self) -> Station | None:
        """The card that has its times so far."""
        return self.work.station if self._dealt else None

    def steps(self, station: Station, chosen: Collection[str] | None, *, is_last: bool) -> Steps[None]:
        """A round with the chosen candidates (None: all that are left). An empty early one only prepares."""
        if station is not self.work.station or self.work.case.failures:
            self.work.move_to(station)
            for entrant in (*self.lineup.candidates.values(), *self.lineup.guests):
                entrant.forget()
        try:
            if not self._is_prepared:
                self._prepare()
                self._is_prepared = True
            if not self.is_finished and (chosen or is_last):
                yield from self._round(chosen, is_last=is_last)
        except ExcludedError as error:
            self._give_up(error.exclusion)
        except OutOfTimeError:
            self.finish(
                Outcome.FAILED,
                f"too big for the interpreter, which gave up after {format_duration(self._allowance_s)}. "
                "Give this kernel small shapes and a small grid under `rehearsal:`.",
            )

    def finish(self, outcome: Outcome, reason: str = "") -> None:
        """A winner of an earlier round stands, whatever ended the later one."""
        self.is_finished = True
        self.work.finish(self._result or KeyResult(self.key, outcome, reason), self._verdicts())

    def _prepare(self) -> None:
        plan, device = self.kernel.plan, self._crew.device
        if ledger := self.kernel.ledger:
            try:
                self._stored = ledger.store.read(device.name, device.triton, self.key)
            except StoreError as error:
                return self.finish(Outcome.FAILED, str(error))
        stored = self._stored
        stands = stored and stored.is_served and self._is_timed_alike(stored) and not self.kernel.fresh
        is_proven = stands and stored and entries.proves(stored, plan, self.work.key_plan)
        if stored and is_proven and self._covers_this_grid(stored.search):
            return self._keep(stored)
        with self._allowance():
            survey = self._survey() if needs_survey(plan, self.kernel.facts) else Survey()
        configs = self._select(plan.configs or survey.own_configs)
        self.lineup = Lineup(configs, self.kernel.marks)
        may_run = stored and stored.status != "revoked" and self._may_run(stored, configs)
        if stored and stands and may_run:
            self._tried_before = stored.search.marks
            self.lineup.set_aside(self._tried_before)
            if is_proven and not self.lineup.candidates:
                return self._keep(stored)
        if stored and may_run:
            self.lineup.add_incumbent(stored.config)
        default = plan.default or survey.default
        self.lineup.default_may_win = bool(default and self._meets_where(default))
        return self.lineup.add_rivals(plan, self.kernel.facts, survey)

    def _is_timed_alike(self, stored: Entry) -> bool:
        timed = self.work.key_plan.timed.shape
        return stored.timing.mode == self.kernel.plan.timing and stored.proof.shapes[0] == timed

    def _covers_this_grid(self, search: SearchRecord) -> bool:
        is_thorough = search.mode in ("exhaustive", self.kernel.plan.search)
        return search.grid == self.kernel.grid and is_thorough and not search.partial

    def _keep(self, stored: Entry) -> None:
        self._result = stored.as_result(Outcome.CURRENT)
        self.finish(Outcome.CURRENT)

    def _survey(self) -> Survey:
        plan = self.kernel.plan
        try:
            survey = self.work.rig.survey(self.work.subject)
        except ExcludedError:
            if plan.configs is None:
                raise
            # Each candidate meets the same obstacle, and gets its verdict then.
            return Survey()
        if plan.configs is None and not survey.own_configs:
            plan.source.fail(
                f"{plan.name} has no `grid` or `configs`, and {plan.call} does not launch {plan.kernel} "
                "through @triton.autotune. Add a `grid`."
            )
        return survey

    def _select(self, configs: Collection[Config]) -> list[Config]:
        return select(self.kernel.plan, self.work.key_plan.timed.shape, list(configs), dtype=self.key.dtype)

    def _may_run(self, stored: Entry, grid: list[Config]) -> bool:
        """Not if the code's parameters may have changed under it, or `where` now rules it out."""
        names = stored.config.keys()
        known = {*self.kernel.plan.parameter_sources, *(name for other in grid for name in other)}
        fits_the_grid = names <= known and any(other.keys() <= names for other in grid)
        return (stored.is_served or fits_the_grid) and self._meets_where(stored.config)

    def _meets_where(self, config: Config) -> bool:
        return meets_where(self.kernel.plan, self.work.key_plan.timed.shape, config, self.key.dtype)

    def _round(self, chosen: Collection[str] | None, *, is_last: bool) -> Steps[None]:
        work, lineup = self.work, self.lineup
        # On a new card, the earlier rounds' candidates are raced again.
        self._dealt.update(lineup.candidates if chosen is None else chosen)
        picked = [entrant for m, entrant in lineup.candidates.items() if m in self._dealt]
        # The stored winner goes first, since it sets a tight budget. Rivals must set none, and go last.
        in_order = [*filter(None, [lineup.incumbent]), *picked, *lineup.guests]
        batch = [entrant for entrant in dict.fromkeys(in_order) if not entrant.admitted]
        for entrant in batch:
            entrant.admitted = True
        yield from work.build(batch)
        with self._allowance():
            work.screen([entrant for entrant in batch if entrant.is_candidate], lineup.fastest_us)
            if lineup.running:
                work.screen([entrant for entrant in batch if not entrant.is_candidate], lineup.fastest_us)
        if (
            (default := lineup.default) in batch
            and default
            and default.exclusion
            and not default.is_candidate
        ):
            self._crew.say(
                None, f"{self.key}: no gain is given, since the default is out: {default.exclusion}."
            )
        ranking = yield from crown(work, lineup, proving=self.kernel.proving)
        if lineup.incumbent and lineup.incumbent.exclusion and lineup.bring_back():
            self._tried_before, is_last = set(), False
        is_last = (is_last and bool(ranking)) or not self.untried
        if not ranking and is_last:
            self._doubt_the_card()
        self._revoke_if_wrong()
        yield PAPERWORK
        self._winner, self._result = None, None
        if ranking:
            self._winner, self._result = ranking[0], self._settle(ranking, is_last=is_last)
        if is_last or (self._result and self._result.outcome == Outcome.UNSTORED):
            self.finish(Outcome.FAILED, "" if ranking else self._why_none_won())

    def _doubt_the_card(self) -> None:
        """Bad memory makes every config wrong, and another process can leave room for none."""
        exclusions = (entrant.exclusion for entrant in self.lineup.candidates.values())
        if out := next((e for e in exclusions if e and e.verdict in _MAYBE_THE_CARD), None):
            self.work.doubt((self.key, out.verdict), f"no config passed there ({out})")

    def _revoke_if_wrong(self) -> None:
        stored, incumbent, ledger = self._stored, self.lineup.incumbent, self.kernel.ledger
        if not (stored and incumbent and ledger and stored.status != "revoked"):
            return
        if (
            stored.config == incumbent.config
            and (out := incumbent.exclusion)
            and out.verdict == Verdict.SCREEN
        ):
            self.work.doubt((self.key, out.verdict), f"the stored winner failed there ({out})")
            ledger.revoke(stored, str(out))
            self._stored = None

    def _settle(self, ranking: list[Entrant], *, is_last: bool) -> KeyResult:
        work, winner, ledger = self.work, ranking[0], self.kernel.ledger
        timing = entries.measurement(
            work, self.lineup, winner, next((e for e in ranking[1:] if e.is_running), None)
        )
        result = KeyResult(
            self.key,
            Outcome.TRIED if winner.proof else Outcome.REPLAYED,
            config=winner.config,
            time_us=winner.final_us,
            uncertainty_us=timing.uncertainty_us,
            default_us=timing.default_us,
            baseline_us=timing.baseline_us,
            deviation=winner.proof.deviation if winner.proof else None,
            partial=not is_last,
        )
        if work.swap.fired:
            growth = f"swap grew by {format_size(work.swap.growth_bytes)}"
            self._crew.say(
                Tag.SWAP, f"{self.key}: {growth}, so its winner is not stored. The next sweep tries again."
            )
            return replace(result, outcome=Outcome.UNSTORED, reason=growth)
        if work.control.fired:
            return replace(result, outcome=Outcome.UNSTORED, reason="the card was disturbed")
        if ledger is None or winner.proof is None:
            return result
        plan, device = self.kernel.plan, self._crew.device
        entry = Entry(
            self.key,
            device.name,
            device.triton,
            winner.config,
            winner.proof.status,
            winner.final_us or 0.0,
            timing,
            winner.proof,
            self._search_record(is_last=is_last),
            fingerprint_of(plan, self.kernel.facts, self.key.dtype),
            ledger.store.relative(plan.campaign_file),
            entries.limits_of(plan, winner.config, winner.proof, self.key.dtype),
        )
        self._stored = ledger.record(entry, self._stored)
        covers = self._stored.proof.covers
        return self._stored.as_result(Outcome.TUNED, "" if covers.needs_config else covers.lookup_only)

    def _search_record(self, *, is_last: bool) -> SearchRecord:
        """A config that the machine had no room for today is left for the next sweep."""
        mode, candidates = self.kernel.plan.search, self.lineup.candidates
        put_off = {m for m, e in candidates.items() if e.exclusion and e.exclusion.is_for_lack_of_room}
        judged = {m for m, e in candidates.items() if e.samples_us or e.exclusion}
        grid = "" if put_off and mode == "exhaustive" else self.kernel.grid
        return SearchRecord(mode, not is_last, grid, join_marks((self._tried_before | judged) - put_off))

    def _why_none_won(self) -> str:
        candidates = self._verdicts()
        reasons = [c.exclusion for c in candidates if c.exclusion and c.verdict == Verdict.SCREEN]
        reference = self.kernel.plan.reference
        if reference and reasons and all(exclusion.reason == Cause.MISSHAPEN for exclusion in reasons):
            reference.source.fail(
                f"{reference} does not match the call for {self.key}: {reasons[0].detail}. "
                "It must return what `call` returns, and write what `call` writes."
            )
        return entries.why_none_won(self.kernel.plan, candidates)

    def _give_up(self, exclusion: Exclusion) -> None:
        if exclusion.verdict == Verdict.UNTRIED:
            return self.finish(Outcome.SKIPPED, exclusion.detail or exclusion.reason)
        if exclusion.verdict == Verdict.FOOTPRINT:
            self.work.doubt((self.key, exclusion.verdict), str(exclusion))
            self._crew.say(Tag.FOOTPRINT, f"{self.key}: {exclusion}.")
        else:
            self.work.fault(exclusion)
        return self.finish(Outcome.FAILED, f"{exclusion}.")

    def _verdicts(self) -> tuple[CandidateResult, ...]:
        slow = slowness_of(self.work, self.lineup)
        return tuple(
            entrant.result(None, Verdict.WON)
            if entrant is self._winner
            else entrant.result(
                entrant.exclusion or slow.get(entrant),
                Verdict.BEATEN if entrant.samples_us and self._winner else Verdict.UNTRIED,
            )
            for entrant in self.lineup.candidates.values()
        )

    @property
    def _allowance_s(self) -> float:
        return max(_REHEARSAL_ALLOWANCE_S, self.kernel.plan.rules.launch_timeout_s * 4 / 3)

    @contextlib.contextmanager
    def _allowance(self) -> Iterator[None]:
        rig = self.work.rig
        rig.give_up_at = time.monotonic() + self._allowance_s if rig.info.is_rehearsal else math.inf
        try:
            yield
        finally:
            rig.give_up_at = math.inf
