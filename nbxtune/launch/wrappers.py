"""Sees through the autotune and heuristics layers around a kernel."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface


def is_kernel(thing: object) -> bool:
    return isinstance(thing, KernelInterface)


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


def tunable_names(kernel: Any) -> list[str]:
    """The kernel's parameters, then the launch options of every backend."""
    names = list(inspect.signature(python_function(kernel)).parameters)
    for backend in triton.backends.backends.values():
        for name, options in vars(inspect.getmodule(backend.compiler)).items():
            if name.endswith("Options"):
                names += getattr(options, "__dataclass_fields__", ())
    return list(dict.fromkeys(names))


def pruned_configs(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The configs that Triton itself would try for this launch."""
    if len(tuner.configs) == 1:
        return list(tuner.configs)
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs))


def with_values(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A launch's arguments with `values` in place of those of the same name, however they were passed."""
    positional = names[: len(args)]
    if values.keys().isdisjoint(positional):
        return args, {**kwargs, **values}
    replaced = [values.get(name, value) for name, value in zip(names, args, strict=False)]
    return replaced, {**kwargs, **{name: value for name, value in values.items() if name not in positional}}


def run_with_config(tuner: Any, live: Any, values: Mapping[str, Any], args: Any, kwargs: Any) -> Any:
    """Launches an autotuned kernel with one of its own configs, changed by `values`, and without tuning."""
    args, kwargs = with_values(tuner.arg_names, args, kwargs, {**live.all_kwargs(), **values})
    tuner.best_config = live
    if live.pre_hook is not None:
        live.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs})
    return tuner.fn.run(*args, **kwargs)


def matching_config(configs: Sequence[Any], values: Mapping[str, Any]) -> Any:
    """A stored config cannot hold its `pre_hook`, so the live one is found again."""
    return next((live for live in configs if values.items() <= live.all_kwargs().items()), None)


def classes_defining_run(base: type[Any]) -> Iterator[type[Any]]:
    if "run" in vars(base):
        yield base
    for subclass in type.__subclasses__(base):
        yield from classes_defining_run(subclass)
