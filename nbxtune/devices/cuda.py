"""A GPU that torch reaches through `torch.cuda`: NVIDIA's, or AMD's under ROCm."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from nbxtune.devices import discovery, host
from nbxtune.devices.cuda_timer import EventTimer, SharedTimerState, flush_bytes
from nbxtune.model.errors import NbxtuneError
from nbxtune.model.spec import Timing
from nbxtune.model.text import one_line
from nbxtune.model.trials import DeviceInfo, Target
from nbxtune.triton_adapter import drivers, versions

# Freeing and allocating again takes milliseconds, so torch's allocator may keep this much between keys.
_IDLE_CACHE_BYTES = 2**30
# Leaves room for the advice on a line of the console.
_LONGEST_CAUSE = 120

# `memory_reserved()` and its like first flatten all the statistics, which takes a quarter of a millisecond.
_memory_stats = torch.cuda.memory_stats_as_nested_dict


class UnusableCardError(NbxtuneError):
    """The installed torch or Triton cannot drive the card."""


class CudaDevice:
    def __init__(self, index: int) -> None:
        versions.require("compiling")
        if not (torch.version.cuda or torch.version.hip):
            raise UnusableCardError(f"torch {torch.__version__} is built for neither CUDA nor ROCm")
        backend = "amd" if torch.version.hip else "nvidia"
        torch.cuda.init()
        torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.torch_device = torch.device("cuda", index)
        self.info = DeviceInfo(
            properties.name,
            discovery.triton_version(),
            _triton_target(backend),
            bool(properties.is_integrated),
        )
        self._uuid = f"GPU-{properties.uuid}"
        self._lock = CardLock(self._uuid)
        self._nvml_handle: Any = None
        self.own_bytes = flush_bytes(properties.L2_cache_size, backend)
        self._timer_state = SharedTimerState(self.own_bytes, self._clocks_mhz)

    def available_bytes(self) -> int | None:
        free = host.available_bytes() if self.info.shares_host_memory else torch.cuda.mem_get_info()[0]
        return None if free is None else free + _memory_stats()["reserved_bytes"]["all"]["current"]

    def synchronize(self) -> None:
        # torch.cuda.synchronize takes longer to select the device than a short kernel takes to run.
        torch._C._cuda_synchronize()

    def tidy(self) -> None:
        memory = _memory_stats()
        needed_bytes = max(_IDLE_CACHE_BYTES, 1.15 * memory["allocated_bytes"]["all"]["peak"])
        if memory["reserved_bytes"]["all"]["current"] > needed_bytes:
            torch.cuda.empty_cache()

    def timer(
        self, timing: Timing, restore: Callable[[], None] | None, *, may_graph: bool = True
    ) -> EventTimer:
        return EventTimer(self._timer_state, timing, restore, may_graph=may_graph)

    def hosting(self) -> contextlib.AbstractContextManager[object]:
        return self._lock

    def _clocks_mhz(self) -> dict[str, int]:
        try:
            import pynvml

            if self._nvml_handle is None:
                pynvml.nvmlInit()
                self._nvml_handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            clocks = {"sm": pynvml.NVML_CLOCK_SM, "memory": pynvml.NVML_CLOCK_MEM}
            return {
                name: int(pynvml.nvmlDeviceGetClockInfo(self._nvml_handle, kind))
                for name, kind in clocks.items()
            }
        except Exception:
            # Clocks are only recorded, never relied on. AMD's cards and some containers have no NVML.
            return {}


def _triton_target(backend: str) -> Target:
    """Starts Triton's driver for the current card. If that fails, says that Triton is at fault, and why."""
    if backend in (backends := drivers.backend_names()):
        try:
            return drivers.current_target()
        except Exception as error:
            cause = f"{type(error).__name__}: {one_line(str(error))[:_LONGEST_CAUSE]}"
            advice = discovery.overwritten_triton()
    else:
        cause = f"it has no {backend} backend, only {' and '.join(backends)}"
        advice = discovery.overwritten_triton() or "Install the Triton that comes with this torch."
    version = discovery.triton_version()
    raise UnusableCardError(f"Triton {version} cannot drive this card: {cause}. {advice}".rstrip(". "))


class CardLock:
    """Makes all runs on one machine take turns on a card, so that none is timed while another uses it."""

    def __init__(self, card_id: str) -> None:
        # Not TMPDIR, which two jobs on one machine often do not share.
        folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
        path = os.path.join(folder, f"nbxtune-{card_id}.lock")
        try:
            # Linux may refuse O_CREAT on another user's file there, even though it exists.
            self._handle = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            self._handle = os.open(path, os.O_RDONLY | os.O_CREAT)
            os.fchmod(self._handle, 0o444)

    def __enter__(self) -> None:
        fcntl.flock(self._handle, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._handle, fcntl.LOCK_UN)
