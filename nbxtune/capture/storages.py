"""Records what a captured tensor's memory holds, and fills memory from that record.

Integers are kept, since they may be indices. Floats are drawn again: they are large, they may be private,
and an output's old contents could be the right answer already.
"""

from __future__ import annotations

import ctypes
import hashlib
import math
import zlib
from pathlib import Path

import torch

from nbxtune.capture.recording import NotCapturableError, RecordedStorage, checked_name
from nbxtune.correctness.poison import as_bytes
from nbxtune.model.dtypes import DTYPES, dtype_name
from nbxtune.model.units import format_size
from nbxtune.store.files import write_atomically

LARGEST_KEPT_BYTES = 64_000_000
MOST_KEPT_BYTES = 512_000_000
# A tensor this small usually holds scales, for which random values would make no sense, so it is kept.
_FEW_ELEMENTS = 16
_SAMPLED_ELEMENTS = 16_384
_ADDRESSES = (2**40, 2**48)


class StorageRecorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept_bytes = 0

    def record(self, name: str, storage: torch.UntypedStorage, dtypes: set[torch.dtype]) -> RecordedStorage:
        dtype = next(iter(dtypes)) if len(dtypes) == 1 else torch.uint8
        raw = as_bytes(storage)
        flat = raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype)
        head = (str(dtype).removeprefix("torch."), len(flat))
        if len(flat) <= _FEW_ELEMENTS:
            return RecordedStorage(*head, pattern=_bytes(flat).hex())
        if not DTYPES.get(dtype_name(dtype) or "", DTYPES["uint8"]).is_float:
            return RecordedStorage(*head, file=self._keep(name, flat))
        # An even step could land in the same column of a matrix every time.
        sample = flat[:: len(flat) // _SAMPLED_ELEMENTS | 1].cpu().double()
        finite = sample[sample.isfinite()]
        if len(finite) < 2 or finite.min() == finite.max():
            return RecordedStorage(
                *head, pattern=_bytes((finite if len(finite) else sample)[:1].to(dtype)).hex()
            )
        return RecordedStorage(*head, spread=_spread(finite))

    def _keep(self, name: str, flat: torch.Tensor) -> str:
        """Saves the bytes in a file, and returns its name."""
        if flat.nbytes > LARGEST_KEPT_BYTES:
            size, limit = format_size(flat.nbytes), format_size(LARGEST_KEPT_BYTES)
            raise NotCapturableError(f"{name} holds {size} of integers, over the limit of {limit}")
        content = _bytes(flat)
        file = self._folder / f"{hashlib.sha256(content).hexdigest()[:16]}.bin"
        if not file.exists():
            packed = zlib.compress(content, 1)
            if self._kept_bytes + len(packed) > MOST_KEPT_BYTES:
                raise NotCapturableError(f"the integers kept have reached {format_size(MOST_KEPT_BYTES)}")
            self._kept_bytes += len(packed)
            write_atomically(file, packed)
        return file.name


def looks_like_addresses(tensor: torch.Tensor) -> bool:
    """Whether all its values but 0 could be pointers. Timestamps and unfilled memory can pass too."""
    if tensor.dtype not in (torch.int64, torch.uint64):
        return False
    values = tensor.view(torch.int64)
    values = values[values != 0]
    return bool(len(values) and _ADDRESSES[0] <= values.min() and values.max() < _ADDRESSES[1])


def fill(recorded: RecordedStorage, folder: Path, device: torch.device) -> torch.Tensor:
    """Builds a flat tensor. Raises OSError, ValueError or zlib.error for a damaged record."""
    dtype = named_dtype(recorded.dtype)
    if recorded.spread:
        mean, deviation, least, greatest = recorded.spread
        drawn = torch.empty(recorded.elements, dtype=dtype if dtype.itemsize > 1 else None, device=device)
        return drawn.normal_(mean, deviation).clamp_(least, greatest).to(dtype)
    size = recorded.elements * dtype.itemsize
    content = bytes.fromhex(recorded.pattern)
    if recorded.file:
        packed = (folder / checked_name(recorded.file)).read_bytes()
        content = zlib.decompressobj().decompress(packed, LARGEST_KEPT_BYTES)
    if not size:
        return torch.empty(0, dtype=dtype, device=device)
    if len(content) != size and (recorded.file or len(content) != dtype.itemsize):
        raise ValueError(f"{len(content)} bytes are kept for a tensor of {size}")
    once = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(device)
    return once.repeat(size // len(content)).view(dtype)


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not one of torch's dtypes")
    return dtype


def _spread(values: torch.Tensor) -> tuple[float, ...]:
    """The mean, deviation, least and greatest, scaled down until the root mean square is 1 at most.

    A kernel may take `exp(a - b)` of large values that lie close together. Drawn at random, they overflow.
    """
    largest = float(values.abs().max())
    shares = values / largest
    scale = min(largest, math.sqrt(len(shares)) / float(torch.linalg.vector_norm(shares)))
    figures = (shares.mean(), shares.std(), shares.min(), shares.max())
    return tuple(float(f"{float(figure) * scale:.3g}") for figure in figures)


def _bytes(flat: torch.Tensor) -> bytes:
    # Not through numpy, which the program's environment may lack.
    on_host = flat.cpu().contiguous()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes)
