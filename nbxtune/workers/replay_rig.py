"""A rig that answers from a recording, so that the search can run with no device and no code."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence

from nbxtune.core.keys import digest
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
from nbxtune.core.verdicts import ExcludedError, Exclusion, Verdict
from nbxtune.devices.replay import RecordedKey, Recording
from nbxtune.rules.slowness import Pace

_UNRECORDED = Exclusion(Verdict.UNTRIED, "not in the recording")


class ReplayRig:
    give_up_at = math.inf

    def __init__(self, recording: Recording) -> None:
        self.info = DeviceInfo(f"replay of {recording.device}", recording.triton)
        self._keys = {_place(k.key.kernel, k.key.dtype, k.shape): k for k in recording.keys}
        self._rng: tuple[int, random.Random] = (-1, random.Random())

    def describe(self, plan: KernelPlan) -> KernelFacts:
        return KernelFacts({}, runs_alone=False)

    def survey(self, subject: Subject) -> Survey:
        return Survey(None, tuple(self._recorded(subject).configs))

    def trace(self, subject: Subject, trials: Sequence[Trial]) -> Iterator[Traced]:
        for outcome in self._outcomes(subject, trials):
            yield Traced(exclusion=outcome if isinstance(outcome, Exclusion) else None)

    def preload(self, binaries: Sequence[str]) -> None:
        """There are no binaries."""

    def warm_up(self, subject: Subject, trial: Trial) -> None:
        """There is no device."""

    def open(self, subject: Subject) -> Opened:
        return Opened()

    def screen(self, subject: Subject, trials: Sequence[Trial], pace: Pace) -> Iterator[Checked]:
        """What was screened out in the recording is out after its trace."""
        return (Checked() for _ in trials)

    def sample(self, subject: Subject, trials: Sequence[Trial], order: Sequence[int]) -> Samples:
        if self._rng[0] != subject.seed:
            self._rng = (subject.seed, random.Random(subject.seed))
        times = [outcome for outcome in self._outcomes(subject, trials) if isinstance(outcome, list)]
        return Samples([self._rng[1].choice(times[index]) for index in order])

    def prove(self, subject: Subject, trial: Trial, launches: int) -> Checked:
        raise TypeError("a recording can prove nothing")

    def _recorded(self, subject: Subject) -> RecordedKey:
        problem = subject.problem
        if recorded := self._keys.get(_place(subject.plan.name, problem.dtype, problem.shape)):
            return recorded
        raise ExcludedError(_UNRECORDED)

    def _outcomes(self, subject: Subject, trials: Sequence[Trial]) -> list[list[float] | Exclusion]:
        outcomes = self._recorded(subject).outcomes
        return [outcomes.get(digest(trial), _UNRECORDED) for trial in trials]


def _place(kernel: str, dtype: str, shape: object) -> str:
    """A campaign of any name may replay a recording's kernels."""
    return digest([kernel.partition("/")[2], dtype, shape])
