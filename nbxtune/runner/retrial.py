"""One stored winner, proven and timed again."""

from __future__ import annotations

from dataclasses import replace

from nbxtune.core.errors import StoreError
from nbxtune.core.events import KeyResult, Outcome
from nbxtune.core.plan import KernelPlan, KeyPlan
from nbxtune.core.trials import KernelFacts, Survey
from nbxtune.core.units import format_time_us
from nbxtune.core.verdicts import ExcludedError, Exclusion, Tag, Verdict
from nbxtune.rules import regression
from nbxtune.runner import entries
from nbxtune.runner.crew import Crew
from nbxtune.runner.entrants import Entrant
from nbxtune.runner.jobs import PAPERWORK, Job, Steps
from nbxtune.runner.key_work import KeyWork
from nbxtune.runner.ledger import Ledger, estimate_of, fingerprint_of
from nbxtune.runner.lineup import Lineup, needs_survey
from nbxtune.runner.stations import Station
from nbxtune.store.entry import Entry, SearchRecord


class Retrial:
    def __init__(
        self,
        crew: Crew,
        ledger: Ledger,
        plan: KernelPlan,
        key_plan: KeyPlan,
        facts: KernelFacts,
        entry: Entry,
        max_slowdown: float,
    ) -> None:
        self._crew, self._ledger, self._plan, self._facts = crew, ledger, plan, facts
        self._entry, self._max_slowdown = entry, max_slowdown
        self._work = KeyWork(crew, plan, key_plan)
        self._is_ours = entry.triton == crew.device.triton
        self._lineup = Lineup([entry.config])
        (self._winner,) = self._lineup.candidates.values()

    @property
    def job(self) -> Job:
        return Job(self._steps, self._work.case)

    def _steps(self, station: Station) -> Steps[None]:
        work, winner = self._work, self._winner
        work.move_to(station)
        winner.forget()
        try:
            # The review of its kernel may just have marked it stale.
            self._entry = (
                self._ledger.store.read(self._entry.device, self._entry.triton, work.key) or self._entry
            )
            result = yield from self._retry()
        except ExcludedError as error:
            if error.exclusion.verdict == Verdict.FAULT:
                work.fault(error.exclusion)
            result = KeyResult(work.key, Outcome.FAILED, f"it could not be checked: {error.exclusion}.")
        except StoreError as error:
            result = KeyResult(work.key, Outcome.FAILED, str(error))
        candidate = winner.result(winner.exclusion, Verdict.WON if winner.proof else Verdict.UNTRIED)
        work.finish(result, (candidate,))

    def _retry(self) -> Steps[KeyResult]:
        work, lineup, winner = self._work, self._lineup, self._winner
        if reason := entries.why_unfit(self._entry, self._plan, self._facts):
            return KeyResult(work.key, Outcome.FAILED, f"{reason}. Sweep it again.")
        survey = work.rig.survey(work.subject) if needs_survey(self._plan, self._facts) else Survey()
        lineup.add_rivals(self._plan, self._facts, survey)
        second = self._entry.timing.runner_up
        runner_up = None if second is None else Entrant(second, is_candidate=False)
        others = [entrant for entrant in (*lineup.guests, runner_up) if entrant and entrant is not winner]
        yield from work.build([winner, *others])
        if not winner.exclusion:
            yield from work.prove_first([winner])
        if not winner.exclusion:
            work.screen([winner])
        if not winner.exclusion:
            work.screen(others)
            work.race([winner], others)
        if winner.exclusion:
            if (out := winner.exclusion).verdict != Verdict.FAULT:
                work.doubt((work.key, out.verdict), f"the stored winner failed there ({out})")
            return self._failed(out)
        yield PAPERWORK
        assert winner.proof is not None
        now = replace(
            self._entry,
            triton=self._crew.device.triton,
            status=winner.proof.status,
            reason="",
            time_us=winner.final_us or 0.0,
            timing=entries.measurement(work, lineup, winner, runner_up),
            proof=winner.proof,
            fingerprint=fingerprint_of(self._plan, self._facts, work.key.dtype),
            campaign=self._ledger.store.relative(self._plan.campaign_file),
            where=entries.limits_of(self._plan, winner.config, winner.proof, work.key.dtype),
        )
        return self._passed(now) if self._is_ours else self._carried(now)

    def _failed(self, exclusion: Exclusion) -> KeyResult:
        key = self._work.key
        if not self._is_ours:
            return KeyResult(
                key, Outcome.FAILED, f"Triton {self._entry.triton}'s winner is not carried over: {exclusion}."
            )
        if exclusion.verdict == Verdict.SCREEN:
            self._ledger.revoke(self._entry, str(exclusion))
            return KeyResult(key, Outcome.REVOKED, str(exclusion), self._entry.config)
        if exclusion.verdict == Verdict.REFUSED:
            # It is not wrong, and may build again, but a program that were served it would fail.
            if self._entry.is_served:
                self._ledger.retire([self._entry], f"its winner is refused ({exclusion})")
            return KeyResult(key, Outcome.FAILED, f"its winner is refused: {exclusion}. Sweep it again.")
        return KeyResult(key, Outcome.FAILED, f"it could not be checked, and is left as it was: {exclusion}.")

    def _passed(self, now: Entry) -> KeyResult:
        then = self._entry
        outcome, reason = self._pace(now)
        if outcome == Outcome.REGRESSED:
            self._crew.say(Tag.REGRESSION, f"{now.key}: {reason}. `nbxtune sweep --fresh` tunes it again.")
        if not then.is_served:
            # A regression keeps the old time, so that it goes on being reported until someone looks.
            renewed = (
                now if outcome == Outcome.HELD else replace(now, time_us=then.time_us, timing=then.timing)
            )
            self._ledger.record(renewed, then)
        is_renewal = not then.is_served and outcome != Outcome.REGRESSED
        return now.as_result(Outcome.RENEWED if is_renewal else outcome, reason)

    def _pace(self, now: Entry) -> tuple[Outcome, str]:
        work, then, default = self._work, self._entry, self._lineup.default
        if self._crew.device.is_rehearsal or then.timing.mode != now.timing.mode:
            return Outcome.HELD, ""
        if work.control.fired or work.swap.fired:
            return Outcome.TOO_CLOSE, "the card was disturbed"
        controls = now.timing.control_us, then.timing.control_us
        card_slowdown = controls[0] / controls[1] if controls[0] and controls[1] else 1.0
        is_same_size = now.proof.shapes[0] == then.proof.shapes[0]
        yardsticks = [("its stored time", estimate_of(then), card_slowdown)] if is_same_size else []
        if default and default.is_running and default.final:
            # A default that may not be stored can have been the faster all along.
            lag = then.time_us / then.timing.default_us if then.timing.default_us else 1.0
            yardsticks.append(("the default", default.final, lag))
        verdicts = {}
        for name, yardstick, slowdown in yardsticks:
            outcome = regression.judge(estimate_of(now), yardstick, slowdown, self._max_slowdown)
            verdicts[outcome] = (
                f"{format_time_us(now.time_us)} is {now.time_us / yardstick.us - 1:.0%} slower than "
                f"{name}, {format_time_us(yardstick.us)}"
            )
        worst = next(
            (outcome for outcome in (Outcome.REGRESSED, Outcome.TOO_CLOSE) if outcome in verdicts), None
        )
        return (worst, verdicts[worst]) if worst else (Outcome.HELD, "")

    def _carried(self, now: Entry) -> KeyResult:
        work, default = self._work, self._lineup.default
        refusal = f"Triton {self._entry.triton}'s winner is not carried over"
        if work.control.fired or work.swap.fired:
            return KeyResult(now.key, Outcome.FAILED, f"{refusal}: the card was disturbed.")
        has_real_times = not self._crew.device.is_rehearsal
        if has_real_times and default and default.final and default.final.beats(estimate_of(now)):
            return KeyResult(
                now.key, Outcome.FAILED, f"{refusal}: it is now slower than the default. Sweep it again."
            )
        carried = self._ledger.record(replace(now, search=SearchRecord("carried")), None)
        return carried.as_result(Outcome.CARRIED, f"from Triton {self._entry.triton}")
