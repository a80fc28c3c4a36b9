"""Says what `search: auto` would save, when an exhaustive sweep has a long time of compiling ahead."""

from __future__ import annotations

import asyncio
import statistics
from collections.abc import Sequence

from nbxtune.model.spec import KernelSpec
from nbxtune.model.units import format_duration
from nbxtune.tuning.device_group import DeviceGroup

_CHECK_EVERY_S, _LONG_S = 2.0, 60.0
_FEWEST_COMPILES_TO_JUDGE_BY = 16
# About what a guided search compiles: this share of a small grid, and this many configs of a large one.
_GUIDED_SHARE, _GUIDED_CONFIGS = 0.5, 150
_SMALLEST_GRID = 64


async def advise_if_long(group: DeviceGroup, specs: Sequence[KernelSpec]) -> None:
    size = max((len(spec.configs or ()) for spec in specs if spec.search == "exhaustive"), default=0)
    if size < _SMALLEST_GRID or not group.compilers:
        return
    while (left_s := _compiling_left_s(group)) < _LONG_S:
        await asyncio.sleep(_CHECK_EVERY_S)
    guided = min(round(size * _GUIDED_SHARE), _GUIDED_CONFIGS)
    group.say(
        None,
        f"At least {format_duration(left_s)} of compiling is left. With `--search auto`, or `search: auto` "
        f"in the campaign, about {guided} of a grid's {size:,} configs would be compiled, which saves about "
        f"{format_duration(left_s * (1 - guided / size))}. If you stop now, what is done is kept.",
    )


def _compiling_left_s(group: DeviceGroup) -> float:
    seconds = [built.seconds for compiler in group.compilers for built in compiler.built.values()]
    if len(seconds) < _FEWEST_COMPILES_TO_JUDGE_BY:
        return 0.0
    return statistics.mean(seconds) * max(each.pool.unfinished / each.pool.size for each in group.compilers)
