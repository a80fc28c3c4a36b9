"""The noise rule: a race counts only if fixed work, timed all through it, kept its pace."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

from nbxtune.core.trials import Samples

DISTURBED_SLOWDOWN = 1.3
# One stall is a hiccup, which the race's trimmed means shrug off.
_STALLS_FORGIVEN = 1


@dataclass
class ControlWatch:
    times_us: list[float] = field(default_factory=list)
    quiet_us: float | None = None

    def read(self, samples: Samples) -> None:
        self.times_us += samples.control_us
        self.quiet_us = samples.quiet_control_us

    @property
    def typical_us(self) -> float | None:
        return statistics.median(self.times_us) if self.times_us else None

    @property
    def slowdown(self) -> float:
        """A mean, since another process shows as rare long stalls that a median would hide."""
        kept = sorted(self.times_us)[:-_STALLS_FORGIVEN]
        return statistics.fmean(kept) / self.quiet_us if kept and self.quiet_us else 1.0

    @property
    def fired(self) -> bool:
        return self.slowdown > DISTURBED_SLOWDOWN
