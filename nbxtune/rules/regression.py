"""Whether a stored winner has become slower."""

from __future__ import annotations

import math

from nbxtune.core.estimate import Estimate
from nbxtune.core.events import Outcome

DEFAULT_MAX_SLOWDOWN = 0.10
# Between processes, the same launch moves by this much with nothing changed.
_DRIFT_SHARE = 0.03
_DRIFT_US = 0.5


def judge(now: Estimate, then: Estimate, card_slowdown: float, max_slowdown: float) -> Outcome:
    """`card_slowdown` is the control's time now over its time then: a slower card is no kernel's fault."""
    allowed_us = then.us * max(card_slowdown, 1.0) * (1 + max_slowdown)
    doubt_us = 3 * math.hypot(now.error_us, then.error_us) + _DRIFT_SHARE * then.us + _DRIFT_US
    if now.us > allowed_us + doubt_us:
        return Outcome.REGRESSED
    return Outcome.TOO_CLOSE if now.us > allowed_us else Outcome.HELD


def differ(one: Estimate, other: Estimate) -> bool:
    """Whether two runs' times of one config are further apart than runs are anyway."""
    return Outcome.REGRESSED in (judge(one, other, 1.0, 0.0), judge(other, one, 1.0, 0.0))
