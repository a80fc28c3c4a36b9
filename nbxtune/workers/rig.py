"""The runner's view of a device, and its usual form: a worker that is replaced whenever it is lost."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from nbxtune.core.errors import CampaignError
from nbxtune.core.plan import KernelPlan
from nbxtune.core.trials import (
    Checked,
    DeviceInfo,
    KernelFacts,
    Opened,
    Samples,
    Subject,
    Survey,
    Traced,
    Trial,
)
from nbxtune.core.units import format_duration
from nbxtune.core.verdicts import Cause, ExcludedError, Exclusion, Verdict
from nbxtune.rules import slowness
from nbxtune.workers.board import Stage
from nbxtune.workers.machine import Link, Machine
from nbxtune.workers.messages import Done, Failed
from nbxtune.workers.nursery import Halted, NoWorkersError, WorkerLostError

T = TypeVar("T")

# A card that has dropped off its bus can hang whoever opens it, and the other cards must not wait for ever.
_OPENING_S = 300.0


class OutOfTimeError(Exception):
    """`give_up_at` has passed."""


class SampleFailedError(Exception):
    def __init__(self, exclusion: Exclusion, suspect: int) -> None:
        super().__init__(exclusion)
        self.exclusion, self.suspect = exclusion, suspect


class Rig(Protocol):
    """A method raises ExcludedError for a failure that is no one trial's."""

    info: DeviceInfo
    give_up_at: float

    def describe(self, plan: KernelPlan) -> KernelFacts: ...
    def survey(self, subject: Subject) -> Survey: ...
    def trace(self, subject: Subject, trials: Sequence[Trial]) -> Iterator[Traced]: ...
    def preload(self, binaries: Sequence[str]) -> None: ...
    def warm_up(self, subject: Subject, trial: Trial) -> None: ...
    def open(self, subject: Subject) -> Opened: ...
    def screen(self, subject: Subject, trials: Sequence[Trial], pace: slowness.Pace) -> Iterator[Checked]: ...
    def sample(self, subject: Subject, trials: Sequence[Trial], order: Sequence[int]) -> Samples: ...
    def prove(self, subject: Subject, trial: Trial, launches: int) -> Checked: ...


class _RequestFailedError(Exception):
    def __init__(self, failure: Failed) -> None:
        super().__init__(failure)
        self.failure = failure


