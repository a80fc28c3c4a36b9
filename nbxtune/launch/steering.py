"""Runs unedited host code with a candidate's values put into its launches."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from nbxtune.core.keys import Config
from nbxtune.launch import interpreter, wrappers
from nbxtune.launch.binaries import Specialisation

# What Triton uses where a launch names no option and no backend can be asked.
_USUAL_OPTIONS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}


@dataclass
class Steering:
    """In force inside its `with` block, where it also notes what was launched."""

    function: Any
    """The Python function of the kernel that is tuned."""
    values: Config
    dry: bool = False
    """Launches are skipped, and the binaries that they would need are noted instead of compiled."""
    watched: Collection[str] = ()
    compiling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    launched: set[Any] = field(default_factory=set)
    grid_is_fixed: bool = False
    needed: list[Specialisation] = field(default_factory=list)
    seen: list[dict[str, Any]] = field(default_factory=list)
    """The watched names' values in each launch."""
    own_configs: list[dict[str, Any]] | None = None

    def __enter__(self) -> Steering:
        global _steering
        _steering = self
        return self

    def __exit__(self, *_: object) -> None:
        global _steering
        _steering = None

    @property
    def used_dot(self) -> bool:
        return any("dot" in function.__code__.co_names for function in self.launched)


_steering: Steering | None = None


def install() -> None:
    """Call again after importing code, which may have subclassed Triton's autotuner."""
    for base, steered in (
        (JITFunction, _run_kernel),
        (InterpretedFunction, _run_kernel),
        (Heuristics, _run_heuristics),
        (Autotuner, _run_autotuner),
    ):
        for kind in wrappers.classes_defining_run(base):
            _wrap(kind, "run", steered)
    _wrap(JITFunction, "_do_compile", _compile)


def _wrap(kind: type, method: str, steered: Callable[..., Any]) -> None:
    original = getattr(kind, method)
    if hasattr(original, "steered"):
        return

    def wrapper(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _steering is None:
            return original(kernel, *args, **kwargs)
        return steered(_steering, original, kernel, args, kwargs)

    vars(wrapper)["steered"] = True
    setattr(kind, method, wrapper)


def _run_kernel(steering: Steering, original: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    steering.launched.add(kernel.fn)
    if kernel.fn is steering.function:
        args, kwargs = wrappers.with_values(kernel.arg_names, args, kwargs, steering.values)
        steering.grid_is_fixed = not callable(kwargs.get("grid"))
        if steering.watched:
            steering.seen.append(_values_of(steering.watched, kernel, args, kwargs))
    if isinstance(kernel, InterpretedFunction):
        interpreter.require_computable((*args, *kwargs.values()))
    if steering.dry:
        kwargs["warmup"] = True
    return original(kernel, *args, **kwargs)


def _run_heuristics(steering: Steering, _: Any, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    values = steering.values if wrappers.python_function(layer) is steering.function else {}
    positional = dict(zip(layer.arg_names, args, strict=False))
    for name, heuristic in layer.values.items():
        kwargs[name] = heuristic({**positional, **kwargs, **values})
    return layer.fn.run(*args, **kwargs)


def _run_autotuner(steering: Steering, _: Any, tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    pruned = wrappers.pruned_configs(tuner, args, kwargs)
    if wrappers.python_function(tuner) is not steering.function:
        return wrappers.run_with_config(tuner, pruned[0], {}, args, kwargs)
    if steering.dry and steering.own_configs is None:
        steering.own_configs = [live.all_kwargs() for live in pruned]
    live = wrappers.matching_config([*pruned, *tuner.configs], steering.values) or pruned[0]
    return wrappers.run_with_config(tuner, live, steering.values, args, kwargs)


def _compile(steering: Steering, original: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if steering.dry:
        steering.needed.append(Specialisation(kernel, *args[:6]))
        return None
    with steering.compiling():
        return original(kernel, *args, **kwargs)


def _values_of(names: Collection[str], kernel: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(kernel.fn).parameters.values()
    known = {
        **_default_options(kernel),
        **{p.name: p.default for p in parameters if p.default is not p.empty},
        **dict(zip(kernel.arg_names, args, strict=False)),
        **kwargs,
    }
    return {name: known[name] for name in names if name in known}


def _default_options(kernel: Any) -> dict[str, Any]:
    if isinstance(kernel, InterpretedFunction):
        return dict(_USUAL_OPTIONS)
    backend = kernel.create_binder()[3]
    return dict(vars(backend.parse_options({})))
