"""Times the finalists of a race on the key's other launches, and across its buckets.

Configs that are equal at the size of the race can be 15% apart at another. Whatever fails at such a size is
only left untimed, for the proof to report.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nbxtune.capture.recording import RecordedLaunch
from nbxtune.model.estimate import Estimate
from nbxtune.model.signature import axes_of
from nbxtune.model.spec import RECORDING
from nbxtune.model.trials import Traced
from nbxtune.rules.across_sizes import TimedLaunch, choose
from nbxtune.store.entry import SplitOff
from nbxtune.worker.device_worker import DeviceWorker
from nbxtune.worker.race.side_by_side import time_at, time_in_turns
from nbxtune.worker.task import TIMED, Candidates, Task
from nbxtune.worker.trace.step import NotCompiledError, find_needs, finish_tracing, needs_of, waiting_for

_FINALISTS, _OWN_CONFIGS = 4, 2
# Prefill and decode are further apart than this in work, and any config of the list may be best for either.
_UNLIKE, _OWN_CONFIGS_IF_UNLIKE = 8, 12
# Shares of a bucket's greatest size. The second is no multiple of a large tile, and fills no last wave.
_ACROSS_A_BUCKET, _NEAR = (0.55, 0.73, 1.0), 1.15
_MOST_RESIZED = 3


def time_across_sizes(worker: DeviceWorker, task: Task) -> Task:
    """Returns the task with a winner that none of the program's own configs beats where it is served."""
    candidates, spec = task.candidates, task.spec
    if not (spec.captured or spec.auto_grid) or candidates.split is not None or not candidates.winner:
        return task
    own = [name for name in candidates.own or candidates.defaults if _has_passed(candidates, name)]
    finalists = _finalists(candidates, own)
    rivals = list(dict.fromkeys([*finalists, *own[:_OWN_CONFIGS]]))
    if len(rivals) < 2:
        return task.having(replace(candidates, split=()))
    sizes, work = zip(*(_sizes_and_work(task, size) for size in range(len(task.sizes))), strict=True)
    racing = {
        size: list(dict.fromkeys([*rivals, *own[: _OWN_CONFIGS_IF_UNLIKE * _are_unlike(work, size)]]))
        for size in _others(task, work)
    }
    racing = _launchable(worker, task, racing)
    # The program's own config cannot lose to itself, and the rest of its list is timed where it was launched.
    is_guessed = finalists[0] not in own and spec.auto_grid and not worker.runner.info.is_rehearsal
    resized = _resized(worker, task, rivals, [sizes[each] for each in (TIMED, *racing)]) if is_guessed else []
    timed = {name: candidates[name].final or Estimate.of(candidates[name].samples_us) for name in rivals}
    launches = [TimedLaunch(sizes[TIMED], timed), *resized]
    for size, names in racing.items():
        worker.activity.begin("other sizes", size=size)
        if finalists[0] in (times := time_at(worker, task, task.workload("race", size), names)):
            launches.append(TimedLaunch(sizes[size], times))
    launches = [replace(each, sizes=_most_telling(task, each, launches[0])) for each in launches]
    winner, ranges = choose(launches, finalists, own, can_split=spec.auto_grid and not spec.keeps_bits)
    split = tuple(SplitOff(*each[:3], candidates[each.config].config) for each in ranges)
    ranking = tuple(dict.fromkeys([winner, *candidates.ranking]))
    return task.having(replace(candidates.changing(winner, may_win=True), ranking=ranking, split=split))


def _has_passed(candidates: Candidates, name: str) -> bool:
    return name in candidates.by_id and candidates[name].has_passed and bool(candidates[name].samples_us)


def _finalists(candidates: Candidates, own: Sequence[str]) -> list[str]:
    """Picks the configs to time at other sizes: the fastest, the program's own best, and the next fastest."""
    leader, *others = (name for name in candidates.ranking if candidates[name].final)
    listed = [name for name in own[:_OWN_CONFIGS] if candidates[name].may_win or candidates.default_may_win]
    others = [name for name in (*listed, *others) if candidates[name].final and _has_passed(candidates, name)]
    return list(dict.fromkeys([leader, *others]))[:_FINALISTS]


