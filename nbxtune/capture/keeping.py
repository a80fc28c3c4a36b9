"""Saves what a launch's tensors hold, from inside the program: their own elements, and no others."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from nbxtune.capture.contents import Contents, KeptTensor, Summary, Take, View, write_bytes
from nbxtune.capture.filling import is_float, named_dtype, tensor_at
from nbxtune.capture.recording import NotCapturableError
from nbxtune.correctness.bitwise import bits
from nbxtune.correctness.guarded_inputs import as_bytes
from nbxtune.model.units import format_size

LARGEST_WHOLE_BYTES = 64_000_000
MOST_BYTES = 2_000_000_000
# The first tensor is kept whole if it fits this often in the limit, less the reserve.
_SHARES = 24
# This much of the limit goes only to tensors of `_LEAST_WHOLE_BYTES`, so that the last launches have room.
_RESERVE = 0.25
_LEAST_WHOLE_BYTES = 64_000
_EVEN_SLICES = 16
_SLICES_IN_WHOLE = 64
# A tensor this small usually holds scales, for which random values would make no sense.
_FEW_ELEMENTS = 16
# The card may be nearly full, so a tensor is read this many elements at a time.
_CHUNK = 2**23
# This many doubles stay in a CPU's cache from one figure to the next.
_CHUNK_ON_HOST = 2**17
# How far before and after its tensors a wrong tile may read, in elements.
_MARGIN = 2**20
_MOST_STRETCHES = 8192
# Larger doubles count as infinite, so that no figure overflows.
_LARGEST = 1e100
_ADDRESSES = (2**40, 2**48)


@dataclass(frozen=True)
class Given:
    """A tensor that a kernel was given."""

    storage: torch.UntypedStorage
    is_read: bool


class Keeper:
    """Saves launches' tensor values to a folder, up to a limit in bytes. Each process has its own."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder
        self._left = self._most = min(most_bytes, MOST_BYTES)

    def keep(self, name: str, given: Mapping[View, Given]) -> None:
        """Saves a launch's tensors under `name`, unless values as extreme are saved there already."""
        self._keep(name, given, Contents.read(self._folder, name))

    def keep_if_beyond(self, name: str, given: Mapping[View, Given]) -> None:
        """Like `keep`, for a repeat of a launch. Its tensors may lie elsewhere in their storages."""
        earlier = Contents.read(self._folder, name)
        if earlier and len(places := [each.view for each in earlier.takes[0].tensors]) == len(given):
            self._keep(name, given, earlier, dict(zip(given, places, strict=True)))

    def _keep(
        self,
        name: str,
        given: Mapping[View, Given],
        earlier: Contents | None,
        moved: Mapping[View, View] | None = None,
    ) -> None:
        """Saves the tensors if they add to `earlier`. `moved` maps each view to the recording's own."""
        places = moved or {view: view for view in given}
        tensors = {places[view]: tensor_at(as_bytes(each.storage), view) for view, each in given.items()}
        if any(tensor.shape != view.shape for view, tensor in tensors.items()):
            return
        read = {places[view]: _summary(tensors[places[view]]) for view, each in given.items() if each.is_read}
        zeros = {view for view in read if read[view].is_constant and set(_hex(tensors[view], 1)) == {"0"}}
        if earlier and not earlier.lacks(read, zeros):
            return
        kept = tuple(
            self._kept(view, tensor, read[view]) if view in read else _output(view, tensor)
            for view, tensor in tensors.items()
        )
        take = Take(kept, dict(_non_finite_beside(kept, given)) if list(tensors) == list(given) else {})
        (earlier.adding(take) if earlier else Contents((take,))).write(self._folder, name)

    def _kept(self, view: View, tensor: torch.Tensor, summary: Summary) -> KeptTensor:
        kept = KeptTensor(view, summary)
        if summary.is_constant or view.elements <= _FEW_ELEMENTS:
            return replace(kept, pattern=_hex(tensor, 1 if summary.is_constant else view.elements))
        limit = self._limit_for_next(tensor.dtype)
        in_a_slice = limit // _SLICES_IN_WHOLE // tensor.itemsize
        slices = _slices(view, in_a_slice, _peak(tensor)) if tensor.nbytes > limit else ()
        content = (
            torch.cat([_stretch(tensor, *each) for each in slices]) if slices else bits(tensor)
        ).contiguous()
        if content.nbytes > self._left:
            raise NotCapturableError(f"the tensors kept have reached {format_size(self._most)}")
        self._left -= content.nbytes
        file = write_bytes(self._folder, _buffer(on_host := content.cpu()))
        return replace(
            kept, file=file, size=on_host.nbytes, slices=slices, spread=_spread(summary, tensor.dtype)
        )

    def _limit_for_next(self, dtype: torch.dtype) -> int:
        """Returns how many bytes the next tensor may take."""
        usable = (1 - _RESERVE) * self._most
        spare = max(self._left - _RESERVE * self._most, 0)
        # Integers may be indices, which mean less in slices. For the rest, a fixed share of what is spare
        # would shrink exponentially.
        share = 1 / 2 if dtype in (torch.int32, torch.int64) else spare / (_SHARES * usable or 1)
        return min(LARGEST_WHOLE_BYTES, max(int(share * spare), _LEAST_WHOLE_BYTES))


