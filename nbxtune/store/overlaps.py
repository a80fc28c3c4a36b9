"""Finds keys that hold the same sizes, and decides which of their entries is served."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from nbxtune.model.keys import Bucket, Key, Value
from nbxtune.store.entry import Entry

T = TypeVar("T")


def overlapped(entries: Iterable[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Yields each served entry that must give way to an overlapping one, together with that one."""
    kept: dict[tuple[str, str], OverlapIndex[Entry]] = {}
    for entry in sorted((entry for entry in entries if entry.is_served), key=_preference):
        index = kept.setdefault((entry.device, entry.triton), OverlapIndex())
        if preferred := next(index.overlapping(entry.key), None):
            yield entry, preferred
        else:
            index.add(entry, entry.key)


def _preference(entry: Entry) -> tuple[object, ...]:
    """Sorts certified entries first, and then those that serve more: fewer names, or wider buckets."""
    widths = [part.high - part.low + 1 for _, part in entry.key.parts if isinstance(part, Bucket)]
    return entry.status != "certified", len(entry.key.parts), -math.prod(widths), entry.key.identity


class OverlapIndex(Generic[T]):
    """Holds items by key, and finds those whose keys overlap a given one without trying them all.

    Keys with the same names share a tree, which has one level for each name.
    """

    def __init__(self) -> None:
        self._trees: dict[tuple[str, str], dict[tuple[str, ...], _Node[T]]] = {}

    def add(self, item: T, key: Key) -> None:
        parts = dict(sorted(key.parts))
        node = self._trees.setdefault((key.kernel, key.dtype), {}).setdefault(tuple(parts), _Node())
        for part in parts.values():
            node = node.child(part)
        node.items[key] = item

    def overlapping(self, key: Key) -> Iterator[T]:
        parts = dict(key.parts)
        for names, root in self._trees.get((key.kernel, key.dtype), {}).items():
            nodes = [root]
            for name in names:
                if name in parts:
                    nodes = [child for node in nodes for child in node.children_meeting(parts[name])]
                else:
                    nodes = [child for node in nodes for child in node.children.values()]
            yield from (item for node in nodes for other, item in node.items.items() if other.overlaps(key))


class _Node(Generic[T]):
    def __init__(self) -> None:
        self.children: dict[Value | Bucket, _Node[T]] = {}
        self.items: dict[Key, T] = {}
        # Sorted, and grouped by width so that one wide bucket does not slow the search for narrow ones.
        self._ranges: dict[int, list[Bucket]] = {}

    def child(self, part: Value | Bucket) -> _Node[T]:
        part = _as_range(part)
        if part not in self.children:
            self.children[part] = _Node()
            if isinstance(part, Bucket):
                bisect.insort(self._ranges.setdefault(1 << (part.high - part.low).bit_length(), []), part)
        return self.children[part]

    def children_meeting(self, part: Value | Bucket) -> Iterator[_Node[T]]:
        part = _as_range(part)
        if not isinstance(part, Bucket):
            if part in self.children:
                yield self.children[part]
            return
        for width, ranges in self._ranges.items():
            start, end = (bisect.bisect_left(ranges, (low,)) for low in (part.low - width, part.high + 1))
            yield from (self.children[each] for each in ranges[start:end] if each.high >= part.low)


def _as_range(part: Value | Bucket) -> Value | Bucket:
    if isinstance(part, int) or (isinstance(part, float) and part.is_integer()):
        return Bucket(int(part), int(part))
    return part
