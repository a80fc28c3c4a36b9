"""Imitates a card well enough for host code to run without launching, so that binaries can be compiled."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from nbxtune.devices import discovery
from nbxtune.devices.targets import KNOWN_CARDS, USUAL_CARD, KnownCard
from nbxtune.model.spec import Timing
from nbxtune.model.trials import DeviceInfo, Target
from nbxtune.triton_adapter import drivers

_CARD = torch.device("cuda", 0)


class AbsentCard:
    """A card that is not there, for `plan` to compile for. It allocates nothing and launches nothing."""

    own_bytes = 0
    torch_device = _CARD

    def __init__(self, name: str, card: KnownCard | None = None) -> None:
        self._card = card or KNOWN_CARDS[name]
        self.info = DeviceInfo(name, discovery.triton_version(), self._card.target)
        drivers.stand_in_for(self._card.target, _CARD, self._card.processors)

    def available_bytes(self) -> int | None:
        return None

    def synchronize(self) -> None:
        """Does nothing, since nothing is launched."""

    def tidy(self) -> None:
        """Does nothing, since nothing is allocated."""

    def timer(
        self, timing: Timing, restore: Callable[[], None] | None, *, may_graph: bool = True
    ) -> NoReturn:
        raise TypeError("nothing can be timed on a card that is not there")

    @contextlib.contextmanager
    def hosting(self) -> Iterator[None]:
        """Makes `torch.cuda` describe this card, and puts meta tensors in place of tensors on it."""
        arch = self._card.target.arch
        major, minor = divmod(arch, 10) if isinstance(arch, int) else (int(arch[3:-2]), int(arch[-2], 16))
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
        with (
            mock.patch.multiple(torch.cuda, **{n: _always(a) for n, a in answers.items()}),
            _MetaTensorMode(),
        ):
            yield


def without_cards(target: Target, name: str = "") -> contextlib.AbstractContextManager[None]:
    """Hides the real cards from this process for good, and returns a context in which a stand-in answers.

    A compile worker imports the user's module in it. A module that makes a tensor on the card as it is
    imported would otherwise open a CUDA context in every worker. `name` is the real card's.
    """
    discovery.hide_cards()
    by_arch = {card.target.arch: card for card in KNOWN_CARDS.values()}
    similar = by_arch.get(target.arch, KNOWN_CARDS[USUAL_CARD])
    card = dataclasses.replace(similar, target=target, model=name or similar.model)
    return AbsentCard(card.model, card).hosting()


def _always(answer: object) -> Any:
    return lambda *_, **__: answer


class _MetaTensorMode(TorchFunctionMode):
    """Creates a meta tensor wherever one on the card is asked for, and makes it claim to be on the card."""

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
                # A meta tensor has no value. Answer 1, which is safe as a loop bound and as a divisor.
                return func(torch.ones((), dtype=args[0].dtype))
        return func(*map(_meta_for_card, args), **{k: _meta_for_card(v) for k, v in (kwargs or {}).items()})


def _meta_for_card(value: Any) -> Any:
    is_card = isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda"
    return "meta" if is_card else value
