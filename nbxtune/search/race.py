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
_FEWEST_FOR_A_SPREAD = 5
_FINALISTS = 4
_FINAL_SAMPLES = 24
_FEWEST_FINAL_SAMPLES = 3
# Where the heats were steady, the final needs only as many samples as bring its error down to this.
_FINAL_ERROR = 0.004
_STEADY_FINAL_SAMPLES = 12
# On launches of some 10 us, a final alone leaves the pick 3% off on a key of one sweep in twenty.
# So whoever may yet be that much faster than its winner, within so many errors, meets it in a run-off.
_RUN_OFF_GAP, _RUN_OFF_ERRORS = 0.03, 2.5
_RUN_OFF_RIVALS = 4
_RUN_OFF_SAMPLES = 64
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
        self._fresh_from: dict[int, int] = {}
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
        finalists = list(dict.fromkeys([*alive[:_FINALISTS], *guests]))
        self._draw({entrant: 1 for entrant in finalists if entrant not in self._samples})
        self._fresh_from = {entrant: len(samples) for entrant, samples in self._samples.items()}
        self._final(finalists, alive[:_FINALISTS])
        self._run_off(contenders)
        finals = self._finals()
        ranked = self._within(contenders, math.inf)
        order = sorted(ranked, key=lambda entrant: finals[entrant].us if entrant in finals else math.inf)
        return Standings(order, finals, self._samples)

    def _final(self, finalists: Sequence[int], leaders: Sequence[int]) -> None:
        first_us = {entrant: min(self._samples[entrant]) for entrant in finalists if entrant not in self._out}
        needed = math.ceil(min((self._spread(leaders) / _FINAL_ERROR) ** 2, _FINAL_SAMPLES))
        most = max(_STEADY_FINAL_SAMPLES, needed)
        wanted = {e: max(_FEWEST_FINAL_SAMPLES, min(most, self._enough(e))) for e in first_us}
        far_us = _FAR_BEHIND * min((first_us[e] for e in leaders if e in first_us), default=math.inf)
        self._draw({e: min(n, _SAMPLES_FAR_BEHIND) if first_us[e] > far_us else n for e, n in wanted.items()})

    def _run_off(self, contenders: Collection[int]) -> None:
        finals = {entrant: final.us for entrant, final in self._finals().items() if entrant in contenders}
        if math.isinf(spread := self._spread(finals)):
            return
        winner = min(finals, key=finals.__getitem__)
        # Not only finalists, so that one who was unlucky in a heat can come back.
        leads = {
            entrant: _possible_lead(own, self._estimates[winner], spread)
            for entrant in contenders
            if entrant != winner and entrant not in self._out
            if (own := self._estimates[entrant]).samples >= _FEWEST_FOR_A_SPREAD
        }
        rivals = sorted((e for e in leads if leads[e] > _RUN_OFF_GAP), key=leads.__getitem__, reverse=True)
        if rivals:
            wanted = {e: min(_RUN_OFF_SAMPLES, self._enough(e)) for e in (winner, *rivals[:_RUN_OFF_RIVALS])}
            self._draw({e: max(_FEWEST_FINAL_SAMPLES, n) - len(self._fresh(e)) for e, n in wanted.items()})

    def _fresh(self, entrant: int) -> list[float]:
        return self._samples[entrant][self._fresh_from[entrant] :]

    def _finals(self) -> dict[int, Estimate]:
        running = (entrant for entrant in self._fresh_from if entrant not in self._out)
        return {entrant: Estimate.of(fresh) for entrant in running if (fresh := self._fresh(entrant))}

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
        if not estimates or min(estimate.samples for estimate in estimates) < _FEWEST_FOR_A_SPREAD:
            return math.inf
        return statistics.fmean(e.error_us * math.sqrt(e.samples) / max(e.us, 1e-3) for e in estimates)


def _possible_lead(rival: Estimate, winner: Estimate, spread: float) -> float:
    """The largest share by which the rival may in truth be faster."""
    error = spread * math.sqrt(1 / rival.samples + 1 / winner.samples)
    return winner.us / max(rival.us, 1e-3) - 1 + _RUN_OFF_ERRORS * error