def view_of(storage: str, dtype: str, offset: int, shape: list[int], strides: list[int]) -> View:
    """Returns a tensor's layout with its axes in memory order, and without broadcast or size-1 axes."""
    axes = sorted((-step, n) for n, step in zip(shape, strides, strict=True) if n != 1 and (step or not n))
    return View(storage, dtype, offset, tuple(n for _, n in axes), tuple(-step for step, _ in axes))


def looks_like_addresses(tensor: torch.Tensor) -> bool:
    """Whether all its values but 0 could be pointers. Timestamps and unfilled memory can pass too."""
    if tensor.dtype not in (torch.int64, torch.uint64):
        return False
    values = tensor.view(torch.int64)
    values = values[values != 0]
    return bool(len(values) and _ADDRESSES[0] <= values.min() and values.max() < _ADDRESSES[1])


def _output(view: View, tensor: torch.Tensor) -> KeptTensor:
    """Describes an output that the kernel never reads. Its values are saved only if all are equal.

    Host code may rely on such a fill, as of zeros, where the kernel writes nothing.
    """
    if _is_constant(tensor):
        return KeptTensor(view, Summary(is_constant=True), pattern=_hex(tensor, 1))
    return KeptTensor(view)


def _summary(tensor: torch.Tensor) -> Summary:
    """Summarises a tensor's values. If they are finite and vary, it waits for the device once."""
    if not is_float(tensor.dtype):
        return Summary(is_constant=_is_constant(tensor))
    summary = _of_floats(_as_doubles(tensor), is_finite=True)
    if not (-_LARGEST <= summary.least <= summary.greatest <= _LARGEST and math.isfinite(summary.mean)):
        summary = _of_floats((part[part.abs() <= _LARGEST] for part in _as_doubles(tensor)), is_finite=False)
    return replace(summary, is_constant=summary.least == summary.greatest and _is_constant(tensor))


def _of_floats(parts: Iterable[torch.Tensor], *, is_finite: bool) -> Summary:
    count, rows = 0, []
    for part in filter(len, parts):
        count += len(part)
        rows.append(torch.stack([part.sum(), torch.linalg.vector_norm(part), part.min(), part.max()]))
    if not count:
        return Summary(is_finite=is_finite)
    sums, norms, lows, highs = torch.stack(rows).T.tolist()
    size = math.hypot(*norms) / math.sqrt(count)
    return Summary(False, is_finite, sum(sums) / count, size, min(lows), max(highs))


def _is_constant(tensor: torch.Tensor) -> bool:
    first = _stretch(tensor, 0, 1)
    return not any((part != first).any() for _, part in _chunks(tensor))


def _peak(tensor: torch.Tensor) -> int:
    """Returns the place of the finite float that is furthest from zero, or 0 for integers."""
    best = (0.0, 0)
    for start, part in _chunks(tensor) if is_float(tensor.dtype) else ():
        sizes = _as_floats(part, tensor.dtype).abs().nan_to_num(0, 0)
        size, place = sizes.max(0)
        best = max(best, (size.item(), start + int(place)))
    return best[1]


