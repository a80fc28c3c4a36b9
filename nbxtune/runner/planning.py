"""`plan`: what a campaign would cost, and what a card would make of it, with no card."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

from nbxtune.campaign.candidates import select
from nbxtune.campaign.load import load_campaigns
from nbxtune.core.forecast import ConfigForecast, Forecast, KernelForecast
from nbxtune.core.keys import Config, digest
from nbxtune.core.plan import KernelPlan, KeyPlan
from nbxtune.core.trials import Built, Subject
from nbxtune.core.verdicts import ExcludedError, Exclusion
from nbxtune.runner.entrants import Entrant
from nbxtune.runner.selection import chosen_keys
from nbxtune.workers import pool
from nbxtune.workers.nursery import Nursery
from nbxtune.workers.rig import WorkerRig

_TICK_S = 0.1


def forecast(
    files: Sequence[Path], only: Sequence[str], nursery: Nursery, *, jobs: int | None, compiling: bool
) -> Forecast:
    work = [kernel for campaign in load_campaigns(files, rehearsal=False) for kernel in campaign.kernels]
    chosen = chosen_keys([key_plan.key for _, keys in work for key_plan in keys], only)
    rig = WorkerRig(nursery)
    rig.await_device()
    compilers = pool.CompilePool(nursery, jobs or nursery.await_start()) if compiling else None
    try:
        if compilers:
            compilers.start()
        tallies = []
        for plan, keys in work:
            if kept := [key_plan for key_plan in keys if key_plan.key in chosen]:
                tallies.append(_Tally(plan, rig, compilers, kept))
        while compilers and compilers.unfinished:
            if compilers.lost:
                raise compilers.lost
            compilers.await_news(compilers.finished, _TICK_S)
    finally:
        nursery.halt.set()
        if compilers:
            compilers.close()
    built = compilers.shelf(rig.info.target).built if compilers and rig.info.target else None
    distinct = len({binary for tally in tallies for binary in tally.binaries})
    return Forecast(
        rig.info.name, rig.info.triton, compiling, distinct, tuple(t.forecast(built) for t in tallies)
    )


class _Tally:
    def __init__(
        self, plan: KernelPlan, rig: WorkerRig, compilers: pool.CompilePool | None, keys: list[KeyPlan]
    ) -> None:
        self._plan, self._rig, self._compilers, self._keys = plan, rig, compilers, len(keys)
        self._candidates = self._peak_bytes = 0
        self._configs: dict[str, tuple[Config, set[str], list[Exclusion]]] = {}
        self._problems: list[str] = []
        for key_plan in keys:
            try:
                self._add(key_plan)
            except ExcludedError as error:
                self._problems.append(f"{key_plan.key}: {error.exclusion}")

    @property
    def binaries(self) -> set[str]:
        return {binary for _, binaries, _ in self._configs.values() for binary in binaries}

    def _add(self, key_plan: KeyPlan) -> None:
        plan, rig = self._plan, self._rig
        subject = Subject(plan, key_plan.timed, 0)
        listed = plan.configs or rig.survey(subject).own_configs
        configs = select(plan, key_plan.timed.shape, listed, dtype=key_plan.key.dtype)
        self._candidates += len(configs)
        traces = list(rig.trace(subject, configs))
        for config, traced in zip(configs, traces, strict=True):
            _, binaries, exclusions = self._configs.setdefault(digest(config), (config, set(), []))
            binaries.update(binary.id for binary in traced.binaries)
            exclusions += filter(None, [traced.exclusion or (None if traced.binaries else traced.stumble)])
            self._peak_bytes = max(self._peak_bytes, traced.needed_bytes)
        if self._compilers and rig.info.target:
            costs = [Entrant(config).compile_cost for config in configs]
            costed = [(b, cost) for traced, cost in zip(traces, costs, strict=True) for b in traced.binaries]
            self._compilers.submit(self._compilers.shelf(rig.info.target), plan, costed)

    def forecast(self, built: dict[str, Built] | None) -> KernelForecast:
        configs = []
        for config, binaries, exclusions in self._configs.values():
            builds = [built[binary] for binary in sorted(binaries) if binary in built] if built else []
            worst = functools.partial(_worst, builds)
            failure = next(filter(None, [*exclusions, *(build.exclusion for build in builds)]), None)
            configs.append(
                ConfigForecast(
                    config, failure, worst("shared_bytes"), worst("registers"), worst("spill_bytes")
                )
            )
        return KernelForecast(
            self._plan.name,
            self._keys,
            self._candidates,
            len(self.binaries),
            self._peak_bytes,
            tuple(configs),
            tuple(self._problems),
        )


def _worst(builds: list[Built], resource: str) -> int | None:
    return max((build.resources[resource] for build in builds if resource in build.resources), default=None)
