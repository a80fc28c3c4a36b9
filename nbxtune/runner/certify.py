"""`certify`: proves and times this device's stored winners again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbxtune.campaign.load import load_campaigns, load_key
from nbxtune.core.errors import StoreError
from nbxtune.core.events import KeyFinished, KeyResult, Listener, Outcome, RunResult
from nbxtune.core.keys import Key
from nbxtune.core.plan import Campaign
from nbxtune.core.trials import DeviceInfo, KernelFacts
from nbxtune.rules.regression import DEFAULT_MAX_SLOWDOWN
from nbxtune.runner.crew import Crew
from nbxtune.runner.jobs import Job
from nbxtune.runner.lanes import run_jobs
from nbxtune.runner.ledger import Ledger
from nbxtune.runner.retrial import Retrial
from nbxtune.runner.run import Run, RunOptions
from nbxtune.runner.selection import chosen_keys, matching_keys
from nbxtune.runner.sites import Site
from nbxtune.store import settings
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store


@dataclass(frozen=True)
class CertifyOptions(RunOptions):
    max_slowdown: float = DEFAULT_MAX_SLOWDOWN


def certify(files: Sequence[Path], options: CertifyOptions, site: Site, listener: Listener) -> RunResult:
    store = Store(options.store or settings.directory())
    listing = store.list()
    # One entry stands for all that name the same campaign, since resolving a path is slow.
    stored_files = map(store.campaign_file, {entry.campaign: entry for entry in listing.entries}.values())
    sources = files or sorted(set(filter(Path.is_file, stored_files)))
    site.prepare(sources, [store.root, options.runs_folder])
    campaigns = load_campaigns(files, rehearsal=site.is_rehearsal)
    named = {plan.name: campaign.file for campaign in campaigns for plan, _ in campaign.kernels}
    entries = [entry for entry in listing.entries if not files or entry.key.kernel in named]
    in_shard: dict[str, bool] = {}
    if options.shard:
        # Which campaigns the store names depends on what it holds, so those are split one by one.
        groups = [campaigns] if files else [load_campaigns([f], rehearsal=site.is_rehearsal) for f in sources]
        in_shard = {key: is_in for group in groups for key, is_in in _split(group, options).items()}
    may_be_empty = bool(in_shard) and not any(in_shard.values())
    if not entries and not may_be_empty:
        raise StoreError(
            " ".join([*listing.unreadable, _nothing_in(store, "for these campaigns" if files else "")])
        )
    run = Run("certify", options, site, listener)
    chosen: dict[Crew, list[Entry]] = {}
    with run.ending_early():
        run.start_workers(len(entries))
        due = {crew: _due(entries, crew.device) for crew in run.crews}
        if not any(due.values()) and not may_be_empty:
            raise StoreError(
                _nothing_in(store, f"for {' or '.join(dict.fromkeys(c.device.name for c in due))}")
            )
        wanted = _wanted([entry.key for each in due.values() for entry in each], options, in_shard)
        chosen = {crew: [entry for entry in each if entry.key in wanted] for crew, each in due.items()}
        run.total_keys = sum(map(len, chosen.values()))
        for message in listing.unreadable:
            run.say(None, message)
        run_jobs(run, {c: _jobs(c, store, each, named, options.max_slowdown) for c, each in chosen.items()})
    keys = [crew.result_of(e.key, "the run ended first.") for crew, each in chosen.items() for e in each]
    return run.finish(store.root, keys, unreadable=len(listing.unreadable))


def _split(campaigns: Sequence[Campaign], options: CertifyOptions) -> dict[str, bool]:
    """Whether `sweep` gives this shard each listed key, by its identity."""
    assert options.shard is not None
    key_plans = [key_plan for campaign in campaigns for _, keys in campaign.kernels for key_plan in keys]
    matching = matching_keys([key_plan.key for key_plan in key_plans], options.only)
    share = options.shard.share(key_plan for key_plan in key_plans if key_plan.key in matching)
    return {key.identity: key in share for key in matching}


def _wanted(keys: list[Key], options: CertifyOptions, in_shard: dict[str, bool]) -> set[Key]:
    if (shard := options.shard) is None:
        return chosen_keys(keys, options.only)
    # A shard's own store may lack all that a filter matches in the campaigns.
    chosen = (matching_keys if in_shard else chosen_keys)(keys, options.only)
    return {key for key in chosen if in_shard.get(key.identity, shard.adopts(key))}


def _nothing_in(store: Store, qualifier: str) -> str:
    holds = f"The store {store.root} holds no entry {qualifier}".rstrip()
    return f"Nothing to certify. {holds}. Run `nbxtune sweep CAMPAIGN` first, or name another --store."


def _due(entries: list[Entry], device: DeviceInfo) -> list[Entry]:
    """This Triton's entries, and the newest other Triton's for sizes that have none."""
    due: dict[str, list[Entry]] = {}
    here = [entry for entry in entries if entry.device == device.name]
    here.sort(
        key=lambda e: (e.triton == device.triton, e.is_served, not e.is_replaced, _release(e)), reverse=True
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
    return sorted((entry for taken in due.values() for entry in taken), key=lambda entry: entry.key.order)


def _release(entry: Entry) -> list[int]:
    return [int(part) for part in entry.triton.split(".") if part.isdecimal()]


def _jobs(
    crew: Crew, store: Store, entries: list[Entry], named: dict[str, Path], max_slowdown: float
) -> list[Job]:
    ledger = Ledger(crew, store)
    facts: dict[tuple[str, Path], KernelFacts] = {}
    jobs: list[Job] = []
    for entry in entries:
        file = named.get(entry.key.kernel) or store.campaign_file(entry)
        if entry.status == "revoked":
            _fail(crew, entry.key, f"its entry is revoked ({entry.reason}). Sweep it again.")
        elif not file.is_file():
            _fail(crew, entry.key, f"its campaign, {file}, is gone. Name it: nbxtune certify CAMPAIGN.")
        elif planned := load_key(
            file, entry.key.kernel, entry.key, entry.proof.shapes[0], rehearsal=crew.device.is_rehearsal
        ):
            plan, key_plan = replace(planned[0], store=store.root), planned[1]
            if (plan.name, file) not in facts:
                if (described := crew.describe(plan)) is None:
                    return []
                facts[plan.name, file] = described
                ledger.review(plan, described)
            jobs.append(
                Retrial(crew, ledger, plan, key_plan, facts[plan.name, file], entry, max_slowdown).job
            )
        else:
            reason = "its campaign no longer describes it"
            if entry.is_served and entry.triton == crew.device.triton:
                ledger.retire([entry], reason)
            _fail(crew, entry.key, f"{reason}.")
    return jobs


def _fail(crew: Crew, key: Key, reason: str) -> None:
    crew.report(KeyFinished(KeyResult(key, Outcome.FAILED, reason)))
