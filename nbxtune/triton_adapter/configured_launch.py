"""Launches a kernel through its autotune and heuristics wrappers with a given config, without tuning.

Tuning and serving both launch this way, so that what is served is what was proven.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics

from nbxtune.model.launch_grid import LAUNCH_GRID
from nbxtune.triton_adapter import intercept, wrappers
from nbxtune.triton_adapter.config_values import live_values
from nbxtune.triton_adapter.launch_grid import grid_for
from nbxtune.triton_adapter.served_binary import ServedBinary


@dataclass(slots=True)
class ConfiguredLaunch:
    """An `intercept.Handler` that launches one kernel with `values` in place of its own."""

    values: Mapping[str, Any]
    arrive: intercept.Handler = intercept.pass_on
    """Called last, with the arguments that the `@triton.jit` function would get."""
    choose: Callable[[Any, Any, dict[str, Any], Mapping[str, Any]], Any] = wrappers.own_config_for
    """Picks the `triton.Config` that supplies the `pre_hook`, and whatever `values` leaves out."""
    only_looking: bool = False
    """Only works out the final arguments: runs no `pre_hook`, and no `run` of a library's subclass."""
    is_live: bool = False
    """Whether `values` already holds the objects that a stored config names by labels."""

    def __call__(self, stock: Any, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if LAUNCH_GRID in self.values:
            if not self.only_looking:
                kwargs = {**kwargs, "grid": grid_for(layer, args, kwargs, self.values)}
            rest = {name: value for name, value in self.values.items() if name != LAUNCH_GRID}
            return replace(self, values=rest)(stock, layer, args, kwargs)
        if stock not in intercept.stock_runs and not self.only_looking and _calls_tritons_run(stock, layer):
            resume = functools.partial(self._resume, wrappers.python_function(layer))
            return intercept.under(resume, stock, layer, args, kwargs)
        inner = self
        if isinstance(layer, Autotuner):
            config = self.choose(layer, args, kwargs, self.values)
            values = self.values if self.is_live else live_values(self.values, config, layer.configs)
            inner = self if values is self.values else replace(self, values=values, is_live=True)
            args, kwargs = wrappers.with_values(
                layer.arg_names, args, kwargs, {**config.all_kwargs(), **values}
            )
            if not self.only_looking:
                layer.best_config = wrappers.as_launched(config, values)
                if config.pre_hook is not None:
                    config.pre_hook({**dict(zip(layer.arg_names, args, strict=False)), **kwargs})
        elif isinstance(layer, Heuristics):
            kwargs = wrappers.with_heuristics(layer, args, kwargs, self.values)
        elif not wrappers.is_kernel(layer.fn):
            return self.arrive(
                stock, layer, *wrappers.with_values(layer.arg_names, args, kwargs, self.values)
            )
        return inner(intercept.stock_run(layer.fn), layer.fn, args, kwargs)

    def _resume(self, function: Any, stock: Any, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Takes over again when a library's own `run` calls Triton's. Other kernels keep their values."""
        launch = self if wrappers.python_function(layer) is function else ConfiguredLaunch({}, self.arrive)
        return intercept.under(None, launch, stock, (layer, args, kwargs), {})


def repeated_launch(
    kernel: Any, args: Any, kwargs: dict[str, Any], values: Mapping[str, Any]
) -> intercept.Handler:
    """Returns the handler that serves `values` to launches with the same arguments as this one."""
    config = None
    if tuner := wrappers.autotuner(kernel):
        config = wrappers.own_config_for(tuner, args, wrappers.at_autotuner(kernel, args, kwargs), values)
        values = live_values(values, config, tuner.configs)
        config = wrappers.as_launched(config, values)
    launch = _quick_launch(kernel, args, kwargs, values, config)
    # What the host code takes the kernel's parameters to be.
    known = wrappers.by_name(kernel, args, kwargs) | (config.kwargs if config else {})
    tuned = values.keys() & wrappers.parameters_of(wrappers.python_function(kernel)).keys()
    if all(name in known and known[name] == values[name] for name in tuned):
        return launch
    as_written = ConfiguredLaunch({}, choose=wrappers.always(config), only_looking=True)

    def launch_with_other_tiles(stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        compile_own = functools.partial(as_written, stock, kernel, args, {**kwargs, "warmup": True})
        binary = launch(stock, kernel, args, kwargs)
        # The interpreter has no binaries.
        return None if binary is None else ServedBinary(binary, compile_own)

    return launch_with_other_tiles


def _quick_launch(
    kernel: Any, args: Any, kwargs: dict[str, Any], values: Mapping[str, Any], config: Any
) -> intercept.Handler:
    """Goes straight to the `@triton.jit` function, where the only other layer is Triton's own autotuner."""
    *outer, inner = wrappers.layers(kernel)
    tuner = wrappers.autotuner(kernel)
    is_stock = all(intercept.stock_run(layer) in intercept.stock_runs for layer in (*outer, inner))
    if not is_stock or outer not in ([], [tuner]):
        return ConfiguredLaunch(values, choose=wrappers.always(config), is_live=True).__call__

    keywords = {**(config.all_kwargs() if config else {}), **values}
    if LAUNCH_GRID in values:
        keywords["grid"] = grid_for(kernel, args, kwargs, values)
    names = inner.arg_names[: len(args)]
    positional = [(at, keywords.pop(name)) for at, name in enumerate(names) if name in keywords]
    run, pre_hook = intercept.stock_run(inner), config and config.pre_hook

    def launch(_stock: Any, _kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if tuner:
            tuner.best_config = config
        if positional:
            args = list(args)
            for at, value in positional:
                args[at] = value
        kwargs.update(keywords)
        if pre_hook:
            pre_hook({**dict(zip(names, args, strict=False)), **kwargs})
        return run(inner, *args, **kwargs)

    return launch


def _calls_tritons_run(run: Any, layer: Any) -> bool:
    """Tells whether a subclass's `run` ends by calling Triton's, where the config can still be put in."""
    names = getattr(getattr(run, "__code__", None), "co_names", ())
    return not isinstance(layer, Autotuner) or ("run" in names and bool({"super", "Autotuner"} & set(names)))
