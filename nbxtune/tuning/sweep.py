"""`sweep`: tunes every key that has no current entry."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import TypeAlias

from nbxtune.campaign.limits import MAX_CONFIGS
from nbxtune.campaign.load import load_campaigns, needed_files
from nbxtune.capture import tensor_cache
from nbxtune.executor.interface import Executor
from nbxtune.model.errors import CampaignError
from nbxtune.model.events import KeyFinished, KeyResult, Listener, Outcome, RunResult
from nbxtune.model.keys import Config
from nbxtune.model.spec import KernelSpec, KeySpec
from nbxtune.model.units import format_duration
from nbxtune.store import settings
from nbxtune.store.store import Store
from nbxtune.tuning.device_group import DeviceGroup, open_groups
from nbxtune.tuning.key_run import KeyRun
from nbxtune.tuning.options import SweepOptions
from nbxtune.tuning.run import Run
from nbxtune.tuning.scheduler import CardsRetiredError
from nbxtune.tuning.selection import chosen_keys
from nbxtune.tuning.store_updates import StoreUpdates
from nbxtune.tuning.swept_kernel import SweptKernel
from nbxtune.tuning.tune_key import KeyTuning
from nbxtune.worker.runtime import Runtime

# Ending the workers and reporting have to fit in the budget too.
_CLOSING_S = 0.7

Work: TypeAlias = list[tuple[KernelSpec, Sequence[KeySpec]]]
_Described: TypeAlias = list[tuple[SweptKernel, Sequence[KeySpec]]]

_CHECK_EVERY_S, _LONG_S = 2.0, 60.0
_FEWEST_COMPILES_TO_JUDGE_BY = 16
# About what a guided search compiles: this share of a small grid, and this many configs of a large one.
_GUIDED_SHARE, _GUIDED_CONFIGS = 0.5, 150
_SMALLEST_GRID = 64


def sweep(
    files: Sequence[Path], options: SweepOptions, executor: Executor, runtime: Runtime, listener: Listener
) -> RunResult:
    """Loads the campaigns, and tunes the keys that the options select."""
    root = options.store or settings.directory()
    executor.connect(functools.partial(needed_files, files), [root, options.runs_folder])
    work = chosen_work(load_work(files, rehearsal=executor.is_rehearsal), options)
    executor.share(functools.partial(tensor_cache.files_of, work), tensor_cache.PLACE)
    store = None if options.config else Store(root)
    if store:
        store.require_writable()
        work = [(replace(spec, store=store.root), keys) for spec, keys in work]
    return Sweep(work, options, store, listener).run(executor, runtime)


def load_work(files: Sequence[Path], *, rehearsal: bool) -> Work:
    return [kernel for campaign in load_campaigns(files, rehearsal=rehearsal) for kernel in campaign.kernels]


def chosen_work(work: Work, options: SweepOptions) -> Work:
    """Applies `--only`, `--shard`, `--search`, `--same-bits` and `--config`."""
    chosen = chosen_keys([key_spec.key for _, keys in work for key_spec in keys], options.only)
    if options.keys is not None:
        chosen &= options.keys
    if options.shard:
        chosen = options.shard.share(each for _, keys in work for each in keys if each.key in chosen)
    narrowed: Work = []
    for spec, keys in work:
        spec = replace(
            spec, search=options.search or spec.search, same_bits=options.same_bits or spec.same_bits
        )
        if options.config:
            spec = with_only_config(spec, options.config)
        if spec.search == "exhaustive" and len(spec.configs or ()) > MAX_CONFIGS:
            spec.source.fail(
                f"{spec.name} has over {MAX_CONFIGS:,} configs, too many to try them all. Leave out --search."
            )
        if kept := [key_spec for key_spec in keys if key_spec.key in chosen]:
            narrowed.append((spec, kept))
    return narrowed


def with_only_config(spec: KernelSpec, config: Config) -> KernelSpec:
    spec = replace(spec, as_written=spec, make_defaults=None, auto_grid=False)
    spec = replace(spec, configs=(config,), default=config, config_conditions=())
    return replace(spec, parameter_sources=dict.fromkeys(config, spec.source))


class Sweep:
    """One run of `sweep`: opens the cards, tunes each key on each kind of card, and gathers the results."""

    def __init__(self, work: Work, options: SweepOptions, store: Store | None, listener: Listener) -> None:
        self._work, self._options, self._store = work, options, store
        self._keys = [key_spec.key for _, keys in work for key_spec in keys]
        self._run = Run("sweep", options, listener)
        self._groups: list[DeviceGroup] = []
        self._unfinished: dict[KeyTuning, None] = {}

    def run(self, executor: Executor, runtime: Runtime) -> RunResult:
        options = self._options
        deadline = math.inf if options.budget_s is None else options.began + options.budget_s - _CLOSING_S
        self._run.complete(functools.partial(self._tune_all, executor, runtime), deadline)
        out_of_time = time.monotonic() >= deadline
        reason = "the budget ran out before it had a winner." if out_of_time else "the run ended first."
        for tuning in self._unfinished:
            tuning.report_winner_or(Outcome.UNFINISHED, reason)
        results = [group.result_of(key, reason) for group in self._groups for key in self._keys]
        results = results or [KeyResult(key, Outcome.UNFINISHED, reason) for key in self._keys]
        return self._run.finish(self._store.root if self._store else None, results)

    async def _tune_all(self, executor: Executor, runtime: Runtime) -> None:
        self._groups = await open_groups(self._run, executor, runtime, len(self._keys))
        self._run.total_keys = len(self._keys) * len(self._groups)
        # All code is loaded before any runs, so that a mistake shows at once and no run alters a fingerprint.
        kernels = [await self._describe(group) for group in self._groups]
        async with asyncio.TaskGroup() as tasks:
            for group, its_kernels in zip(self._groups, kernels, strict=True):
                tasks.create_task(self._tune_on(group, its_kernels, proves=runtime.runs_kernels))

    def _updates(self, group: DeviceGroup) -> StoreUpdates | None:
        return StoreUpdates(group, self._store) if self._store else None

    async def _describe(self, group: DeviceGroup) -> _Described:
        store, kernels = self._updates(group), []
        known_winners = store.known_winners if store else None
        with contextlib.suppress(CardsRetiredError):
            for spec, keys in self._work:
                try:
                    facts = await group.describe(spec)
                except CampaignError as error:
                    # Under `tune` the campaign is not the user's own work, and its other kernels are sound.
                    if self._options.keys is None:
                        raise
                    for each in keys:
                        group.report(KeyFinished(KeyResult(each.key, Outcome.FAILED, str(error))))
                    continue
                workers = group.compile_workers
                kernels.append(
                    (SweptKernel(spec, facts, self._options, known_winners, len(keys), workers), keys)
                )
                if store:
                    store.review(spec, facts)
                    group.tuned_functions.add(facts.function)
        return kernels

    async def _tune_on(self, group: DeviceGroup, kernels: _Described, *, proves: bool) -> None:
        async def tune(position: int, kernel: SweptKernel, key_spec: KeySpec) -> None:
            run = KeyRun(group, kernel.spec, key_spec, position)
            run.task = replace(run.task, proves=proves)
            self._unfinished[tuning := KeyTuning(kernel, run, self._updates(group))] = None
            await tuning.tune()
            del self._unfinished[tuning]

        self._run.start_task(advise_if_long(group, [kernel.spec for kernel, _ in kernels]))
        by_kernel = [[(kernel, each) for each in keys] for kernel, keys in kernels]
        # Several cards finish a kernel faster than the next one compiles, so all compile from the start.
        takes_turns = bool(group.compilers) and len(group.health.working) > 1
        keys = filter(None, chain(*(zip_longest(*by_kernel) if takes_turns else by_kernel)))
        in_batches = self._options.budget_s is not None or any(
            k.spec.search != "exhaustive" for k, _ in kernels
        )
        coroutines = (functools.partial(tune, position, *key) for position, key in enumerate(keys))
        await group.work_through(coroutines, all_at_once=in_batches)
        group.say_once(group.device_times.summary)


async def advise_if_long(group: DeviceGroup, specs: Sequence[KernelSpec]) -> None:
    """Says what `search: auto` would save, when an exhaustive sweep has a long time of compiling ahead."""
    size = max((len(spec.configs or ()) for spec in specs if spec.search == "exhaustive"), default=0)
    if size < _SMALLEST_GRID or not group.compilers:
        return
    while (left_s := _compiling_left_s(group)) < _LONG_S:
        await asyncio.sleep(_CHECK_EVERY_S)
    guided = min(round(size * _GUIDED_SHARE), _GUIDED_CONFIGS)
    group.say(
        None,
        f"At least {format_duration(left_s)} of compiling is left. With `--search auto`, or `search: auto` "
        f"in the campaign, about {guided} of a grid's {size:,} configs would be compiled, which saves about "
        f"{format_duration(left_s * (1 - guided / size))}. If you stop now, what is done is kept.",
    )


def _compiling_left_s(group: DeviceGroup) -> float:
    seconds = [built.seconds for compiler in group.compilers for built in compiler.built.values()]
    if len(seconds) < _FEWEST_COMPILES_TO_JUDGE_BY:
        return 0.0
    return statistics.mean(seconds) * max(each.pool.unfinished / each.pool.size for each in group.compilers)
