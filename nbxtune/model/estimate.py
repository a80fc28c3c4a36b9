"""Estimates a time and its uncertainty from noisy samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

_TRIMMED_SHARE = 0.2
SIGNIFICANT_ERRORS = 3.0
"""A gap between two times counts as real if it is over this many standard errors."""
# Identical configs differ by about this much even when interleaved, so a smaller gap is a tie.
_MIN_GAP = 0.015


@dataclass(frozen=True)
class Estimate:
    us: float
    error_us: float
    """One standard error."""
    samples: int = 0

    @staticmethod
    def of(times_us: Sequence[float]) -> Estimate:
        """Takes a trimmed mean: it ignores stalls and, unlike a median, is steady on bimodal samples."""
        ordered = sorted(times_us)
        size = len(ordered)
        if size < 3:
            # Too few to trim. The fastest is the best guess, since noise only adds time.
            return Estimate(ordered[0], ordered[-1] - ordered[0], size)
        cut = max(1, int(size * _TRIMMED_SHARE))
        kept = ordered[cut:-cut]
        mean = sum(kept) / len(kept)
        if len(kept) == 1:
            return Estimate(mean, (ordered[-1] - ordered[0]) / 2, size)
        # Yuen's standard error of a trimmed mean, from the winsorised samples.
        winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
        centre = sum(winsorised) / size
        squares = sum((time - centre) ** 2 for time in winsorised)
        return Estimate(mean, math.sqrt(squares / (len(kept) * (len(kept) - 1))), size)

    def beats(self, other: Estimate) -> bool:
        """Tells whether this is faster by more than the noise."""
        noise_us = SIGNIFICANT_ERRORS * math.hypot(self.error_us, other.error_us)
        return other.us - self.us > max(noise_us, _MIN_GAP * other.us)
