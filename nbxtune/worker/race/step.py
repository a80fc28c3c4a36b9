"""The third step of a task: races the candidates that passed the screen, and ranks them."""

from __future__ import annotations

import functools
import math
import random
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from nbxtune.model.estimate import Estimate
from nbxtune.model.trials import Workload
from nbxtune.model.verdicts import ExcludedError
from nbxtune.rules.noise import ControlWatch
from nbxtune.search.race import Race, Standings
from nbxtune.worker.device_worker import DeviceWorker, timing
from nbxtune.worker.race.side_by_side import time_at
from nbxtune.worker.screen.step import read_swap
from nbxtune.worker.task import Candidates, Task

_SAMPLES_TO_FIND_A_FAULT = 8
# `explain` lists fewer, but ranks them on all their samples and not on the final's.
_DESCRIBED = 10
_CLOSE = 1.4
_ROUGH_SAMPLES = 5

_LEADERS = 6
# A longer launch goes through so many values that one draw is like the next.
_LONGEST_US = 200.0


def race(worker: DeviceWorker, task: Task) -> Task:
    """Races the contenders, and returns the task with their new samples and their ranking."""
    candidates = task.candidates
    contenders = candidates.contenders
    racing = [name for name in contenders if name not in candidates.dropped] or list(contenders)
    if task.unexplained:
        _repeat_the_fault(worker, task, [*racing, *candidates.compared])
    worker.activity.begin("race")
    standings, task.readings.control = _run_race(
        worker, task, task.workload("race"), racing, candidates.compared
    )
    standings = over_draws(worker, task, standings)
    timed = {
        name: candidates[name]._replace(
            samples_us=(*candidates[name].samples_us, *map(_rounded, samples_us)),
            final=standings.finals.get(name),
        )
        for name, samples_us in standings.samples_us.items()
    }
    candidates = replace(
        candidates.replacing(timed),
        ranking=tuple(standings.order),
        dropped=frozenset(contenders.keys() - standings.finals.keys()),
    )
    for name in dict.fromkeys([*candidates.ranking[:_DESCRIBED], *candidates.compared]):
        if used := worker.runner.resources(candidates[name].binaries):
            task.readings.resources[name] = used
    return task.having(_select_winner(candidates))


def time_roughly(worker: DeviceWorker, task: Task) -> Task:
    """Gives each new contender one sample, and a few more if it is close to the fastest."""
    if task.unexplained:
        _repeat_the_fault(worker, task, list(task.candidates.contenders))
    worker.activity.begin("race")
    new = [name for name, each in task.candidates.contenders.items() if not each.samples_us]
    task = _sampled(worker, task, new)
    close_us = _CLOSE * (task.candidates.fastest_us or 0.0)
    far = {name for name, each in task.candidates.contenders.items() if min(each.samples_us) > close_us}
    task = _sampled(worker, task, [name for name in new if name not in far] * (_ROUGH_SAMPLES - 1))
    return task.having(replace(task.candidates, dropped=frozenset(far)))


def _sampled(worker: DeviceWorker, task: Task, order: Sequence[str]) -> Task:
    if not order:
        return task
    timed = {name: task.candidates[name] for name in order}
    with timing(task, "race"):
        samples = worker.runner.sample(task.workload("race"), {n: c.trial for n, c in timed.items()}, order)
    for name, time_us in zip(order, samples.times_us, strict=True):
        timed[name] = timed[name]._replace(samples_us=(*timed[name].samples_us, _rounded(time_us)))
    return task.having(task.candidates.replacing(timed))


def _rounded(time_us: float) -> float:
    """Rounds a sample to two decimals, which keeps the journal short."""
    return round(time_us, 2)


