"""Finds the entry of a campaign's kernel for given sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

from nbxtune.core.errors import StoreError, did_you_mean
from nbxtune.core.keys import describe
from nbxtune.core.text import count
from nbxtune.store.entry import Entry
from nbxtune.store.store import Listing, Store, entry_files, read_entry, sizes_in

_KEYS_SHOWN = 6


class KernelIndex:
    """One kernel's entries for one device and Triton. Each is read once, when it is first needed."""

    def __init__(self, store: Store, device: str, triton: str, kernel: str) -> None:
        self._store, self._place = store, (device, triton, kernel)
        self._folder = store.folder(*self._place)
        self._sizes = {name: sizes_in(name) for name in entry_files(self._folder)}
        self._entries: dict[str, Entry | None] = {}

    def find(self, dtype: str | None, shape: Mapping[str, object]) -> Entry | None:
        """Without a dtype, there must be only one to choose from."""
        found = [e for e in self._covering(dtype, shape) if e.is_served and not e.broken_limit(shape)]
        return found[0] if len(found) == 1 else None

    def explain_miss(self, dtype: str | None, shape: Mapping[str, object]) -> str:
        device, triton, kernel = self._place
        asked = " ".join(filter(None, (kernel, dtype, describe(shape))))
        sentences = [
            f"No certified entry for {asked} on {device} with Triton {triton}.",
            self._why(dtype, shape),
            self._holdings(),
            *self._listing.unreadable,
        ]
        return " ".join(filter(None, sentences))

    @functools.cached_property
    def _listing(self) -> Listing:
        return self._store.of_kernel(*self._place)

    def _covering(self, dtype: str | None, shape: Mapping[str, object]) -> Iterator[Entry]:
        files = list(self._sizes)
        for name, size in shape.items():
            if type(size) is int:
                whole = (size, size)
                files = [f for f in files if (span := self._sizes[f].get(name, whole))[0] <= size <= span[1]]
        for entry in filter(None, map(self._read, files)):
            is_ours = (entry.device, entry.triton, entry.key.kernel) == self._place
            if is_ours and dtype in (None, entry.key.dtype) and entry.key.holds(shape):
                yield entry

    def _read(self, file: str) -> Entry | None:
        if file not in self._entries:
            # A miss names what is unreadable.
            with contextlib.suppress(StoreError):
                self._entries[file] = read_entry(self._folder / file)
        return self._entries.setdefault(file, None)

    def _why(self, dtype: str | None, shape: Mapping[str, object]) -> str:
        covering = sorted(self._covering(dtype, shape), key=lambda entry: not entry.is_served)
        if not covering:
            missing = {name for e in self._listing.entries for name, _ in e.key.parts if name not in shape}
            return f"Its keys also name {', '.join(sorted(missing))}." if missing else ""
        entry = covering[0]
        if not entry.is_served:
            return f"Its entry is {entry.status} ({entry.reason}): sweep it again."
        if limit := entry.broken_limit(shape):
            return f"Its entry was proven only where {limit}."
        return "Several entries match: name the dtype." if dtype is None else "Entries overlap: sweep again."

    def _holdings(self) -> str:
        if any(entry.is_served for entry in self._listing.entries):
            return holdings(self._store, self._listing.entries)
        kernel = self._place[2]
        everything = [entry for entry in self._store.list().entries if entry.is_served]
        if places := {f"{e.device} with Triton {e.triton}" for e in everything if e.key.kernel == kernel}:
            return f"The store {self._store.root} holds this kernel only for {', '.join(sorted(places))}."
        kernels = sorted({entry.key.kernel for entry in everything})
        return f"{holdings(self._store, ())} {did_you_mean(kernel, kernels)}".rstrip()


def holdings(store: Store, entries: Sequence[Entry]) -> str:
    """A sentence on one kernel's entries."""
    start = f"The store {store.root} holds"
    if not (served := [entry.key for entry in entries if entry.is_served]):
        return f"{start} nothing to serve for this kernel."
    shown = "; ".join(f"{key.dtype} {key.sizes}".rstrip() for key in served[:_KEYS_SHOWN])
    return (
        f"{start} {count(len(served), 'key')} of this kernel: {shown}{'; ...' * (len(served) > _KEYS_SHOWN)}."
    )
