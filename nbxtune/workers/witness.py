"""Watches one call of a proof, and works out which of a program's launches that proof will cover."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from nbxtune.core import forms
from nbxtune.core.coverage import Witnessed
from nbxtune.core.expressions import ExpressionError
from nbxtune.core.forms import LaunchForm
from nbxtune.core.plan import Problem
from nbxtune.core.trials import Trial
from nbxtune.launch import wrappers
from nbxtune.launch.arguments import fixed_grid
from nbxtune.launch.forms import final_arguments, form_of, integers_of, is_tensor, own_values, shapes_of
from nbxtune.workers.kernel_code import KernelCode


class Witness:
    def __init__(self, code: KernelCode, problem: Problem, inputs: dict[str, Any], trial: Trial) -> None:
        self._code, self._shape, self._inputs = code, problem.shape, inputs
        self._values = code.values_for_launch(trial, inputs)
        self.seen: list[Witnessed] = []

    def see(self, kernel: Any, code: CodeType, args: Any, kwargs: dict[str, Any]) -> None:
        caller, function = self._code.caller(code, self._inputs), wrappers.python_function(kernel)
        if self._code.takes_config:
            self.seen.append(Witnessed(LaunchForm(function.__name__, caller, {})))
        elif function is self._code.function:
            final = final_arguments(kernel, args, kwargs, self._values)
            named = wrappers.by_name(kernel, args, wrappers.at_autotuner(kernel, args, kwargs))
            form = form_of(kernel, caller, final).without(self._values)
            own = own_values(kernel, args, kwargs, self._values)
            grid = fixed_grid(kwargs.get("grid"), final, self._values) if own else None
            sizes = shapes_of(final), integers_of(final, form)
            self.seen.append(Witnessed(form, self._readers(named), *sizes, self._shape, own, grid))

    def _readers(self, named: Mapping[str, Any]) -> dict[str, str]:
        plan = self._code.plan
        readers = {name: text for name in self._shape if (text := next(self._ways_to_read(name, named), ""))}
        for name in plan.key_readers.keys() - readers.keys():
            plan.source.fail(
                f"`key` reads {name} as `{plan.key_readers[name]}`, which is not {self._shape[name]} in the "
                f"launch of {plan.kernel}. Write it in terms of the kernel's parameters: "
                f"{', '.join(wrappers.parameters_of(self._code.function))}."
            )
        return readers

    def _ways_to_read(self, name: str, named: Mapping[str, Any]) -> Iterator[str]:
        """Only those that give the right value here."""
        written = self._code.plan.key_readers.get(name)
        for text in [written] if written else [name, *self._dimensions(name, named), name.upper()]:
            try:
                if forms.read(text, named) == self._shape[name]:
                    yield text
            except ExpressionError:
                continue

    def _dimensions(self, name: str, named: Mapping[str, Any]) -> Iterator[str]:
        """Where the kernel is handed an input that is declared with this name as a dimension."""
        for input_name, axis in self._code.plan.size_sources.get(name, ()):
            declared = self._inputs[input_name]
            for parameter, value in named.items():
                if is_tensor(value) and _place(value) == _place(declared):
                    yield f"{parameter}.shape[{axis}]"


def _place(tensor: Any) -> tuple[object, ...]:
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
