"""`certify`: proves and times this device's stored winners again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbxtune.campaign.load import load_campaigns, load_key
from nbxtune.core.errors import StoreError
from nbxtune.core.events import KeyFinished, KeyResult, Listener, Outcome, RunResult
from nbxtune.core.keys import Key
from nbxtune.core.trials import KernelFacts
from nbxtune.rules.regression import DEFAULT_MAX_SLOWDOWN
from nbxtune.runner.lanes import Job, run_jobs
from nbxtune.runner.ledger import Ledger
from nbxtune.runner.retrial import Retrial
from nbxtune.runner.run import Run, RunOptions
from nbxtune.runner.selection import chosen_keys
from nbxtune.store import settings
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store
from nbxtune.workers.nursery import Nursery


@dataclass(frozen=True)
class CertifyOptions(RunOptions):
    max_slowdown: float = DEFAULT_MAX_SLOWDOWN


def certify(
    files: Sequence[Path], options: CertifyOptions, nursery: Nursery, listener: Listener
) -> RunResult:
    rehearsal = nursery.choice.kind != "card"
    store = Store(options.store or settings.directory())
    named = {plan.name: c.file for c in load_campaigns(files, rehearsal=rehearsal) for plan, _ in c.kernels}
    listing = store.list()
    entries = [entry for entry in listing.entries if not files or entry.key.kernel in named]
    if not entries:
        raise StoreError(
            " ".join([*listing.unreadable, _nothing_in(store, "for these campaigns" if files else "")])
        )
    run = Run("certify", options, nursery, listener)
    run.total_keys = len(entries)
    chosen: list[Entry] = []
    with run.ending_early():
        run.start_workers()
        chosen = _due(entries, run)
        if not chosen:
            raise StoreError(_nothing_in(store, f"for {run.device.name}"))
        run.total_keys = len(chosen)
        for message in listing.unreadable:
            run.say(None, message)
        run_jobs(run, _jobs(run, Ledger(run, store), chosen, named, options.max_slowdown))
    results = {result.key: result for result in run.results}
    keys = [
        results.get(e.key) or KeyResult(e.key, Outcome.UNFINISHED, "the run ended first.") for e in chosen
    ]
    return run.finish(store.root, keys, unreadable=len(listing.unreadable))


def _nothing_in(store: Store, qualifier: str) -> str:
    holds = f"The store {store.root} holds no entry {qualifier}".rstrip()
    return f"Nothing to certify. {holds}. Run `nbxtune sweep CAMPAIGN` first, or name another --store."


def _due(entries: list[Entry], run: Run) -> list[Entry]:
    """This Triton's entries, and the newest other Triton's for sizes that have none."""
    device = run.device
    due: dict[str, list[Entry]] = {}
    here = [entry for entry in entries if entry.device == device.name]
    here.sort(
        key=lambda entry: (entry.triton == device.triton, entry.is_served, _release(entry)), reverse=True
    )
    for entry in here:
        is_ours = entry.triton == device.triton
        taken = due.setdefault(entry.key.kernel, [])
        # One that another key has replaced must not come back to oust it in turn.
        if (is_ours and entry.is_served) or (
            (is_ours or entry.status != "revoked")
            and not any(entry.key.overlaps(other.key) for other in taken)
        ):
            taken.append(entry)
    flat = sorted((entry for taken in due.values() for entry in taken), key=lambda entry: entry.key.order)
    wanted = chosen_keys([entry.key for entry in flat], run.options.only) if flat else set()
    return [entry for entry in flat if entry.key in wanted]


def _release(entry: Entry) -> list[int]:
    return [int(part) for part in entry.triton.split(".") if part.isdecimal()]


def _jobs(
    run: Run, ledger: Ledger, entries: list[Entry], named: dict[str, Path], max_slowdown: float
) -> list[Job]:
    facts: dict[tuple[str, Path], KernelFacts] = {}
    jobs: list[Job] = []
    for entry in entries:
        file = named.get(entry.key.kernel) or ledger.store.campaign_file(entry)
        if entry.status == "revoked":
            _fail(run, entry.key, f"its entry is revoked ({entry.reason}). Sweep it again.")
        elif not file.is_file():
            _fail(run, entry.key, f"its campaign, {file}, is gone. Name it: nbxtune certify CAMPAIGN.")
        elif planned := load_key(
            file, entry.key.kernel, entry.key, entry.proof.shapes[0], rehearsal=run.device.is_rehearsal
        ):
            plan, key_plan = replace(planned[0], store=ledger.store.root), planned[1]
            if (plan.name, file) not in facts:
                facts[plan.name, file] = run.describe(plan)
                ledger.review(plan, facts[plan.name, file])
            jobs.append(
                Retrial(run, ledger, plan, key_plan, facts[plan.name, file], entry, max_slowdown).steps
            )
        else:
            reason = "its campaign no longer describes it"
            if entry.is_served and entry.triton == run.device.triton:
                ledger.retire([entry], reason)
            _fail(run, entry.key, f"{reason}.")
    return jobs


def _fail(run: Run, key: Key, reason: str) -> None:
    run.emit(KeyFinished(KeyResult(key, Outcome.FAILED, reason)))
