"""Runs host code with its launches skipped, to learn its binaries, its memory and its own configs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from nbxtune.core.errors import CampaignError
from nbxtune.core.keys import Config
from nbxtune.core.trials import Binary, Rival, Subject, Survey, Traced, Trial
from nbxtune.core.verdicts import ExcludedError
from nbxtune.devices.interface import Device
from nbxtune.launch.binaries import Specialisation
from nbxtune.launch.failures import classify
from nbxtune.launch.forms import final_arguments
from nbxtune.launch.tracing import Tracing, default_options
from nbxtune.launch.wrappers import own_live_configs
from nbxtune.proof import trees
from nbxtune.proof.allocations import Allocations
from nbxtune.proof.bench import bench_bytes
from nbxtune.proof.inputs import declared_sizes
from nbxtune.proof.randomness import seed_everything
from nbxtune.rules.footprint import Room
from nbxtune.workers.kernel_code import KernelCode

_SCALARS = (int, float, str, bool, type(None))


class DryRuns:
    """Raises ExcludedError if the inputs alone do not fit: where they are declared, before they are made."""

    def __init__(
        self, code: KernelCode, subject: Subject, device: Device, sent: dict[str, Specialisation]
    ) -> None:
        self._code, self._sent = code, sent
        self._room = Room(device.available_bytes(), subject.plan.rules.memory_limit_bytes)
        self._own_bytes = device.own_bytes
        self._admit(bench_bytes(declared_sizes(subject.problem.inputs or {}), 0))
        seed_everything(subject.seed)
        with Allocations(self._admit) if subject.problem.inputs is None else contextlib.nullcontext():
            self._inputs = code.inputs(subject.problem, device.torch_device)
        storages = {t.untyped_storage()._cdata: t for t in trees.tensors(self._inputs).values()}
        self._sizes = [(t.untyped_storage().nbytes() // t.itemsize, t.dtype) for t in storages.values()]
        self._admit(bench_bytes(self._sizes, 0))

    def survey(self) -> Survey:
        code, plan = self._code, self._code.plan
        launches: list[tuple[Any, Any, dict[str, Any]]] = []
        with self._tracing([]) as tracing:
            tracing.launches = launches
            try:
                self._run(Rival.LEFT_ALONE)
            except CampaignError:
                raise
            except Exception:
                if not plan.parameter_sources and not launches:
                    raise
        alone = code.values_for_launch(Rival.LEFT_ALONE, self._inputs)
        try:
            own = [self._storable(c.all_kwargs()) for each in launches[:1] for c in own_live_configs(*each)]
            if not plan.parameter_sources:
                # A captured kernel with no config list is proven as the program launches it.
                return Survey(
                    alone or (own[0] if own else None), tuple(own or ([{}] if plan.captured else []))
                )
            seen = [default_options(each[0]) | final_arguments(*each, alone) for each in launches]
        except CampaignError:
            raise
        except Exception:
            if not plan.parameter_sources:
                raise
            return Survey()
        seen = [{name: each[name] for name in plan.parameter_sources if name in each} for each in seen]
        is_one_config = seen and all(map(_is_storable, seen)) and all(values == seen[0] for values in seen)
        return Survey(seen[0] if is_one_config and not code.takes_config else None, tuple(own))

    def batches(self, trials: Sequence[Trial]) -> Iterator[list[Trial]]:
        """Trials for which the host code does the same, and so has to run only once."""
        if self._code.takes_config:
            return ([trial] for trial in trials)
        return (list(batch) for _, batch in itertools.groupby(trials, lambda trial: trial is Rival.BASELINE))

    def trace(self, batch: Sequence[Trial]) -> list[Traced]:
        needed_bytes, error = 0, None
        with self._tracing(batch) as tracing:
            try:
                needed_bytes = self._run(batch[0])
            except ExcludedError as too_big:
                return [Traced(exclusion=too_big.exclusion)] * len(batch)
            except CampaignError:
                raise
            except Exception as raised:
                error = raised
        return [
            Traced(
                tuple(map(self._binary, needs.binaries.values())),
                needed_bytes,
                stumble=classify(cause, self._code.refusals) if (cause := needs.error or error) else None,
            )
            for needs in tracing.needs
        ]

    def _tracing(self, trials: Sequence[Trial]) -> Tracing:
        code = self._code
        return Tracing(code.function, [code.values_for_launch(t, self._inputs) for t in trials], code.others)

    def _run(self, trial: Trial) -> int:
        held = bench_bytes(self._sizes, 0)
        with Allocations(lambda live: self._admit(held + live)) as allocations:
            result = self._code.host_call(trial, self._inputs)()
        output_elements = sum(tensor.numel() for tensor in trees.tensors(result, "result").values())
        return self._admit(bench_bytes(self._sizes, output_elements) + allocations.peak_bytes)

    def _admit(self, needed_bytes: int) -> int:
        if exclusion := self._room.judge(self._own_bytes + needed_bytes):
            raise ExcludedError(exclusion)
        return self._own_bytes + needed_bytes

    def _binary(self, needed: Specialisation) -> Binary:
        is_new = needed.id not in self._sent
        self._sent[needed.id] = needed
        return Binary(needed.id, needed.recipe() if is_new else None, needed.launcher_id)

    def _storable(self, config: dict[str, Any]) -> Config:
        if not _is_storable(config) and not self._code.plan.parameter_sources:
            self._code.plan.source.fail(
                f"the kernel's own config {config} holds a value that JSON cannot. "
                "Give the campaign a `grid` of its numeric parameters."
            )
        return {name: value for name, value in config.items() if isinstance(value, _SCALARS)}


def _is_storable(config: dict[str, Any]) -> bool:
    return all(isinstance(value, _SCALARS) for value in config.values())
