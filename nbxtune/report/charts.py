"""Works out the coordinates of the HTML report's charts. The template draws them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nbxtune.report import findings
from nbxtune.report.findings import Findings

WIDTH, HEIGHT = 540, 190
LEFT, RIGHT, TOP, BOTTOM = 40, 534, 8, 182

_MOST_TICKS = 6
_RATIOS = (1e-6, 1e6)
_TICK_STEPS = (
    (1, 1.05, 1.1, 1.15, 1.2, 1.25, 1.3, 1.4, 1.5, 2, 3, 5),
    (1, 1.2, 1.5, 2, 3, 5),
    (1, 1.5, 2, 3, 5),
    (1, 2, 5),
    (1,),
)


class Frame:
    """A chart's axes: keys from left to right, and ratios upwards on a log scale that always shows 1."""

    def __init__(self, keys: int, ratios: Sequence[float]) -> None:
        self._step = (RIGHT - LEFT) / keys
        low, high = _clamped(min([1.0, *ratios])), _clamped(max([1.0, *ratios]))
        self._low, self._high = low / 1.04, max(high, low * 1.15) * 1.04
        self.radius = round(min(4.0, max(1.1, self._step * 0.45)), 1)
        self.bar_width = round(min(14.0, max(0.3, self._step * 0.7)), 2)

    def x(self, place: int) -> float:
        return round(LEFT + (place + 0.5) * self._step, 1)

    def y(self, ratio: float) -> float:
        share = math.log(_clamped(ratio) / self._low) / math.log(self._high / self._low)
        return round(BOTTOM - share * (BOTTOM - TOP), 1)

    @property
    def ticks(self) -> list[float]:
        for steps in _TICK_STEPS:
            above = [step * 10**power for power in range(7) for step in steps]
            below = [float(f"{1 / ratio:.2g}") for ratio in above[1:]]
            ticks = sorted(ratio for ratio in (*below, *above) if self._low <= ratio <= self._high)
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks


@dataclass(frozen=True)
class Speedups:
    """How many times faster one key's winner is than the default and than the library."""

    place: int
    default: float | None
    library: float | None


@dataclass(frozen=True)
class Spread:
    """The speeds of one key's candidates, where the best one's is 1."""

    place: int
    lower_quartile: float
    median: float
    upper_quartile: float
    worst: float


def speedups(kernel: Findings) -> tuple[Frame, list[Speedups]]:
    marks = [
        Speedups(place, record.result.gain, findings.against_library(record.result))
        for place, record in enumerate(kernel.keys)
    ]
    ratios = [ratio for mark in marks for ratio in (mark.default, mark.library) if ratio]
    return Frame(len(kernel.keys), ratios), [mark for mark in marks if mark.default or mark.library]


def spreads(kernel: Findings) -> tuple[Frame, list[Spread]]:
    marks = []
    for place, ranking in enumerate(kernel.rankings):
        if len(ranking) > 1:
            ratios = [ranking[0][0] / time_us for time_us, _ in ranking]
            lower, median, upper = statistics.quantiles(ratios, method="inclusive")
            marks.append(Spread(place, lower, median, upper, ratios[-1]))
    return Frame(len(kernel.keys), [mark.worst for mark in marks]), marks


def _clamped(ratio: float) -> float:
    return min(_RATIOS[1], max(_RATIOS[0], ratio))
