"""Launches a stored winner once more, to learn what nbxtensor's proof states and ours does not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from nbxtune.core.dtypes import dtype_name
from nbxtune.core.keys import Config
from nbxtune.core.plan import Problem
from nbxtune.launch import wrappers
from nbxtune.launch.forms import final_arguments
from nbxtune.launch.steering import Steering
from nbxtune.launch.tracing import default_options
from nbxtune.nbxtensor.export import UnstatableError
from nbxtune.proof import trees
from nbxtune.workers.kernel_code import KernelCode

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


@dataclass(frozen=True)
class Relaunch:
    key: tuple[Any, ...]
    """As neurobrix spells it: the tuner's key values, then each tensor's dtype."""
    config: dict[str, Any]
    deviation: float
    """The largest error over the reference's largest magnitude."""


def relaunch(
    code: KernelCode, tuner: Any, config: Config, problem: Problem, device: torch.device
) -> Relaunch:
    inputs = code.inputs(problem, device)
    wide = trees.map_tensors(
        lambda x: x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True), inputs
    )
    values = code.values_for_launch(config, inputs)
    launches = []

    def see(kernel: Any, _: object, args: Any, kwargs: dict[str, Any]) -> None:
        if wrappers.python_function(kernel) is code.function:
            launches.append(default_options(kernel) | final_arguments(kernel, args, kwargs, values))

    with Steering(code.function, values, code.others, witness=see):
        result = code.host_call(config, inputs)()
    if len(launches) != 1:
        raise UnstatableError("its call does not launch the kernel exactly once")
    expected = code.run_reference(wide)
    if not (isinstance(result, torch.Tensor) and isinstance(expected, torch.Tensor)):
        raise UnstatableError("its call does not return one tensor")
    (launch,) = launches
    tensors = [launch[name] for name in tuner.arg_names if isinstance(launch.get(name), torch.Tensor)]
    key = (*(launch[name] for name in tuner.keys), *(dtype_name(tensor.dtype) for tensor in tensors))
    deviation = (result.double() - expected).abs().max() / expected.abs().max()
    return Relaunch(key, _as_launched(tuner, config, launch), float(deviation))


def _as_launched(tuner: Any, config: Config, launch: dict[str, Any]) -> dict[str, Any]:
    """All that the tuner sets, whether the campaign tuned it or not."""
    names = dict.fromkeys(name for live in tuner.configs for name in live.kwargs)
    if foreign := config.keys() - {*names, *_OPTIONS}:
        raise UnstatableError(f"neurobrix's tuner does not set {', '.join(sorted(foreign))}")
    return {"kwargs": {name: launch[name] for name in names}, **{name: launch.get(name) for name in _OPTIONS}}
