"""A kernel that is tuned through its own host function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from nbxtune.core.keys import Config, digest
from nbxtune.core.plan import KernelPlan, Problem
from nbxtune.core.trials import DeviceInfo, KernelFacts, Rival, Trial
from nbxtune.launch.fingerprint import fingerprint
from nbxtune.proof.inputs import make_declared, torch_dtype
from nbxtune.workers.kernel_code import HostFunction, KernelCode


class HostCode(KernelCode):
    def __init__(self, plan: KernelPlan, device: DeviceInfo) -> None:
        super().__init__(plan, device)
        self._call = HostFunction(plan.call, plan)
        self._make_inputs = HostFunction(plan.make_inputs, plan) if plan.make_inputs else None
        self.takes_config = "config" in self._call.named
        if self.takes_config:
            return
        if plan.kernel is None:
            plan.source.fail(
                f"{plan.name} names no `kernel`, and {plan.call} has no `config` parameter. Add one of them."
            )
        self._require_tunable_names()

    def facts(self) -> KernelFacts:
        made_by = fingerprint(self._make_inputs.function) if self._make_inputs else ""
        needs_config = self.takes_config and self._call.named["config"].default is inspect.Parameter.empty
        inputs = digest([self.plan.inputs_digest, made_by])
        return self._facts(fingerprint(self._call.function), inputs, runs_alone=not needs_config)

    def inputs(self, problem: Problem, device: torch.device) -> dict[str, Any]:
        if self._make_inputs is None:
            return make_declared(problem.inputs or {}, device)
        offered = {**problem.shape, "dtype": torch_dtype(problem.dtype), "device": device}
        make = self._make_inputs
        made = make.call(
            **{name: v for name, v in offered.items() if make.takes_any_name or name in make.named}
        )
        if not isinstance(made, dict):
            make.ref.source.fail(
                f"{make.ref} returns a {type(made).__name__}. Return a dict of inputs by name."
            )
        return made

    def values_for_launch(self, trial: Trial, inputs: dict[str, Any]) -> Config:
        return {} if isinstance(trial, Rival) or self.takes_config else trial

    def host_call(self, trial: Trial, inputs: dict[str, Any]) -> Callable[[], Any]:
        if trial is Rival.BASELINE and (baseline := self.baseline):
            return lambda: baseline(inputs)
        if self.takes_config and not isinstance(trial, Rival):
            # A copy each time, since host code may take values out of it.
            return lambda: self._call(inputs, config=dict(trial))
        return lambda: self._call(inputs)

    def run_reference(self, inputs: dict[str, Any]) -> Any:
        assert self.reference is not None
        return self.reference(inputs)
