"""What is known of one config, or one rival, on one key."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from nbxtune.core.estimate import Estimate
from nbxtune.core.events import CandidateResult
from nbxtune.core.keys import Config, describe
from nbxtune.core.trials import Rival, Trial
from nbxtune.core.verdicts import Exclusion, Verdict
from nbxtune.store.entry import Proof


@dataclass(eq=False)
class Entrant:
    trial: Trial
    is_candidate: bool = True
    is_named: bool = False
    """A rival that the campaign asks for, whose fault is the run's as a candidate's is."""
    admitted: bool = False
    exclusion: Exclusion | None = None
    deviation: float | None = None
    """Set once it has passed the screen."""
    samples_us: list[float] = field(default_factory=list)
    final: Estimate | None = None
    """From the latest race, if it reached that final."""
    proof: Proof | None = None

    @property
    def config(self) -> Config:
        assert not isinstance(self.trial, Rival)
        return self.trial

    @property
    def is_running(self) -> bool:
        return self.deviation is not None and self.exclusion is None

    @property
    def final_us(self) -> float | None:
        return round(self.final.us, 3) if self.final and self.is_running else None

    @property
    def compile_cost(self) -> float:
        """A guess: compile time grows with the elements that each thread holds."""
        if isinstance(self.trial, Rival):
            return 0.0
        sizes = [
            v
            for name, v in self.trial.items()
            if isinstance(v, int) and v > 0 and not name.startswith("num_")
        ]
        warps = self.trial.get("num_warps")
        return sum(map(math.log2, sizes)) - (
            math.log2(warps) if isinstance(warps, int) and warps > 0 else 2.0
        )

    def forget(self) -> None:
        """What one card found counts for nothing on the next, but a fault that has been reported stands."""
        if not (self.is_candidate and self.exclusion and self.exclusion.verdict == Verdict.FAULT):
            self.admitted, self.exclusion = False, None
        self.deviation, self.samples_us, self.final, self.proof = None, [], None, None

    def result(self, exclusion: Exclusion | None, otherwise: Verdict) -> CandidateResult:
        # Three times as fast as rounding to two places.
        samples_us = tuple([round(time_us * 100) / 100 for time_us in self.samples_us])
        verdict = exclusion.verdict if exclusion else otherwise
        return CandidateResult(self.config, verdict, exclusion, self.deviation, samples_us)

    def __str__(self) -> str:
        return self.trial.value if isinstance(self.trial, Rival) else describe(self.trial)
