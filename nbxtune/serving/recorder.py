"""Records a program's launches from inside it, each as it is first seen."""

from __future__ import annotations

import json
import threading
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from nbxtune.core.forms import axes_of
from nbxtune.core.keys import digest
from nbxtune.core.recording import NotCapturableError, RecordedLaunch
from nbxtune.core.records import to_data
from nbxtune.launch import arguments, intercept, wrappers
from nbxtune.launch.dispatch import FirstViable
from nbxtune.launch.fingerprint import caller_of, mentions
from nbxtune.launch.forms import (
    final_arguments,
    form_of,
    integers_of,
    is_tensor,
    own_key,
    shapes_of,
    spell_dtype,
)
from nbxtune.proof import trees
from nbxtune.proof.storages import StorageRecorder, looks_like_addresses
from nbxtune.serving.locating import locate
from nbxtune.serving.sightings import Divisors, Sighting
from nbxtune.serving.tally import new_counters

MOST_RECORDINGS = 4096
# Of launches that differ in nothing but their sizes, this many are enough to choose from.
_MOST_ALIKE = 32
_MOST_SIGHTINGS = 16_384


class Recorder:
    def __init__(self, folder: Path, usual_path: list[str]) -> None:
        self._folder, self._usual_path = folder, usual_path
        self._lock = threading.RLock()
        self._counts_file, self._counts = new_counters(folder, _MOST_SIGHTINGS)
        self._storages = StorageRecorder(folder)
        self._slots: dict[str, int] = {}
        self._alike: Counter[str] = Counter()
        self._divisors: dict[str, Divisors] = defaultdict(Divisors)
        self._last_slot: dict[str, int] = {}

    def decide(self, kernel: Any, code: CodeType, args: Any, kwargs: dict[str, Any]) -> intercept.Handler:
        viable = FirstViable(kernel, args, kwargs)
        slot: int | None = None

        def launch(*launch: Any) -> Any:
            nonlocal slot
            if slot is not None:
                self._counts[slot] += 1
                return viable(*launch)
            with self._lock:
                result, slot = self._first_launch(viable, code, *launch)
            return result

        return launch

    def _first_launch(
        self, viable: FirstViable, code: CodeType, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, int]:
        sighting = self._sight(kernel, code, args, kwargs)
        family = digest([sighting.kernel, sighting.dtype, sighting.key, sighting.kind])
        recording = None
        is_telling = self._divisors[family].lower(sighting) or self._alike[family] < _MOST_ALIKE
        if is_telling and not sighting.problem:
            try:
                recording = self._record(kernel, code, args, kwargs)
            except (NotCapturableError, OSError) as error:
                sighting = replace(sighting, problem=str(error))
        result = viable(stock, kernel, args, kwargs)
        if recording and not all(isinstance(v, int | float | str | None) for v in viable.config.values()):
            sighting = replace(sighting, problem="its own configs hold values that JSON cannot")
        elif recording:
            sighting = replace(
                sighting, recording=replace(recording, config=viable.config).write(self._folder)
            )
            self._alike[family] += 1
        if sighting.problem:
            self._counts[
                slot := self._slot(
                    replace(sighting, dtype="", key={}, kind="", work=0, integers={}, dtypes={})
                )
            ] += 1
        else:
            slot = self._last_slot[family] = self._slot(sighting) if recording else self._last_slot[family]
            self._counts[slot] += 1
        return result, slot

    def _slot(self, sighting: Sighting) -> int:
        line = json.dumps(to_data(sighting))
        if line not in self._slots and len(self._slots) < _MOST_SIGHTINGS:
            self._slots[line] = len(self._slots)
            with open(self._counts_file.with_suffix(".sightings"), "a", encoding="utf-8") as log:
                log.write(line + "\n")
        return self._slots.get(line, _MOST_SIGHTINGS - 1)

    def _sight(self, kernel: Any, code: CodeType, args: Any, kwargs: dict[str, Any]) -> Sighting:
        named = wrappers.by_name(kernel, args, wrappers.at_autotuner(kernel, args, kwargs))
        final = final_arguments(kernel, args, kwargs, {})
        form = form_of(kernel, caller_of(code), final)
        integers = integers_of(final, form)
        # Triton compiles another binary for an integer that is 1, or a multiple of 16.
        specialised = [(value == 1, value % 16 == 0) for value in integers.values()]
        work = sum(tensor.numel() for tensor in trees.tensors(named).values())
        sighting = Sighting(
            form.kernel,
            wrappers.autotuner(kernel) is not None,
            *own_key(kernel, named),
            digest([repr(form), specialised]),
            work,
            integers | axes_of(shapes_of(final)),
            {name: spell_dtype(value.dtype) for name, value in named.items() if is_tensor(value)},
        )
        try:
            return replace(sighting, kernel=locate(kernel, tuple(self._usual_path)))
        except NotCapturableError as error:
            return replace(sighting, problem=str(error))

    def _record(self, kernel: Any, code: CodeType, args: Any, kwargs: dict[str, Any]) -> RecordedLaunch:
        if self._alike.total() >= MOST_RECORDINGS:
            raise NotCapturableError(f"the limit of {MOST_RECORDINGS:,} recordings was reached")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise NotCapturableError("it was first launched inside a CUDA graph, where no tensor can be read")
        given = {
            **dict(zip(wrappers.parameters_of(wrappers.python_function(kernel)), args, strict=False)),
            **kwargs,
        }
        views = _Views()
        encoded = {
            n: arguments.encode(n, v, views.encode) for n, v in given.items() if n not in ("grid", "warmup")
        }
        if len({tensor.device for tensor in views.first.values()}) > 1:
            raise NotCapturableError("its tensors are on several devices")
        for name, tensor in views.first.items() if mentions(kernel, "pointer_type") else ():
            if looks_like_addresses(tensor):
                raise NotCapturableError(f"{name} seems to hold addresses, which mean nothing elsewhere")
        storages = {
            name: self._storages.record(name, tensor.untyped_storage(), views.dtypes[name])
            for name, tensor in views.first.items()
        }
        grid = arguments.record_grid(kernel, args, kwargs)
        return RecordedLaunch(caller_of(code), encoded, len(args), storages, grid)


class _Views:
    """Each storage goes by the name of the first argument that lies in it."""

    def __init__(self) -> None:
        self.first: dict[str, torch.Tensor] = {}
        self.dtypes: dict[str, set[torch.dtype]] = defaultdict(set)
        self._names: dict[int, str] = {}

    def encode(self, name: str, value: Any) -> dict[str, Any] | None:
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if not isinstance(value, torch.Tensor):
            return None
        storage = self._names.setdefault(value.untyped_storage()._cdata, name)
        self.first.setdefault(storage, value)
        self.dtypes[storage].add(value.dtype)
        return {
            "dtype": str(value.dtype).removeprefix("torch."),
            "storage": storage,
            "offset": value.storage_offset(),
            "shape": list(value.shape),
            "strides": list(value.stride()),
        }
