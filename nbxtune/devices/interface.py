"""What a device worker needs from a device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from nbxtune.model.spec import Timing
from nbxtune.model.trials import DeviceInfo, Samples

if TYPE_CHECKING:
    import torch

Run: TypeAlias = Callable[[], object]
"""One call of the host function. A candidate keeps the same object, so a timer may cache by it."""


class Timer(Protocol):
    def sample(self, runs: Sequence[Run], at: Callable[[int], None]) -> Samples:
        """Times each run once, in order. `at` gets each run's index first, so that a crash is traceable."""


class Device(Protocol):
    info: DeviceInfo
    torch_device: torch.device
    own_bytes: int
    """The memory that its timer keeps allocated."""

    def available_bytes(self) -> int | None:
        """Returns the free memory plus what this process could free, or None if that is unknown."""

    def synchronize(self) -> None: ...

    def tidy(self) -> None:
        """Frees cached memory between keys."""

    def timer(self, timing: Timing, restore: Callable[[], None] | None, *, may_graph: bool = True) -> Timer:
        """Makes a timer. `restore` resets the inputs before each sample, for calls that change them.

        With `may_graph`, warm timing may repeat a short call inside a CUDA graph.
        """

    def hosting(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context that all of the user's code must run in, such as the card's lock."""
