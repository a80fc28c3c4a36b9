"""Takes a launch down through a kernel's wrappers with a config's values put in, and tunes nothing.

Tuning and serving both launch this way, so that what is served is what was proven.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics

from nbxtune.launch import intercept, wrappers


@dataclass(slots=True)
class Route:
    """A handler for one kernel."""

    values: Mapping[str, Any]
    arrive: intercept.Handler = intercept.pass_on
    """Takes the launch as the `@triton.jit` function gets it."""
    choose: Callable[[Any, Any, dict[str, Any], Mapping[str, Any]], Any] = wrappers.own_config_for
    """Picks the autotuner's config, which `values` then changes."""
    only_looking: bool = False
    """Runs no hook and no subclass's code."""

    def __call__(self, stock: Any, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if stock not in intercept.tritons_own and not self.only_looking and _hands_on(stock, layer):
            resume = functools.partial(self._resume, wrappers.python_function(layer))
            return intercept.under(resume, stock, layer, args, kwargs)
        if isinstance(layer, Autotuner):
            live = self.choose(layer, args, kwargs, self.values)
            changed = {**live.all_kwargs(), **self.values}
            args, kwargs = wrappers.with_values(layer.arg_names, args, kwargs, changed)
            if not self.only_looking:
                layer.best_config = live
                if live.pre_hook is not None:
                    live.pre_hook({**dict(zip(layer.arg_names, args, strict=False)), **kwargs})
        elif isinstance(layer, Heuristics):
            kwargs = wrappers.with_heuristics(layer, args, kwargs, self.values)
        elif not wrappers.is_kernel(layer.fn):
            return self.arrive(
                stock, layer, *wrappers.with_values(layer.arg_names, args, kwargs, self.values)
            )
        return self(intercept.stock_run(layer.fn), layer.fn, args, kwargs)

    def _resume(self, function: Any, stock: Any, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        route = self if wrappers.python_function(layer) is function else Route({}, self.arrive)
        return intercept.under(None, route, stock, (layer, args, kwargs), {})


def _hands_on(run: Any, layer: Any) -> bool:
    """Whether a library's own `run` ends in Triton's, and so can be left to do its part."""
    names = getattr(getattr(run, "__code__", None), "co_names", ())
    return not isinstance(layer, Autotuner) or ("run" in names and bool({"super", "Autotuner"} & set(names)))
