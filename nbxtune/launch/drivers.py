"""Asks Triton's driver about the card, or stands in for the driver of a card that is not there."""

from __future__ import annotations

from typing import Any

from triton.runtime import driver

from nbxtune.core.trials import Target
from nbxtune.launch.binaries import gpu_target


def current_target() -> Target:
    active = driver.active
    target = active.get_current_target()
    shared_bytes = active.utils.get_device_properties(active.get_current_device())["max_shared_mem"]
    return Target(target.backend, target.arch, target.warp_size, shared_bytes)


class _AbsentCard:
    def __init__(self, target: Target, torch_device: Any) -> None:
        self._target, self._torch_device = target, torch_device

    def get_current_target(self) -> Any:
        return gpu_target(self._target)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return self._torch_device


def stand_in_for(target: Target, torch_device: Any) -> None:
    driver.set_active(_AbsentCard(target, torch_device))
