"""A card that is not there: enough of one for host code to run dry, so that its binaries can be compiled."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from nbxtune.core.plan import Timing
from nbxtune.core.trials import DeviceInfo
from nbxtune.devices import discovery
from nbxtune.devices.targets import KNOWN_CARDS
from nbxtune.launch import drivers

_CARD = torch.device("cuda", 0)


class AbsentCard:
    own_bytes = 0
    torch_device = _CARD

    def __init__(self, name: str) -> None:
        self._card = KNOWN_CARDS[name]
        self.info = DeviceInfo(name, discovery.triton_version(), self._card.target)
        drivers.stand_in_for(self._card.target, _CARD)

    def available_bytes(self) -> int | None:
        return None

    def synchronize(self) -> None:
        """Nothing is ever launched."""

    def tidy(self) -> None:
        """Nothing is ever allocated."""

    def timer(self, timing: Timing, restore: Callable[[], None] | None) -> NoReturn:
        raise TypeError("nothing can be timed on a card that is not there")

    @contextlib.contextmanager
    def hosting(self) -> Iterator[None]:
        arch = self._card.target.arch
        major, minor = divmod(arch, 10) if isinstance(arch, int) else (int(arch[3]), int(arch[4]))
        properties = types.SimpleNamespace(
            name=self._card.model,
            major=major,
            minor=minor,
            multi_processor_count=self._card.processors,
            total_memory=self._card.memory_gb * 10**9,
        )
        answers = {
            "is_available": True,
            "_lazy_init": None,
            "synchronize": None,
            "device_count": 1,
            "current_device": 0,
            "_exchange_device": 0,
            "_maybe_exchange_device": 0,
            "get_device_name": properties.name,
            "get_device_capability": (major, minor),
            "get_device_properties": properties,
        }
        with mock.patch.multiple(torch.cuda, **{n: _always(a) for n, a in answers.items()}), _WithoutMemory():
            yield


def _always(answer: object) -> Any:
    return lambda *_, **__: answer


class _WithoutMemory(TorchFunctionMode):
    """Tensors asked for on the card are made as meta tensors, which then claim to be on it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", None), "__name__", None) or getattr(func, "__name__", "")
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        if args and isinstance(args[0], torch.Tensor):
            if name == "cuda":
                return args[0].to("meta")
            if args[0].is_meta and name in ("device", "is_cuda"):
                return _CARD if name == "device" else True
            if args[0].is_meta and name in ("item", "__int__", "__index__", "__float__", "__bool__"):
                # There are no values to read. One keeps loops and divisions going.
                return func(torch.ones((), dtype=args[0].dtype))
        return func(*map(_meta_for_card, args), **{k: _meta_for_card(v) for k, v in (kwargs or {}).items()})


def _meta_for_card(value: Any) -> Any:
    is_card = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
    return "meta" if is_card else value
