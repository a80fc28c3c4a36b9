"""Which of several stores' entries stands after a merge. docs/store.md states the rule."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from nbxtune.core.keys import Bucket, digest
from nbxtune.store.entry import Entry
from nbxtune.store.overlaps import overlapped

Slot: TypeAlias = tuple[str, str, str]

# Begins the reason of an entry that a merge made stale, so that the same merge again leaves it as it is.
_SET_ASIDE = "set aside by a merge: "


def slot_of(entry: Entry) -> Slot:
    """A store holds one entry for each."""
    return entry.device, entry.triton, entry.key.identity


def settle(copies: Mapping[Slot, Sequence[Entry]]) -> dict[Slot, Entry]:
    """One entry for each slot, whatever the order of the slots and of their copies."""
    standing = {slot: choose(entries) for slot, entries in copies.items()}
    served = sorted((entry for entry in standing.values() if entry.is_served), key=_reach)
    for loser, winner in overlapped(served):
        slot = slot_of(loser)
        standing[slot] = _set_aside(loser, f"it overlaps the key {winner.key.sizes}", copies[slot])
    return standing


def choose(copies: Sequence[Entry]) -> Entry:
    """Among entries for one slot."""
    if len(copies) == 1:
        return copies[0]
    marks = [entry for entry in copies if not entry.is_served]
    served = [e for e in copies if e.is_served and not any(_withdraws(mark, e) for mark in marks)]
    if not served:
        return min(marks, key=_gravity)
    best = min(served, key=_merit)
    peers = [entry for entry in served if entry.status == best.status]
    if all(entry.fingerprint == best.fingerprint for entry in peers):
        return best
    # Entries carry no date, so nothing says which code is today's.
    stamps = " ".join(sorted({_stamp(entry) for entry in served}))
    return _set_aside(best, f"the stores proved it for different code (proofs {stamps})", copies)


def is_set_aside(entry: Entry) -> bool:
    return not entry.is_served and entry.reason.startswith(_SET_ASIDE)


def _withdraws(mark: Entry, served: Entry) -> bool:
    """A config that was wrong once stays wrong for that code. Staleness is news about one proof only."""
    if mark.status == "revoked":
        return (mark.config, mark.fingerprint) == (served.config, served.fingerprint)
    return _stamp(served) == _stamp(mark) or (is_set_aside(mark) and _stamp(served) in mark.reason)


def _stamp(entry: Entry) -> str:
    return digest([entry.config, entry.fingerprint, entry.time_us, entry.proof.against])[:8]


def _set_aside(entry: Entry, why: str, copies: Sequence[Entry]) -> Entry:
    anew = replace(entry, status="stale", reason=_SET_ASIDE + why)
    return min(filter(is_set_aside, copies), key=_gravity, default=anew)


def _merit(entry: Entry) -> tuple[object, ...]:
    """Times decide only among entries that were timed in the same way."""
    timed = entry.proof.shapes[0]
    sizes = [value for _, value in sorted(timed.items()) if isinstance(value, int)]
    return (
        entry.status != "certified",
        entry.timing.mode,
        -math.prod(sizes),
        digest(timed),
        entry.time_us,
        entry.search.partial,
        -len(entry.search.tried),
        entry.dumps(),
    )


def _gravity(mark: Entry) -> tuple[object, ...]:
    return not is_set_aside(mark), mark.status != "revoked", _merit(mark)


def _reach(entry: Entry) -> tuple[object, ...]:
    """A key that names fewer sizes, or wider buckets, serves more launches."""
    widths = [part.high - part.low + 1 for _, part in entry.key.parts if isinstance(part, Bucket)]
    return entry.status != "certified", len(entry.key.parts), -math.prod(widths), slot_of(entry)
