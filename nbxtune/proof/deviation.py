"""How far an output is from the oracle's: the worst of |out - ref| / (|ref| + the typical |ref|)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nbxtune.core.dtypes import dtype_name
from nbxtune.proof import bitwise

# A right result's rounding alone deviates by up to half a unit in the last place. See docs/certification.md.
DEFAULT_TOLERANCE = {
    "fp16": 4e-3,
    "bf16": 3e-2,
    "fp32": 1e-4,
    "fp64": 1e-10,
    "fp8e4m3": 0.13,
    "fp8e5m2": 0.26,
}

# A mask is a tight cluster of values at least this large, and this far above all the others.
_MASK_LEAST = 1e3
_MASK_SPREAD = 0.9
_MASK_GAP = 16
_MOST_MASKS = 3
_SURE_ROUNDINGS = 4
# fp32 halves a comparison's traffic, where it has the range and a hundred times the precision asked for.
_FP32_TOLERANCE = 1e-5
_FP32_RANGE = (1e-30, 1e30)


def default_tolerance(dtype: torch.dtype) -> float:
    return DEFAULT_TOLERANCE.get(dtype_name(dtype) or "") or float(torch.finfo(dtype).eps)


@dataclass
class _Piece:
    index: tuple[int | slice, ...]
    expected: torch.Tensor
    weight: torch.Tensor | None
    """One over the formula's denominator. None where values must be equal."""
    non_finite: torch.Tensor | None = None
    outgrown: torch.Tensor | None = None
    """An input's old values where the reference clearly moves on from them, and elsewhere NaN."""


class Expectation:
    """The oracle's answer for one output, prepared for many comparisons with outputs like `model`."""

    def __init__(
        self,
        reference: torch.Tensor,
        model: torch.Tensor,
        tolerance: float,
        before: torch.Tensor | None = None,
        least_typical: float = 0.0,
    ) -> None:
        """`before` is what an input held. Elements that keep their value say nothing of the output's size."""
        self.tolerance = tolerance
        reference = reference.detach().to(model.device)
        if not model.dtype.is_floating_point:
            self._pieces = [_Piece(index, reference[index], None) for index in bitwise.pieces(model.shape)]
            return
        limits = torch.finfo(model.dtype)
        typical, largest = _magnitudes(reference)
        step_size = 0.0 if before is None else _magnitudes(reference - before.to(reference.dtype))[0]
        if before is not None:
            typical = (
                _magnitudes(torch.where(reference == before.to(reference.dtype), 0, reference))[0] or typical
            )
        typical = max(typical, least_typical)
        # Rounding stops shrinking below the smallest normal number, and no output is beyond the largest.
        typical = min(max(typical, limits.smallest_normal), limits.max)
        in_range = _FP32_RANGE[0] < typical and largest < _FP32_RANGE[1]
        narrow = tolerance >= _FP32_TOLERANCE and in_range and model.dtype != torch.float64
        work = torch.float32 if narrow else torch.float64
        self._pieces = []
        for index in bitwise.pieces(model.shape):
            values = reference[index]
            piece = _Piece(index, torch.empty_like(model[index], dtype=work).copy_(values), None)
            if not largest <= limits.max:
                piece.non_finite = _fit_to_range(piece.expected, model.dtype)
            piece.weight = piece.expected.abs().add_(typical).reciprocal_()
            if before is not None:
                piece.outgrown = _outgrown(before[index], piece.expected, step_size, limits)
            self._pieces.append(piece)

    def deviation(self, output: torch.Tensor) -> torch.Tensor:
        """Left on the device, so that nothing waits yet. Not finite for a misplaced non-finite value."""
        if not output.numel():
            return torch.zeros(())
        worst = [torch.linalg.vector_norm(self._errors(piece, output), math.inf) for piece in self._pieces]
        return worst[0] if len(worst) == 1 else torch.stack(worst).max()

    def wrong_elements(self, output: torch.Tensor, poison: int) -> tuple[int, int, str]:
        """How many elements are wrong, how many of those still hold poison, and the first as an example."""
        wrong = unwritten = 0
        example = ""
        poisoned = bitwise.bits(
            torch.full((output.itemsize,), poison, dtype=torch.uint8).view(output.dtype)
        ).item()
        for piece in self._pieces:
            part = output.detach()[piece.index]
            bad = ~(self._errors(piece, output).abs() <= self.tolerance)
            wrong += int(bad.sum())
            stuck = False if piece.outgrown is None else part.to(piece.outgrown.dtype) == piece.outgrown
            unwritten += int((bad & ((bitwise.bits(part) == poisoned) | stuck)).sum())
            if wrong and not example:
                at = (
                    torch.unravel_index(bad.flatten().to(torch.uint8).argmax().cpu(), bad.shape)
                    if bad.dim()
                    else ()
                )
                place = tuple(map(int, at))
                example = f"{_shown(part[place])} for {_shown(piece.expected[place])}"
                example += f" at {list(place)}" if len(self._pieces) == 1 else ""
        return wrong, unwritten, example

    @staticmethod
    def _errors(piece: _Piece, output: torch.Tensor) -> torch.Tensor:
        part = output.detach()[piece.index]
        if piece.weight is None:
            # A bool's byte is read as it is, since poison is "true" too.
            exact = part.view(torch.uint8) if part.dtype == torch.bool else part
            return exact.ne(piece.expected).float()
        if part.itemsize == 1 or not part.dim():
            part = part.to(piece.expected.dtype)
        errors = torch.sub(part, piece.expected).mul_(piece.weight)
        if piece.outgrown is not None:
            errors = errors.masked_fill_(part == piece.outgrown, math.inf)
        if piece.non_finite is None:
            return errors
        alike = (part == piece.expected) | (part.isnan() & piece.expected.isnan())
        return torch.where(piece.non_finite, torch.where(alike, 0.0, math.inf), errors)


