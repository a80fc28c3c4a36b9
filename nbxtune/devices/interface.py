"""What a device worker needs from a device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from nbxtune.core.plan import Timing
from nbxtune.core.trials import DeviceInfo, Samples
from nbxtune.devices.discovery import DeviceChoice

if TYPE_CHECKING:
    import torch

Run: TypeAlias = Callable[[], object]
"""One whole call. The same object stands for the same trial, so a timer may remember things about it."""


class Timer(Protocol):
    def sample(self, runs: Sequence[Run], at: Callable[[int], None]) -> Samples:
        """Times each run once, in order, and tells `at` which one it is busy with."""


class Device(Protocol):
    info: DeviceInfo
    torch_device: torch.device
    own_bytes: int
    """What its timer holds."""

    def available_bytes(self) -> int | None:
        """Includes what this process could free."""

    def synchronize(self) -> None: ...

    def tidy(self) -> None:
        """Comes between keys."""

    def timer(self, timing: Timing, restore: Callable[[], None] | None) -> Timer: ...

    def hosting(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds all of the user's code."""


def open_device(choice: DeviceChoice) -> Device:
    if choice.kind == "card":
        from nbxtune.devices.cuda import Card

        return Card(choice.index)
    if choice.kind == "offline":
        from nbxtune.devices.offline import AbsentCard

        return AbsentCard(choice.target)
    from nbxtune.devices.interpreter import Interpreter

    return Interpreter()
