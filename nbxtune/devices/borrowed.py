"""Reads the device that a user's program is using, for the rules that nbxtune applies inside it."""

from __future__ import annotations

import torch

from nbxtune.devices import host

# What Triton's own benchmark allocates to flush the cache.
_STOCK_FLUSH_BYTES = 256 * 2**20


class BorrowedDevice:
    def __init__(self, *, interpreted: bool) -> None:
        self._is_card = not interpreted and torch.cuda.is_available()
        self.shares_host_memory = not self._is_card or bool(torch.cuda.get_device_properties().is_integrated)
        self.bench_bytes = _STOCK_FLUSH_BYTES if self._is_card else 0

    def synchronize(self) -> None:
        if self._is_card:
            torch.cuda.synchronize()

    def free_bytes(self) -> int | None:
        if self.shares_host_memory:
            return host.available_bytes()
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
