"""Finds entries by the name of the `@triton.jit` function that their proofs launched."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

from nbxtune.core.errors import StoreError
from nbxtune.store.entry import Entry
from nbxtune.store.store import Listing, Store, entry_files, read_entry

# A folder's entries are all of one kernel, so a few speak for the rest.
_MOST_PEEKED = 32


class FunctionIndex:
    def __init__(self, store: Store, device: str, triton: str) -> None:
        self._store, self._device, self._triton = store, device, triton
        self._listings: dict[str, Listing] = {}

    def of(self, function: str) -> Listing:
        """This device's and this Triton's, those with an oracle first."""
        if function not in self._listings:
            found = Listing()
            for folder in dict.fromkeys(
                folder for folder, e in self._samples if self._is_wanted(e, function)
            ):
                listing = self._store.list(folder)
                found.entries += [entry for entry in listing.entries if self._is_wanted(entry, function)]
                found.unreadable += listing.unreadable
            found.entries.sort(key=lambda entry: entry.proof.status != "certified")
            self._listings[function] = found
        return self._listings[function]

    def explain_absence(self, function: str) -> str:
        start = f"the store {self._store.root} holds"
        if places := {
            f"{e.device} with Triton {e.triton}" for _, e in self._samples if _launches(e, function)
        }:
            return f"{start} this kernel only for {', '.join(sorted(places))}."
        return f"{start} nothing for this kernel. `nbxtune capture` writes a campaign to sweep."

    def _is_wanted(self, entry: Entry, function: str) -> bool:
        return (entry.device, entry.triton) == (self._device, self._triton) and _launches(entry, function)

    @functools.cached_property
    def _samples(self) -> list[tuple[Path, Entry]]:
        samples = []
        for folder in sorted(self._store.root.glob("*/triton-*/*/*/")):
            for name in entry_files(folder)[:_MOST_PEEKED]:
                with contextlib.suppress(StoreError):
                    if entry := read_entry(folder / name):
                        samples.append((folder, entry))
                        if entry.is_served:
                            break
        return samples


def _launches(entry: Entry, function: str) -> bool:
    return any(form.kernel == function for form in entry.proof.covers.forms)
