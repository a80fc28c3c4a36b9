"""What changed between two stores."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from nbxtune.core.estimate import Estimate
from nbxtune.core.events import Outcome
from nbxtune.core.trials import INTERPRETER
from nbxtune.store.entry import Entry
from nbxtune.store.store import Listing

Judge: TypeAlias = Callable[[Estimate, Estimate, float], Outcome]
"""Of a time now, a time then, and how much slower the card is now."""


class Change(StrEnum):
    REMOVED = "removed"
    """It was served, and is now gone, stale or revoked."""
    WEAKENED = "weakened"
    """It was certified, and is now only agreed."""
    SLOWER = "slower"
    TOO_CLOSE = "too close to call"
    FASTER = "faster"
    CONFIG = "config changed"
    TRITON = "Triton changed"
    STRENGTHENED = "strengthened"
    ADDED = "added"


FAILING = (Change.REMOVED, Change.WEAKENED, Change.SLOWER)


@dataclass(frozen=True)
class Difference:
    changes: tuple[Change, ...]
    old: Entry | None
    new: Entry | None
    not_compared: str = ""
    """Why the two times say nothing about each other."""

    @property
    def entry(self) -> Entry:
        entry = self.new or self.old
        assert entry is not None
        return entry


@dataclass(frozen=True)
class Comparison:
    pairs: list[Difference]
    """The unchanged too."""
    unreadable: list[str]

    @property
    def differences(self) -> list[Difference]:
        return [pair for pair in self.pairs if pair.changes]

    @property
    def exit_code(self) -> int:
        if self.unreadable:
            return 2
        return 1 if any(change in FAILING for pair in self.pairs for change in pair.changes) else 0


def compare(old: Listing, new: Listing, judge: Judge) -> Comparison:
    pairs = [
        _difference(before, after, judge)
        for before, after in _paired(old.entries, new.entries)
        if (before and before.is_served) or (after and after.is_served)
    ]
    pairs.sort(key=lambda pair: (pair.entry.device, pair.entry.triton, pair.entry.key.order))
    return Comparison(pairs, [*old.unreadable, *new.unreadable])


def _paired(old: list[Entry], new: list[Entry]) -> Iterator[tuple[Entry | None, Entry | None]]:
    """The first entry under a new Triton is held against that of the newest Triton before."""
    olds, news = _by_key_and_triton(old), _by_key_and_triton(new)
    for place in olds.keys() | news.keys():
        before, after = olds.get(place, {}), news.get(place, {})
        served = [entry for entry in before.values() if entry.is_served]
        forerunner = max(served, key=_release, default=None)
        succeeded = False
        for triton, entry in after.items():
            if triton in before or not entry.is_served:
                yield before.get(triton), entry
            else:
                succeeded = True
                yield forerunner, entry
        for triton, entry in before.items():
            if triton not in after and not (succeeded and entry is forerunner):
                yield entry, None


def _by_key_and_triton(entries: list[Entry]) -> dict[tuple[str, str], dict[str, Entry]]:
    found: dict[tuple[str, str], dict[str, Entry]] = {}
    for entry in entries:
        found.setdefault((entry.device, entry.key.identity), {})[entry.triton] = entry
    return found


def _release(entry: Entry) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", entry.triton)]


def _difference(old: Entry | None, new: Entry | None, judge: Judge) -> Difference:
    if not (old and old.is_served):
        return Difference((Change.ADDED,), old, new)
    if not (new and new.is_served):
        return Difference((Change.REMOVED,), old, new)
    not_compared = _why_not_compared(old, new)
    changes = [
        None
        if old.status == new.status
        else Change.WEAKENED
        if old.status == "certified"
        else Change.STRENGTHENED,
        None if not_compared else _pace(old, new, judge),
        None if old.config == new.config else Change.CONFIG,
        None if old.triton == new.triton else Change.TRITON,
    ]
    return Difference(tuple(filter(None, changes)), old, new, not_compared)


def _why_not_compared(old: Entry, new: Entry) -> str:
    if new.device == INTERPRETER:
        return "a rehearsal's times mean nothing"
    if old.timing.mode != new.timing.mode:
        return "the timing mode differs"
    if old.proof.shapes[0] != new.proof.shapes[0]:
        return "the timed size differs"
    return "" if old.time_us > 0 and new.time_us > 0 else "a time is missing"


def _pace(old: Entry, new: Entry, judge: Judge) -> Change | None:
    then, now = (Estimate(entry.time_us, entry.timing.uncertainty_us) for entry in (old, new))
    controls = new.timing.control_us, old.timing.control_us
    card_slowdown = controls[0] / controls[1] if controls[0] and controls[1] else 1.0
    if judge(then, now, 1 / card_slowdown) == Outcome.REGRESSED:
        return Change.FASTER
    return {Outcome.REGRESSED: Change.SLOWER, Outcome.TOO_CLOSE: Change.TOO_CLOSE}.get(
        judge(now, then, card_slowdown)
    )
