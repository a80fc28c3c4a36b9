"""`grid`, `configs` and `where`: which configs there are, and which of them a shape keeps."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NoReturn

from nbxtune.campaign import formulas
from nbxtune.campaign.axes import Axis, combinations, count_combinations, read_axes, require_finite
from nbxtune.campaign.document import Node
from nbxtune.campaign.schema import KernelFields
from nbxtune.core.errors import CampaignError
from nbxtune.core.keys import Config, Shape, Value, describe
from nbxtune.core.plan import Condition, KernelPlan, Problem, Source

_UNBRACKETED_LIST = re.compile(r"\d+(?:[,; ]+\d+)+")


class WrittenConfigs:
    def __init__(self, fields: KernelFields, node: Node) -> None:
        self.sources: dict[str, Source] = {}
        self._grids = [
            self._read(grid, node.at("grid", index)) for index, grid in enumerate(fields.grid or ())
        ] + [
            self._read_config(config, node.at("configs", index))
            for index, config in enumerate(fields.configs or ())
        ]
        self.tuned = frozenset(self.sources)
        self.count = sum(map(count_combinations, self._grids))
        self._read_config(fields.default or {}, node.at("default"))

    def expand(self) -> tuple[Config, ...] | None:
        distinct: dict[object, Config] = {}
        for config in chain.from_iterable(map(combinations, self._grids)):
            # 1, 1.0 and true are equal in Python, but compile to different kernels.
            distinct.setdefault(repr(sorted(config.items())), config)
        return tuple(distinct.values()) or None

    def _read_config(self, config: Config, node: Node) -> list[Axis[Value]]:
        return self._read({name: [value] for name, value in config.items()}, node)

    def _read(self, grid: Mapping[str, Sequence[Value | list[Value]]], node: Node) -> list[Axis[Value]]:
        axes: list[Axis[Value]] = read_axes(grid, node)
        for axis in axes:
            for name, values in zip(axis.names, zip(*axis.choices, strict=True), strict=True):
                self.sources.setdefault(name, axis.node.source)
                for value in values:
                    require_finite(name, value, axis.node.source)
                    if isinstance(value, str) and _UNBRACKETED_LIST.fullmatch(value):
                        axis.node.fail(f"{name} is the text {value!r}. For a list, write it like [16, 32].")
        return axes


def select(
    plan: KernelPlan, shape: Shape, configs: Sequence[Config], *, dtype: str | None = None
) -> list[Config]:
    """The configs that `where` keeps for a shape. `dtype` is the key's, which a condition may name."""
    scope = shape if dtype is None else {**shape, "dtype": dtype}
    _require_names(plan, scope, configs)
    kept = list(_kept(plan.config_conditions, scope, configs))
    if not kept:
        _fail_on_nothing_left(plan, scope, configs)
    return kept


def meets_where(plan: KernelPlan, shape: Shape, config: Config, dtype: str) -> bool:
    """Not if a condition cannot be worked out for it."""
    with contextlib.suppress(CampaignError):
        return bool(list(_kept(plan.config_conditions, {**shape, "dtype": dtype}, [config])))
    return False


def require_candidates(plan: KernelPlan, problems: Iterable[Problem]) -> None:
    """Fails as `select` would where nothing is left, but stops at each shape's first survivor."""
    if not plan.configs or not plan.config_conditions:
        return
    survivor = plan.configs[0]
    names_checked: set[tuple[str, ...]] = set()
    for problem in problems:
        scope = {**problem.shape, "dtype": problem.dtype}
        if tuple(scope) not in names_checked:
            _require_names(plan, scope, plan.configs)
            names_checked.add(tuple(scope))
        # What suited the last shape usually suits this one.
        found = next(_kept(plan.config_conditions, scope, chain([survivor], plan.configs)), None)
        if found is None:
            _fail_on_nothing_left(plan, scope, plan.configs)
        survivor = found


def _require_names(plan: KernelPlan, scope: Shape, configs: Sequence[Config]) -> None:
    if plan.config_conditions and configs:
        known = dict.fromkeys(chain(scope, plan.parameter_sources, *configs))
        for condition in plan.config_conditions:
            formulas.require_names(condition, known)


def _kept(conditions: Sequence[Condition], scope: Shape, configs: Iterable[Config]) -> Iterator[Config]:
    for config in configs:
        values = {**scope, **config}
        names = values.keys()
        for condition in conditions:
            if names >= condition.expression.names and not formulas.evaluate(condition, values):
                break
        else:
            yield config


def _fail_on_nothing_left(plan: KernelPlan, scope: Shape, configs: Sequence[Config]) -> NoReturn:
    left = configs
    for condition in plan.config_conditions if configs else ():
        count, left = len(left), list(_kept([condition], scope, left))
        if not left:
            condition.source.fail(
                f"`where` leaves no config for {plan.name} at {describe(scope)}: `{condition.expression}` "
                f"rules out the last {count}. Loosen it, add configs that meet it, or drop that shape."
            )
    plan.source.fail(f"{plan.name} has no config to try at {describe(scope)}. Give it a `grid` or `configs`.")
