"""`sweep`: tunes every key that has no current entry."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbxtune.campaign.load import load_campaigns
from nbxtune.core.events import KeyResult, Listener, Outcome, RunResult
from nbxtune.core.keys import Config, Key
from nbxtune.core.plan import KernelPlan, KeyPlan, Search
from nbxtune.core.trials import INTERPRETER
from nbxtune.devices.replay import Recording, read_recording
from nbxtune.runner import replaying
from nbxtune.runner.contest import Contest, SweptKernel
from nbxtune.runner.lanes import Job, Steps, run_jobs
from nbxtune.runner.ledger import Ledger
from nbxtune.runner.lineup import grid_digest
from nbxtune.runner.rounds import Rounds
from nbxtune.runner.run import Run, RunOptions
from nbxtune.runner.selection import chosen_keys
from nbxtune.store import settings
from nbxtune.store.store import Store
from nbxtune.workers.nursery import Nursery
from nbxtune.workers.replay_rig import ReplayRig
from nbxtune.workers.rig import Rig

# Ending the workers and reporting have to fit in the budget too.
_CLOSING_S = 0.7

Work = list[tuple[KernelPlan, Sequence[KeyPlan]]]


@dataclass(frozen=True)
class SweepOptions(RunOptions):
    fresh: bool = False
    budget_s: float | None = None
    search: Search | None = None
    config: Config | None = None
    replay: Path | None = None


def sweep(
    files: Sequence[Path], options: SweepOptions, nursery: Nursery | None, listener: Listener
) -> RunResult:
    """There is a nursery unless this is a replay."""
    recording = read_recording(options.replay) if options.replay else None
    rehearsal = (
        recording.device == INTERPRETER if recording else bool(nursery and nursery.choice.kind != "card")
    )
    work: Work = [kernel for c in load_campaigns(files, rehearsal=rehearsal) for kernel in c.kernels]
    if recording and options.replay and not files:
        work = replaying.plans_of(recording, options.replay)
    work = _narrowed(work, options)
    store = None if recording or options.config else Store(options.store or settings.directory())
    if store:
        store.require_writable()
        work = [(replace(plan, store=store.root), keys) for plan, keys in work]
    return _Sweep(Run("sweep", options, nursery, listener), options, store, work).run(recording)


def _narrowed(work: Work, options: SweepOptions) -> Work:
    chosen = chosen_keys([key_plan.key for _, keys in work for key_plan in keys], options.only)
    narrowed: Work = []
    for plan, keys in work:
        plan = replace(plan, search=options.search or plan.search)
        if options.config:
            plan = replace(plan, configs=(options.config,), default=options.config, config_conditions=())
            plan = replace(plan, parameter_sources=dict.fromkeys(options.config, plan.source))
        if kept := [key_plan for key_plan in keys if key_plan.key in chosen]:
            narrowed.append((plan, kept))
    return narrowed


class _Sweep:
    def __init__(self, run: Run, options: SweepOptions, store: Store | None, work: Work) -> None:
        self._run, self._options, self._store, self._work = run, options, store, work
        self._keys = [key_plan.key for _, keys in work for key_plan in keys]
        self._open: dict[Key, Contest] = {}
        self._deadline = None if options.budget_s is None else options.began + options.budget_s - _CLOSING_S
        run.total_keys = len(self._keys)

    def run(self, recording: Recording | None) -> RunResult:
        run = self._run
        with run.ending_early(self._deadline):
            if recording:
                run.start(
                    [ReplayRig(recording)], "the search runs on recorded samples, and nothing is stored"
                )
            else:
                run.start_workers()
            self._tune(self._describe(proving=recording is None))
        out_of_time = self._deadline is not None and time.monotonic() >= self._deadline
        reason = "the budget ran out before it had a winner." if out_of_time else "the run ended first."
        for contest in self._open.values():
            if not contest.is_finished:
                contest.finish(Outcome.UNFINISHED, reason)
        results = {result.key: result for result in run.results}
        keys = [results.get(key) or KeyResult(key, Outcome.UNFINISHED, reason) for key in self._keys]
        return run.finish(self._store.root if self._store else None, keys)

    def _describe(self, *, proving: bool) -> list[tuple[SweptKernel, Sequence[KeyPlan]]]:
        """All code is checked before any runs: a mistake shows at once, and no run alters a fingerprint."""
        ledger = Ledger(self._run, self._store) if self._store else None
        kernels = []
        for plan, keys in self._work:
            facts = self._run.describe(plan)
            if ledger:
                ledger.review(plan, facts)
            kernels.append(
                (
                    SweptKernel(plan, facts, grid_digest(plan, facts), ledger, self._options.fresh, proving),
                    keys,
                )
            )
        return kernels

    def _tune(self, kernels: list[tuple[SweptKernel, Sequence[KeyPlan]]]) -> None:
        budgeted = self._deadline is not None

        def first_jobs() -> Iterator[Job]:
            for kernel, keys in kernels:
                in_rounds = budgeted or kernel.plan.search == "guided"
                for key_plan in keys:
                    contest = self._open[key_plan.key] = Contest(self._run, kernel, key_plan)
                    yield functools.partial(self._steps, contest, set() if in_rounds else None, not in_rounds)

        run_jobs(self._run, first_jobs())
        by_kernel: dict[str, list[Contest]] = {}
        for contest in self._open.values():
            by_kernel.setdefault(contest.key.kernel, []).append(contest)
        rounds = [
            Rounds(contests, self._run.seed(name), budgeted=budgeted) for name, contests in by_kernel.items()
        ]
        while self._open:
            run_jobs(
                self._run,
                [functools.partial(self._steps, *dealt) for each in rounds for dealt in each.deal()],
            )

    def _steps(self, contest: Contest, chosen: set[str] | None, is_last: bool, rig: Rig) -> Steps[None]:
        yield from contest.steps(rig, chosen, is_last=is_last)
        if contest.is_finished:
            del self._open[contest.key]
