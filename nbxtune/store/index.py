"""Finds the entry that serves a launch."""

from __future__ import annotations

from collections.abc import Mapping

from nbxtune.core.errors import did_you_mean
from nbxtune.core.expressions import Expression, ExpressionError
from nbxtune.core.keys import describe
from nbxtune.core.text import count
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store

_KEYS_SHOWN = 6


class KernelIndex:
    """One kernel's entries for one device and Triton, as they were when it was made."""

    def __init__(self, store: Store, device: str, triton: str, kernel: str) -> None:
        self._store, self._device, self._triton, self._kernel = store, device, triton, kernel
        self._listing = store.of_kernel(device, triton, kernel)

    def find(self, dtype: str | None, shape: Mapping[str, object]) -> Entry | None:
        """Without a dtype, there must be only one to choose from."""
        found = [e for e in self._covering(dtype, shape) if e.is_served and not _broken_limit(e, shape)]
        return found[0] if len(found) == 1 else None

    def explain_miss(self, dtype: str | None, shape: Mapping[str, object]) -> str:
        asked = " ".join(filter(None, (self._kernel, dtype, describe(shape))))
        sentences = [
            f"No certified entry for {asked} on {self._device} with Triton {self._triton}.",
            self._why(dtype, shape),
            self._holdings(),
            *self._listing.unreadable,
        ]
        return " ".join(filter(None, sentences))

    def _covering(self, dtype: str | None, shape: Mapping[str, object]) -> list[Entry]:
        return [e for e in self._listing.entries if dtype in (None, e.key.dtype) and e.key.holds(shape)]

    def _why(self, dtype: str | None, shape: Mapping[str, object]) -> str:
        covering = sorted(self._covering(dtype, shape), key=lambda entry: not entry.is_served)
        if not covering:
            missing = {name for e in self._listing.entries for name, _ in e.key.parts if name not in shape}
            return f"Its keys also name {', '.join(sorted(missing))}." if missing else ""
        entry = covering[0]
        if not entry.is_served:
            return f"Its entry is {entry.status} ({entry.reason}): sweep it again."
        if limit := _broken_limit(entry, shape):
            return f"Its entry was proven only where {limit}."
        return "Several entries match: name the dtype." if dtype is None else "Entries overlap: sweep again."

    def _holdings(self) -> str:
        start = f"The store {self._store.root} holds"
        if served := [entry.key for entry in self._listing.entries if entry.is_served]:
            shown = "; ".join(f"{key.dtype} {key.sizes}" for key in served[:_KEYS_SHOWN])
            more = "; ..." if len(served) > _KEYS_SHOWN else ""
            return f"{start} {count(len(served), 'key')} of this kernel: {shown}{more}."
        everything = [entry for entry in self._store.list().entries if entry.is_served]
        if places := {
            f"{e.device} with Triton {e.triton}" for e in everything if e.key.kernel == self._kernel
        }:
            return f"{start} this kernel only for {', '.join(sorted(places))}."
        kernels = sorted({entry.key.kernel for entry in everything})
        return f"{start} nothing to serve for this kernel. {did_you_mean(self._kernel, kernels)}".rstrip()


def _broken_limit(entry: Entry, shape: Mapping[str, object]) -> str | None:
    values = {"dtype": entry.key.dtype, **entry.proof.shapes[0], **shape}
    for text in entry.where:
        try:
            if not Expression.parse(text).evaluate(values):
                return text
        except ExpressionError:
            return text
    return None
