"""Asks Triton's driver about the card, or replaces the driver where no card may be opened."""

from __future__ import annotations

import types
from typing import Any

import triton
from triton.runtime import driver

from nbxtune.model.trials import Target
from nbxtune.triton_adapter import versions
from nbxtune.triton_adapter.binaries import gpu_target

_REGISTERS_PER_MULTIPROCESSOR = 65_536


def backend_names() -> list[str]:
    return sorted(triton.backends.backends)


def current_target() -> Target:
    """Starts Triton's driver, and returns what it compiles for on the current card."""
    active = driver.active
    target = active.get_current_target()
    shared_bytes = active.utils.get_device_properties(active.get_current_device())["max_shared_mem"]
    return Target(target.backend, target.arch, target.warp_size, shared_bytes)


class _StandInDriver:
    """Answers what Triton asks in order to compile, and what kernels' modules ask as they are imported."""

    def __init__(self, target: Target, torch_device: Any, multiprocessors: int) -> None:
        self._target, self._torch_device = target, torch_device
        properties = {
            "max_shared_mem": target.shared_bytes,
            "max_num_regs": _REGISTERS_PER_MULTIPROCESSOR,
            "multiprocessor_count": multiprocessors,
            "warpSize": target.warp_size,
        }
        self.utils = types.SimpleNamespace(get_device_properties=lambda _: properties)

    def get_current_target(self) -> Any:
        return gpu_target(self._target)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return self._torch_device


def stand_in_for(target: Target, torch_device: Any, multiprocessors: int) -> None:
    """Makes Triton compile for `target` from now on, without a card."""
    versions.require("compiling")
    driver.set_active(_StandInDriver(target, torch_device, multiprocessors))
