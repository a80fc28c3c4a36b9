"""One set of guarded inputs with its oracle: runs a call on them, and says what it did wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbxtune.core.verdicts import Cause, Exclusion, Verdict
from nbxtune.proof import bitwise, trees
from nbxtune.proof.allocations import Allocations
from nbxtune.proof.arena import Arena, is_widened
from nbxtune.proof.oracles import Judgement, Oracle
from nbxtune.proof.poison import MARGIN_BYTES, Poison, as_bytes
from nbxtune.proof.precedent import Precedent


def bench_bytes(inputs: Iterable[tuple[int, torch.dtype]], output_elements: int) -> int:
    """What a bench holds for inputs of these element counts and dtypes."""
    # Each input is there live, untouched, and as the oracle's copy.
    held = sum(n * (2 * dtype.itemsize + (8 if is_widened(dtype) else dtype.itemsize)) for n, dtype in inputs)
    # Each output is there in fp64, as fp32 values and weights, and as the first right result.
    # Its errors are found a piece at a time.
    return held + 20 * output_elements + 8 * min(output_elements, bitwise.PIECE_ELEMENTS) + 4 * MARGIN_BYTES


def blank_inputs(inputs: dict[str, Any], made_under: Allocations, poison: int) -> list[str]:
    """The tensors that were allocated and never filled: outputs and scratch, passed in."""
    return [
        name
        for name, tensor in trees.tensors(inputs).items()
        if tensor.untyped_storage().data_ptr() in made_under.unfilled
        and all(bound == poison for bound in as_bytes(tensor.untyped_storage()).aminmax())
    ]


class Bench:
    def __init__(self, arena: Arena, oracle: Oracle, blank_poison: int | None) -> None:
        self.arena = arena
        self._oracle = oracle
        self._written = {name: t for name, t in trees.tensors(arena.inputs).items() if name in oracle.written}
        self._blank_poisons = set() if blank_poison is None else {blank_poison}
        self._undo_allowed = arena.restorer(oracle.written, oracle.free)
        self._undo_seen = arena.restorer(oracle.written, ())
        self._seen_changed: set[str] = set()
        self._precedent: Precedent | None = None
        self.repeats_agree = True

    @property
    def inputs_change(self) -> bool:
        return bool(self._undo_seen)

    def restore(self) -> None:
        """Undoes what a call has been seen to change. Cheap enough to come before each sample."""
        for target, source in self._undo_seen:
            target.copy_(source)

    def note_changes(self) -> None:
        """Makes `restore` cover what the last call changed."""
        if not self._seen_changed.issuperset(changed := self.arena.changed_inputs()):
            self._seen_changed.update(changed)
            self._undo_seen = self.arena.restorer(self._oracle.written, self._seen_changed)

    def check(
        self, call: Callable[[Allocations], Any], wait: Callable[[], object], poison: Poison
    ) -> Judgement:
        """`call` runs under the given watch, and `wait` waits for the device."""
        self.arena.poison(poison)
        allocations = Allocations(None, poison.in_allocations, guard=True)
        self.arena.gradients.reset()
        result = call(allocations)
        outputs = dict(trees.leaves(result, "result")) | self._written | self.arena.gradients.new()
        differs = self._differences_from_a_repeat(outputs, allocations)
        wait()
        if self._precedent and differs is not None and not differs:
            return self._precedent.judgement
        allocations.settle()
        judgement = self._judge(result, outputs, poison)
        if self._oracle.free:
            self.note_changes()
        for target, source in self._undo_allowed:
            target.copy_(source)
        if trespass := self._trespass(allocations):
            self.arena.restore()
            return Judgement(math.inf, judgement.tolerance, trespass)
        return judgement

    def _trespass(self, allocations: Allocations) -> Exclusion | None:
        place = allocations.damaged()
        if place is None and not self.arena.is_intact():
            place = self.arena.damaged_margin()
            if place is None and (changed := self.arena.changed_inputs()):
                detail = f"{', '.join(changed)} changed where the reference changes nothing"
                return Exclusion(Verdict.SCREEN, Cause.INPUT_CHANGED, detail)
            place = place or "far from any input"
        return Exclusion(Verdict.SCREEN, Cause.STRAY_WRITE, place) if place else None

    def _differences_from_a_repeat(
        self, outputs: dict[str, Any], allocations: Allocations
    ) -> torch.Tensor | None:
        """Settles the usual case in one question, which is queued while the kernel runs."""
        if not self._precedent or self._undo_allowed or (pairs := self._precedent.beside(outputs)) is None:
            return None
        return bitwise.any_differ([self.arena.words, *pairs, *allocations.margins()])

    def _judge(self, result: Any, outputs: dict[str, Any], poison: Poison) -> Judgement:
        if self._precedent:
            if self._precedent.is_repeated_by(outputs):
                return self._precedent.judgement
            self.repeats_agree = False
        judgement = self._oracle.judge(result, {poison.in_allocations, *self._blank_poisons})
        if not self._precedent and not judgement.exclusion:
            self._precedent = Precedent(outputs, judgement)
        return judgement