def _shown(value: torch.Tensor) -> str:
    if value.dtype.is_floating_point:
        return f"{float(value.double()):.7g}"
    return str(int(value.view(torch.uint8) if value.dtype == torch.bool else value))


def _outgrown(
    before: torch.Tensor, after: torch.Tensor, step_size: float, limits: torch.finfo
) -> torch.Tensor:
    """An update may be smaller than the tolerance, yet too large for rounding to have swallowed it."""
    before = before.to(after.dtype)
    least = (_SURE_ROUNDINGS * limits.eps * before.abs()).clamp_(
        min=max(step_size / 2, limits.smallest_normal)
    )
    return torch.where((after - before).abs() > least, before, math.nan)


def typical_of(answers: Sequence[torch.Tensor]) -> float:
    return _magnitudes(torch.stack(list(answers)))[0]


def _fit_to_range(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Overflows as a kernel's store would, and returns where the result is not finite."""
    largest = torch.finfo(dtype).max
    if expected.dtype == torch.float64:
        # A mask of `finfo(x.dtype).min` was taken from the widened input.
        is_mask = expected.abs() == torch.finfo(torch.float64).max
        expected.copy_(torch.where(is_mask, expected.sign() * largest, expected))
    if dtype.itemsize == 1:
        expected.copy_(torch.where(expected.isfinite(), expected.clamp(-largest, largest), expected))
    else:
        rounded = expected.to(dtype)
        expected.copy_(torch.where(rounded.isfinite(), expected, rounded))
    return ~expected.isfinite()


def _magnitudes(reference: torch.Tensor) -> tuple[float, float]:
    """The root mean square of the finite, non-zero values that are no mask; and the largest magnitude."""
    typical, largest = _summary(reference, None)
    if largest < _MASK_LEAST:
        return typical, largest
    typical, top = _summary(reference, math.inf)
    for _ in range(_MOST_MASKS):
        typical_below, top_below = _summary(reference, top * _MASK_SPREAD)
        if top < _MASK_LEAST or not 0 < top_below < top / _MASK_GAP:
            break
        typical, top = typical_below, top_below
    return typical, largest


def _summary(reference: torch.Tensor, below: float | None) -> tuple[float, float]:
    norm, count, largest = 0.0, 0.0, 0.0
    for index in bitwise.pieces(reference.shape) if reference.numel() else ():
        values = reference[index].to(torch.float64)
        if below is not None:
            values = torch.where(values.abs() < below, values, 0.0)
        top, non_zero, length = torch.stack(
            [torch.linalg.vector_norm(values, p) for p in (math.inf, 0, 2)]
        ).tolist()
        if 0 < top < math.inf and not 0 < length < math.inf:
            # The squares left fp64's range.
            length = top * float(torch.linalg.vector_norm(values / top))
        norm, count = math.hypot(norm, length), count + non_zero
        largest = math.inf if math.isnan(top) else max(largest, top)
    return norm / math.sqrt(count) if count else 0.0, largest
