"""Sees through the autotune and heuristics layers around a kernel."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface


def is_kernel(thing: object) -> bool:
    # isinstance would wake the lazy proxies that some modules hold.
    return issubclass(type(thing), KernelInterface)


def layers(kernel: Any) -> Iterator[Any]:
    """From the outermost wrapper down to the `@triton.jit` object."""
    while is_kernel(kernel):
        yield kernel
        kernel = kernel.fn


def python_function(kernel: Any) -> Any:
    """What identifies a kernel, however it is wrapped."""
    while is_kernel(kernel):
        kernel = kernel.fn
    return kernel


def autotuner(kernel: Any) -> Any:
    return next((layer for layer in layers(kernel) if isinstance(layer, Autotuner)), None)


def is_interpreted(kernel: Any) -> bool:
    return any(isinstance(layer, InterpretedFunction) for layer in layers(kernel))


def has_own_benchmark(tuner: Any) -> bool:
    return tuner._do_bench is not None and tuner.num_warmups is None and tuner.num_reps is None


def tunable_names(kernel: Any) -> list[str]:
    """The kernel's parameters, then the launch options of every backend."""
    names = list(parameters_of(python_function(kernel)))
    for backend in triton.backends.backends.values():
        for name, options in vars(inspect.getmodule(backend.compiler)).items():
            if name.endswith("Options"):
                names += getattr(options, "__dataclass_fields__", ())
    return list(dict.fromkeys(names))


def pruned_configs(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any], *extra: Any) -> list[Any]:
    """The configs that Triton itself would try for this launch, if `extra` were listed too."""
    if len(tuner.configs) + len(extra) == 1:
        return list(tuner.configs)
    # Pruning reads the launch from the tuner, which other threads share.
    private = copy.copy(tuner)
    private.configs = [*tuner.configs, *extra]
    private.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(private.prune_configs(kwargs))


def own_live_configs(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    tuner = autotuner(kernel)
    return pruned_configs(tuner, args, at_autotuner(kernel, args, kwargs)) if tuner else []


def always(live: Any) -> Callable[..., Any]:
    """For a route whose config is settled."""
    return lambda *_: live


def own_config_for(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any], values: Mapping[str, Any]) -> Any:
    """A stored config cannot hold its `pre_hook`, so the live one is found again."""
    pruned = pruned_configs(tuner, args, kwargs)
    return _matching([*pruned, *tuner.configs], values) or pruned[0]


def is_kept(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any], values: Mapping[str, Any]) -> bool:
    """Whether the kernel's own pruning keeps these values, which need not be among its own configs."""
    if _matching(tuner.configs, values):
        return _matching(pruned_configs(tuner, args, kwargs), values) is not None
    stranger = copy.copy(pruned_configs(tuner, args, kwargs)[0])
    stranger.kwargs = stranger.kwargs | {n: value for n, value in values.items() if n not in vars(stranger)}
    vars(stranger).update({name: value for name, value in values.items() if name in vars(stranger)})
    return _matching(pruned_configs(tuner, args, kwargs, stranger), values) is not None


def _matching(configs: Sequence[Any], values: Mapping[str, Any]) -> Any:
    return next((live for live in configs if values.items() <= live.all_kwargs().items()), None)


def takes_as_keywords(kernel: Any, args: Sequence[Any], values: Mapping[str, Any]) -> bool:
    """Whether it is a bare `@triton.jit` function, none of whose positional arguments the values replace."""
    return type(kernel) is JITFunction and values.keys().isdisjoint(kernel.arg_names[: len(args)])


def with_values(
    names: Sequence[str], args: Any, kwargs: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A launch's arguments with `values` in place of those of the same name, however they were passed."""
    positional = names[: len(args)]
    if values.keys().isdisjoint(positional):
        return args, {**kwargs, **values}
    replaced = [values.get(name, value) for name, value in zip(names, args, strict=False)]
    return replaced, {**kwargs, **{name: value for name, value in values.items() if name not in positional}}


def with_heuristics(
    layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    positional, kwargs = dict(zip(layer.arg_names, args, strict=False)), dict(kwargs)
    for name, heuristic in layer.values.items():
        kwargs[name] = heuristic({**positional, **kwargs, **values})
    return kwargs


def at_autotuner(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords as the kernel's autotuner gets them, or as they are if it has none."""
    for layer in layers(kernel) if autotuner(kernel) else ():
        if isinstance(layer, Autotuner):
            break
        if isinstance(layer, Heuristics):
            kwargs = with_heuristics(layer, args, kwargs, {})
    return kwargs


def by_name(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's arguments and options, with the parameters' defaults filled in."""
    parameters = parameters_of(python_function(kernel))
    named = {name: parameter.default for name, parameter in parameters.items()}
    named |= {**dict(zip(parameters, args, strict=False)), **kwargs}
    return {
        name: value.value if isinstance(value, tl.constexpr) else value
        for name, value in named.items()
        if value is not inspect.Parameter.empty and name not in ("grid", "warmup")
    }


@functools.cache
def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters
