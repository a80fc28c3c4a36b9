"""Finds the entry whose proof covers a launch, or says why none does."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from nbxtune.core.expressions import Expression
from nbxtune.core.forms import Caller, axes_of
from nbxtune.core.keys import describe
from nbxtune.launch import wrappers
from nbxtune.launch.fingerprint import caller_of, fingerprint
from nbxtune.launch.forms import final_arguments, form_of, integers_of, own_key, own_values, shapes_of
from nbxtune.store.by_function import FunctionIndex
from nbxtune.store.entry import Entry
from nbxtune.store.index import holdings
from nbxtune.store.store import Store

_WIDEN = ". To serve it, list such a shape in its campaign, or capture such a launch"


@dataclass(frozen=True)
class Miss:
    kernel: str
    dtype: str
    shape: dict[str, Any]
    why: str

    @functools.cached_property
    def key(self) -> str:
        return f"{self.kernel} {self.dtype} {describe(self.shape)}".rstrip()

    @property
    def text(self) -> str:
        return f"{self.key}: {self.why}"


@dataclass(frozen=True)
class _Launch:
    kernel: Any
    caller: Caller
    args: Any
    kwargs: dict[str, Any]


class StoredWinners:
    def __init__(self, root: Path, device: str, triton: str, *, certified_only: bool = False) -> None:
        self._store = Store(root)
        self._index = FunctionIndex(self._store, device, triton)
        self._certified_only = certified_only
        self._fingerprints: dict[int, tuple[Any, str]] = {}

    def find(self, kernel: Any, code: CodeType, args: Any, kwargs: dict[str, Any]) -> Entry | Miss:
        name = wrappers.python_function(kernel).__name__
        named = wrappers.by_name(kernel, args, wrappers.at_autotuner(kernel, args, kwargs))
        dtype, own_shape = own_key(kernel, named)
        listing = self._index.of(name)
        if not listing.entries:
            return Miss(name, dtype, own_shape, self._index.explain_absence(name))
        launch = _Launch(kernel, caller_of(code), args, kwargs)
        shapes: dict[str, dict[str, object]] = {}
        furthest, nearest, asked = (-1, 0, ""), listing.entries[0], dict[str, object]()
        for entry in listing.entries:
            covers = entry.proof.covers
            if (shape := shapes.get(way := f"{covers.readers}{covers.other_readers}")) is None:
                shape = shapes[way] = covers.read_shape(named)
            hurdles = enumerate(self._hurdles(entry, launch, shape))
            stop = next(((at, entry.key.dtype == dtype, why) for at, why in hurdles if why), None)
            if stop is None:
                return entry
            if stop[:2] > furthest[:2]:
                furthest, nearest, asked = stop, entry, shape
        shape = {name: asked[name] for name in nearest.proof.covers.readers if name in asked} or {**own_shape}
        alike = [entry for entry in listing.entries if entry.key.kernel == nearest.key.kernel]
        why = " ".join([f"{furthest[2]}.", holdings(self._store, alike), *listing.unreadable])
        return Miss(nearest.key.kernel, dtype, shape, why)

    def _hurdles(self, entry: Entry, launch: _Launch, shape: dict[str, object]) -> Iterator[str]:
        """An empty text for each that the entry clears. The entry that gets furthest explains a miss."""
        covers = entry.proof.covers
        yield covers.lookup_only and f"its entry is for `lookup` only, since {covers.lookup_only}"
        is_same_code = entry.fingerprint.get("kernel") == self._fingerprint(launch.kernel)
        yield (
            ""
            if is_same_code
            else "its code is not what was proven, so its entries are stale. Sweep it again"
        )
        yield "" if entry.key.holds(shape) else "no key holds these sizes"
        yield "" if entry.is_served else f"its entry is {entry.status} ({entry.reason}). Sweep it again"
        yield _beyond_limits(entry, shape)
        final = final_arguments(launch.kernel, launch.args, launch.kwargs, entry.config)
        form = form_of(launch.kernel, launch.caller, final).without({*entry.config, *covers.readers.values()})
        alike = [proven for proven in covers.forms if proven.caller.digest == launch.caller.digest]
        yield "" if alike else _joined(form.differences(covers.forms[0], shape))
        yield _joined(min((form.differences(proven, shape) for proven in alike), key=len), _WIDEN)
        sizes = integers_of(final, form) | axes_of(shapes_of(final))
        yield _joined(covers.unproven_sizes(sizes, shape), _WIDEN)
        own = own_values(launch.kernel, launch.args, launch.kwargs, entry.config)
        is_fixed = not callable(launch.kwargs.get("grid"))
        yield next(covers.unproven_replacement(own, entry.config, sizes, is_grid_fixed=is_fixed), "")
        yield "" if _survives_pruning(launch, entry) else "the kernel's own pruning drops the stored config"
        is_refused = self._certified_only and entry.status == "agreed"
        yield (
            "its entry is only `agreed`. Give its campaign a `reference` to certify it" if is_refused else ""
        )

    def _fingerprint(self, kernel: Any) -> str:
        if id(kernel) not in self._fingerprints:
            self._fingerprints[id(kernel)] = kernel, fingerprint(kernel)
        return self._fingerprints[id(kernel)][1]


def _beyond_limits(entry: Entry, shape: dict[str, object]) -> str:
    if limit := entry.broken_limit(shape):
        return f"its entry was proven only where {limit}"
    for text in entry.where:
        if unread := Expression.parse(text).names - {"dtype", *shape}:
            return (
                f"its entry was proven only where {text}, and {min(unread)} cannot be read from a launch. "
                "Add it to `key`, with an expression of the kernel's parameters"
            )
    return ""


def _survives_pruning(launch: _Launch, entry: Entry) -> bool:
    tuner = wrappers.autotuner(launch.kernel)
    kwargs = wrappers.at_autotuner(launch.kernel, launch.args, launch.kwargs)
    return tuner is None or wrappers.is_kept(tuner, launch.args, kwargs, entry.config)


def _joined(differences: Sequence[str], advice: str = "") -> str:
    return "; ".join(differences[:3]) + advice if differences else ""