def _run_race(
    worker: DeviceWorker, task: Task, workload: Workload, racing: Collection[str], compared: Collection[str]
) -> tuple[Standings, ControlWatch]:
    """Runs a race, and runs it once more if the card was disturbed."""
    trials = {name: task.candidates[name].trial for name in (*racing, *compared)}

    def sample(order: Sequence[str]) -> list[float]:
        samples = worker.runner.sample(workload, trials, order)
        control.read(samples)
        read_swap(worker, task)
        task.readings.clocks_mhz, task.readings.overhead_us = samples.clocks_mhz, samples.overhead_us
        task.readings.limits = samples.limits
        return samples.times_us

    rng = random.Random(workload.seed)
    with timing(task, "race"):
        control = ControlWatch()
        earlier = {name: task.candidates[name].samples_us[-_ROUGH_SAMPLES:] for name in racing}
        standings = Race(sample, rng, earlier).run(racing, compared)
        if control.fired:
            task.readings.retimed.append(control.slowdown)
            control = ControlWatch()
            standings = Race(sample, rng).run(racing, compared)
    return standings, control


def _repeat_the_fault(worker: DeviceWorker, task: Task, suspects: Sequence[str]) -> None:
    """Times each suspect alone, since a card reports a fault some launches late. Always raises."""
    assert task.unexplained is not None
    for name in dict.fromkeys(suspects):
        worker.activity.begin("race alone", name)
        trials = {name: task.candidates[name].trial}
        worker.runner.sample(task.workload("race"), trials, [name] * _SAMPLES_TO_FIND_A_FAULT)
    worker.activity.begin("race alone")
    worker.activity.post("launch", task.spec.rules.launch_timeout_s)
    detail = f"{task.unexplained.detail}, during the race; no config repeats it alone"
    raise ExcludedError(replace(task.unexplained, detail=detail))


def _select_winner(candidates: Candidates) -> Candidates:
    """Puts the winner first. The stored winner stays unless it is clearly beaten.

    The fastest default wins if it is clearly faster. With `default_keeps_ties`, it also wins a tie.
    """
    first = candidates.ranking[0]
    compared = {name: final for name in (first, *candidates.compared) if (final := candidates[name].final)}
    if (stored := candidates.stored) in compared and not compared[first].beats(compared[stored]):
        first = stored
    if candidates.default_may_win and (
        defaults := [name for name in candidates.defaults if name in compared]
    ):
        default = min(defaults, key=lambda name: compared[name].us)
        # The default may have won a tie with a slightly faster config of the same list.
        listed = () if first in candidates.own else candidates.own
        finals = (each.final for name, each in candidates.contenders.items() if name in listed)
        to_beat = [compared[default], *filter(None, finals)]
        is_unbeaten = candidates.default_keeps_ties and not all(map(compared[first].beats, to_beat))
        if is_unbeaten or compared[default].beats(compared[first]):
            first, candidates = default, candidates.changing(default, may_win=True)
    return replace(candidates, ranking=tuple(dict.fromkeys([first, *candidates.ranking])))


def over_draws(worker: DeviceWorker, task: Task, standings: Standings) -> Standings:
    """Returns the standings with the mean times over the campaign's `draws`."""
    if task.spec.draws < 2 or standings.finals[standings.order[0]].us > _LONGEST_US:
        return standings
    leaders = standings.order[:_LEADERS]
    names = list(dict.fromkeys([*leaders, *standings.finals]))
    time_draw = functools.partial(time_at, worker, task, names=names)
    worker.activity.begin("race")
    draws = [time_draw(task.workload(f"draw {number}")) for number in range(1, task.spec.draws)]
    # The race's own draw chose the leaders, so it flatters them.
    if not (draws := [each for each in draws if each.keys() == {*names}]):
        return standings
    means = _means(draws)
    order = [*sorted(leaders, key=lambda name: means[name].us), *standings.order[_LEADERS:]]
    return replace(standings, order=order, finals=means)


def _means(draws: Sequence[Mapping[str, Estimate]]) -> dict[str, Estimate]:
    """Returns each config's mean time over the draws. Its error ignores changes common to all."""
    levels = [statistics.fmean(each.us for each in draw.values()) for draw in draws]
    means = {}
    for name in draws[0]:
        times = [draw[name] for draw in draws]
        spread = statistics.pstdev(each.us / level for each, level in zip(times, levels, strict=True))
        between_us = spread * statistics.fmean(levels) / math.sqrt(len(draws))
        within_us = math.hypot(*(each.error_us for each in times)) / len(draws)
        mean_us = statistics.fmean(each.us for each in times)
        means[name] = Estimate(mean_us, max(between_us, within_us), sum(each.samples for each in times))
    return means
