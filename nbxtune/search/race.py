"""The race: drops clear losers early, and spends its samples on the close ones."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from nbxtune.core.estimate import Estimate

Sampler: TypeAlias = Callable[[list[int]], Sequence[float | None]]
"""Times the entrants in the order given. None: that entrant is out."""

# A short winner's worst single sample has been seen at 1.72 x the fastest sample of anyone.
_SECOND_SAMPLE_WITHIN = 2.0
# Such stalls add a few microseconds whatever the launch's length, so a long one needs less slack.
_STALL_RATIO, _STALL_US = 1.3, 8.0
# The samples that each survivor has after a heat, and how far behind the leader it may then be at most.
_HEATS = ((2, 1.2), (6, 1.07), (12, 1.03))
_SURE_ERRORS = 3.0
_FINALISTS = 4
_FINAL_SAMPLES = 24
_FEWEST_FINAL_SAMPLES = 3
# Where the heats were steady, the final needs only as many samples as bring its error down to this.
_FINAL_ERROR = 0.004
_STEADY_FINAL_SAMPLES = 12
# A guest this far behind is timed only to show the gain.
_FAR_BEHIND = 1.2
_SAMPLES_FAR_BEHIND = 8
# Long launches are steady, and need few samples: this much time for each entrant is enough.
_ENOUGH_US = 10_000.0


@dataclass
class Standings:
    order: list[int] = field(default_factory=list)
    """The contenders, fastest first."""
    finals: dict[int, Estimate] = field(default_factory=dict)
    """From fresh samples alone, so that the luck which got an entrant here is not in its time."""
    samples_us: dict[int, list[float]] = field(default_factory=dict)


class Race:
    def __init__(self, sample: Sampler, rng: random.Random) -> None:
        self._sample = sample
        self._rng = rng
        self._samples: dict[int, list[float]] = {}
        self._estimates: dict[int, Estimate] = {}
        """Of all an entrant's samples so far. The card waits while these are worked out."""
        self._out: set[int] = set()

    def run(self, contenders: Collection[int], guests: Collection[int] = ()) -> Standings:
        """Guests run in the final whatever their pace. One that is also a contender can win there."""
        self._draw(dict.fromkeys(contenders, 1))
        best_us = max(min((times[0] for times in self._samples.values()), default=0.0), 1e-3)
        alive = self._within(contenders, min(_SECOND_SAMPLE_WITHIN, _STALL_RATIO + _STALL_US / best_us))
        for samples, widest in _HEATS:
            if len(alive) < 2:
                break
            self._draw({e: min(samples, self._enough(e)) - len(self._samples[e]) for e in alive})
            alive = self._within(alive, min(widest, self._doubt(alive)))
        finals = self._final(alive[:_FINALISTS], guests)
        ranked = self._within(contenders, math.inf)
        order = sorted(ranked, key=lambda entrant: finals[entrant].us if entrant in finals else math.inf)
        return Standings(order, finals, self._samples)

    def _final(self, ranked: Sequence[int], guests: Collection[int]) -> dict[int, Estimate]:
        entrants = list(dict.fromkeys([*ranked, *guests]))
        self._draw({entrant: 1 for entrant in entrants if entrant not in self._samples})
        before = {entrant: len(self._samples[entrant]) for entrant in entrants if entrant not in self._out}
        needed = math.ceil(min((self._spread(ranked) / _FINAL_ERROR) ** 2, _FINAL_SAMPLES))
        most = max(_STEADY_FINAL_SAMPLES, needed)
        wanted = {e: max(_FEWEST_FINAL_SAMPLES, min(most, self._enough(e))) for e in before}
        first_us = {entrant: min(self._samples[entrant]) for entrant in before}
        far_us = _FAR_BEHIND * min((first_us[e] for e in ranked if e in first_us), default=math.inf)
        self._draw({e: min(n, _SAMPLES_FAR_BEHIND) if first_us[e] > far_us else n for e, n in wanted.items()})
        return {e: Estimate.of(self._samples[e][start:]) for e, start in before.items() if e not in self._out}

    def _enough(self, entrant: int) -> int:
        return max(2, math.ceil(_ENOUGH_US / max(min(self._samples[entrant]), 1.0)))

    def _draw(self, wanted: dict[int, int]) -> None:
        """Laps in shuffled order, so that drift and neighbours touch all entrants alike."""
        order: list[int] = []
        for lap in range(max(wanted.values(), default=0)):
            runners = [entrant for entrant, samples in wanted.items() if samples > lap]
            self._rng.shuffle(runners)
            order += runners
        for entrant, time_us in zip(order, self._sample(order) if order else (), strict=True):
            if time_us is None:
                self._out.add(entrant)
            else:
                self._samples.setdefault(entrant, []).append(time_us)
        self._estimates |= {e: Estimate.of(self._samples[e]) for e in set(order) - self._out}

    def _within(self, entrants: Collection[int], ratio: float) -> list[int]:
        times = {e: self._estimates[e].us for e in entrants if e not in self._out}
        best = min(times.values(), default=0.0)
        return sorted(
            (e for e in times if ratio == math.inf or times[e] <= ratio * best), key=times.__getitem__
        )

    def _doubt(self, entrants: Collection[int]) -> float:
        """The ratio within which two entrants cannot yet be told apart."""
        samples = min((len(self._samples[e]) for e in entrants if e not in self._out), default=1)
        return 1.01 + _SURE_ERRORS * self._spread(entrants) * math.sqrt(2 / samples)

    def _spread(self, entrants: Collection[int]) -> float:
        """One sample's relative error, from the noise of them all. Infinite until that is known."""
        estimates = [self._estimates[e] for e in entrants if e not in self._out]
        if not estimates or min(estimate.samples for estimate in estimates) < 5:
            return math.inf
        return statistics.fmean(e.error_us * math.sqrt(e.samples) / max(e.us, 1e-3) for e in estimates)
