"""What a device worker does for one key: trace, screen, race and proof."""

from __future__ import annotations

from dataclasses import replace

from nbxtune.model.verdicts import Cause
from nbxtune.worker.device_worker import DeviceWorker
from nbxtune.worker.proof.keep_bits import screen_bits
from nbxtune.worker.proof.step import prove
from nbxtune.worker.race.across_sizes import time_across_sizes
from nbxtune.worker.race.step import race, time_roughly
from nbxtune.worker.race.ties import break_ties
from nbxtune.worker.screen.step import screen
from nbxtune.worker.task import Task
from nbxtune.worker.trace.step import NotCompiledError, require_binaries


def find_winner(worker: DeviceWorker, task: Task) -> Task:
    """Returns the task with a proven winner, with no candidate left, or with binaries to compile first.

    Each step skips what the task shows to be done. So the main process can send a task again, after a
    compile or without a config that crashed, and it goes on from where it was.
    """
    task.readings.swap.restart()
    try:
        task = _run_steps(worker, task)
    except NotCompiledError as error:
        return error.task
    worker.runner.release_inputs(task.workload("race"))
    return task


def _run_steps(worker: DeviceWorker, task: Task) -> Task:
    while True:
        task = require_binaries(worker, task)
        task = screen(worker, task)
        task = screen(worker, require_binaries(worker, _retrying_ended_launches(task)))
        if not task.candidates.contenders:
            return task.having(replace(task.candidates, ranking=()))
        if not task.candidates.ranking:
            task = task.having(replace(task.candidates, split=None))
            task = worker.save(_without_all_too_slow(race(worker, task)))
        if task.proves:
            task = worker.save(time_across_sizes(worker, task))
            task = prove(worker, screen_bits(worker, task))
        elif task.spec.auto_grid:
            task = break_ties(worker, task)
        if task.candidates.winner:
            return task
        # The fastest is out, so those that lost to it race again.
        task = task.having(replace(task.candidates, ranking=(), dropped=frozenset()))


def explore(worker: DeviceWorker, task: Task) -> Task:
    """Gives a rough time to each candidate that is compiled, and returns the others' binaries as missing."""
    task.readings.swap.restart()
    worker.runner.keep_inputs(task.workload("race"))
    try:
        task = require_binaries(worker, task)
    except NotCompiledError as error:
        task = error.task
    return screen_bits(worker, time_roughly(worker, screen(worker, task)))


def _retrying_ended_launches(task: Task) -> Task:
    """Clears the verdict of a launch that was ended under a budget which has since grown.

    That happens when the config that set the budget turns out to be wrong.
    """
    budget = task.budget
    cleared = {
        name: candidate._replace(exclusion=None)
        for name, candidate in task.candidates.by_id.items()
        if candidate.may_win and (ended := candidate.exclusion) and ended.reason == Cause.ENDED
        if budget is None or budget.us > (ended.took_us or 0.0)
    }
    return task.having(replace(task.candidates.replacing(cleared), ranking=())) if cleared else task


def _without_all_too_slow(task: Task) -> Task:
    """Excludes the contenders if every one is over the budget that the reference's time sets."""
    too_slow = task.too_slow
    if len(too_slow) < len(task.candidates.contenders):
        return task
    return task.having(task.candidates.excluding(too_slow))
