"""Chooses which configs of a large grid to compile, from a model of all of a kernel's keys.

Keys share binaries, and timing costs little beside compiling. So a config that one key wants is tried on all.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nbxtune.core.keys import Config, Shape, Value

SHARE = 0.25
ROUNDS = 6
# A smaller grid is searched whole: a model cannot be learnt from less.
_FEWEST_CONFIGS = 24
_BLIND_SHARE = 0.3
_TREES = 64
# How far behind a config that is out counts as, and the most that any counts as: only the front matters.
_WORST_RATIO = 3.0


@dataclass(frozen=True)
class KeyState:
    shape: Shape
    untried: Mapping[str, Config]
    times_us: Sequence[tuple[Config, float | None]]
    """None for a config that is out."""


class GuidedSearch:
    def __init__(self, keys: Sequence[KeyState], seeds: Iterable[str], rng: random.Random) -> None:
        grid = {mark for key in keys for mark in key.untried}
        self._left = min(len(grid), max(_FEWEST_CONFIGS, int(SHARE * len(grid))))
        self._rounds_left = 1 if self._left == len(grid) else ROUNDS
        self._seeds = [mark for mark in dict.fromkeys(seeds) if mark in grid]
        self._rng = rng

    @property
    def is_spent(self) -> bool:
        return self._rounds_left == 0

    def choose(self, keys: Sequence[KeyState]) -> set[str]:
        is_first = self._rounds_left == ROUNDS
        number = math.ceil(self._left * (_BLIND_SHARE if is_first else 1 / self._rounds_left))
        if any(time_us for key in keys for _, time_us in key.times_us):
            wishes = _most_promising(keys, self._rng.randrange(2**31))
        else:
            wishes = [self._rng.sample(list(key.untried), len(key.untried)) for key in keys]
        self._rng.shuffle(wishes)
        chosen = set(self._seeds[: self._left // 2] if is_first else ())
        for mark in itertools.chain.from_iterable(itertools.zip_longest(*wishes)):
            if mark is not None and len(chosen) < number:
                chosen.add(mark)
        # `where` may leave a key nothing of what the others want.
        for wished in wishes:
            if chosen.isdisjoint(wished):
                chosen.update(wished[:1])
        self._left = max(0, self._left - len(chosen))
        self._rounds_left -= 1
        return chosen


def _most_promising(keys: Sequence[KeyState], seed: int) -> list[list[str]]:
    """Each key's untried configs, by how much they are expected to improve on its best."""
    import numpy
    from sklearn.ensemble import ExtraTreesRegressor

    config_features = _Features(
        [c for key in keys for c in (*key.untried.values(), *(c for c, _ in key.times_us))]
    )
    shape_features = _Features([key.shape for key in keys])

    def rows(key: KeyState, configs: Iterable[Config]) -> list[list[float]]:
        shape = shape_features.of(key.shape)
        return [[*config_features.with_pairs(config), *shape] for config in configs]

    seen, lags = [], []
    for key in keys:
        if best_us := min((time_us for _, time_us in key.times_us if time_us), default=None):
            seen += rows(key, (config for config, _ in key.times_us))
            lags += [
                math.log(min((time_us or math.inf) / best_us, _WORST_RATIO)) for _, time_us in key.times_us
            ]
    forest = ExtraTreesRegressor(_TREES, max_features=0.5, random_state=seed).fit(seen, lags)
    wishes = []
    for key in keys:
        if key.untried:
            untried = numpy.array(rows(key, key.untried.values()), dtype=numpy.float32)
            guesses = numpy.stack([tree.predict(untried, check_input=False) for tree in forest.estimators_])
            hope = guesses.mean(axis=0) - guesses.std(axis=0)
            marks = list(key.untried)
            wishes.append([marks[index] for index in numpy.argsort(hope, kind="stable")])
    return wishes


class _Features:
    """Numbers as logarithms, since sizes act by their ratios; any other value by its place in a list."""

    def __init__(self, examples: Sequence[Mapping[str, Value]]) -> None:
        names = dict.fromkeys(name for example in examples for name in example)
        levels = {name: list(dict.fromkeys(example.get(name) for example in examples)) for name in names}
        self._codes = {
            name: {value: _code(value, place) for place, value in enumerate(values)}
            for name, values in levels.items()
            if len(values) > 1
        }

    def of(self, values: Mapping[str, Value]) -> list[float]:
        return [codes[values.get(name)] for name, codes in self._codes.items()]

    def with_pairs(self, values: Mapping[str, Value]) -> list[float]:
        """A tree cuts along one feature at a time, and would not see a tile's area or a warp's share."""
        alone = self.of(values)
        pairs = list(itertools.combinations(alone, 2))
        return [*alone, *(a + b for a, b in pairs), *(a - b for a, b in pairs), sum(alone)]


def _code(value: Value, place: int) -> float:
    return math.log2(value) if isinstance(value, int | float) and value > 0 else -1.0 - place
