"""Watches the memory that host code allocates: meters it, poisons it, and puts margins around it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from nbxtune.proof import trees
from nbxtune.proof.poison import MARGIN_BYTES, as_bytes, laid_over, span

_UNFILLED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLED = {"zeros", "ones", "full", "rand", "randn", "randint"}
_META = torch.device("meta")


@dataclass
class _Live:
    storage: StorageWeakRef
    size: int
    name: str
    margins: torch.Tensor | None


class Allocations(TorchDispatchMode):
    def __init__(
        self, admit: Callable[[int], object] | None, poison: int | None = None, guard: bool = False
    ) -> None:
        """`admit` hears how many bytes will be live before each allocation, and may raise to prevent it."""
        super().__init__()
        self._admit, self._poison, self._guard = admit, poison, guard
        self._live: list[_Live] = []
        self._damage: list[tuple[str, torch.Tensor]] = []
        self.peak_bytes = 0
        self.unfilled: set[int] = set()
        """The addresses of what was allocated without being filled."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, allocates = _describe(func)
        if not allocates or kwargs.get("device") == _META:
            return func(*args, **kwargs)
        if (foreseen := _foreseen_bytes(name, args, kwargs)) is not None:
            self._meter(foreseen)
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided or not result.numel():
            return result
        if result.is_meta:
            return result
        size = result.untyped_storage().nbytes()
        if foreseen is None:
            if _shares_memory(result, args):
                return result
            self._meter(size)
        return self._adopt(result, size, unfilled=name in _UNFILLED)

    def margins(self) -> list[tuple[torch.Tensor, int]]:
        """Tensors that hold only the given value unless a margin has been written to."""
        kept = [(live.margins, self._poison or 0) for live in self._live if live.margins is not None]
        return [*kept, *((sides, False) for _, sides in self._damage)]

    def settle(self) -> None:
        """Queues the look at every margin. `damaged` then gives the answer."""
        self._retire(self._live)
        self._live = []

    def damaged(self) -> str | None:
        for name, sides in self._damage:
            before, after = sides.tolist()
            if before or after:
                return f"{'after' if after else 'before'} the {name} that the call allocates"
        return None

    def _meter(self, size: int) -> None:
        freed = [live for live in self._live if live.storage.expired()]
        if freed:
            self._retire(freed)
            self._live = [live for live in self._live if not live.storage.expired()]
        total = size + sum(live.size for live in self._live)
        self.peak_bytes = max(self.peak_bytes, total)
        if self._admit:
            self._admit(total)

    def _adopt(self, tensor: torch.Tensor, size: int, *, unfilled: bool) -> torch.Tensor:
        margins = None
        # Pinned and other host memory beside a card is no kernel's output, and must stay what it is.
        if self._guard and self._poison is not None and not (tensor.is_cpu and torch.cuda.is_initialized()):
            buffer = torch.full(
                (size + 2 * MARGIN_BYTES,), self._poison, dtype=torch.uint8, device=tensor.device
            )
            storage = span(buffer, MARGIN_BYTES, size)
            if not unfilled:
                storage.copy_(tensor.untyped_storage())
            margins = buffer.as_strided((2, MARGIN_BYTES), (MARGIN_BYTES + size, 1))
            tensor = laid_over(storage, tensor)
        elif unfilled and self._poison is not None:
            as_bytes(tensor.untyped_storage()).fill_(self._poison)
            self.unfilled.add(tensor.data_ptr())
        name = f"{list(tensor.shape)} tensor"
        self._live.append(_Live(StorageWeakRef(tensor.untyped_storage()), size, name, margins))
        return tensor

    def _retire(self, finished: list[_Live]) -> None:
        for live in finished:
            if live.margins is not None and self._poison is not None:
                self._damage.append((live.name, live.margins.ne(self._poison).any(dim=1)))


@functools.cache
def _describe(func: Any) -> tuple[str, bool]:
    returns = func._schema.returns
    return func.overloadpacket.__name__, len(returns) == 1 and returns[0].alias_info is None


def _foreseen_bytes(name: str, args: Any, kwargs: dict[str, Any]) -> int | None:
    """What a factory is about to allocate. None for any other operation."""
    if name not in _UNFILLED and name.removeprefix("new_").removesuffix("_like") not in _FILLED:
        return None
    model = args[0] if isinstance(args[0], torch.Tensor) else None
    shape = (
        model.shape if model is not None and name.endswith("_like") else next(a for a in args if _is_size(a))
    )
    dtype = kwargs.get("dtype") or (torch.get_default_dtype() if model is None else model.dtype)
    return int(math.prod(shape) * dtype.itemsize)


def _is_size(argument: Any) -> bool:
    return isinstance(argument, list | tuple)


def _shares_memory(result: torch.Tensor, args: Any) -> bool:
    """A few operations return a view without saying so in their schema."""
    storage = result.untyped_storage()._cdata
    return any(
        t.layout == torch.strided and t.untyped_storage()._cdata == storage
        for t in trees.tensors(args).values()
    )
