"""Chooses the fewest configs among which every key finds one that is nearly its best."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

Speeds: TypeAlias = Mapping[str, Sequence[float]]
"""For each config, its speed on each key, where the key's best has 1. It is 0 where it has no time."""


def shortest(speeds: Speeds, within: float) -> list[str]:
    """Returns the most useful config first. A key that none is close enough for is left to its fastest."""
    names, table = list(speeds), np.array(list(speeds.values()))
    covers = (table >= np.minimum(1 / (1 + within), table.max(axis=0))).T
    # Among the shortest lists, this prefers configs that are fast in general.
    costs = 1 + (1 - table.mean(axis=1)) / (len(names) + 1)
    constraint = LinearConstraint(covers.astype(float), lb=1)
    taken = milp(costs, constraints=constraint, integrality=1, bounds=Bounds(0, 1)).x
    left = {name: speeds[name] for name, share in zip(names, taken, strict=True) if share > 0.5}
    listed: list[str] = []
    while left:
        listed.append(most_useful(speeds, listed, among=list(left)))
        del left[listed[-1]]
    return listed


def most_useful(speeds: Speeds, listed: Sequence[str], among: Sequence[str]) -> str:
    return max(among, key=lambda name: statistics.fmean(reached(speeds, [*listed, name])))


def reached(speeds: Speeds, listed: Sequence[str]) -> list[float]:
    """Returns each key's speed under the best of these configs."""
    return [max(on_key) for on_key in zip(*(speeds[name] for name in listed), strict=True)]
