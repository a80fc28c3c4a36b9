"""A kernel entry's code, imported and checked against what its campaign says of it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from nbxtune.core.dtypes import dtype_name
from nbxtune.core.errors import did_you_mean
from nbxtune.core.keys import Config, digest
from nbxtune.core.plan import CodeRef, KernelPlan, Problem
from nbxtune.core.trials import KernelFacts, Rival, Trial
from nbxtune.launch import steering, wrappers
from nbxtune.launch.fingerprint import fingerprint, own_grid_fingerprint
from nbxtune.proof.inputs import make_declared, torch_dtype
from nbxtune.workers import imports


class HostFunction:
    def __init__(self, ref: CodeRef, plan: KernelPlan) -> None:
        self.ref = ref
        self.function = imports.load(ref, plan.campaign_file)
        if wrappers.is_kernel(self.function) or not callable(self.function):
            ref.source.fail(f"{ref} is not a host function. Name a plain Python function here.")
        self._signature: inspect.Signature | None = None
        # Built-in functions such as torch.matmul have no signature, and take their inputs in order.
        with contextlib.suppress(ValueError, TypeError):
            self._signature = inspect.signature(self.function)
        parameters = self._signature.parameters.values() if self._signature else ()
        self.named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.takes_any_name = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._accepted: set[tuple[str, ...]] = set()

    def __call__(self, inputs: dict[str, Any], **extra: Any) -> Any:
        args, kwargs = (
            ((), inputs | extra) if inputs.keys() <= self.named.keys() else (inputs.values(), extra)
        )
        return self.call(*args, **kwargs)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._signature and (form := (str(len(args)), *kwargs)) not in self._accepted:
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                given = ", ".join([*(["..."] * len(args)), *kwargs])
                self.ref.source.fail(
                    f"{self.ref} cannot be called with ({given}): {error}. "
                    f"Match the campaign's names to its parameters: {', '.join(self._signature.parameters)}."
                )
            self._accepted.add(form)
        return self.function(*args, **kwargs)


class KernelCode:
    def __init__(self, plan: KernelPlan) -> None:
        self.plan = plan
        self._kernel = imports.load(plan.kernel, plan.campaign_file) if plan.kernel else None
        self.call = HostFunction(plan.call, plan)
        self.reference, self.check, self.baseline, self._make_inputs = (
            HostFunction(ref, plan) if ref else None
            for ref in (plan.reference, plan.check, plan.baseline, plan.make_inputs)
        )
        self.refusals = refusal_classes(plan)
        self.takes_config = "config" in self.call.named
        self.function = wrappers.python_function(self._kernel)
        self._validate()
        steering.install()

    def facts(self) -> KernelFacts:
        oracle = self.reference or self.check
        made_by = fingerprint(self._make_inputs.function) if self._make_inputs else ""
        parts = {
            "kernel": fingerprint(self._kernel),
            "call": fingerprint(self.call.function),
            "inputs": digest([self.plan.inputs_digest, made_by]),
            "oracle": fingerprint(oracle and oracle.function),
        }
        runs_alone = not self.takes_config or self.call.named["config"].default is not inspect.Parameter.empty
        return KernelFacts(parts, runs_alone, own_grid_fingerprint(self._kernel))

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

    def tolerance(self, key_dtype: str, output_dtype: torch.dtype | None = None) -> float | None:
        given = self.plan.tolerance
        return next(
            (given[name] for name in (key_dtype, "*", dtype_name(output_dtype)) if name in given), None
        )

    def values_for_launch(self, trial: Trial) -> Config:
        return {} if isinstance(trial, Rival) or self.takes_config else trial

    def host_call(self, trial: Trial, inputs: dict[str, Any]) -> Callable[[], Any]:
        if trial is Rival.BASELINE and (baseline := self.baseline):
            return lambda: baseline(inputs)
        if self.takes_config and not isinstance(trial, Rival):
            # A copy each time, since host code may take values out of it.
            return lambda: self.call(inputs, config=dict(trial))
        return lambda: self.call(inputs)

    def _validate(self) -> None:
        plan = self.plan
        if plan.kernel is None:
            if not self.takes_config:
                plan.source.fail(
                    f"{plan.name} names no `kernel`, and {plan.call} has no `config` parameter. "
                    "Add one of them."
                )
            return
        if not wrappers.is_kernel(self._kernel):
            plan.kernel.source.fail(
                f"{plan.kernel} is not a @triton.jit function. "
                "Name the kernel here, and its host function as `call`."
            )
        known = wrappers.tunable_names(self._kernel)
        for name, source in () if self.takes_config else plan.parameter_sources.items():
            if name not in known:
                source.fail(f"{plan.kernel} has no parameter {name!r}. {did_you_mean(name, known)}")


def refusal_classes(plan: KernelPlan) -> tuple[type[BaseException], ...]:
    classes = tuple(imports.load(ref, plan.campaign_file) for ref in plan.rules.refusals)
    for ref, kind in zip(plan.rules.refusals, classes, strict=True):
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            ref.source.fail(f"{ref} is not an exception class. List only such classes under `refusals`.")
    return classes
