"""Searches a large space while compiling only a small part of it.

A compile costs a thousand times what a sample does. So each key has a config compiled only if its model
expects a gain from it, times whatever other keys have had compiled, and stops when nothing looks worthwhile.
A key never waits for another key, or for a round to end.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import ThreadpoolController

from nbxtune.model.keys import Config
from nbxtune.search.strategy import GROWTH, Batch, Result, Search, SearchSpace
from nbxtune.search.surrogate import Array, Surrogate, encode
from nbxtune.store.entry import mark

# The expected gain, as a share of a key's time, that pays for a compile of usual length.
_WORTH_COMPILING = 1e-3
# A space of fewer configs than this is soon compiled, so there a sample too must promise a gain.
# In a larger one a key times all that is compiled, which finds lone fast configs that its model rules out.
_ALL_TIMED_FROM, _WORTH_TIMING = 100, 1e-5
# A few configs more are much of a small space, so there a compile must promise more: (this / size) cubed.
_SMALL_SPACE, _WORTH_COMPILING_IN_ANY = 20, 1e-2
_FEWEST_FIRST_CONFIGS = 8
# Where many configs tie, the model never becomes sure. The limit is a third of the space, within these.
_LOWEST_LIMIT, _HIGHEST_LIMIT = 100, 500
# As shares of that limit, which keys have in common. The model stops first, so that it cannot leave a key
# unable to try the configs next to its fastest.
_MODEL_UP_TO, _NEIGHBOURS_UP_TO = 0.8, 1.25
# The neighbours of this many of the fastest configs are considered, even in a space that is not listed.
_LEADERS = 3
# The nearest are tried whatever the model expects, if their leader is this close to the fastest.
_CLOSE = 1.03
_THREADS = ThreadpoolController()


@dataclass
class _SharedBinaries:
    """The configs compiled so far for a set of keys that launch the same binaries."""

    configs: dict[str, Config] = field(default_factory=dict)


@dataclass
class Guide:
    """What the guided searches of one kernel's keys share."""

    at_once: int
    """How many configs should be compiling, or waiting to."""
    keys: int
    known_winners: Sequence[Config]
    """The store's winners for other keys, cards and Triton versions, with the likeliest first."""
    rng: random.Random
    open_searches: int = 0
    first: _SharedBinaries = field(default_factory=_SharedBinaries)
    """The configs that all keys start with, until their first results show which keys share binaries."""
    by_binary: dict[str, _SharedBinaries] = field(default_factory=dict)


