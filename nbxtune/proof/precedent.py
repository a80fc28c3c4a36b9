"""The first right result. Most configs give the very same bits, which is quicker to see than a deviation."""

from __future__ import annotations

from typing import Any

import torch

from nbxtune.proof import bitwise
from nbxtune.proof.oracles import Judgement


class Precedent:
    def __init__(self, outputs: dict[str, Any], judgement: Judgement) -> None:
        self.judgement = judgement
        self._forms = _forms(outputs)
        self._bits = {
            name: bitwise.bits(output.detach().clone())
            for name, output in outputs.items()
            if isinstance(output, torch.Tensor)
        }

    def beside(self, outputs: dict[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        """Its bits and theirs. None if they differ in anything but their tensors' contents."""
        if _forms(outputs) != self._forms:
            return None
        return [(first, bitwise.bits(outputs[name])) for name, first in self._bits.items()]

    def is_repeated_by(self, outputs: dict[str, Any]) -> bool:
        pairs = self.beside(outputs)
        return pairs is not None and all(bitwise.same_bits(*pair) for pair in pairs)


def _forms(outputs: dict[str, Any]) -> dict[str, object]:
    return {name: _form(output) for name, output in outputs.items()}


def _form(output: Any) -> object:
    if isinstance(output, torch.Tensor):
        return output.dtype, output.shape, output.device
    # Any other object may hide tensors, and so is like no other.
    return repr(output) if isinstance(output, int | float | str | None) else object()
