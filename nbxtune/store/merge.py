"""Joins stores into one of them, or into a new one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nbxtune.core.errors import StoreError
from nbxtune.store import precedence
from nbxtune.store.entry import Entry
from nbxtune.store.precedence import Slot, slot_of
from nbxtune.store.store import Store


@dataclass
class Merged:
    added: list[Entry] = field(default_factory=list)
    replaced: list[tuple[Entry, Entry]] = field(default_factory=list)
    """The destination's entry, and what took its place."""
    unchanged: int = 0
    set_aside: list[Entry] = field(default_factory=list)
    """Those of the added and replacing entries that the merge itself made stale."""
    unreadable: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 1 if self.unreadable else 0


def merge(sources: Sequence[Store], into: Store, *, dry_run: bool) -> Merged:
    others = [source for source in sources if _is_another(source, into)]
    if not dry_run:
        into.require_writable()
    merged = Merged()
    copies: dict[Slot, list[Entry]] = {}
    for store in (into, *others):
        listing = store.list()
        merged.unreadable += listing.unreadable
        rebase = _rebaser(store, into)
        for entry in listing.entries:
            copies.setdefault(slot_of(entry), []).append(replace(entry, campaign=rebase(entry.campaign)))
    held: dict[Slot, Entry | None] = {}
    for slot, (entry, *_) in list(copies.items()):
        try:
            held[slot] = into.read(entry.device, entry.triton, entry.key)
        except StoreError as error:
            merged.unreadable.append(str(error))
            del copies[slot]
    merged.unreadable = list(dict.fromkeys(merged.unreadable))
    standing = precedence.settle({slot: _with_live_campaigns(into, each) for slot, each in copies.items()})
    # Withdrawals are written first, so that a crash never leaves two entries serving one size.
    for after in sorted(standing.values(), key=lambda e: (e.is_served, e.device, e.triton, e.key.order)):
        before = held[slot := slot_of(after)]
        if after == before:
            merged.unchanged += 1
            continue
        if not dry_run:
            _write(into, before, after)
        if before:
            merged.replaced.append((before, after))
        else:
            merged.added.append(after)
        if precedence.is_set_aside(after) and after not in copies[slot]:
            merged.set_aside.append(after)
    return merged


def _is_another(source: Store, into: Store) -> bool:
    theirs, ours = source.root.resolve(), into.root.resolve()
    if theirs != ours and (theirs.is_relative_to(ours) or ours.is_relative_to(theirs)):
        raise StoreError(
            f"Cannot merge {source.root} into {into.root}: one lies inside the other. "
            "Name a --store that is apart from the stores to merge."
        )
    return theirs != ours


def _rebaser(source: Store, into: Store) -> Callable[[str], str]:
    """Turns a campaign's path from the source's point of view to the destination's."""
    theirs, ours = source.root.resolve(), into.root.resolve()

    @functools.cache
    def rebase(written: str) -> str:
        # A store that was downloaded or copied has left its campaigns behind.
        was_moved = not os.path.isfile(theirs / written) and os.path.isfile(_seen_from(ours, written))
        return written if was_moved or theirs == ours else os.path.relpath(theirs / written, ours)

    return rebase


def _with_live_campaigns(into: Store, copies: list[Entry]) -> list[Entry]:
    """Of copies that differ only in their campaign's path, drops those whose path leads nowhere."""
    if len({entry.campaign for entry in copies}) == 1:
        return copies
    live = [entry for entry in copies if os.path.isfile(_seen_from(into.root.resolve(), entry.campaign))]
    return [
        entry
        for entry in copies
        if entry in live or not any(replace(entry, campaign=other.campaign) == other for other in live)
    ]


def _seen_from(root: Path, written: str) -> str:
    """By its text alone, since the destination may not exist yet."""
    return os.path.normpath(root / written)


def _write(into: Store, before: Entry | None, after: Entry) -> None:
    def decide(now: Entry | None) -> Entry:
        # A sweep may have written since the listing.
        return after if now is None or now == before else precedence.choose([now, after])

    try:
        into.update(after.device, after.triton, after.key, decide)
    except OSError as error:
        raise StoreError(
            f"Cannot write to the store {into.root}: {error.strerror}. "
            "Its entries are intact: mend that and merge again."
        ) from None
