"""The two ways to judge a result: against a reference, or by the campaign's own check."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy
import torch

from nbxtune.core.verdicts import Cause, Exclusion, Verdict
from nbxtune.proof import bitwise, trees
from nbxtune.proof.arena import Arena, Gradients, is_widened
from nbxtune.proof.deviation import Expectation, default_tolerance, typical_of

# An fp32 output this near the oracle, yet outside its tolerance, looks like a dot product in TF32.
_TF32_DEVIATIONS = (1e-4, 3e-2)
_FEW_ELEMENTS = 8
_INTEGER_HINT = "No `tolerance` applies to integers. If this is only rounding, judge it with a `check`."


@dataclass(frozen=True)
class Judgement:
    deviation: float
    tolerance: float
    exclusion: Exclusion | None = None
    looks_like_tf32: bool = False


class Oracle(Protocol):
    written: list[str]
    """The inputs that the call has to change."""
    free: list[str]
    """The inputs in which it may leave anything."""

    def judge(self, result: Any, poisons: set[int]) -> Judgement:
        """`poisons` are the bytes in the call's unfilled allocations, and in its unfilled inputs."""


class ReferenceOracle:
    def __init__(
        self,
        arena: Arena,
        reference: Callable[[dict[str, Any]], Any],
        blank: list[str],
        tolerance_of: Callable[[torch.dtype], float | None],
        *,
        widened: bool,
        other_inputs: Callable[[], Iterable[dict[str, Any]]] = tuple,
    ) -> None:
        """`other_inputs` are more draws, for an output too small to show its typical size."""
        self._reference, self._widened, self._other_inputs = reference, widened, other_inputs
        self._typical: dict[str, float] | None = None
        self._tolerance_of = tolerance_of
        self._live, self._gradients = trees.tensors(arena.inputs), arena.gradients
        wide = arena.copied(widened=widened)
        # Taken first, so that the reference cannot hide a tensor by changing a container.
        given, originals = trees.tensors(wide), trees.tensors(arena.originals)
        gradients = Gradients(wide)
        self._answers = _values(reference(wide))
        self.written = [
            name for name, after in given.items() if not bitwise.same_bits(after, originals[name])
        ]
        self.free = [name for name in blank if name not in self.written]
        self._answers |= {name: given[name] for name in self.written}
        # Either side may get its gradients without autograd, and return them.
        self._optional = set(gradients.new() if self._answers else ())
        self._answers |= gradients.new()
        self._before = {name: originals[name] for name in self.written}
        self._shapes = {name: _shape(answer) for name, answer in self._answers.items()}
        self._expectations: dict[tuple[str, torch.dtype], Expectation] = {}
        self.has_effect = bool(self._answers) or any(not tensor.numel() for tensor in given.values())

    def writes_numbers(self) -> bool:
        """Whether the reference leaves a finite value in an input, where there was another before."""
        return any(
            bool(((after := self._answers[name].double()).isfinite() & (after != before.double())).any())
            for name, before in self._before.items()
        )

    def judge(self, result: Any, poisons: set[int]) -> Judgement:
        outputs = _values(result) | {name: self._live[name] for name in self.written}
        outputs |= {name: found for name, found in self._gradients.new().items() if name in self._answers}
        shapes = {name: _shape(output) for name, output in outputs.items()}
        wanted = {name: s for name, s in self._shapes.items() if name in shapes or name not in self._optional}
        if shapes != wanted:
            detail = f"the call gives {_listed(shapes)}, and the reference {_listed(wanted)}"
            return Judgement(math.inf, 0.0, Exclusion(Verdict.SCREEN, Cause.MISSHAPEN, detail))
        compared = []
        for name, output in outputs.items():
            if isinstance(output, torch.Tensor):
                expectation = self._expectation(name, output)
                compared.append((name, output, expectation, expectation.deviation(output)))
            elif output != self._answers[name]:
                detail = f"{name} is {output!r:.60}, not {self._answers[name]!r:.60}"
                return Judgement(math.inf, 0.0, Exclusion(Verdict.SCREEN, Cause.DEVIATION, detail))
        worst = Judgement(0.0, 0.0)
        for name, output, expectation, on_device in compared:
            deviation = float(on_device)
            if expectation.tolerance < deviation < math.inf and self._learn_typical_sizes(output):
                return self.judge(result, poisons)
            if not deviation <= expectation.tolerance:
                return _rejection(name, output, expectation, deviation, poisons)
            if (
                expectation.tolerance
                and deviation * worst.tolerance >= worst.deviation * expectation.tolerance
            ):
                worst = Judgement(deviation, expectation.tolerance)
        return worst

    def _learn_typical_sizes(self, output: torch.Tensor) -> bool:
        """A lone sum that happens to cancel is no measure of its rounding. Returns whether this is news."""
        if self._typical is not None or output.numel() > _FEW_ELEMENTS or not output.is_floating_point():
            return False
        small = {
            n: [a]
            for n, a in self._answers.items()
            if isinstance(a, torch.Tensor) and a.numel() <= _FEW_ELEMENTS
        }
        for inputs in self._other_inputs():
            inputs = trees.map_tensors(_widen, inputs) if self._widened else inputs
            answers = _values(self._reference(inputs)) | trees.tensors(inputs)
            for name, seen in small.items():
                if _shape(answers.get(name)) == _shape(seen[0]):
                    seen.append(answers[name].detach())
        self._typical = {name: typical_of(seen) for name, seen in small.items()}
        self._expectations.clear()
        return True

    def _expectation(self, name: str, output: torch.Tensor) -> Expectation:
        if (name, output.dtype) not in self._expectations:
            tolerance = 0.0
            if output.dtype.is_floating_point:
                given = self._tolerance_of(output.dtype)
                tolerance = default_tolerance(output.dtype) if given is None else given
            typical = (self._typical or {}).get(name, 0.0)
            answer, before = self._answers[name], self._before.get(name)
            self._expectations[name, output.dtype] = Expectation(answer, output, tolerance, before, typical)
        return self._expectations[name, output.dtype]


