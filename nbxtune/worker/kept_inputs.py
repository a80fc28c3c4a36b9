"""Keeps the inputs and the reference's result of small keys, while other keys have the card.

A guided search sends a key back about ten times, and making those again takes longer than its new launches.
"""

from __future__ import annotations

from dataclasses import dataclass

from nbxtune.devices.interface import Device
from nbxtune.model.trials import Workload
from nbxtune.worker.live_runs import LiveRuns
from nbxtune.worker.trace.dry_runs import DryRuns

_MOST_BYTES, _SHARE_OF_MEMORY = 4 * 2**30, 1 / 16
# A few large keys must not take the room of many small ones.
_SHARE_FOR_ONE = 1 / 32
# A key that needs this share of the memory has all of it to itself.
_LARGE_SHARE = 1 / 4


@dataclass
class Kept:
    """One workload's inputs: those for dry runs, and once it has been screened, those for launches."""

    dry: DryRuns
    needed_bytes: int
    live: LiveRuns | None = None


class KeptInputs:
    """The workloads whose inputs stay on one card, within a limit in bytes."""

    def __init__(self, device: Device) -> None:
        self._device, self._memory_bytes = device, device.available_bytes() or 0
        self._room_bytes = min(_MOST_BYTES, _SHARE_OF_MEMORY * self._memory_bytes)
        self._wanted: object = None
        self._kept: dict[object, Kept] = {}

    def get(self, workload: Workload) -> Kept | None:
        return self._kept.get(workload.identity)

    def want(self, workload: Workload) -> None:
        """Marks the workload that is being searched. `offer` ignores all others, such as a proof's."""
        self._wanted = workload.identity

    def offer(self, workload: Workload, dry: DryRuns, needed_bytes: int) -> None:
        """Keeps a workload that has just been traced, if it is the wanted one and there is room."""
        left_bytes = self._room_bytes - sum(each.needed_bytes for each in self._kept.values())
        fits = 0 < needed_bytes <= min(left_bytes, _SHARE_FOR_ONE * self._room_bytes)
        if fits and workload.identity == self._wanted:
            self._kept.setdefault(self._wanted, Kept(dry, needed_bytes))

    def release(self, workload: Workload) -> None:
        self._kept.pop(workload.identity, None)

    def clear(self) -> None:
        self._kept.clear()

    def make_room(self, needed_bytes: int) -> int:
        """Stops keeping anything if that much is a large share of the memory. Returns the bytes freed."""
        if not self._room_bytes or needed_bytes < _LARGE_SHARE * self._memory_bytes:
            return 0
        self._room_bytes, before = 0, self._device.available_bytes() or 0
        self.clear()
        return max(0, (self._device.available_bytes() or 0) - before)
