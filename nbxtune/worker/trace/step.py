"""The first step of a task: finds the binaries that the candidates need, and whether they are compiled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from nbxtune.model.trials import Binary, Traced, Trial, Workload
from nbxtune.model.verdicts import ExcludedError, Exclusion, Verdict
from nbxtune.rules.slowness import compile_cost
from nbxtune.worker.device_worker import DeviceWorker, timing
from nbxtune.worker.task import TIMED, Task

_MOST_WAITING = 256


@dataclass
class NotCompiledError(Exception):
    """The task cannot go on until its `missing` binaries are compiled."""

    task: Task


@dataclass(frozen=True)
class Needs:
    """What stands between one candidate and a launch."""

    missing: tuple[Binary, ...] = ()
    exclusion: Exclusion | None = None
    binaries: tuple[str, ...] = ()


def require_binaries(worker: DeviceWorker, task: Task) -> Task:
    """Excludes the candidates that do not compile or do not fit, and raises if any is still to compile."""
    new = [name for name, c in task.candidates.by_id.items() if not c.is_compiled and not c.exclusion]
    if not new:
        return task
    workload = task.workload("race")
    needs = find_needs(worker, task, workload, TIMED, new)
    traced = {
        name: task.candidates[name]._replace(
            is_compiled=not each.missing, binaries=each.binaries, exclusion=each.exclusion
        )
        for name, each in needs.items()
    }
    task = waiting_for(task.having(task.candidates.replacing(traced)), needs.values())
    finish_tracing(worker, task, TIMED)
    if task.missing:
        worker.to_warm_up.setdefault(task.spec.name, (workload, task.candidates[new[0]].trial))
        raise NotCompiledError(task)
    return task


def find_needs(
    worker: DeviceWorker, task: Task, workload: Workload, size: int, names: Iterable[str]
) -> dict[str, Needs]:
    """Traces these candidates at one size."""
    needs = dict.fromkeys(names, Needs())
    trials = {
        name: task.candidates[name].trial
        for name in needs
        if task.untraced.isdisjoint([(name, size), ("", size)])
    }
    earlier = worker.waiting_traces.pop(workload.identity, {})
    traces = {name: earlier[name] for name in trials if name in earlier}
    worker.activity.begin("trace", size=size)
    try:
        with timing(task, "trace"):
            if new := {name: trial for name, trial in trials.items() if name not in traces}:
                traces |= worker.runner.trace(workload, new)
    except ExcludedError as error:
        if error.exclusion.verdict != Verdict.FOOTPRINT:
            raise
        return dict.fromkeys(needs, Needs(exclusion=error.exclusion))
    if size == TIMED and traces:
        task.readings.data_bytes = task.readings.data_bytes or next(iter(traces.values())).data_bytes
    needs |= {name: needs_of(worker, trials[name], traced) for name, traced in traces.items()}
    if any(each.missing for each in needs.values()):
        # A key may come back to another card, and leave its traces here.
        if len(worker.waiting_traces) >= _MOST_WAITING:
            del worker.waiting_traces[next(iter(worker.waiting_traces))]
        worker.waiting_traces[workload.identity] = traces
    return needs


def waiting_for(task: Task, needs: Iterable[Needs]) -> Task:
    return replace(task, missing=tuple({b.id: b for each in needs for b in each.missing}.values()))


def finish_tracing(worker: DeviceWorker, task: Task, size: int) -> None:
    """Waits for the card, so that a fault of the dry runs is not blamed on the next candidate's launch.

    Host code can cause one by indexing with what a skipped launch would have written.
    """
    worker.save(task)
    worker.activity.begin("trace", size=size)
    worker.activity.post("launch", task.spec.rules.launch_timeout_s)
    worker.runner.synchronize()


def trace_for_plan(
    worker: DeviceWorker, workload: Workload, trials: Mapping[str, Trial], compiling: bool
) -> tuple[dict[str, Traced], list[Binary]]:
    """Returns each trial's trace, and the binaries to compile if any are to be."""
    traces = worker.runner.trace(workload, trials)
    each = (_binaries_of(worker, trials[name], traced.binaries) for name, traced in traces.items())
    return traces, [binary for binaries in each for binary in binaries] if compiling else []


def _binaries_of(worker: DeviceWorker, trial: Trial, names: Iterable[str]) -> list[Binary]:
    """Says how to compile each of a trial's binaries that the compile pool has not been given."""
    cost = compile_cost(trial)
    known: Mapping[str, object] = worker.compiled
    found = (Binary(name) if name in known else worker.runner.binary(name) for name in names)
    return [replace(binary, cost=cost) for binary in found if binary]


def needs_of(worker: DeviceWorker, trial: Trial, traced: Traced) -> Needs:
    if traced.exclusion:
        return Needs(exclusion=traced.exclusion)
    builds = {name: worker.compiled.get(name) for name in (*traced.binaries, *traced.launchers)}
    if failure := next((built.exclusion for built in builds.values() if built and built.exclusion), None):
        return Needs(exclusion=failure, binaries=traced.binaries)
    if not (unbuilt := [name for name, built in builds.items() if built is None]):
        return Needs(binaries=traced.binaries)
    worker.to_preload.update(traced.binaries)
    return Needs(tuple(_binaries_of(worker, trial, unbuilt)), binaries=traced.binaries)
