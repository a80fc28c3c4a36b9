"""A kernel that is tuned through recordings of a program's launches."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import triton

from nbxtune.core.forms import Caller
from nbxtune.core.keys import Config, describe
from nbxtune.core.plan import KernelPlan, Problem
from nbxtune.core.recording import NAME_IN_SHAPE, RecordedLaunch
from nbxtune.core.trials import DeviceInfo, KernelFacts, Rival, Trial
from nbxtune.core.verdicts import ExcludedError, Exclusion, Verdict
from nbxtune.launch import arguments, wrappers
from nbxtune.proof import storages
from nbxtune.workers.kernel_code import HostFunction, KernelCode

# No parameter can have this name.
_REPLAY = "(replay)"


class _Replay:
    """Travels among the inputs. Those are whole storages, so that a write anywhere in one is compared."""

    def __init__(self, launch: RecordedLaunch) -> None:
        self.launch = launch

    def arguments(self, inputs: dict[str, Any]) -> dict[str, Any]:
        view = functools.partial(self._decode, inputs)
        return {name: arguments.decode(data, view) for name, data in self.launch.arguments.items()}

    def grid(self, meta: dict[str, Any]) -> tuple[int, ...]:
        recorded = self.launch.grid
        if (sizes := recorded.answers.get(arguments.grid_question(recorded.reads, meta))) is None:
            detail = (
                f"the grid depends on {', '.join(recorded.reads)}, and is known only for the kernel's own "
                "configs that its pruning kept. To tune others, give the kernel a `call`"
            )
            raise ExcludedError(Exclusion(Verdict.REFUSED, "no launch grid was recorded for it", detail))
        return tuple(sizes)

    def _decode(self, inputs: dict[str, Any], data: dict[str, Any]) -> Any:
        dtype = storages.named_dtype(data["dtype"])
        if "storage" not in data:
            return dtype
        flat = inputs[data["storage"]]
        # Where the dtypes are equal, the storage may have been widened for a reference.
        if data["dtype"] != self.launch.storages[data["storage"]].dtype:
            flat = flat[: len(flat) - len(flat) % dtype.itemsize].view(dtype)
        return flat.as_strided(data["shape"], data["strides"], data["offset"])


class CapturedCode(KernelCode):
    def __init__(self, plan: KernelPlan, device: DeviceInfo) -> None:
        super().__init__(plan, device)
        self._require_tunable_names()
        # The program would have set this, for kernels that make their own descriptors.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))

    def facts(self) -> KernelFacts:
        # A recording's name is a digest of it, and the proof lists those.
        return self._facts("captured", "captured", runs_alone=True)

    def inputs(self, problem: Problem, device: torch.device) -> dict[str, Any]:
        folder, name = self.plan.captured, str(problem.shape[NAME_IN_SHAPE])
        assert folder is not None
        try:
            replay = _Replay(RecordedLaunch.read(folder, name))
            inputs = {n: storages.fill(each, folder, device) for n, each in replay.launch.storages.items()}
            given = replay.arguments(inputs)
        except torch.OutOfMemoryError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, AssertionError, zlib.error) as error:
            self.plan.source.fail(f"cannot read the recording {name} in {folder}: {error}. Capture it again.")
        if gone := given.keys() - wrappers.tunable_names(self.kernel):
            self.plan.source.fail(
                f"{self.plan.kernel} no longer has the parameter {min(gone)!r}, which was recorded for "
                f"{describe(problem.shape)}. Capture it again."
            )
        return {**inputs, _REPLAY: replay}

    def values_for_launch(self, trial: Trial, inputs: dict[str, Any]) -> Config:
        return inputs[_REPLAY].launch.config if isinstance(trial, Rival) else trial

    def caller(self, code: CodeType, inputs: dict[str, Any]) -> Caller:
        caller: Caller = inputs[_REPLAY].launch.caller
        return caller

    def host_call(self, trial: Trial, inputs: dict[str, Any]) -> Callable[[], Any]:
        replay: _Replay = inputs[_REPLAY]
        named = replay.arguments(inputs)
        if trial is Rival.BASELINE and (baseline := self.baseline):
            return lambda: self._apply(baseline, named)
        items = list(named.items())
        args, kwargs = (
            [v for _, v in items[: replay.launch.positional]],
            dict(items[replay.launch.positional :]),
        )

        def call() -> dict[str, Any] | None:
            self.kernel[replay.grid](*args, **kwargs)
            return named if self.check else None

        return call

    def run_reference(self, inputs: dict[str, Any]) -> None:
        assert self.reference is not None
        self._apply(self.reference, inputs[_REPLAY].arguments(inputs))

    def run_check(self, inputs: dict[str, Any], result: Any) -> Any:
        return super().run_check(inputs[_REPLAY].arguments(inputs), result)

    def _apply(self, function: HostFunction, named: dict[str, Any]) -> None:
        """It takes the kernel's arguments that it names, or else the first few. A launch returns nothing."""
        if function.takes_any_name:
            function.call(**named)
        elif all(name in named or each.default is not each.empty for name, each in function.named.items()):
            function.call(**{name: named[name] for name in function.named if name in named})
        else:
            in_order = [named[name] for name in wrappers.parameters_of(self.function) if name in named]
            function.call(*in_order[: len(function.named)])
