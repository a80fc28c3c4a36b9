"""Entries as CSV in which no cell can be taken for a formula."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Sequence

from nbxtune.core.keys import describe
from nbxtune.core.text import one_line
from nbxtune.store.entry import Entry

# Some spreadsheets take the full-width forms for these signs too.
_FORMULA_SIGNS = "=+-@\uff1d\uff0b\uff0d\uff20"

_COLUMNS: dict[str, Callable[[Entry], str | float | None]] = {
    "device": lambda entry: entry.device,
    "triton": lambda entry: entry.triton,
    "kernel": lambda entry: entry.key.kernel,
    "dtype": lambda entry: entry.key.dtype,
    "key": lambda entry: entry.key.sizes,
    "config": lambda entry: describe(entry.config),
    "status": lambda entry: entry.status,
    "timing": lambda entry: entry.timing.mode,
    "time_us": lambda entry: entry.time_us,
    "uncertainty_us": lambda entry: entry.timing.uncertainty_us,
    "default_us": lambda entry: entry.timing.default_us,
    "baseline_us": lambda entry: entry.timing.baseline_us,
    "against": lambda entry: entry.proof.against,
    "deviation": lambda entry: entry.proof.deviation,
    "tolerance": lambda entry: entry.proof.tolerance,
    "where": lambda entry: "; ".join(entry.where),
    "reason": lambda entry: entry.reason,
}


def render(entries: Sequence[Entry]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows([_inert(read(entry)) for read in _COLUMNS.values()] for entry in entries)
    return text.getvalue()


def _inert(value: str | float | None) -> str | float | None:
    if not isinstance(value, str):
        return value
    # Where the list separator is a semicolon, what follows one begins a cell too.
    return ";".join(map(_quoted, one_line(value).split(";")))


def _quoted(text: str) -> str:
    return f"'{text}" if text.replace('"', " ").lstrip().startswith(tuple(_FORMULA_SIGNS)) else text
