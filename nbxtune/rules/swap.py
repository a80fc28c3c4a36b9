"""The swap rule: times taken while shared memory was being paged out are not stored."""

from __future__ import annotations

from nbxtune.core.plan import Rules
from nbxtune.core.trials import DeviceInfo

_LEAST_GROWTH_BYTES = 1_000_000


def applies(rules: Rules, device: DeviceInfo) -> bool:
    return rules.swap == "always" or (rules.swap == "auto" and device.shares_host_memory)


class SwapWatch:
    """Swap that grows and shrinks again has still grown."""

    def __init__(self) -> None:
        self._lowest: int | None = None
        self.growth_bytes = 0

    def restart(self) -> None:
        """Growth since the last reading belongs to another key."""
        self._lowest = None

    def read(self, used_bytes: int | None) -> None:
        if used_bytes is not None:
            self._lowest = used_bytes if self._lowest is None else min(self._lowest, used_bytes)
            self.growth_bytes = max(self.growth_bytes, used_bytes - self._lowest)

    @property
    def fired(self) -> bool:
        return self.growth_bytes >= _LEAST_GROWTH_BYTES