class WorkerRig:
    info: DeviceInfo

    def __init__(self, machine: Machine, card: int = 0) -> None:
        """Returns while the worker is still opening the device. `await_device` gives the outcome."""
        self._machine, self._choice = machine, replace(machine.choice, index=card)
        self._worker: Link | None = machine.spawn("device", self._choice)
        self._pace = slowness.Pace()
        self.give_up_at = math.inf

    def await_device(self) -> Link:
        worker = self._worker = self._worker or self._machine.spawn("device", self._choice)
        try:
            greeting = worker.receive(time.monotonic() + _OPENING_S)
        except WorkerLostError as lost:
            how = f"took over {format_duration(_OPENING_S)}" if lost.overran else f"ended with {lost}"
            raise NoWorkersError(f"The device is there but unusable: opening it {how}.") from None
        if isinstance(greeting, Failed):
            raise NoWorkersError(
                f"The device is there but unusable: {greeting.exclusion}. Check the driver and that torch "
                "was built for it, or use --device cpu for a rehearsal."
            )
        self.info = greeting
        return worker

    def describe(self, plan: KernelPlan) -> KernelFacts:
        return self._ask(KernelFacts, plan, "describe", plan)

    def survey(self, subject: Subject) -> Survey:
        return self._ask(Survey, subject.plan, "survey", subject)

    def open(self, subject: Subject) -> Opened:
        return self._ask(Opened, subject.plan, "open", subject)

    def preload(self, binaries: Sequence[str]) -> None:
        with contextlib.suppress(_RequestFailedError):
            list(self._answers(None, "preload", binaries))

    def warm_up(self, subject: Subject, trial: Trial) -> None:
        with contextlib.suppress(_RequestFailedError):
            list(self._answers(subject.plan, "warm_up", subject, trial))

    def trace(self, subject: Subject, trials: Sequence[Trial]) -> Iterator[Traced]:
        # A dry run can trip the card by using what a skipped launch did not write. The screen will tell.
        def excused(exclusion: Exclusion) -> Traced:
            return Traced(exclusion=None if exclusion.verdict == Verdict.FAULT else exclusion)

        return self._each("trace", subject, trials, excused, tuple)

    def screen(self, subject: Subject, trials: Sequence[Trial], pace: slowness.Pace) -> Iterator[Checked]:
        self._pace = pace
        for position, checked in enumerate(
            self._each("screen", subject, trials, Checked, lambda: (self._pace,))
        ):
            self._pace = self._pace.after(trials[position], checked)
            yield checked

    def prove(self, subject: Subject, trial: Trial, launches: int) -> Checked:
        (checked,) = self._each("prove", subject, [trial], Checked, lambda: (launches,))
        return checked

    def sample(self, subject: Subject, trials: Sequence[Trial], order: Sequence[int]) -> Samples:
        try:
            (samples,) = self._answers(subject.plan, "sample", subject, trials, order)
        except _RequestFailedError as error:
            if error.failure.stage == Stage.SETUP:
                raise ExcludedError(error.failure.exclusion) from None
            raise SampleFailedError(error.failure.exclusion, error.failure.position) from None
        assert isinstance(samples, Samples)
        return samples

    def _ask(self, kind: type[T], plan: KernelPlan, request: str, *arguments: object) -> T:
        for is_last_try in (False, True):
            try:
                (answer,) = self._answers(plan, request, *arguments)
                break
            except _RequestFailedError as error:
                if is_last_try or error.failure.exclusion.reason != Cause.OUT_OF_MEMORY:
                    raise ExcludedError(error.failure.exclusion) from None
        assert isinstance(answer, kind)
        return answer

    def _each(
        self,
        request: str,
        subject: Subject,
        trials: Sequence[Trial],
        excluded: Callable[[Exclusion], T],
        more_arguments: Callable[[], tuple[object, ...]],
    ) -> Iterator[T]:
        """One answer for each trial. After a trial's failure the rest go on, in a new worker if need be."""
        done, retried = 0, None
        while done < len(trials):
            try:
                for answer in self._answers(subject.plan, request, subject, trials[done:], *more_arguments()):
                    done += 1
                    yield answer
            except _RequestFailedError as error:
                exclusion = error.failure.exclusion
                if exclusion.reason == Cause.OUT_OF_MEMORY and retried != done:
                    # Memory that an old worker had lost to fragments or leaks is back in a new one.
                    retried = done
                elif error.failure.stage == Stage.SETUP:
                    raise ExcludedError(exclusion) from None
                elif done < len(trials):
                    done += 1
                    yield excluded(exclusion)

    def _answers(self, plan: KernelPlan | None, request: str, *arguments: object) -> Iterator[Any]:
        worker = self._worker or self.await_device()
        worker.send((request, arguments))
        # Until it has had its last word, the worker is of no use for another request.
        self._worker = None
        try:
            while not isinstance(answer := worker.receive(self.give_up_at), Done | Failed | CampaignError):
                yield answer
                if time.monotonic() > self.give_up_at:
                    worker.end()
                    raise OutOfTimeError
        except WorkerLostError as lost:
            if time.monotonic() > self.give_up_at:
                raise OutOfTimeError from None
            raise _RequestFailedError(
                Failed(self._blame(plan, lost), lost.stage, lost.position, True)
            ) from None
        except GeneratorExit:
            with contextlib.suppress(Halted, NoWorkersError):
                worker.end()
            raise
        if isinstance(answer, Failed) and answer.worker_is_spent:
            worker.end()
        else:
            self._worker = worker
        if not isinstance(answer, Done):
            raise answer if isinstance(answer, CampaignError) else _RequestFailedError(answer)

    def _blame(self, plan: KernelPlan | None, lost: WorkerLostError) -> Exclusion:
        doing = {Stage.SETUP: "the inputs and the oracle", Stage.COMPILE: "a compile"}.get(
            lost.stage, "a launch"
        )
        if not lost.overran or plan is None:
            return Exclusion(Verdict.FAULT, Cause.CRASH, f"{lost}, during {doing}")
        if lost.stage == Stage.COMPILE:
            return slowness.compile_overran(plan.rules, lost.took_s)
        if lost.stage == Stage.BUDGETED_LAUNCH and (budget := self._pace.budget(plan.rules)):
            return budget.exclude(lost.took_s * 1e6, ended=True)
        exclusion = Exclusion(
            Verdict.FAULT, Cause.LAUNCH_TIMEOUT, f"{doing} ran for {format_duration(lost.took_s)}"
        )
        if self.info.is_rehearsal:
            way_out = (
                "; if this size is just too big for the interpreter, give small shapes under `rehearsal:`"
            )
            return replace(exclusion, detail=exclusion.detail + way_out)
        return exclusion