def _spread(summary: Summary, dtype: torch.dtype) -> tuple[float, ...]:
    """Returns the statistics to draw floats from, scaled so that the root mean square is at most 1.

    A kernel may take `exp(a - b)` of large values that lie close together. Drawn at random, they overflow.
    """
    if not is_float(dtype) or summary.least == summary.greatest:
        return ()
    deviation = math.sqrt(max(summary.root_mean_square**2 - summary.mean**2, 0.0))
    figures = (summary.mean, deviation, summary.least, summary.greatest)
    return tuple(figure / max(summary.root_mean_square, 1.0) for figure in figures)


def _slices(view: View, most_elements: int, peak: int) -> tuple[tuple[int, int], ...]:
    """Picks the parts of a large tensor to save: evenly spaced rows, the last, and those at `peak`."""
    rows = (math.prod(view.shape[axis:]) for axis in range(len(view.shape) + 1))
    length = most_elements - most_elements % next(row for row in rows if row <= most_elements)
    last = (view.elements - 1) // length
    chosen = {peak // length, *(last * step // _EVEN_SLICES for step in range(_EVEN_SLICES + 1))}
    return tuple((at * length, min((at + 1) * length, view.elements)) for at in sorted(chosen))


def _non_finite_beside(
    kept: tuple[KeptTensor, ...], given: Mapping[View, Given]
) -> Iterator[tuple[str, tuple[tuple[int, ...], ...]]]:
    """Yields, for each storage that is only partly saved, where it holds NaNs or infinities."""
    for name in dict.fromkeys(view.storage for view, each in given.items() if each.is_read):
        own = [each for each in kept if each.view.storage == name]
        storage, dtype = given[own[0].view].storage, named_dtype(own[0].view.dtype)
        elements = storage.nbytes() // dtype.itemsize
        is_all_kept = any(each.view.elements == elements and not each.slices for each in own)
        if is_all_kept or not is_float(dtype) or len({each.view.dtype for each in own}) > 1:
            continue
        start = max(min(each.view.offset for each in own) - _MARGIN, 0)
        end = min(max(each.view.end for each in own) + _MARGIN, elements)
        region = tensor_at(as_bytes(storage), View(name, own[0].view.dtype, start, (end - start,), (1,)))
        if stretches := _non_finite_stretches(region, start):
            yield name, stretches


def _non_finite_stretches(flat: torch.Tensor, offset: int) -> tuple[tuple[int, ...], ...]:
    """Finds the runs of NaN or inf. Returns none if there are too many, as in uninitialised memory."""
    stretches: list[tuple[int, ...]] = []
    for start, part in _chunks(flat):
        if (values := _as_floats(part, flat.dtype)).isfinite().all():
            continue
        kinds = values.isnan().char() + 2 * values.isposinf().char() + 3 * values.isneginf().char()
        edges = (kinds[1:] != kinds[:-1]).nonzero().flatten() + 1
        if len(stretches) + len(edges) // 2 > _MOST_STRETCHES:
            return ()
        starts, at = [0, *edges.tolist()], offset + start
        found = zip(starts, [*starts[1:], len(part)], kinds[starts].tolist(), strict=True)
        stretches += [(at + first, at + end, kind) for first, end, kind in found if kind]
    return tuple(stretches)


def _as_doubles(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    for _, part in _chunks(tensor):
        for piece in part.split(_CHUNK_ON_HOST if part.is_cpu else _CHUNK):
            yield _as_floats(piece, tensor.dtype).double()


def _as_floats(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return part.view(dtype) if dtype.itemsize > 1 else part.view(dtype).float()


def _chunks(tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    for start in range(0, tensor.numel(), _CHUNK):
        yield start, _stretch(tensor, start, min(start + _CHUNK, tensor.numel()))


def _stretch(tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """Returns the bits of some elements, counted in the tensor's own order. It copies no others."""
    if tensor.is_contiguous() or end - start == tensor.numel():
        return bits(tensor).reshape(-1)[start:end]
    return bits(tensor).take(torch.arange(start, end, device=tensor.device))


def _hex(tensor: torch.Tensor, elements: int) -> str:
    on_host = _stretch(tensor, 0, elements).cpu().contiguous()
    return bytes(_buffer(on_host)).hex()


def _buffer(on_host: torch.Tensor) -> ctypes.Array[ctypes.c_char]:
    """Views a CPU tensor's memory as a ctypes buffer, which must not outlive the tensor.

    numpy is not used, since the program's environment may lack it.
    """
    return (ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr())
