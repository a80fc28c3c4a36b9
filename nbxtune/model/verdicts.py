"""How a candidate can end, and the `[AUTOTUNE_*]` tags that mark the console's lines."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class Tag(StrEnum):
    DEVICE = "DEVICE"
    REFUSED = "REFUSED"
    SLOW = "SLOW"
    FOOTPRINT = "FOOTPRINT"
    SWAP = "SWAP"
    NOISE = "NOISE"
    SCREEN = "SCREEN"
    CAVEAT = "CAVEAT"
    FAULT = "FAULT"
    WINNER = "WINNER"
    FAILED = "FAILED"
    STALE = "STALE"
    REVOKED = "REVOKED"
    REGRESSION = "REGRESSION"
    MISS = "MISS"
    SUMMARY = "SUMMARY"

    @property
    def label(self) -> str:
        return f"[AUTOTUNE_{self.value}]"


class Verdict(StrEnum):
    WON = "won"
    BEATEN = "beaten"
    UNTRIED = "untried"
    REFUSED = "refused"
    SLOW = "slow"
    FOOTPRINT = "footprint"
    SCREEN = "screen"
    FAULT = "fault"


EXCLUDING = (Verdict.REFUSED, Verdict.SLOW, Verdict.FOOTPRINT, Verdict.SCREEN, Verdict.FAULT)


class Cause(StrEnum):
    """The values of `Exclusion.reason` that code tests for. Any other reason is only displayed."""

    DEVIATION = "wrong result"
    UNWRITTEN = "elements left unwritten"
    NOT_FINITE = "non-finite result"
    STRAY_WRITE = "write outside a buffer"
    STRAY_ACCESS = "access outside a buffer"
    IGNORES_KERNEL = "the result does not depend on the kernel"
    NO_WORK = "the recorded launch changes nothing in memory"
    WRONG_TOGETHER = "wrong beside another kernel's winner"
    CAVEAT = "a caveat, under `values: strict`"
    INPUT_CHANGED = "write to an input"
    MISSHAPEN = "result of another shape than the reference's"
    NOT_DETERMINISTIC = "result varies between launches"
    OTHER_BITS = "other bits than the default config's"
    BREAKS_INVARIANT = "a launch that misses breaks `invariant`"
    OUT_OF_SHARED_MEMORY = "out of shared memory"
    OUT_OF_MEMORY = "out of memory"
    DISK_FULL = "the disk is full"
    CRASH = "the worker died"
    CRASHED_ELSEWHERE = "it crashed on another key"
    LAUNCH_TIMEOUT = "launch_timeout passed"
    COMPILE_TIMEOUT = "compile_timeout passed"
    LONG_COMPILE = "slow to compile, and unlikely to win"
    ENDED = "launch ended over its budget"
    OVER_BUDGET = "launch over its budget"
    UNREHEARSABLE = "not computable in the interpreter"
    TOO_BIG = "too big for the interpreter"


@dataclass(frozen=True)
class Exclusion:
    """Why a candidate is out."""

    verdict: Verdict
    reason: str
    """The cause, in words that are the same for all candidates that it applies to."""
    detail: str = ""
    deviation: float | None = None
    took_us: float | None = None
    budget_us: float | None = None
    hint: str = ""
    """Advice on the likely cause, which is shown if no candidate is left."""

    @property
    def is_for_lack_of_room(self) -> bool:
        return self.verdict == Verdict.FOOTPRINT or self.reason in (Cause.OUT_OF_MEMORY, Cause.DISK_FULL)

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else str(self.reason)


class ExcludedError(Exception):
    """Carries an exclusion out of the code that found it."""

    def __init__(self, exclusion: Exclusion) -> None:
        super().__init__(exclusion)
        self.exclusion = exclusion
