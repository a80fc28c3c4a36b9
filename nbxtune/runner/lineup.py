"""Who takes part in a key's race: the grid's candidates, the stored winner, the default and the baseline."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from nbxtune.core.keys import Config, digest
from nbxtune.core.plan import KernelPlan
from nbxtune.core.trials import KernelFacts, Rival, Survey
from nbxtune.runner.entrants import Entrant
from nbxtune.store.entry import mark


def grid_digest(plan: KernelPlan, facts: KernelFacts) -> str:
    conditions = sorted(condition.expression.text for condition in plan.config_conditions)
    return digest([sorted(map(digest, plan.configs)) if plan.configs else facts.own_grid, conditions])


def needs_survey(plan: KernelPlan, facts: KernelFacts) -> bool:
    return plan.configs is None or (plan.default is None and plan.kernel is not None and facts.runs_alone)


class Lineup:
    def __init__(self, configs: Sequence[Config] = (), known_marks: Mapping[int, str] | None = None) -> None:
        known = known_marks or {}
        self.candidates = {known.get(id(config)) or mark(config): Entrant(config) for config in configs}
        self.incumbent: Entrant | None = None
        self.default: Entrant | None = None
        self.default_may_win = False
        self.baseline: Entrant | None = None
        self._aside: dict[str, Entrant] = {}

    def set_aside(self, marks: Collection[str]) -> None:
        """Those that the stored winner has already beaten or outlived."""
        self._aside = {m: self.candidates.pop(m) for m in list(self.candidates) if m in marks}

    def bring_back(self) -> bool:
        """For when the stored winner is out. Returns whether anyone came."""
        returning = {m: entrant for m, entrant in self._aside.items() if m not in self.candidates}
        self.candidates |= returning
        return bool(returning)

    def add_incumbent(self, config: Config) -> None:
        self.incumbent = self.candidates.setdefault(mark(config), Entrant(config))

    def add_rivals(self, plan: KernelPlan, facts: KernelFacts, survey: Survey) -> None:
        default = plan.default or survey.default
        if default:
            guest = Entrant(default, is_candidate=False, is_named=bool(plan.default))
            self.default = self.candidates.get(mark(default), guest)
        elif facts.runs_alone:
            self.default = Entrant(Rival.LEFT_ALONE, is_candidate=False)
        if plan.baseline:
            self.baseline = Entrant(Rival.BASELINE, is_candidate=False, is_named=True)

    def promote_default(self) -> Entrant:
        """A default that beats the whole grid is the right thing to store."""
        assert self.default is not None
        self.default.is_candidate = True
        return self.candidates.setdefault(mark(self.default.config), self.default)

    @property
    def guests(self) -> list[Entrant]:
        """They run in every final."""
        return list(dict.fromkeys(filter(None, (self.incumbent, self.default, self.baseline))))

    @property
    def running(self) -> list[Entrant]:
        return [entrant for entrant in self.candidates.values() if entrant.is_running]

    @property
    def fastest_us(self) -> float | None:
        return min((time_us for entrant in self.running for time_us in entrant.samples_us), default=None)
