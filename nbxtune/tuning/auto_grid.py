"""What a key with `grid: auto` does before its search: lists its configs, and finds the config to beat."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from nbxtune.campaign.candidates import select
from nbxtune.model.keys import Config
from nbxtune.model.launch_grid import with_formulas
from nbxtune.model.spec import KernelSpec, KeySpec
from nbxtune.model.trials import Survey
from nbxtune.search.strategy import SearchSpace
from nbxtune.store.entry import mark
from nbxtune.tuning.key_run import KeyRun


def auto_configs(spec: KernelSpec, key_spec: KeySpec, survey: Survey) -> list[Config]:
    """Returns what `where` keeps of the program's own configs, the guessed ones and the written ones."""
    shape, dtype, default = key_spec.timed.shape, key_spec.key.dtype, survey.default or {}
    written = select(spec, shape, spec.configs, dtype=dtype) if spec.configs else []
    written = [with_formulas(each, default, survey.grid_formulas, survey.grid_tiles) for each in written]
    return select(spec, shape, [*survey.own_configs, *survey.guessed, *written], dtype=dtype)


def what_is_held(survey: Survey) -> str:
    """Lists the constexprs that are not searched, each group with its reason."""
    by_reason = defaultdict(list)
    for name, reason in survey.held.items():
        by_reason[reason].append(name)
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())


async def race_own_configs(run: KeyRun, survey: Survey, space: SearchSpace) -> None:
    """Makes the fastest of the program's own configs the default, as its autotuner would."""
    before = run.task
    own = {name: config for config in survey.own_configs if (name := mark(config)) in space.configs}
    run.guesses = set(map(mark, survey.guessed)) - own.keys()
    run.task = replace(before, proves=False)
    task = await run.find_winner(
        replace(before.candidates.adding(own), own=tuple(own)), may_give_up=before.spec.search != "exhaustive"
    )
    candidates, default = task.candidates, before.candidates.default
    if task.spec.default is None:
        default = next((name for name in candidates.ranking if name in own), default)
    ranked = tuple(dict.fromkeys([default, *(name for name in candidates.ranking if name in own)]))
    candidates = replace(candidates, default=default, default_keeps_ties=True, ranking=(), own=ranked)
    run.task = replace(task, candidates=candidates, proves=before.proves)
    time_us, readings, calls = candidates[default].final_us or 0.0, task.readings, run.key_spec.calls
    least_us = readings.limits.least_us(readings.data_bytes, time_us)
    run.group.device_times.note(run.key, calls, time_us, least_us)
