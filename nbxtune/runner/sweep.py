"""`sweep`: tunes every key that has no current entry."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from nbxtune.campaign.load import load_campaigns
from nbxtune.core.events import KeyResult, Listener, Outcome, RunResult
from nbxtune.core.keys import Config, Key
from nbxtune.core.plan import KernelPlan, KeyPlan, Search
from nbxtune.core.trials import INTERPRETER
from nbxtune.devices.replay import Recording, read_recording
from nbxtune.runner import replaying
from nbxtune.runner.contest import Contest, SweptKernel
from nbxtune.runner.crew import Crew
from nbxtune.runner.jobs import Job, Steps
from nbxtune.runner.lanes import run_jobs
from nbxtune.runner.ledger import Ledger
from nbxtune.runner.lineup import grid_digest
from nbxtune.runner.rounds import Rounds
from nbxtune.runner.run import Run, RunOptions
from nbxtune.runner.selection import chosen_keys
from nbxtune.runner.sites import Site
from nbxtune.runner.stations import Station
from nbxtune.store import settings
from nbxtune.store.store import Store
from nbxtune.workers.replay_rig import ReplayRig

# Ending the workers and reporting have to fit in the budget too.
_CLOSING_S = 0.7

Work = list[tuple[KernelPlan, Sequence[KeyPlan]]]
_Kernels = list[tuple[SweptKernel, Sequence[KeyPlan]]]


@dataclass(frozen=True)
class SweepOptions(RunOptions):
    fresh: bool = False
    budget_s: float | None = None
    search: Search | None = None
    config: Config | None = None
    replay: Path | None = None


def sweep(files: Sequence[Path], options: SweepOptions, site: Site | None, listener: Listener) -> RunResult:
    """There is a site unless this is a replay."""
    recording = read_recording(options.replay) if options.replay else None
    root = options.store or settings.directory()
    if site:
        site.prepare(files, [root, options.runs_folder])
    rehearsal = recording.device == INTERPRETER if recording else bool(site and site.is_rehearsal)
    work: Work = [kernel for c in load_campaigns(files, rehearsal=rehearsal) for kernel in c.kernels]
    if recording and options.replay and not files:
        work = replaying.plans_of(recording, options.replay)
    work = _narrowed(work, options)
    store = None if recording or options.config else Store(root)
    if store:
        store.require_writable()
        work = [(replace(plan, store=store.root), keys) for plan, keys in work]
    return _Sweep(Run("sweep", options, site, listener), options, store, work).run(recording)


def _narrowed(work: Work, options: SweepOptions) -> Work:
    chosen = chosen_keys([key_plan.key for _, keys in work for key_plan in keys], options.only)
    if options.shard:
        chosen = options.shard.share(each for _, keys in work for each in keys if each.key in chosen)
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
        self._open: dict[tuple[Crew, Key], Contest] = {}
        self._deadline = None if options.budget_s is None else options.began + options.budget_s - _CLOSING_S

    def run(self, recording: Recording | None) -> RunResult:
        run = self._run
        with run.ending_early(self._deadline):
            if recording:
                remark = "the search runs on recorded samples, and nothing is stored"
                run.start([Station(ReplayRig(recording))], remark)
            else:
                run.start_workers(len(self._keys))
            run.total_keys = len(self._keys) * len(run.crews)
            self._tune({crew: self._describe(crew, proving=recording is None) for crew in run.crews})
        out_of_time = self._deadline is not None and time.monotonic() >= self._deadline
        reason = "the budget ran out before it had a winner." if out_of_time else "the run ended first."
        for contest in self._open.values():
            if not contest.is_finished:
                contest.finish(Outcome.UNFINISHED, reason)
        results = [crew.result_of(key, reason) for crew in run.crews for key in self._keys]
        keys = results or [KeyResult(key, Outcome.UNFINISHED, reason) for key in self._keys]
        return run.finish(self._store.root if self._store else None, keys)

    def _describe(self, crew: Crew, *, proving: bool) -> _Kernels:
        """All code is checked before any runs: a mistake shows at once, and no run alters a fingerprint."""
        ledger = Ledger(crew, self._store) if self._store else None
        kernels: _Kernels = []
        for plan, keys in self._work:
            if (facts := crew.describe(plan)) is None:
                return []
            if ledger:
                ledger.review(plan, facts)
            grid = grid_digest(plan, facts)
            kernels.append((SweptKernel(plan, facts, grid, ledger, self._options.fresh, proving), keys))
        return kernels

    def _tune(self, kernels: dict[Crew, _Kernels]) -> None:
        run = self._run
        run_jobs(run, {crew: self._first_jobs(crew, its_kernels) for crew, its_kernels in kernels.items()})
        by_kernel: dict[tuple[Crew, str], list[Contest]] = {}
        for (crew, key), contest in self._open.items():
            by_kernel.setdefault((crew, key.kernel), []).append(contest)
        rounds = [
            (crew, Rounds(contests, run.seed(name), budgeted=self._deadline is not None))
            for (crew, name), contests in by_kernel.items()
            if not crew.is_gone
        ]
        while crews := {crew for crew, _ in self._open if not crew.is_gone}:
            jobs: dict[Crew, list[Job]] = {crew: [] for crew in crews}
            for crew, dealer in rounds:
                if crew in crews:
                    jobs[crew] += [self._job(*dealt) for dealt in dealer.deal()]
            run_jobs(run, jobs)

    def _first_jobs(self, crew: Crew, kernels: _Kernels) -> Iterator[Job]:
        lines = [[(kernel, key_plan) for key_plan in keys] for kernel, keys in kernels]
        # Several cards finish a kernel faster than the next one compiles, so all compile from the start.
        takes_turns = sum(station.shelf is not None for station in crew.roster.serving) > 1
        for kernel, key_plan in filter(None, chain(*(zip_longest(*lines) if takes_turns else lines))):
            in_rounds = self._deadline is not None or kernel.plan.search == "guided"
            contest = self._open[crew, key_plan.key] = Contest(crew, kernel, key_plan)
            yield self._job(contest, set() if in_rounds else None, not in_rounds)

    def _job(self, contest: Contest, chosen: set[str] | None, is_last: bool) -> Job:
        return Job(functools.partial(self._steps, contest, chosen, is_last), contest.work.case, contest.home)

    def _steps(
        self, contest: Contest, chosen: set[str] | None, is_last: bool, station: Station
    ) -> Steps[None]:
        yield from contest.steps(station, chosen, is_last=is_last)
        if contest.is_finished:
            del self._open[contest.work.crew, contest.key]
