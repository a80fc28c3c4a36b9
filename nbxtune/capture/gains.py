"""Adds up what the stored winners gain on the launches that a capture saw."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from nbxtune.campaign.load import load_campaigns
from nbxtune.capture import tensor_cache
from nbxtune.capture.destination import Saved
from nbxtune.capture.seen_launches import SeenLaunch
from nbxtune.guards.fallbacks import fallbacks
from nbxtune.guards.terms.base import HOW_TO_SERVE_IT, KnownSizes
from nbxtune.guards.terms.sizes import ExactSizes, InRanges, Multiples
from nbxtune.model.events import KeyResult, Outcome, RunResult
from nbxtune.model.keys import Key
from nbxtune.model.results import KernelGain, TuneResult
from nbxtune.model.text import count
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store

Launches: TypeAlias = list[tuple[SeenLaunch, int]]
"""Distinct launches, each with its number of calls."""


def launches_by_key(saved: Saved) -> dict[Key, Launches]:
    """Returns the keys to tune after a capture, each with its launches.

    A key that this run did not launch is left out if its tensors are not in the cache.
    """
    (campaign,) = load_campaigns([saved.file], rehearsal=False)
    found = {}
    for spec, key_specs in campaign.kernels:
        if (kernel := saved.kernels.get(spec.name.partition("/")[2])) is None:
            continue
        for key_spec in key_specs:
            key = key_spec.key
            alike = (each for seen in kernel.keys if seen.dtype == key.dtype for each in seen.launches)
            launches = [each for each in alike if key.holds(each[0].integers | each[0].key)]
            if launches or not tensor_cache.why_missing(spec, key_spec):
                found[key] = launches
    return found


def tally(saved: Saved, launches: dict[Key, Launches], run: RunResult) -> TuneResult:
    """Adds up each kernel's time before and after tuning, from the captured calls and the sweep `run`."""
    assert run.store is not None
    store, groups = Store(run.store), defaultdict(list)
    for result in run.keys:
        if seen := launches.get(result.key):
            entry = store.read(result.device, result.triton, result.key)
            groups[result.key.kernel, result.device].append((seen, result, entry))
    gains = sorted(map(_of_kernel, groups.values()), key=lambda each: -each.before_us)
    return TuneResult(saved.file, tuple(gains), run)


def _of_kernel(keys: Sequence[tuple[Launches, KeyResult, Entry | None]]) -> KernelGain:
    before_us = after_us = 0.0
    misses: Counter[str] = Counter()
    statuses = []
    with_fallback = {each.key for each in fallbacks([entry for *_, entry in keys if entry], (), ())}
    for seen, result, entry in keys:
        if not (entry and entry.is_served):
            statuses.append("dropped" if entry and entry.status == "revoked" else str(result.outcome))
            if result.outcome != Outcome.SKIPPED:
                misses[f"{result.key.label}: it has no winner"] += sum(calls for _, calls in seen)
            continue
        statuses += [entry.status, *["partial"] * entry.search.partial]
        # If the overhead was measured on a busy card, it could be over the time itself.
        overhead_us = entry.timing.overhead_us if entry.timing.overhead_us < entry.time_us else 0.0
        winner_us = entry.time_us - overhead_us
        # An empty config is the program's own launch, so its two times differ only by noise.
        own_us = ((entry.config and entry.timing.default_us) or entry.time_us) - overhead_us
        for launch, calls in seen:
            # A launch that gets the best config of the kernel's own list in the winner's place is a hit.
            falls_back = launch.family and entry.key in with_fallback and not entry.proof.covers.lookup_only
            if (why := _why_not_served(entry, launch)) and not falls_back:
                misses[f"{result.key.label}: {why}"] += calls
            before_us += calls * own_us
            sizes = launch.integers | launch.key
            is_split_off = any(each.holds(sizes.get(each.size)) for each in entry.timing.split)
            after_us += calls * (own_us if why or is_split_off else winner_us)
    first = keys[0][1]
    return KernelGain(
        first.key.kernel.partition("/")[2],
        first.device,
        sum(calls for seen, _, _ in keys for _, calls in seen),
        len(keys),
        before_us,
        after_us,
        ", ".join(dict.fromkeys(statuses)),
        tuple(f"{count(calls, 'launch', 'launches')} at {text}" for text, calls in misses.items()),
    )


def _why_not_served(entry: Entry, launch: SeenLaunch) -> str:
    """Says which guard on sizes keeps the entry from serving a captured launch, if any does.

    The other guards hold, since each signature of a key has been proven.
    """
    guards = entry.proof.covers
    if guards.lookup_only:
        return guards.lookup_only
    # The log has no strides, so an integer that may stand for one is taken to do so.
    strides = {s: launch.integers.get(name, 0) for name, each in guards.ranges.items() for s in each.strides}
    sizes = KnownSizes(launch.key, strides | launch.integers)
    terms = (kind(entry) for kind in (ExactSizes, Multiples, InRanges))
    return next(
        (term.why_not(sizes).removesuffix(HOW_TO_SERVE_IT) for term in terms if not term.holds(sizes)), ""
    )
