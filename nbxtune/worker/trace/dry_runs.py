"""Runs host code with its launches skipped, to learn its binaries, its memory and its own configs."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from nbxtune.correctness import trees
from nbxtune.correctness.allocations import Allocations
from nbxtune.correctness.checker import checker_bytes
from nbxtune.correctness.inputs import declared_sizes, seed_everything
from nbxtune.devices.interface import Device
from nbxtune.model.errors import CampaignError
from nbxtune.model.trials import PlainCall, Survey, Traced, Trial, Workload
from nbxtune.model.verdicts import ExcludedError
from nbxtune.rules.footprint import MemoryBudget
from nbxtune.triton_adapter.binaries import Specialisation
from nbxtune.triton_adapter.failures import classify
from nbxtune.triton_adapter.launch import Launch
from nbxtune.triton_adapter.tracing import Needs, Tracing, default_options
from nbxtune.user_code.kernel_code import KernelCode
from nbxtune.worker.trace.proposal import DefaultLaunch

_SCALARS = (int, float, str, bool, type(None))


class DryRuns:
    """Raises ExcludedError if the inputs alone do not fit. Declared ones are judged before they are made."""

    def __init__(
        self,
        code: KernelCode,
        workload: Workload,
        device: Device,
        traced: dict[str, Specialisation],
        make_room: Callable[[int], int],
    ) -> None:
        """`make_room` is told of each need for memory, and returns the bytes that it has freed for it."""
        self._code, self._traced, self._make_room = code, traced, make_room
        self._memory = MemoryBudget(device.available_bytes(), workload.spec.rules.memory_limit_bytes)
        self._own_bytes, self._data_bytes = device.own_bytes, 0
        self._admit(checker_bytes(declared_sizes(workload.problem.inputs or {}), 0))
        seed_everything(workload.seed)
        with Allocations(self._admit) if workload.problem.inputs is None else contextlib.nullcontext():
            self._inputs = code.dry_inputs(workload.problem, device.torch_device)
        storages = {t.untyped_storage()._cdata: t for t in trees.tensors(self._inputs).values()}
        self._sizes = [(t.untyped_storage().nbytes() // t.itemsize, t.dtype) for t in storages.values()]
        self._admit(checker_bytes(self._sizes, 0))

    def survey(self) -> Survey:
        """Returns the config that the call uses when it is left alone, and the kernel's own list."""
        code, spec = self._code, self._code.spec
        launches = self._default_launches(may_be_none=bool(spec.parameter_sources))
        alone = code.values_for_launch(PlainCall.DEFAULT, self._inputs)
        if not spec.parameter_sources:
            own = launches[0].own_configs if launches else []
            # A captured kernel with no config list is proven as the program launches it.
            return Survey(alone or (own[0] if own else None), tuple(own or ([{}] if spec.captured else [])))
        try:
            own = launches[0].own_configs if launches else []
            seen = [default_options(each.kernel) | each.resolve(alone).arguments for each in launches]
        except CampaignError:
            raise
        except Exception:
            # The campaign has its own grid, so all that is lost is the default's name.
            return Survey()
        seen = [{name: each[name] for name in spec.parameter_sources if name in each} for each in seen]
        is_one_config = seen and all(map(_is_storable, seen)) and all(values == seen[0] for values in seen)
        return Survey(seen[0] if is_one_config and not code.takes_config else None, tuple(own))

    def launches(self) -> list[DefaultLaunch]:
        """Returns the tuned kernel's launches in the call left alone."""
        launches = self._default_launches(may_be_none=False)
        alone = self._code.values_for_launch(PlainCall.DEFAULT, self._inputs)
        return [DefaultLaunch(each.kernel, each.args, each.kwargs, config=alone) for each in launches]

    def _default_launches(self, *, may_be_none: bool) -> list[Launch]:
        with Tracing(self._code.function, [], self._code.others, keeps_launches=True) as tracing:
            try:
                self._run(PlainCall.DEFAULT)
            except Exception as error:
                # Host code may fail on what a skipped launch did not write.
                if isinstance(error, CampaignError) or not (tracing.launches or may_be_none):
                    raise
        return tracing.launches

    def batches(self, trials: Mapping[str, Trial]) -> Iterator[list[str]]:
        """Groups the trials for which the host code does the same, and so has to run only once."""
        if self._code.takes_config:
            return ([name] for name in trials)
        groups = itertools.groupby(trials, lambda name: trials[name] is PlainCall.BASELINE)
        return (list(batch) for _, batch in groups)

    def trace(self, batch: Sequence[Trial]) -> list[Traced]:
        needed_bytes, error = 0, None
        configs = [self._code.values_for_launch(trial, self._inputs) for trial in batch]
        with Tracing(self._code.function, configs, self._code.others) as tracing:
            try:
                needed_bytes = self._run(batch[0])
            except ExcludedError as too_big:
                return [Traced(exclusion=too_big.exclusion)] * len(batch)
            except CampaignError:
                raise
            except Exception as raised:
                error = raised
        return [
            replace(
                traced_as(needs, self._traced),
                needed_bytes=needed_bytes,
                data_bytes=self._data_bytes,
                error=classify(cause, self._code.refusals) if (cause := needs.error or error) else None,
            )
            for needs in tracing.needs
        ]

    def _run(self, trial: Trial) -> int:
        held = checker_bytes(self._sizes, 0)
        with Allocations(lambda live: self._admit(held + live)) as allocations:
            result = self._code.host_call(trial, self._inputs)()
        outputs = trees.tensors(result, "result").values()
        output_elements = sum(tensor.numel() for tensor in outputs)
        self._data_bytes = _data_bytes([*trees.tensors(self._inputs).values(), *outputs])
        return self._admit(checker_bytes(self._sizes, output_elements) + allocations.peak_bytes)

    def _admit(self, needed_bytes: int) -> int:
        if freed := self._make_room(needed_bytes):
            self._memory = replace(self._memory, available_bytes=(self._memory.available_bytes or 0) + freed)
        if exclusion := self._memory.judge(self._own_bytes + needed_bytes):
            raise ExcludedError(exclusion)
        return self._own_bytes + needed_bytes


def _data_bytes(tensors: Sequence[Any]) -> int:
    """Adds up the tensors' sizes. The views of one storage count for no more than it holds."""
    viewed: Counter[tuple[int, int]] = Counter()
    for tensor in tensors:
        if tensor.layout == torch.strided:
            viewed[tensor.untyped_storage()._cdata, tensor.untyped_storage().nbytes()] += tensor.nbytes
    return sum(min(held, size) for (_, held), size in viewed.items())


def _is_storable(config: dict[str, Any]) -> bool:
    return all(isinstance(value, _SCALARS) for value in config.values())


def traced_as(needs: Needs, known: dict[str, Specialisation]) -> Traced:
    """Names the binaries and their launchers, and adds them to `known` under those names."""
    for needed in needs.binaries.values():
        known[needed.id] = known[needed.launcher_id] = needed
    launchers = (each.launcher_id for each in needs.binaries.values() if each.launcher_id)
    return Traced(tuple(needs.binaries), tuple(launchers))
