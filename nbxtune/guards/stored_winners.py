"""Finds the entry whose proof covers a launch, or says why none does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType
from typing import Any

from nbxtune.guards import conditions, launches
from nbxtune.guards.conditions import read_shape, unproven_replacement, unproven_sizes
from nbxtune.guards.key_index import KeyIndex
from nbxtune.guards.launches import final_arguments, integers_of, own_key, own_values, shapes_of, signature_of
from nbxtune.model.expressions import Expression
from nbxtune.model.keys import Config, describe
from nbxtune.model.launch_grid import LAUNCH_GRID, UnknownGridError
from nbxtune.model.signature import Caller, axes_of
from nbxtune.model.verdicts import Cause, Exclusion
from nbxtune.store.by_function import FunctionIndex
from nbxtune.store.entry import Entry
from nbxtune.store.index import holdings
from nbxtune.store.store import Store
from nbxtune.triton_adapter import wrappers
from nbxtune.triton_adapter.config_values import stored_config
from nbxtune.triton_adapter.fingerprint import KernelFingerprints, caller_of
from nbxtune.triton_adapter.launch_grid import grid_for

_HOW_TO_SERVE_IT = ". To serve it, list such a shape in its campaign, or capture such a launch"
_HOW_TO_SHARE_MEMORY = ". To serve it, make such inputs in the campaign's `inputs` function, or capture them"


@dataclass(frozen=True)
class Miss:
    """A launch that no entry may serve, and why."""

    kernel: str
    dtype: str
    shape: dict[str, Any]
    why: str
    fallback: Config | None = None
    """The best of the kernel's own configs, where an entry for such launches knows it."""

    @staticmethod
    def refused(entry: Entry, refusal: Exclusion) -> Miss:
        why = f"Triton refuses the stored config for this launch: {refusal}. Sweep it at these sizes too"
        return Miss(entry.key.kernel, entry.key.dtype, dict(entry.key.parts), why)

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
    """The entries of one device and Triton, as `run` and `serve` match them with launches."""

    def __init__(
        self,
        root: Path,
        device: str,
        triton: str,
        *,
        certified_only: bool = False,
        warn: Callable[[str], object] = lambda message: None,
    ) -> None:
        """`warn` is told of the unreadable files, strays and overlaps that are met."""
        self._store = Store(root)
        self._index = FunctionIndex(self._store, device, triton, warn)
        self._certified_only = certified_only
        self._fingerprints = KernelFingerprints()
        self._key_indexes: dict[tuple[str, str], KeyIndex] = {}

    def find(self, kernel: Any, code: CodeType, args: Any, kwargs: dict[str, Any]) -> Entry | Miss:
        """Returns the first entry that passes every check. The one that passes the most explains a miss."""
        name = wrappers.python_function(kernel).__name__
        named = wrappers.by_name(kernel, args, wrappers.at_autotuner(kernel, args, kwargs))
        entries = self._index.of(name)
        if not entries:
            return Miss(name, *own_key(kernel, named), self._index.explain_absence(name))
        launch = _Launch(kernel, caller_of(code), args, kwargs)
        failures = []
        # The entries that the index leaves out fail an early check, and matter only if there are no others.
        for entry, shape in self._key_index(kernel, entries).holding(named) or _with_shapes(entries, named):
            config = _completed_config(entry, launch)
            for at, why in enumerate(self._checks(entry, config, launch, shape)):
                if why:
                    failures.append((at, why, entry, shape))
                    break
            else:
                return entry if config is entry.config else replace(entry, config=config)
        dtype, own_shape = own_key(kernel, named)
        _, why, nearest, asked = max(failures, key=lambda each: (each[0], each[2].key.dtype == dtype))
        shape = {name: asked[name] for name in nearest.proof.covers.readers if name in asked} or {**own_shape}
        alike = [entry for entry in entries if entry.key.kernel == nearest.key.kernel]
        if any(Cause.BREAKS_INVARIANT in entry.proof.caveats for entry in entries):
            why += ". Unserved, it may have other bits than `invariant` asks for"
        return Miss(
            nearest.key.kernel, dtype, shape, f"{why}. {holdings(self._store, alike)}", nearest.timing.default
        )

    def _key_index(self, kernel: Any, entries: list[Entry]) -> KeyIndex:
        """Indexes those of a function's entries that are for this very code."""
        code = self._fingerprints.of(kernel)
        if (place := (wrappers.python_function(kernel).__name__, code)) not in self._key_indexes:
            own = (entry for entry in entries if entry.fingerprint.get("kernel") == code)
            self._key_indexes[place] = KeyIndex(e for e in own if not e.proof.covers.lookup_only)
        return self._key_indexes[place]

    def _checks(
        self, entry: Entry, config: Config, launch: _Launch, shape: dict[str, object]
    ) -> Iterator[str]:
        """Yields a text for each check in turn: empty if the entry passes it, and otherwise the reason."""
        covers = entry.proof.covers
        yield covers.lookup_only and f"its entry is for `lookup` only, since {covers.lookup_only}"
        is_same_code = entry.fingerprint.get("kernel") == self._fingerprints.of(launch.kernel)
        yield (
            ""
            if is_same_code
            else "its code is not what was proven, so its entries are stale. Sweep it again"
        )
        yield "" if entry.key.holds(shape) else "no key holds these sizes"
        yield "" if entry.is_served else f"its entry is {entry.status} ({entry.reason}). Sweep it again"
        yield _beyond_limits(entry, shape)
        final = final_arguments(launch.kernel, launch.args, launch.kwargs, config)
        signature = signature_of(launch.kernel, launch.caller, final).without(
            {*entry.config, *covers.readers.values()}
        )
        alike = [proven for proven in covers.forms if proven.caller.digest == launch.caller.digest]
        yield "" if alike else _joined(signature.differences(covers.forms[0], shape))
        yield _joined(
            min((signature.differences(proven, shape) for proven in alike), key=len), _HOW_TO_SERVE_IT
        )
        sizes = integers_of(final, signature) | axes_of(shapes_of(final))
        yield _joined(unproven_sizes(covers, sizes, shape), _HOW_TO_SERVE_IT)
        own = own_values(launch.kernel, launch.args, launch.kwargs, entry.config)
        is_fixed = not callable(launch.kwargs.get("grid"))
        yield next(unproven_replacement(covers, own, entry.config, sizes, is_grid_fixed=is_fixed), "")
        yield _unknown_grid(launch, config)
        yield "" if _survives_pruning(launch, config) else "the kernel's own pruning drops the stored config"
        yield _joined(_unproven_integers(entry, launch, final), _HOW_TO_SERVE_IT)
        overlaps = (
            launches.overlaps_of(wrappers.python_function(launch.kernel), final) if covers.overlaps else ()
        )
        yield _joined(conditions.unproven_overlaps(covers, overlaps), _HOW_TO_SHARE_MEMORY)
        yield _beyond_launch_limits(launch, final, sizes)
        is_refused = self._certified_only and entry.status == "agreed"
        yield (
            "its entry is only `agreed`. Give its campaign a `reference` to certify it" if is_refused else ""
        )


