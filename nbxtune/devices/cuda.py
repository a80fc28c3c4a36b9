"""A real card."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from nbxtune.core.plan import Timing
from nbxtune.core.trials import DeviceInfo
from nbxtune.devices import discovery, host
from nbxtune.devices.cuda_timer import EventTimer, Track
from nbxtune.devices.turns import Turns
from nbxtune.launch import drivers

# Giving memory back and asking for it again takes milliseconds, so a cache of this size is left alone.
_IDLE_CACHE_BYTES = 2**30

# torch's functions for one figure each flatten all the others, which takes a quarter of a millisecond.
_memory = torch.cuda.memory_stats_as_nested_dict


class Card:
    def __init__(self, index: int) -> None:
        torch.cuda.init()
        torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.torch_device = torch.device("cuda", index)
        self.info = DeviceInfo(
            properties.name,
            discovery.triton_version(),
            drivers.current_target(),
            bool(properties.is_integrated),
        )
        self._uuid = f"GPU-{properties.uuid}"
        self._turns = Turns(self._uuid)
        self._monitor: Any = None
        self._track = Track(properties.L2_cache_size, self._clocks_mhz)
        self.own_bytes = self._track.flush_bytes

    def available_bytes(self) -> int | None:
        free = host.available_bytes() if self.info.shares_host_memory else torch.cuda.mem_get_info()[0]
        return None if free is None else free + _memory()["reserved_bytes"]["all"]["current"]

    def synchronize(self) -> None:
        # torch.cuda.synchronize spends longer in choosing the device than a short kernel takes.
        torch._C._cuda_synchronize()

    def tidy(self) -> None:
        memory = _memory()
        needed_bytes = max(_IDLE_CACHE_BYTES, 1.15 * memory["allocated_bytes"]["all"]["peak"])
        if memory["reserved_bytes"]["all"]["current"] > needed_bytes:
            torch.cuda.empty_cache()

    def timer(self, timing: Timing, restore: Callable[[], None] | None) -> EventTimer:
        return EventTimer(self._track, restore, warm=timing == "warm")

    def hosting(self) -> contextlib.AbstractContextManager[object]:
        return self._turns

    def _clocks_mhz(self) -> dict[str, int]:
        try:
            import pynvml

            if self._monitor is None:
                pynvml.nvmlInit()
                self._monitor = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            clocks = {"sm": pynvml.NVML_CLOCK_SM, "memory": pynvml.NVML_CLOCK_MEM}
            return {
                name: int(pynvml.nvmlDeviceGetClockInfo(self._monitor, kind)) for name, kind in clocks.items()
            }
        except Exception:
            # Only a record: other vendors' cards and some containers have no such monitor.
            return {}
