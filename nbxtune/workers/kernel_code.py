"""A kernel entry's code, imported and checked against what its campaign says of it."""

from __future__ import annotations

import abc
import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any

import torch

from nbxtune.core.dtypes import dtype_name
from nbxtune.core.errors import did_you_mean
from nbxtune.core.forms import Caller
from nbxtune.core.keys import Config
from nbxtune.core.plan import CodeRef, KernelPlan, Problem
from nbxtune.core.trials import DeviceInfo, KernelFacts, Trial
from nbxtune.launch import intercept, wrappers
from nbxtune.launch.fingerprint import caller_of, fingerprint, own_grid_fingerprint
from nbxtune.workers import imports
from nbxtune.workers.stored_winners import Miss, StoredWinners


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
        self._places = [(at, p.name) for at, p in enumerate(parameters) if p.kind == p.POSITIONAL_OR_KEYWORD]
        self.takes_any_name = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._accepted: set[tuple[str, ...]] = set()

    def __call__(self, inputs: dict[str, Any], **extra: Any) -> Any:
        if inputs.keys() <= self.named.keys():
            return self.call(**inputs | extra)
        args = list(inputs.values())
        for place, name in self._places if extra else ():
            if name in extra and place < len(args):
                args.insert(place, extra.pop(name))
        return self.call(*args, **extra)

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


class KernelCode(abc.ABC):
    takes_config = False

    def __init__(self, plan: KernelPlan, device: DeviceInfo) -> None:
        self.plan = plan
        # First, since a library may keep hold of a kernel's `run` as it is imported.
        intercept.install()
        self.kernel: Any = imports.load(plan.kernel, plan.campaign_file) if plan.kernel else None
        if plan.kernel and not wrappers.is_kernel(self.kernel):
            plan.kernel.source.fail(
                f"{plan.kernel} is not a @triton.jit function. "
                "Name the kernel here, and its host function as `call`."
            )
        self.function = wrappers.python_function(self.kernel)
        self.reference, self.check, self.baseline = (
            HostFunction(ref, plan) if ref else None for ref in (plan.reference, plan.check, plan.baseline)
        )
        self.refusals = refusal_classes(plan)
        self._winners = plan.store and StoredWinners(plan.store, device.name, device.triton)

    @abc.abstractmethod
    def facts(self) -> KernelFacts: ...

    @abc.abstractmethod
    def inputs(self, problem: Problem, device: torch.device) -> dict[str, Any]: ...

    @abc.abstractmethod
    def values_for_launch(self, trial: Trial, inputs: dict[str, Any]) -> Config: ...

    @abc.abstractmethod
    def host_call(self, trial: Trial, inputs: dict[str, Any]) -> Callable[[], Any]: ...

    @abc.abstractmethod
    def run_reference(self, inputs: dict[str, Any]) -> Any: ...

    def run_check(self, inputs: dict[str, Any], result: Any) -> Any:
        assert self.check is not None
        return self.check.call(inputs, result)

    def caller(self, code: CodeType, inputs: dict[str, Any]) -> Caller:
        return caller_of(code)

    def others(self, kernel: Any, code: CodeType, args: Any, kwargs: dict[str, Any]) -> Config:
        if not self._winners or wrappers.autotuner(kernel) is None:
            return {}
        found = self._winners.find(kernel, code, args, kwargs)
        return {} if isinstance(found, Miss) else found.config

    def tolerance(self, key_dtype: str, output_dtype: torch.dtype | None = None) -> float | None:
        given = self.plan.tolerance
        return next(
            (given[name] for name in (key_dtype, "*", dtype_name(output_dtype)) if name in given), None
        )

    def _facts(self, call: str, inputs: str, *, runs_alone: bool) -> KernelFacts:
        oracle = self.reference or self.check
        parts = {
            "kernel": fingerprint(self.kernel),
            "call": call,
            "inputs": inputs,
            "oracle": fingerprint(oracle and oracle.function),
        }
        facts = KernelFacts(parts, runs_alone, own_grid_fingerprint(self.kernel))
        if self.takes_config:
            return facts
        names = tuple(wrappers.tunable_names(self.kernel))
        return replace(facts, function=self.function.__name__, tunable_names=names)

    def _require_tunable_names(self) -> None:
        known = wrappers.tunable_names(self.kernel)
        for name, source in self.plan.parameter_sources.items():
            if name not in known:
                source.fail(f"{self.plan.kernel} has no parameter {name!r}. {did_you_mean(name, known)}")


def refusal_classes(plan: KernelPlan) -> tuple[type[BaseException], ...]:
    classes = tuple(imports.load(ref, plan.campaign_file) for ref in plan.rules.refusals)
    for ref, kind in zip(plan.rules.refusals, classes, strict=True):
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            ref.source.fail(f"{ref} is not an exception class. List only such classes under `refusals`.")
    return classes
