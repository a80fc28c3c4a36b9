"""Runs host code with its launches skipped, and notes the binaries that each of many configs would need."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from triton.runtime import driver
from triton.runtime.interpreter import InterpretedFunction

from nbxtune.core.keys import Config
from nbxtune.launch import intercept, interpreter, wrappers
from nbxtune.launch.binaries import Specialisation
from nbxtune.launch.route import Route
from nbxtune.launch.steering import OthersValues

# What Triton uses where a launch names no option and no backend can be asked.
_USUAL_OPTIONS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}

# Stands in for each kernel's cache of binaries, so that Triton works out each specialisation only once.
_noted: dict[Any, dict[str, Specialisation]] = defaultdict(dict)


@dataclass
class Needs:
    values: Config
    binaries: dict[str, Specialisation] = field(default_factory=dict)
    error: Exception | None = None

    def note(self, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(kernel, InterpretedFunction):
            interpreter.require_computable((*args, *kwargs.values()))
            return
        device = driver.active.get_current_device()
        caches, noted = kernel.device_caches[device], _noted[kernel]
        kernel.device_caches[device] = (noted, *caches[1:])
        kernel._do_compile = lambda key, *rest: noted.setdefault(key, Specialisation(kernel, key, *rest[:5]))
        try:
            needed = stock(kernel, *args, **{**kwargs, "warmup": True})
        finally:
            kernel.device_caches[device] = caches
            del kernel._do_compile
        self.binaries[needed.id] = needed


class Tracing:
    """In force inside its `with` block. The host code runs once, however many configs there are."""

    def __init__(self, function: Any, configs: Sequence[Config], others: OthersValues) -> None:
        self._function, self._others = function, others
        self.needs = [Needs(values) for values in configs]
        self.launches: list[tuple[Any, Any, dict[str, Any]]] | None = None
        """Set it to a list to be given the tuned kernel's launches."""

    def __enter__(self) -> Tracing:
        intercept.handler = self._trace
        return self

    def __exit__(self, *_: object) -> None:
        intercept.handler = None

    def _trace(self, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if wrappers.python_function(kernel) is not self._function:
            shared = Needs(self._others(kernel, intercept.calling_code(), args, kwargs))
            Route(shared.values, shared.note)(stock, kernel, args, kwargs)
            for needs in self.needs:
                needs.binaries |= shared.binaries
            return
        if self.launches is not None:
            self.launches.append((kernel, args, kwargs))
        for needs in self.needs:
            try:
                Route(needs.values, needs.note)(stock, kernel, args, kwargs)
            except Exception as error:
                needs.error = needs.error or error


@functools.cache
def default_options(kernel: Any) -> dict[str, Any]:
    *_, compiled = wrappers.layers(kernel)
    if isinstance(compiled, InterpretedFunction):
        return _USUAL_OPTIONS
    return dict(vars(compiled.create_binder()[3].parse_options({})))
