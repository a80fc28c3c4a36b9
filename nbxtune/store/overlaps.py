"""Finds keys that one launch could share, without trying every pair."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbxtune.core.keys import Bucket
from nbxtune.store.entry import Entry


def overlapped(ranked: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Each entry that overlaps an earlier one that stands, with that one."""
    kernels: dict[tuple[str, ...], list[Entry]] = {}
    for entry in ranked:
        kernels.setdefault((entry.device, entry.triton, entry.key.kernel, entry.key.dtype), []).append(entry)
    for entries in kernels.values():
        # Keys that differ in a name that is exact in all of them cannot meet.
        exact = sorted(set.intersection(*(_exact_names(entry) for entry in entries)))
        standing: dict[tuple[object, ...], list[Entry]] = {}
        for entry in entries:
            parts = dict(entry.key.parts)
            near = standing.setdefault(tuple(parts[name] for name in exact), [])
            if earlier := next((other for other in near if other.key.overlaps(entry.key)), None):
                yield entry, earlier
            else:
                near.append(entry)


def _exact_names(entry: Entry) -> set[str]:
    return {name for name, part in entry.key.parts if not isinstance(part, Bucket)}