@dataclass
class CheckOracle:
    arena: Arena
    check: Callable[[dict[str, Any], Any], Any]
    tolerance: float
    written: list[str] = field(default_factory=list)
    free: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.free = list(trees.tensors(self.arena.inputs))

    def judge(self, result: Any, poisons: set[int]) -> Judgement:
        deviation = float(self.check(self.arena.copied(widened=False), result))
        if abs(deviation) <= self.tolerance:
            return Judgement(abs(deviation), self.tolerance)
        detail = f"the check gives a deviation of {deviation:.3g}, over the tolerance of {self.tolerance:g}"
        return Judgement(
            deviation, self.tolerance, Exclusion(Verdict.SCREEN, Cause.DEVIATION, detail, deviation)
        )


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    wide = tensor.detach().double() if is_widened(tensor.dtype) else tensor.detach()
    return wide.requires_grad_(tensor.requires_grad)


def _values(result: Any) -> dict[str, Any]:
    """A result's leaves, with numbers as tensors and complex tensors as pairs."""
    values = {}
    for name, leaf in trees.leaves(result, "result"):
        if isinstance(leaf, numbers.Real):
            # A Python float has mostly been read from an fp32 tensor.
            values[name] = torch.tensor(leaf)
        elif isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biuf":
            values[name] = torch.tensor(leaf.copy())
        elif isinstance(leaf, torch.Tensor) and leaf.is_complex():
            values[name] = torch.view_as_real(leaf.resolve_conj())
        elif leaf is not None:
            values[name] = leaf
    return values


def _shape(value: Any) -> list[int] | str:
    return list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__


def _listed(shapes: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {shape}" for name, shape in shapes.items()) or "nothing"


def _rejection(
    name: str, output: torch.Tensor, expectation: Expectation, deviation: float, poisons: set[int]
) -> Judgement:
    wrong, unwritten, example = max(
        (expectation.wrong_elements(output, poison) for poison in poisons), key=lambda found: found[1]
    )
    # In a narrow format, some wrong values are the poison's by chance.
    if unwritten > wrong / 2:
        cause, wrong = Cause.UNWRITTEN, unwritten
    else:
        cause = Cause.DEVIATION if math.isfinite(deviation) else Cause.NOT_FINITE
    limit = (
        f"tolerance {expectation.tolerance:g}" if output.dtype.is_floating_point else "integers must be equal"
    )
    share = f"{wrong:,} of {output.numel():,} elements"
    detail = f"{name} has deviation {deviation:.3g} ({limit}) in {share}: {example}"
    tf32 = output.dtype == torch.float32 and _TF32_DEVIATIONS[0] < deviation < _TF32_DEVIATIONS[1]
    hint = "" if output.dtype.is_floating_point or cause != Cause.DEVIATION else _INTEGER_HINT
    exclusion = Exclusion(Verdict.SCREEN, cause, detail, deviation, hint=hint)
    return Judgement(deviation, expectation.tolerance, exclusion, tf32)
