"""`show-store`: entries as tables, and as JSON."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbxtune.core.events import Outcome
from nbxtune.core.keys import describe
from nbxtune.core.records import to_data
from nbxtune.core.text import count
from nbxtune.core.trials import INTERPRETER
from nbxtune.core.units import format_time_us
from nbxtune.report.screen import Screen
from nbxtune.report.winners import LEGEND, REHEARSAL_LEGEND, show_winners
from nbxtune.store.entry import Entry
from nbxtune.store.store import Listing


def narrowed(listing: Listing, kernel: str | None) -> Listing:
    """`kernel` is a kernel's name or pattern, or a campaign's name."""
    kept = [
        e
        for e in listing.entries
        if not kernel or e.key.is_of(kernel) or e.key.kernel.startswith(f"{kernel}/")
    ]
    return Listing(
        sorted(kept, key=lambda entry: (entry.device, entry.triton, entry.key.order)), listing.unreadable
    )


def as_data(root: Path, listing: Listing) -> dict[str, Any]:
    return {"store": str(root), "entries": to_data(listing.entries), "unreadable": listing.unreadable}


def show(screen: Screen, root: Path, entries: Sequence[Entry], kernel: str | None, *, verbose: bool) -> None:
    for (device, triton), group in itertools.groupby(entries, key=lambda entry: (entry.device, entry.triton)):
        screen.line(f"{device}, Triton {triton}", "bold cyan")
        if verbose:
            for entry in group:
                _show_proof(screen, entry)
        else:
            rows = [replace(entry.as_result(Outcome.CURRENT), reason=_status(entry)) for entry in group]
            show_winners(screen, rows, "status", lambda row: row.reason)
        screen.line()
    if entries and not verbose:
        screen.paragraph(REHEARSAL_LEGEND if {e.device for e in entries} == {INTERPRETER} else LEGEND, "dim")
    matching = f" for {kernel!r}" if kernel else ""
    screen.line(f"{count(len(entries), 'entry', 'entries')}{matching} in {root}")


def _status(entry: Entry) -> str:
    return f"{entry.status}{', partial' if entry.search.partial else ''}"


def _show_proof(screen: Screen, entry: Entry) -> None:
    proof, timing = entry.proof, entry.timing
    rivals = {"default": timing.default_us, "baseline": timing.baseline_us, "runner-up": timing.runner_up_us}
    facts = {
        "winner": describe(entry.config),
        "status": ": ".join(filter(None, (_status(entry), entry.reason))),
        "time": f"{format_time_us(entry.time_us)} +- {format_time_us(timing.uncertainty_us)}, {timing.mode}"
        + "".join(f"; {name} {format_time_us(time_us)}" for name, time_us in rivals.items() if time_us),
        "proof": f"deviation {proof.deviation:g} from its {proof.against}, tolerance {proof.tolerance:g}; "
        f"{proof.launches} launches, {'which' if proof.bitwise else 'not all of which'} agreed bit for bit",
        "sizes": "; ".join(map(describe, proof.shapes)),
        "skipped": "; ".join(f"{describe(shape)} (memory)" for shape in proof.skipped_for_memory),
        "only if": "; ".join(entry.where),
        "served": f"only by lookup, since {proof.covers.lookup_only}" if proof.covers.lookup_only else "",
        "search": f"{entry.search.mode}, {count(len(entry.search.marks), 'config')} tried",
        "campaign": entry.campaign,
    }
    screen.line()
    screen.line(str(entry.key), "bold")
    for name, text in facts.items():
        if text:
            screen.line(f"  {name:<9}{text}")