class GuidedSearch(Search):
    def __init__(self, guide: Guide, space: SearchSpace, *, is_budgeted: bool) -> None:
        self._guide, self._space, self._shared = guide, space, guide.first
        self._names = _varying_names(space.configs.values())
        self._configs: dict[str, Config] = {}
        self._rows: dict[str, int] = {}
        self._points = np.zeros((0, len(self._names)))
        self._consider(space.configs)
        self._results: dict[str, Result] = {}
        self._own: set[str] = set()
        """The configs that this key was the first to ask for."""
        self._visited: set[str] = set()
        self._leader = ""
        self._results_for_a_winner = 1 if is_budgeted else math.inf
        guide.open_searches += 1

    def ask(self) -> Batch:
        # More threads would only take cores from the compiles.
        with _THREADS.limit(limits=1):
            wanted = {name: self._configs[name] for name in self._choose()}
        fastest = self._fastest()
        self._leader = fastest[0] if fastest else ""
        if wanted and fastest and len(self._results) >= self._results_for_a_winner:
            self._results_for_a_winner = GROWTH * len(self._results)
            return Batch({}, is_last=False)
        return Batch(wanted, wants_winner=not wanted, is_last=not wanted)

    def tell(self, results: Iterable[Result]) -> None:
        self._results = {result.id: result for result in results}
        self._consider({name: result.config for name, result in self._results.items()})
        if self._results and self._shared is self._guide.first:
            by_binary, binaries = self._guide.by_binary, {each.binary for each in self._results.values()}
            self._shared = next((by_binary[b] for b in binaries if b in by_binary), _SharedBinaries())
            self._shared.configs |= {n: c for n, c in self._guide.first.configs.items() if n in self._rows}
        for name, result in self._results.items():
            self._guide.by_binary.setdefault(result.binary, self._shared)
            self._shared.configs[name] = result.config

    def wants_more(self) -> bool:
        """Whether the fastest config has failed its proof, in which case the search must go on."""
        return self._leader in self._results and self._results[self._leader].time_us is None

    def close(self) -> None:
        self._guide.open_searches -= 1

    def _choose(self) -> list[str]:
        """Picks the next batch: promising configs that other keys have compiled, and a few new ones."""
        shared, fastest = self._shared, self._fastest()
        self._look_further(fastest)
        fitting = [result for result in self._results.values() if not result.is_too_large]
        times_us = np.array([result.time_us or math.inf for result in fitting]).clip(min=1e-3)
        model = Surrogate(self._points, self._names, [self._rows[each.id] for each in fitting], times_us)
        gains = model.expected_gain() * (fits := self._may_fit(bool(fastest)))
        untimed = [name for name in shared.configs if name in self._rows and name not in self._results]
        worth_timing = _WORTH_TIMING if fastest and len(self._space.configs) < _ALL_TIMED_FROM else 0
        wanted = [
            name
            for name in untimed
            if self._space.has(name, self._configs[name]) and gains[self._rows[name]] >= worth_timing
        ]
        if self._room(wanted) <= 0:
            return wanted
        for name in wanted:
            model.expect_time_of(self._rows[name])
        weights = fits * self._luck() / np.sqrt(_relative_cost(model, fitting, len(self._rows)))
        weights[[self._rows[name] for name in (*untimed, *self._results)]] = 0
        names = list(self._rows)
        while self._room(wanted) > 0 and weights.any():
            scores = np.maximum(model.expected_gain(), 1e-12) * weights
            if fastest and (scores.max() < self._least_gain or self._left_of_limit(_MODEL_UP_TO) <= 0):
                break
            row = int(scores.argmax())
            model.expect_time_of(row)
            weights[row] = 0
            wanted.append(names[row])
            self._own.add(names[row])
            shared.configs[names[row]] = self._configs[names[row]]
        return wanted or self._next_to_leaders(fastest, fits)

    def _next_to_leaders(self, fastest: Sequence[str], fits: Array) -> list[str]:
        """Returns the untried neighbours of the fastest configs, where the model misses most winners."""
        if len(self._space.configs) < _ALL_TIMED_FROM:
            return []
        times_us = {name: self._results[name].time_us or 0.0 for name in fastest[:_LEADERS]}
        near = {
            name: config
            for leader, time_us in times_us.items()
            if time_us <= _CLOSE * times_us[fastest[0]]
            for name, config in self._space.neighbours(self._configs[leader], 1).items()
            if name not in self._results and fits[self._rows[name]]
        }
        wanted = list(near)[: max(0, self._left_of_limit(_NEIGHBOURS_UP_TO))]
        self._own.update(wanted)
        self._shared.configs |= {name: near[name] for name in wanted}
        return wanted

    def _room(self, wanted: Sequence[str]) -> int:
        """Returns how many more configs this key may have compiled just now."""
        guide = self._guide
        if not self._results:
            return max(_FEWEST_FIRST_CONFIGS, guide.at_once - guide.keys) - len(wanted)
        return math.ceil(guide.at_once / guide.open_searches) - len(self._own.intersection(wanted))

    @property
    def _least_gain(self) -> float:
        """The expected gain below which nothing more is compiled."""
        for_this_size = (_SMALL_SPACE / len(self._space.configs)) ** 3
        return min(max(for_this_size, _WORTH_COMPILING), _WORTH_COMPILING_IN_ANY)

    def _left_of_limit(self, share: float) -> int:
        """Returns how many more configs may be compiled before this share of the limit is reached."""
        limit = min(max(_LOWEST_LIMIT, len(self._space.configs) // 3), _HIGHEST_LIMIT)
        return round(share * limit) - len(self._shared.configs.keys() & self._rows.keys())

    def _fastest(self) -> list[str]:
        times_us = {name: each.time_us for name, each in self._results.items() if each.time_us is not None}
        return sorted(times_us, key=times_us.__getitem__)

    def _look_further(self, fastest: Sequence[str]) -> None:
        """In a sampled space, adds the known winners and the fastest configs' neighbours to the sample."""
        if self._space.includes:
            known = {mark(config): config for config in self._guide.known_winners} | self._shared.configs
            self._consider({n: c for n, c in known.items() if n not in self._rows and self._space.has(n, c)})
            for name in set(fastest[:_LEADERS]) - self._visited:
                self._visited.add(name)
                self._consider(self._space.neighbours(self._configs[name], 2))

    def _consider(self, configs: Mapping[str, Config]) -> None:
        if new := {name: config for name, config in configs.items() if name not in self._rows}:
            self._points = np.vstack([self._points, [encode(each, self._names) for each in new.values()]])
            self._rows |= zip(new, itertools.count(len(self._rows)), strict=False)
            self._configs |= new

    def _may_fit(self, has_a_right_config: bool) -> Array:
        """Returns a weight for each config: 0 if it is at least as large as one that lacked shared memory."""
        fits = np.ones(len(self._rows))
        sizes = self._points[:, [name != "num_warps" for name in self._names]]
        for result in self._results.values():
            if result.is_too_large:
                # It is only a guess, so it must not leave the key without a winner.
                fits[(sizes >= sizes[self._rows[result.id]]).all(axis=1)] = 0 if has_a_right_config else 1e-6
        return fits

    def _luck(self) -> Array:
        """Returns a weight for each config: very large for known winners, and random near 1 for the rest."""
        luck: Array = np.random.default_rng(self._guide.rng.getrandbits(32)).uniform(
            0.9, 1.1, len(self._rows)
        )
        known = (mark(config) for config in self._guide.known_winners)
        luck[[self._rows[name] for name in known if name in self._rows][:_FEWEST_FIRST_CONFIGS]] = 1e9
        return luck


def _relative_cost(model: Surrogate, results: Sequence[Result], configs: int) -> Array:
    """Predicts each config's compile time, over the usual one."""
    if not results:
        return np.ones(configs)
    # The added time is what even a binary from the cache costs.
    logs = np.log([result.compile_s + 0.2 for result in results])
    costs: Array = np.exp(model.smooth(logs) - logs.mean())
    return costs


def _varying_names(configs: Iterable[Config]) -> list[str]:
    configs = list(configs)
    names = dict.fromkeys(itertools.chain(*configs))
    return [name for name in names if len({config.get(name) for config in configs}) > 1] or list(names)
