"""Sends one key's task to a card until it is done, through compiles, crashes, hangs and bad cards."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from nbxtune.campaign.formulas import flops_of
from nbxtune.executor.interface import NoWorkersError
from nbxtune.model.events import CandidateResult, KeyFinished, KeyResult, Work
from nbxtune.model.spec import KernelSpec, KeySpec
from nbxtune.model.trials import Built, PlainCall, Survey
from nbxtune.model.verdicts import Cause, ExcludedError, Exclusion, Tag, Verdict
from nbxtune.tuning.card import Card
from nbxtune.tuning.crashed_guesses import taken_back
from nbxtune.tuning.device_group import DeviceGroup
from nbxtune.tuning.failures import after_failure
from nbxtune.tuning.health import Failure, KeyHistory
from nbxtune.tuning.long_compiles import LongCompiles
from nbxtune.tuning.scheduler import CardsRetiredError
from nbxtune.tuning.selection import reproducing_command
from nbxtune.worker.device_worker import CallFailedError, DeviceWorker
from nbxtune.worker.find_winner import explore, find_winner
from nbxtune.worker.task import Candidate, Candidates, Readings, Task, derived_seed

T = TypeVar("T")

# Bad memory makes every config wrong, and another process can leave room for none.
_MAYBE_THE_CARD = (Verdict.SCREEN, Verdict.FOOTPRINT)
# The turns of the event loop that it takes to hand a card to the next key, and to send that key's task.
_TURNS_TO_HAND_OVER = 4


@dataclass
class _MovedError(Exception):
    """The key is to start again on another card."""

    card: Card


class KeyRun:
    """Runs one key's task on the cards of a group.

    Its methods raise ExcludedError if the whole key is out, and CardsRetiredError if no card is left.
    """

    def __init__(self, group: DeviceGroup, spec: KernelSpec, key_spec: KeySpec, position: int) -> None:
        self.group, self.key_spec, self.key = group, key_spec, key_spec.key
        self.task = Task(spec.without_grid, key_spec, derived_seed(group.run.options.seed, self.key.identity))
        self._position, self._batches_done = position, 0
        self._card: Card | None = None
        self._usable_cards: list[Card] | None = None
        self._history = KeyHistory()
        self._reported_faults: set[str] = set()
        self._retried: set[tuple[object, ...]] = set()
        self._first_to_need: list[str] = []
        self._long_compiles = LongCompiles()
        self.guesses: Collection[str] = ()
        """The ids of the configs that `grid: auto` made up. A crash of one is not reported as a fault."""

    async def survey(self, *, is_optional: bool) -> Survey:
        """Dry-runs the call as it is written, to learn its default config and its own list."""
        on_failure = Survey() if is_optional else None
        return await self._dry_run(DeviceWorker.survey, self.task.workload("race"), on_failure)

    async def propose(self) -> Survey:
        """Dry-runs the call at each size, to learn what `grid: auto` stands for."""
        workloads = [self.task.workload("race", size) for size in range(len(self.task.sizes))]
        return await self._dry_run(DeviceWorker.propose, workloads, None)

    async def _dry_run(
        self, function: Callable[[DeviceWorker, T], Survey], argument: T, on_failure: Survey | None
    ) -> Survey:
        async def run_on(card: Card) -> Survey:
            try:
                return await card.call(self.task.spec.rules, function, argument)
            except CallFailedError as failure:
                if on_failure is None:
                    raise ExcludedError(failure.exclusion) from None
                # Each candidate will meet the same obstacle, and get its verdict then.
                return on_failure

        return await self._on_some_card(run_on)

    async def find_winner(self, candidates: Candidates, *, may_give_up: bool = False) -> Task:
        """Sends the task with these candidates, and returns it with a proven winner or with none left.

        With `may_give_up`, it stops waiting for a config that is slow to compile and unlikely to win.
        """
        self.task = self.task.having(candidates)
        while True:
            await self._on_some_card(lambda card: self._send(card, find_winner))
            if not self.task.missing:
                return await self._end_batch()
            if await self._compile(all_of_them=True, may_give_up=may_give_up):
                # The decision needs the times of the configs that are compiled.
                await self._on_some_card(lambda card: self._send(card, explore))
                candidates = replace(self.task.candidates, dropped=frozenset())
                self.task = self.task.having(self._long_compiles.excluding_hopeless(candidates))

    @contextlib.asynccontextmanager
    async def proven_together(self) -> AsyncIterator[Task]:
        """Yields the task, whose winner may be stored inside the `with` block.

        A proof uses the stored winners of the call's other kernels. If this run tunes those too, the proof is
        made again under a lock, so that of two winners the later one is always proven beside the earlier.
        """
        candidates = self.task.candidates
        if not candidates.winner or candidates.winner.other_kernels.isdisjoint(self.group.tuned_functions):
            yield self.task
            return
        async with self.group.joint_proofs:
            # Keeps this key's place in the queue for a card.
            self._batches_done -= 1
            yield await self.find_winner(candidates.changing(candidates.ranking[0], proof=None))

    async def explore(self, candidates: Candidates) -> Task:
        """Screens and times the candidates that are compiled, and has the others compiled."""
        self.task = self.task.having(candidates)
        await self._on_some_card(lambda card: self._send(card, explore), is_exploring=True)
        return await self._end_batch()

    async def wait_for_compiles(self) -> None:
        """Waits until enough new binaries are compiled for `explore` to go on."""
        if await self._compile(all_of_them=False, may_give_up=True):
            self.task = self.task.having(self._long_compiles.excluding_hopeless(self.task.candidates))

    @property
    def built(self) -> Mapping[str, Built]:
        return self._card.compiler.built if self._card and self._card.compiler else {}

    def report(
        self,
        result: KeyResult,
        candidates: tuple[CandidateResult, ...] = (),
        values_to_add: Mapping[str, int] | None = None,
        held: str = "",
    ) -> None:
        card, readings, built = self._card, self.task.readings, self.built
        verdicts = Counter([candidate.verdict for candidate in candidates])
        self.group.report(
            KeyFinished(
                replace(result, verdicts={str(verdict): number for verdict, number in verdicts.items()}),
                self.key_spec.timed.shape,
                tuple(self._with_command(c) if c.verdict == Verdict.SCREEN else c for c in candidates),
                readings.reference_us,
                seconds={step: round(spent, 4) for step, spent in readings.seconds.items()},
                compile_s=round(sum(built[name].seconds for name in self._first_to_need if name in built), 4),
                card=card.name if card else "",
                work=Work(
                    readings.data_bytes,
                    flops_of(self.task.spec, self.key_spec.timed),
                    dict(values_to_add or {}),
                    held,
                ),
            )
        )

    def _with_command(self, candidate: CandidateResult) -> CandidateResult:
        assert candidate.exclusion is not None
        # `--config` reads no store, and so would not meet the other kernel's winner.
        config = None if candidate.exclusion.reason == Cause.WRONG_TOGETHER else candidate.config
        command = reproducing_command(self.group.run.options, self.task.spec, self.key_spec, config)
        return replace(candidate, reproduce=command)

    async def _end_batch(self) -> Task:
        """Lets the next key's task go to the card, before this key works out what to do next."""
        self._batches_done += 1
        for _ in range(_TURNS_TO_HAND_OVER):
            await asyncio.sleep(0)
        return self.task

    async def _on_some_card(self, action: Callable[[Card], Awaitable[T]], *, is_exploring: bool = False) -> T:
        """Runs the action on a card, and again on another if that card is lost or in doubt."""
        group = self.group
        # Search rounds go first, since they start compiles. Final races and proofs run while those compile.
        # But under a budget, every key gets its first batch before any gets a second.
        is_final = self._batches_done > 0 and self.task.proves and not is_exploring
        priority = is_final and group.run.options.budget_s is None, self._batches_done, self._position
        while True:
            try:
                async with group.scheduler.borrow(priority, self._usable_cards) as card:
                    self._card = card
                    try:
                        return await action(card)
                    except ExcludedError as error:
                        self._key_is_out(error.exclusion)
                        raise
            except _MovedError as moved:
                self._start_again([moved.card])
            except NoWorkersError as error:
                group.lose(card, error)
                self._start_again(None)
            except CardsRetiredError:
                if not group.health.working:
                    raise
                self._start_again(None)

    async def _send(self, card: Card, function: Callable[[DeviceWorker, Task], Task]) -> None:
        """Sends the task until it comes back. It may then name binaries that are `missing`."""
        while not await self._comes_back(card, function):
            self._report_faults()
        self._report_faults()
        self._report_noise()
        # Binaries are on one node's disk, and times from two cards are never compared.
        if len(self._usable_cards or ()) != 1:
            has_times = any(each.has_passed for each in self.task.candidates.by_id.values())
            alike = [other for other in self.group.health.working if other.compiler is card.compiler]
            self._usable_cards = [card] if has_times or not card.compiler else alike
        if function is find_winner and not self.task.missing:
            self._doubt_result()
            self._close_history()

    async def _comes_back(self, card: Card, function: Callable[[DeviceWorker, Task], Task]) -> bool:
        """Sends the task once. Returns False if it has to be sent again."""
        task = card.crashed_guesses.leave_out(replace(self.task, missing=()), self.guesses)
        began = time.monotonic()
        try:
            self.task = await card.call(task.spec.rules, function, task)
        except CallFailedError as failure:
            left_s = task.screening_limit_s - (time.monotonic() - began)
            self.task = replace(failure.checkpoint or task, screening_limit_s=left_s)
            # Memory that an old worker had lost to fragments or leaks is back in a new one.
            if failure.exclusion.reason == Cause.OUT_OF_MEMORY and failure.note[:3] not in self._retried:
                self._retried.add(failure.note[:3])
            else:
                self.task = after_failure(self.task, failure, is_rehearsal=card.info.is_rehearsal)
                card.crashed_guesses.note(task, failure)
            return False
        if function is find_winner and not self.task.missing and (more := taken_back(self.task.candidates)):
            self.task = self.task.having(more)
            return False
        if card.compiler:
            # A proof's few binaries go ahead of the other keys' many.
            is_urgent = all(
                each.is_compiled or each.exclusion for each in self.task.candidates.by_id.values()
            )
            self._first_to_need += card.compiler.submit(task.spec, self.task.missing, urgent=is_urgent)
        return True

    async def _compile(self, *, all_of_them: bool, may_give_up: bool) -> bool:
        """Waits for the missing binaries. With `may_give_up`, returns True if only long compiles are left."""
        if (missing := self.task.missing) and self._card and (compiler := self._card.compiler):
            try:
                if may_give_up:
                    return await self._long_compiles.wait_for(compiler, missing, all_of_them=all_of_them)
                await compiler.wait_for(missing, all_of_them=all_of_them)
            except NoWorkersError as error:
                self.group.lose(self._card, error)
        return False

    def _start_again(self, cards: list[Card] | None) -> None:
        """Resets the task for another card. Only the faults that were already reported are kept."""
        before = self.task.candidates
        by_id = {
            name: Candidate(
                each.trial, each.may_win, exclusion=each.exclusion if name in self._reported_faults else None
            )
            for name, each in before.by_id.items()
        }
        self.task = replace(
            self.task,
            candidates=replace(before, by_id=by_id, ranking=(), dropped=frozenset()),
            readings=Readings(seconds=self.task.readings.seconds),
            missing=(),
            untraced=frozenset(),
            too_large=frozenset(),
            crashes={},
            unexplained=None,
        )
        self._usable_cards, self._retried = cards, set()

    def _doubt(self, kind: Hashable, text: str, *, is_of_one_config: bool = False) -> None:
        """Raises `_MovedError` if another card should try the key before this failure is believed."""
        assert self._card is not None
        progress = sum(each.deviation is not None for each in self.task.candidates.by_id.values())
        failure = Failure(self._card, (self.task.spec.name, kind), text, progress, is_of_one_config)
        if other := self.group.health.card_to_retry_on(self._history, failure):
            self.group.say(None, f"{self.key} moves from {self._card.name} to {other.name}: {text}.")
            raise _MovedError(other)

    def _close_history(self) -> None:
        assert self._card is not None
        self.group.key_finished(self._history, self._card)
        self._history = KeyHistory()

    def _doubt_result(self) -> None:
        candidates = self.task.candidates
        out = candidates[candidates.stored].exclusion if candidates.stored else None
        if out and (
            out.verdict == Verdict.SCREEN or (not candidates.winner and out.verdict != Verdict.FAULT)
        ):
            self._doubt((self.key, out.verdict), f"the stored winner failed there ({out})")
        elif not candidates.winner:
            exclusions = (each.exclusion for each in candidates.by_id.values() if each.may_win)
            if out := next((e for e in exclusions if e and e.verdict in _MAYBE_THE_CARD), None):
                self._doubt((self.key, out.verdict), f"no config passed there ({out})")

    def _key_is_out(self, exclusion: Exclusion) -> None:
        if exclusion.verdict == Verdict.FOOTPRINT:
            self._doubt((self.key, exclusion.verdict), str(exclusion))
        elif exclusion.verdict != Verdict.UNTRIED and exclusion.reason != Cause.TOO_BIG:
            self._doubt(exclusion.reason, str(exclusion))
            self._fault(exclusion, None)
        self._close_history()

    def _report_faults(self) -> None:
        """Reports each new fault of a candidate, or of a default or baseline that the campaign names."""
        spec = self.task.spec
        for name, each in self.task.candidates.by_id.items():
            if not (out := each.exclusion) or out.verdict != Verdict.FAULT or name in self._reported_faults:
                continue
            if (each.may_win and name not in self.guesses) or each.trial in (
                PlainCall.BASELINE,
                spec.default,
            ):
                self._doubt((name, out.reason), f"{out}, under {each}", is_of_one_config=True)
                self._reported_faults.add(name)
                self._fault(out, each)

    def _fault(self, exclusion: Exclusion, candidate: Candidate | None) -> None:
        options, spec = self.group.run.options, self.task.spec
        config = candidate.config if candidate and not isinstance(candidate.trial, PlainCall) else None
        who = f", {'config ' if config is not None else ''}{candidate}" if candidate else ""
        command = reproducing_command(options, spec, self.key_spec, config)
        go_on = options.keep_going or spec.rules.on_fault == "continue"
        self.group.fault(f"{self.key}{who}: {exclusion}. To reproduce: {command}", go_on=go_on)

    def _report_noise(self) -> None:
        readings = self.task.readings

        def say(slowdown: float, then: str) -> None:
            self.group.say(
                Tag.NOISE,
                f"{self.key}: the card was disturbed (a fixed control took {slowdown:.1f} x "
                f"its usual time), {then}. Is another process using it, or is it throttling?",
            )

        was_retimed = bool(readings.retimed)
        while readings.retimed:
            say(readings.retimed.pop(0), "so the key is timed again")
        if was_retimed and readings.control.fired:
            self._doubt((self.key, Tag.NOISE), "the card was disturbed")
            say(readings.control.slowdown, "so these times do not count")
