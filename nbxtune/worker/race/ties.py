"""Decides between configs that tie in a race, by timing them with a cold, a clean and a warm L2.

Configs often tie because all of them wait for memory. In a program the kernel before has left some inputs in
L2, and they may then be several percent apart.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import get_args

from nbxtune.model.spec import Timing
from nbxtune.worker.device_worker import DeviceWorker
from nbxtune.worker.race.side_by_side import time_in_turns
from nbxtune.worker.task import Task

# Stands for this step among a task's `untimed` sizes, so that it is skipped once it has failed.
_OTHER_TIMINGS = -1


def break_ties(worker: DeviceWorker, task: Task) -> Task:
    """Sorts the program's fastest own configs, if they tie, by the sum of their cold, clean and warm times.

    A stored winner that is among them stays first.
    """
    candidates = task.candidates
    own = (name for name in candidates.ranking if name in candidates.own)
    finals = {name: final for name in own if (final := candidates[name].final)}
    totals_us = {
        name: final.us for name, final in finals.items() if not any(o.beats(final) for o in finals.values())
    }
    is_settled = len(totals_us) < 2 or candidates.stored in totals_us
    if is_settled or _OTHER_TIMINGS in task.untimed or worker.runner.info.is_rehearsal:
        return task
    worker.activity.begin("other sizes", size=_OTHER_TIMINGS)
    trials = {name: candidates[name].trial for name in totals_us}
    for mode in (each for each in get_args(Timing) if each != task.spec.timing):
        workload = replace(task.workload("race"), other_timing=mode)
        times = time_in_turns(task, functools.partial(worker.runner.sample, workload, trials), list(trials))
        for name, time in times.items():
            totals_us[name] += time.us
    ranking = dict.fromkeys([*sorted(totals_us, key=totals_us.__getitem__), *candidates.ranking])
    return task.having(replace(candidates, ranking=tuple(ranking)))