def _sizes_and_work(task: Task, size: int) -> tuple[dict[str, int], int]:
    """Returns the key's bucketed sizes with a recording's dimensions, and a measure of the launch's work."""
    shape = task.sizes[size].shape
    sizes = {name: value for name in task.key_spec.key.buckets if isinstance(value := shape[name], int)}
    if not task.spec.captured:
        return sizes, math.prod(sizes.values())
    shapes = RecordedLaunch.read(task.spec.captured, str(shape[RECORDING])).shapes
    return sizes | axes_of(shapes), sum(map(math.prod, shapes.values()))


def _others(task: Task, work: Sequence[int]) -> list[int]:
    """Picks the smallest and the largest of the key's launches, and the one furthest from those."""
    picked = [TIMED]
    usable = [size for size in range(len(work)) if ("", size) not in task.too_large]

    def distance(size: int) -> float:
        return min(abs(math.log((work[size] + 1) / (work[each] + 1))) for each in picked)

    for size in (min(usable, key=work.__getitem__), max(usable, key=work.__getitem__)):
        picked += [size] * (distance(size) > 0)
    furthest = max(usable, key=distance)
    picked += [furthest] * (distance(furthest) > math.log(_NEAR))
    return [size for size in picked[1:] if size not in task.untimed]


def _are_unlike(work: Sequence[int], size: int) -> bool:
    return max(work[size], work[TIMED]) > _UNLIKE * min(work[size], work[TIMED])


def _launchable(worker: DeviceWorker, task: Task, racing: dict[int, list[str]]) -> dict[int, list[str]]:
    """Drops the configs that cannot run at each size. Raises if any binary is still to compile."""
    needs = {
        size: find_needs(worker, task, task.workload("race", size), size, names)
        for size, names in racing.items()
    }
    if needs:
        task = waiting_for(task, (each for by_name in needs.values() for each in by_name.values()))
        finish_tracing(worker, task, min(needs))
        if task.missing:
            raise NotCompiledError(task)
    return {size: [n for n, each in by_name.items() if not each.exclusion] for size, by_name in needs.items()}


def _resized(
    worker: DeviceWorker, task: Task, names: Sequence[str], known: Sequence[dict[str, int]]
) -> list[TimedLaunch]:
    """Times the configs on resized copies of a recording, where no recording is near in the bucket."""
    changes = list(_gaps(task, known))
    configs = {name: task.candidates[name].config for name in names}
    if not (task.spec.captured and changes) or TIMED in task.untimed:
        return []

    def require(traces: Sequence[Traced]) -> None:
        waiting = waiting_for(task, (needs_of(worker, {}, traced) for traced in traces))
        if waiting.missing:
            raise NotCompiledError(waiting)

    worker.activity.begin("other sizes")
    launches = []
    for (size, value), sample in worker.runner.resized(task.workload("race"), configs, changes, require):
        if times := time_in_turns(task, sample, names):
            launches.append(TimedLaunch({size: value}, times))
    return launches


def _gaps(task: Task, known: Sequence[dict[str, int]]) -> Iterator[tuple[str, int]]:
    for name, bucket in list(task.key_spec.key.buckets.items())[:_MOST_RESIZED]:
        for share in _ACROSS_A_BUCKET:
            # Triton would compile anew if it became a multiple of 16, or ceased to be one.
            value = int(share * bucket.high) // 16 * 16 - -known[0][name] % 16
            if value >= bucket.low and not any(1 / _NEAR < each[name] / value < _NEAR for each in known):
                yield name, value


def _most_telling(task: Task, launch: TimedLaunch, timed: TimedLaunch) -> dict[str, int]:
    """Sorts a launch's sizes: those of the key first, and by how far they are from the timed launch's."""

    def order(pair: tuple[str, int]) -> tuple[bool, float]:
        name, value = pair
        return name not in task.key_spec.key.buckets, -abs(
            math.log((value + 1) / (timed.sizes.get(name, value) + 1))
        )

    return dict(sorted(launch.sizes.items(), key=order))
