"""The slowness rule: a config may take only so many times as long as the fastest, or as the reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbxtune.model.spec import Rules
from nbxtune.model.trials import PlainCall, Trial
from nbxtune.model.units import format_time_us
from nbxtune.model.verdicts import Cause, Exclusion, Verdict

# Ending a launch costs a new worker, which takes about this long. It also covers a first launch's loading.
GRACE_S = 1.0
REFERENCE = "the reference"
LONG_COMPILE_S = 4.0
"""A usual compile takes half a second. One that spills most of its registers can take a minute."""
# Tiles that spill take over 20 times as long. A mild slowdown says nothing about the next larger tile.
_SPILLING_RATIO = 5
_USUAL_WARPS = 4


class Budget(NamedTuple):
    """How long a launch may take: `ratio` times the time of `base`, such as "the fastest"."""

    ratio: float
    base_us: float
    base: str

    @property
    def us(self) -> float:
        return self.ratio * self.base_us

    @property
    def patience_s(self) -> float:
        """How long a launch may run before it is ended."""
        return self.us / 1e6 + GRACE_S

    def exclude(self, took_us: float, *, ended: bool = False) -> Exclusion:
        detail = (
            f"{'ended after' if ended else 'took'} {format_time_us(took_us)}, budget "
            f"{format_time_us(self.us)} ({self.ratio:g} x {self.base}, {format_time_us(self.base_us)})"
        )
        cause = Cause.ENDED if ended else Cause.OVER_BUDGET
        return Exclusion(Verdict.SLOW, cause, detail, took_us=took_us, budget_us=self.us)


@dataclass(frozen=True)
class BestTimes:
    """The reference's time and the fastest config's, from which a launch's time limit is derived."""

    reference_us: float | None = None
    fastest_us: float | None = None
    """The time of the fastest launch that was correct."""

    def budget(self, rules: Rules) -> Budget | None:
        by_reference = None
        if rules.vs_oracle is not None and self.reference_us is not None:
            by_reference = Budget(rules.vs_oracle, self.reference_us, REFERENCE)
        if (
            self.fastest_us is None
            or rules.vs_best is None
            or (by_reference and self.fastest_us > by_reference.us)
        ):
            return by_reference
        return Budget(rules.vs_best, self.fastest_us, "the fastest")

    def after(self, correct_launch_us: float) -> BestTimes:
        return BestTimes(self.reference_us, min(self.fastest_us or math.inf, correct_launch_us))


def compile_overran(rules: Rules, took_s: float) -> Exclusion:
    took_us, budget_us = took_s * 1e6, rules.compile_timeout_s * 1e6
    detail = f"compile ended after {format_time_us(took_us)}, budget {format_time_us(budget_us)}"
    return Exclusion(Verdict.SLOW, Cause.COMPILE_TIMEOUT, detail, took_us=took_us, budget_us=budget_us)


def compile_cost(trial: Trial) -> float:
    """Guesses how long a config takes to compile, from the elements that each warp holds, on a log scale."""
    if isinstance(trial, PlainCall):
        return 0.0
    sizes = {name: value for name, value in trial.items() if isinstance(value, int) and value > 0}
    tile = math.prod(value for name, value in sizes.items() if not name.startswith("num_"))
    return math.log2(tile / sizes.get("num_warps", _USUAL_WARPS))


def not_worth_waiting_for(config: Trial, timed: Sequence[tuple[Trial, float]]) -> Exclusion | None:
    """Returns why to stop waiting for a config's long compile, or None to go on waiting.

    `timed` has the other configs with their times in us. The config is out if it gives each warp more
    elements than the fastest does, and the largest tiles up to its own size are all many times slower.
    """
    if not timed:
        return None
    fastest, fastest_us = min(timed, key=lambda each: each[1])
    costs = [(compile_cost(trial), time_us) for trial, time_us in timed]
    between = [each for each in costs if compile_cost(fastest) < each[0] <= compile_cost(config)]
    _, nearest_us = min(between, key=lambda each: (-each[0], each[1]), default=(0, 0))
    if nearest_us <= _SPILLING_RATIO * fastest_us:
        return None
    detail = (
        f"not compiled after {format_time_us(LONG_COMPILE_S * 1e6)}, and the nearest tiles take "
        f"{nearest_us / fastest_us:.1f} x the fastest's time"
    )
    return Exclusion(Verdict.SLOW, Cause.LONG_COMPILE, detail)
