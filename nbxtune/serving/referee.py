"""The refusal, slowness, swap and footprint rules, for one tuning by Triton's own autotuner."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from nbxtune.core.keys import describe
from nbxtune.core.plan import Rules
from nbxtune.core.text import count
from nbxtune.core.units import format_size
from nbxtune.core.verdicts import Tag, Verdict
from nbxtune.devices import host
from nbxtune.devices.borrowed import BorrowedDevice
from nbxtune.launch import wrappers
from nbxtune.launch.dispatch import all_refused
from nbxtune.launch.failures import classify
from nbxtune.launch.forms import is_tensor, own_key
from nbxtune.rules.footprint import Room
from nbxtune.rules.slowness import Pace
from nbxtune.rules.swap import SwapWatch
from nbxtune.serving.notices import say

_OUT = [math.inf] * 3
_RULES = Rules()
# A first launch loads its binary, and a second may be unlucky.
_LAUNCHES_TO_BE_SURE = 2


class Referee:
    def __init__(self, tuner: Any, named: dict[str, Any], configs: list[Any]) -> None:
        self._kernel, self._configs = tuner.fn, len(configs)
        self._device = BorrowedDevice(interpreted=wrappers.is_interpreted(tuner))
        self._times_itself = wrappers.is_interpreted(tuner) and not wrappers.has_own_benchmark(tuner)
        dtype, shape = own_key(tuner, named)
        self._key = f"{wrappers.python_function(tuner).__name__} {dtype} {describe(shape)}".rstrip()
        self._tried = 0
        self._refusals: dict[str, str] = {}
        self._launch_us: dict[str, float] = {}
        self._swap = SwapWatch()
        self._read_swap()
        self._fits = self._admit(named, tuner.restore_value)

    @property
    def is_over(self) -> bool:
        return self._tried >= self._configs

    @property
    def may_be_kept(self) -> bool:
        return self._fits and not self._swap.fired

    def time(self, config: Any, launch: Callable[[], None], bench: Callable[[], Any]) -> Any:
        name = describe(config.all_kwargs())
        try:
            # With no room to benchmark in, the first config is taken untried.
            times = self._trial(name, launch, bench) if self._fits else _OUT
        except Exception as error:
            if (refusal := classify(error)).verdict != Verdict.REFUSED:
                self._tried = self._configs
                raise
            times = _OUT
            self._refusals.setdefault(refusal.reason, f"{name}: {refusal}")
        self._read_swap()
        self._tried += 1
        if self.is_over:
            self._conclude()
        return times

    def _trial(self, name: str, launch: Callable[[], None], bench: Callable[[], Any]) -> Any:
        launch()
        budget = self._pace.budget(_RULES)
        for _ in range(_LAUNCHES_TO_BE_SURE):
            self._device.synchronize()
            began = time.perf_counter()
            launch()
            self._device.synchronize()
            took_us = min((time.perf_counter() - began) * 1e6, self._launch_us.get(name, math.inf))
            self._launch_us[name] = took_us
            if budget is None or took_us <= budget.us:
                return [took_us / 1e3] * 3 if self._times_itself else bench()
        return _OUT

    @property
    def _pace(self) -> Pace:
        return Pace(None, min(self._launch_us.values(), default=None))

    def _admit(self, named: dict[str, Any], restored: list[str]) -> bool:
        tensors = {
            name: value for name, value in named.items() if is_tensor(value) and hasattr(value, "nbytes")
        }
        storages = [tensor.untyped_storage() for tensor in tensors.values()]
        held_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        bench_bytes = self._device.bench_bytes + sum(tensors[n].nbytes for n in restored if n in tensors)
        free_bytes = self._device.free_bytes()
        room = Room(None if free_bytes is None else free_bytes + held_bytes)
        if exclusion := room.judge(held_bytes + bench_bytes):
            say(
                Tag.FOOTPRINT,
                f"{self._key}: tuning {exclusion.detail}, so its first config is taken untried.",
            )
        return exclusion is None

    def _read_swap(self) -> None:
        if self._device.shares_host_memory:
            self._swap.read(host.swap_used_bytes())

    def _conclude(self) -> None:
        for example in self._refusals.values():
            say(Tag.REFUSED, f"{self._key}: {example}")
        if self._fits and not self._launch_us:
            raise all_refused(self._kernel, self._configs, next(iter(self._refusals.values())))
        budget = self._pace.budget(_RULES)
        if budget and (slow := {n: us for n, us in self._launch_us.items() if us > budget.us}):
            worst = max(slow, key=slow.__getitem__)
            out = count(len(slow), "config")
            say(Tag.SLOW, f"{self._key}: {out} out, such as {worst}: {budget.exclude(slow[worst])}")
        if self._swap.fired:
            growth = format_size(self._swap.growth_bytes)
            say(Tag.SWAP, f"{self._key}: swap grew by {growth}, so the choice stands for this run only.")
