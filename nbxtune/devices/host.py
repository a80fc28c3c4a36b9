"""The host's memory, swap and cores, as far as this process may really use them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
# This module also runs inside users' programs, whose environment may lack psutil.
_UNREADABLE = (ImportError, OSError, ValueError, IndexError, RuntimeError)


def available_bytes() -> int | None:
    """The free memory of the host or of the tightest cgroup, whichever is less. None if it is unknown."""
    readings = []
    with contextlib.suppress(*_UNREADABLE):
        import psutil

        readings.append(psutil.virtual_memory().available)
    for limit, usage, reclaimable, controller in (
        ("memory.max", "memory.current", "inactive_file", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "memory"),
    ):
        for group in _groups(controller):
            with contextlib.suppress(*_UNREADABLE):
                free = int((group / limit).read_text()) - int((group / usage).read_text())
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                readings.append(free + int(statistics.get(reclaimable, 0)))
    return min(readings, default=None)


def swap_used_bytes() -> int | None:
    try:
        import psutil

        return int(psutil.swap_memory().used)
    except _UNREADABLE:
        return None


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a cgroup has a CPU quota."""
    cores = len(os.sched_getaffinity(0))
    for files, controller in ((("cpu.max",), ""), (("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu")):
        for group in _groups(controller):
            with contextlib.suppress(*_UNREADABLE):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it. For cgroup v2, `controller` is ""."""
    with contextlib.suppress(*_UNREADABLE):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_CGROUPS / controller / part for part in (group, *group.parents))
