"""Finds out which device is here without opening it, and without importing torch."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from typing import Any, Literal

from nbxtune.core.errors import UsageError
from nbxtune.core.trials import INTERPRETER

REHEARSAL = "a rehearsal, with real checks and meaningless times"

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_CARD_FILES = {
    "nvidia": (
        "/dev/nvidia[0-9]*",
        "/proc/driver/nvidia/gpus/*",
        "/dev/nvhost-gpu",
        "/usr/lib/wsl/lib/libcuda*",
    ),
    "amd": ("/dev/kfd",),
}


@dataclass(frozen=True)
class DeviceChoice:
    kind: Literal["card", "interpreter", "offline"]
    backend: str = ""
    """The name of Triton's backend for it."""
    index: int = 0
    """The card that one worker opens."""
    target: str = ""
    """The absent card that an offline device stands for."""
    remark: str = ""
    cards: tuple[int, ...] = ()
    """The cards of the whole run. Empty: all that are visible, which only the driver can count."""


def read_device(asked: str) -> tuple[Literal["auto", "cuda", "cpu"], tuple[int, ...]]:
    """Reads `--device` into what it asks for, and the cards that it lists."""
    word = asked.strip().lower()
    if word in ("cpu", "interpreter", INTERPRETER):
        return "cpu", ()
    if word == "auto":
        return "auto", ()
    if not re.fullmatch(r"cuda(:[0-9]{1,4}( *, *(cuda:)?[0-9]{1,4})*)?", word):
        raise UsageError(f"Unknown device {asked!r}. Use auto, cuda, cuda:N, cuda:N,M or cpu.")
    cards = tuple(map(int, re.findall("[0-9]+", word)))
    if len(set(cards)) < len(cards):
        raise UsageError(f"--device {word} names a card twice. Name each once.")
    return "cuda", cards


def choose(asked: str) -> DeviceChoice:
    """What `--device` means on this machine."""
    word, cards = read_device(asked)
    if word == "cpu":
        return DeviceChoice("interpreter", remark=REHEARSAL)
    if backend := _present_backend():
        return DeviceChoice("card", backend, cards=cards or ((0,) if _has_one_card(backend) else ()))
    if word != "auto":
        raise UsageError(
            f"--device {asked.strip()}: no GPU is visible on this machine. "
            "Use --device auto or cpu for a rehearsal in Triton's interpreter."
        )
    return DeviceChoice("interpreter", remark=f"no GPU found, so this is {REHEARSAL}")


def _has_one_card(backend: str) -> bool:
    """True only where that is plain without asking the driver."""
    if backend != "nvidia":
        return False
    return "," not in os.environ.get(_VISIBILITY[0], ",") or len(glob.glob(_CARD_FILES[backend][0])) == 1


def count_cards() -> int:
    import torch

    return torch.cuda.device_count()


def card_is_present() -> bool:
    """Whether a card is there and not hidden on purpose. It may still turn out to be unusable."""
    return _present_backend() is not None


def _present_backend() -> str | None:
    if any(os.environ.get(name, "0").strip() in ("", "-1") for name in _VISIBILITY):
        return None
    return _installed_backend()


@functools.cache
def _installed_backend() -> str | None:
    return next((name for name, files in _CARD_FILES.items() if any(map(glob.glob, files))), None)


@functools.cache
def triton_version() -> str:
    """Read from its source, since importing Triton is slow and it is packaged under several names."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return "none"
    with open(spec.origin, encoding="utf-8") as source:
        found = re.search(r"""__version__\s*=\s*['"]([^'"]+)""", source.read())
    return found[1] if found else "unknown"


def device_name(device: Any = None) -> str:
    """The store's name for a card's index, a torch device or the current device. A name stands for itself."""
    if device is None or str(device) == "cuda":
        if name := _name_of_every_device():
            return name
        torch = sys.modules.get("torch")
        return _card_name(torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0)
    if indexed := re.fullmatch(r"(?:cuda:)?(\d+)", str(device)):
        return _card_name(int(indexed[1]))
    return INTERPRETER if str(device) in ("cpu", "interpreter") else str(device)


@functools.cache
def _name_of_every_device() -> str | None:
    """None unless the cards are known to be alike. Asking torch would take seconds, and start CUDA."""
    if not card_is_present():
        return INTERPRETER
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        import pynvml

        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        (name,) = {str(pynvml.nvmlDeviceGetName(card)) for card in cards}
        # A partition has a name of its own.
        with contextlib.suppress(pynvml.NVMLError_NotSupported):
            if any(pynvml.nvmlDeviceGetMigMode(card)[0] for card in cards):
                return None
        return name
    return None


@functools.cache
def _card_name(index: int) -> str:
    properties = _properties(index)
    return properties.name if properties else f"an unusable card (cuda:{index})"


def memory_gb(name: str) -> float | None:
    """All the memory of the named device, if it is in this machine."""
    if name == INTERPRETER:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    index = 0
    while card_is_present() and (properties := _properties(index)):
        if properties.name == name:
            return float(properties.total_memory / 1e9)
        index += 1
    return None


def _properties(index: int) -> Any:
    # Only torch knows for sure how the visible cards are numbered, and a program with a card to serve has it.
    import torch

    return torch.cuda.get_device_properties(index) if index < torch.cuda.device_count() else None
