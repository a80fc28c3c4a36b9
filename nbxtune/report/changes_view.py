"""Shows what `diff`, `merge` and `prune` found or did, as lines or as JSON."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbxtune.model.guards import IntegerRange
from nbxtune.model.json_data import to_data
from nbxtune.model.keys import describe
from nbxtune.model.text import count
from nbxtune.model.units import format_time_us
from nbxtune.report.screen import Screen
from nbxtune.store.diff import FAILING, Change, Comparison, Difference, changed_guards
from nbxtune.store.entry import Entry
from nbxtune.store.listing import Listing
from nbxtune.store.merge import Merged


def show_diff(screen: Screen, comparison: Comparison) -> None:
    differences = comparison.differences
    for place, group in itertools.groupby(differences, key=lambda difference: _place(difference.entry)):
        screen.line(place, "bold cyan")
        for difference in group:
            is_bad = any(change in FAILING for change in difference.changes)
            screen.line(
                f"  {', '.join(difference.changes)}: {difference.entry.key}: {_what_changed(difference)}",
                "red" if is_bad else "",
            )
    tally = Counter(change for difference in differences for change in difference.changes)
    facts = [f"{tally[change]:,} {change}" for change in Change if tally[change]]
    unchanged = len(comparison.pairs) - len(differences)
    summary = ", ".join([*facts, f"{unchanged:,} unchanged"]) if facts else ""
    screen.line(f"{summary or 'No change in ' + _entries(unchanged)}.")
    for reason, number in Counter(pair.not_compared for pair in comparison.pairs).items():
        if reason:
            screen.line(f"The times of {_entries(number)} are not compared: {reason}.", "dim")


def diff_data(comparison: Comparison) -> dict[str, Any]:
    return {
        "exit_code": comparison.exit_code,
        "differences": [_name(each.entry) | to_data(each) for each in comparison.differences],
        "unchanged": len(comparison.pairs) - len(comparison.differences),
        "unreadable": comparison.unreadable,
        "conflicts": comparison.conflicts,
    }


def show_merge(screen: Screen, root: Path, merged: Merged, *, dry_run: bool) -> None:
    for before, after in merged.replaced:
        screen.line(f"replaced: {after.key} ({_place(after)}): {_winner(before)} -> {_winner(after)}")
    for entry in merged.set_aside:
        screen.line(f"not served: {entry.key} ({_place(entry)}): {entry.reason}", "yellow")
    facts = f"{len(merged.added):,} added, {len(merged.replaced):,} replaced, {merged.unchanged:,} unchanged"
    screen.line(f"{facts} in {root}{'. This was a dry run: nothing was written.' if dry_run else ''}")


def merge_data(root: Path, merged: Merged, *, dry_run: bool) -> dict[str, Any]:
    return {
        "exit_code": merged.exit_code,
        "store": str(root),
        "dry_run": dry_run,
        "added": [_name(entry) for entry in merged.added],
        "replaced": [
            _name(after) | {"old": to_data(before), "new": to_data(after)}
            for before, after in merged.replaced
        ],
        "set_aside": [_name(entry) | {"reason": entry.reason} for entry in merged.set_aside],
        "unchanged": merged.unchanged,
        "unreadable": merged.unreadable,
        "conflicts": merged.conflicts,
    }


def show_prune(screen: Screen, root: Path, pruned: Listing, *, dry_run: bool) -> None:
    for entry in pruned.entries:
        screen.line(f"{entry.status}: {entry.key} ({_place(entry)}): {entry.reason}".removesuffix(": "))
    screen.line(f"{'Would drop' if dry_run else 'Dropped'} {_entries(len(pruned.entries))} from {root}")


def prune_data(root: Path, pruned: Listing, *, dry_run: bool) -> dict[str, Any]:
    return {
        "store": str(root),
        "dry_run": dry_run,
        "dropped": to_data(pruned.entries),
        "unreadable": pruned.unreadable,
        "conflicts": pruned.conflicts,
    }


def _what_changed(difference: Difference) -> str:
    old, new = difference.old, difference.new
    if not (old and old.is_served):
        return _winner(difference.entry)
    if not (new and new.is_served):
        return f"now {new.status} ({new.reason})" if new else f"it was {_winner(old)}"
    names = dict.fromkeys([*old.config, *new.config])
    facts = {name: (old.config.get(name, "-"), new.config.get(name, "-")) for name in names}
    pairs = [*facts.items(), ("status", (old.status, new.status)), ("Triton", (old.triton, new.triton))]
    parts = [f"{name} {before} -> {after}" for name, (before, after) in pairs if before != after]
    if not difference.not_compared:
        times = f"{format_time_us(old.time_us)} -> {format_time_us(new.time_us)}"
        parts.insert(0, f"{times} ({old.time_us / new.time_us:.2f}x)")
    if Change.CODE in difference.changes:
        code = dict.fromkeys(name for name, _ in sorted(old.fingerprint.items() ^ new.fingerprint.items()))
        parts.append(f"proven for another {' and '.join(code)}")
    if Change.LIMITS in difference.changes:
        parts.append(f"where {_limits(old, new)} -> {_limits(new, old)}")
    parts += [_guard_change(name, *values) for name, values in changed_guards(old, new).items()]
    return ", ".join(parts)


def _limits(entry: Entry, other: Entry) -> str:
    text = "; ".join(entry.where) or "anywhere"
    return f"{text} (timed at {describe(entry.proof.shapes[0])})" if entry.where == other.where else text


def _guard_change(name: str, old: Any, new: Any) -> str:
    if name == "lookup_only":
        return f"now only for `lookup`, since {new}" if new else "no longer only for `lookup`"
    if name == "forms":
        dropped, added = [each for each in old if each not in new], [each for each in new if each not in old]
        how = "; ".join(added[0].differences(dropped[0], {})) if added and dropped else ""
        return f"launch signatures: {len(dropped)} dropped and {len(added)} added{how and f' ({how})'}"
    if name == "ranges":
        return _range_changes(old, new)
    return f"{name} {json.dumps(to_data(old))} -> {json.dumps(to_data(new))}"


def _range_changes(old: Mapping[str, IntegerRange], new: Mapping[str, IntegerRange]) -> str:
    parts = [f"{n} proven {old[n]} -> {new[n]}" for n in old if n in new and old[n] != new[n]]
    for verb, names in (("added", new.keys() - old.keys()), ("dropped", old.keys() - new.keys())):
        if names:
            parts.append(f"ranges {verb} for {' '.join(sorted(names))}")
    return ", ".join(parts)


def _winner(entry: Entry) -> str:
    return f"{describe(entry.config)} ({format_time_us(entry.time_us)}, {entry.status})"


def _place(entry: Entry) -> str:
    return f"{entry.device}, Triton {entry.triton}"


def _name(entry: Entry) -> dict[str, Any]:
    key = entry.key
    names = {"kernel": key.kernel, "dtype": key.dtype, "key": to_data(dict(key.parts))}
    return names | {"device": entry.device, "triton": entry.triton}


def _entries(number: int) -> str:
    return count(number, "entry", "entries")
