"""The swap rule: times are not stored if the host was swapping, on a device that uses host memory."""

from __future__ import annotations

from nbxtune.model.spec import Rules
from nbxtune.model.trials import DeviceInfo

_LEAST_GROWTH_BYTES = 1_000_000


def applies(rules: Rules, device: DeviceInfo) -> bool:
    return rules.swap == "always" or (rules.swap == "auto" and device.shares_host_memory)


class SwapWatch:
    """Tracks the largest rise in used swap, even if it has fallen again since."""

    def __init__(self) -> None:
        self._lowest: int | None = None
        self.growth_bytes = 0

    def restart(self) -> None:
        """Ignores any rise since the last reading, which happened while another key was being tuned."""
        self._lowest = None

    def read(self, used_bytes: int | None) -> None:
        if used_bytes is not None:
            self._lowest = used_bytes if self._lowest is None else min(self._lowest, used_bytes)
            self.growth_bytes = max(self.growth_bytes, used_bytes - self._lowest)

    @property
    def fired(self) -> bool:
        return self.growth_bytes >= _LEAST_GROWTH_BYTES