def _with_shapes(entries: list[Entry], named: Mapping[str, Any]) -> Iterator[tuple[Entry, dict[str, object]]]:
    """Yields each entry with the launch's sizes as that entry reads them."""
    readers, shape = None, dict[str, object]()
    for entry in entries:
        covers = entry.proof.covers
        if readers != (readers := (covers.readers, covers.other_readers)):
            shape = read_shape(covers, named)
        yield entry, shape


def _beyond_limits(entry: Entry, shape: dict[str, object]) -> str:
    if limit := entry.where and entry.broken_limit(shape):
        return f"its entry was proven only where {limit}"
    for text in entry.where:
        if unread := Expression.parse(text).names - {"dtype", *shape}:
            return (
                f"its entry was proven only where {text}, and {min(unread)} cannot be read from a launch. "
                "Add it to `key`, with an expression of the kernel's parameters"
            )
    return ""


def _unproven_integers(entry: Entry, launch: _Launch, final: Mapping[str, Any]) -> list[str]:
    covers = entry.proof.covers
    if not covers.ranges:
        return []
    unproven = conditions.unproven_integers(covers, launches.flattened(final), launches.strides_of(final))
    if not unproven or entry.proof.keeps_bits:
        return unproven
    is_own = launches.is_authors_config(launch.kernel, launch.args, launch.kwargs, entry.config)
    if is_own:
        # The author vouches for the config, but not for every size of a bucket.
        in_key = {name: each for name, each in covers.ranges.items() if name in covers.readers}
        return conditions.unproven_integers(replace(covers, ranges=in_key), final, {})
    return unproven


def _beyond_launch_limits(launch: _Launch, final: Mapping[str, Any], sizes: Mapping[str, int]) -> str:
    grid, least = launch.kwargs.get("grid"), min(conditions.MOST_PROGRAMS)
    if not callable(grid):
        return ""
    # A small launch cannot have that many programs, so the program's function need not be called twice.
    elements = (tensor.numel() for tensor in launches.flat_tensors(final).values())
    is_small = max((*sizes.values(), *elements), default=0) <= least
    return "" if is_small else conditions.beyond_launch_limits(grid(dict(final)))


def _unknown_grid(launch: _Launch, config: Config) -> str:
    if LAUNCH_GRID not in config:
        return ""
    try:
        return conditions.beyond_launch_limits(grid_for(launch.kernel, launch.args, launch.kwargs, config))
    except UnknownGridError as error:
        return str(error)


def _completed_config(entry: Entry, launch: _Launch) -> Config:
    """Adds what the proof used for the values that a winner leaves to the kernel's own configs.

    They come from the config that a `perf_model` ranks first, which may be another one at this size.
    """
    tuner = wrappers.autotuner(launch.kernel)
    if tuner is None or not tuner.perf_model:
        return entry.config
    for config in map(stored_config, tuner.configs):
        others = {name: str(value) for name, value in config.items() if name not in entry.config}
        if others and all(others.items() <= form.arguments.items() for form in entry.proof.covers.forms):
            return config | entry.config
    return entry.config


def _survives_pruning(launch: _Launch, config: Config) -> bool:
    tuner = wrappers.autotuner(launch.kernel)
    kwargs = wrappers.at_autotuner(launch.kernel, launch.args, launch.kwargs)
    return tuner is None or wrappers.is_kept(tuner, launch.args, kwargs, config)


def _joined(differences: Sequence[str], advice: str = "") -> str:
    return "; ".join(differences[:3]) + advice if differences else ""
