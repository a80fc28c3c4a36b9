"""The regression rule: decides whether a stored winner has become slower."""

from __future__ import annotations

import math

from nbxtune.model.estimate import SIGNIFICANT_ERRORS, Estimate
from nbxtune.model.events import Outcome

DEFAULT_MAX_SLOWDOWN = 0.10
# Between processes, the same launch's time varies by this much with nothing changed.
_DRIFT_SHARE = 0.03
_DRIFT_US = 0.5


def judge(now: Estimate, then: Estimate, card_slowdown: float, max_slowdown: float) -> Outcome:
    """Compares a winner's time now with its stored time, allowing for noise.

    `card_slowdown` is the control's time now over its time then. A slower card is not the kernel's fault, so
    the limit grows with it.
    """
    allowed_us = then.us * max(card_slowdown, 1.0) * (1 + max_slowdown)
    noise_us = SIGNIFICANT_ERRORS * math.hypot(now.error_us, then.error_us)
    doubt_us = noise_us + _DRIFT_SHARE * then.us + _DRIFT_US
    if now.us > allowed_us + doubt_us:
        return Outcome.REGRESSED
    return Outcome.TOO_CLOSE if now.us > allowed_us else Outcome.HELD


def differ(one: Estimate, other: Estimate) -> bool:
    """Tells whether two runs' times for one config differ by more than the usual drift between runs."""
    return Outcome.REGRESSED in (judge(one, other, 1.0, 0.0), judge(other, one, 1.0, 0.0))
