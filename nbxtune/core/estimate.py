"""A time with its uncertainty, from noisy samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

_TRIMMED_SHARE = 0.2
_SURE_ERRORS = 3.0
# Identical configs differ by about this much even when interleaved, so a smaller gap is a tie.
_LEAST_GAP = 0.015


@dataclass(frozen=True)
class Estimate:
    us: float
    error_us: float
    """One standard error."""
    samples: int = 0

    @staticmethod
    def of(times_us: Sequence[float]) -> Estimate:
        """A trimmed mean: it ignores stalls, yet does not jump between the modes of a short kernel."""
        ordered = sorted(times_us)
        size = len(ordered)
        if size < 3:
            # Noise only ever adds time.
            return Estimate(ordered[0], ordered[-1] - ordered[0], size)
        cut = max(1, int(size * _TRIMMED_SHARE))
        kept = ordered[cut:-cut]
        mean = sum(kept) / len(kept)
        # Yuen's error of a trimmed mean, from the samples with their tails pulled in.
        pulled_in = [kept[0]] * cut + kept + [kept[-1]] * cut
        centre = sum(pulled_in) / size
        squares = sum((time - centre) ** 2 for time in pulled_in)
        if len(kept) == 1:
            return Estimate(mean, (ordered[-1] - ordered[0]) / 2, size)
        return Estimate(mean, math.sqrt(squares / (len(kept) * (len(kept) - 1))), size)

    def beats(self, other: Estimate) -> bool:
        """Faster by more than the noise."""
        noise_us = _SURE_ERRORS * math.hypot(self.error_us, other.error_us)
        return other.us - self.us > max(noise_us, _LEAST_GAP * other.us)
