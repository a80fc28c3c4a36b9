"""The slowness rule: a launch's budget comes from this sweep's own times."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbxtune.core.plan import Rules
from nbxtune.core.trials import Checked, Rival, Trial
from nbxtune.core.units import format_time_us
from nbxtune.core.verdicts import Cause, Exclusion, Verdict

# Ending a launch costs a new worker, which takes about this long. It also covers a first launch's loading.
GRACE_S = 1.0


@dataclass(frozen=True)
class Budget:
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
class Pace:
    """All that a budget depends on, and so it does not depend on the order of the candidates."""

    oracle_us: float | None = None
    fastest_us: float | None = None
    """Of the launches that were correct."""

    def budget(self, rules: Rules) -> Budget | None:
        by_oracle = None
        if rules.vs_oracle is not None and self.oracle_us is not None:
            by_oracle = Budget(rules.vs_oracle, self.oracle_us, "the oracle")
        if self.fastest_us is None or rules.vs_best is None or (by_oracle and self.fastest_us > by_oracle.us):
            return by_oracle
        return Budget(rules.vs_best, self.fastest_us, "the fastest")

    def after(self, trial: Trial, checked: Checked) -> Pace:
        if checked.exclusion or isinstance(trial, Rival):
            return self
        return Pace(self.oracle_us, min(self.fastest_us or math.inf, checked.wall_us))


def compile_overran(rules: Rules, took_s: float) -> Exclusion:
    took_us, budget_us = took_s * 1e6, rules.compile_timeout_s * 1e6
    detail = f"compile ended after {format_time_us(took_us)}, budget {format_time_us(budget_us)}"
    return Exclusion(Verdict.SLOW, Cause.COMPILE_TIMEOUT, detail, took_us=took_us, budget_us=budget_us)
