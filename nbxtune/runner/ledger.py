"""A crew's dealings with the store: what is current, what has gone stale, and what a winner replaces."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from nbxtune.campaign.load import load_campaigns
from nbxtune.core.errors import CampaignError, StoreError
from nbxtune.core.estimate import Estimate
from nbxtune.core.keys import digest
from nbxtune.core.plan import KernelPlan
from nbxtune.core.text import count
from nbxtune.core.trials import KernelFacts
from nbxtune.core.verdicts import Tag
from nbxtune.rules import regression
from nbxtune.runner.crew import Crew
from nbxtune.runner.entries import limits_of, why_unfit
from nbxtune.store.entry import Entry, join_marks
from nbxtune.store.store import Store


def fingerprint_of(plan: KernelPlan, facts: KernelFacts, dtype: str) -> dict[str, str]:
    tolerance = plan.tolerance.get(dtype, plan.tolerance.get("*", plan.tolerance))
    return {**facts.fingerprint, "tolerance": digest([tolerance, plan.deterministic])}


def what_changed(entry: Entry, fingerprint: dict[str, str]) -> str | None:
    part = next((part for part, now in fingerprint.items() if entry.fingerprint.get(part) != now), None)
    return part and f"its {part} changed"


def estimate_of(entry: Entry) -> Estimate:
    return Estimate(entry.time_us, entry.timing.uncertainty_us)


class Ledger:
    def __init__(self, crew: Crew, store: Store) -> None:
        self._crew, self.store = crew, store

    def review(self, plan: KernelPlan, facts: KernelFacts) -> None:
        """Holds each entry of this kernel to today's code and `where`, whether it is swept today or not."""
        device = self._crew.device
        listing = self.store.of_kernel(device.name, device.triton, plan.name)
        reasons: dict[str, list[Entry]] = {}
        for entry in listing.entries:
            if reason := what_changed(entry, fingerprint_of(plan, facts, entry.key.dtype)):
                self._require_same_campaign(plan, entry)
                if entry.is_served:
                    reasons.setdefault(reason, []).append(entry)
                continue
            amended = self._brought_up_to_date(entry, plan, facts)
            limit = amended.broken_limit({})
            reason = f"`{limit}` rules out its timed size" if limit else why_unfit(entry, plan, facts)
            if reason and entry.is_served:
                reasons.setdefault(reason, []).append(entry)
            elif amended != entry:
                self.amend(entry, amended)
        for reason, entries in reasons.items():
            self.retire(entries, reason)

    def retire(self, entries: list[Entry], reason: str) -> None:
        for entry in entries:
            self.amend(entry, replace(entry, status="stale", reason=reason))
        number = count(len(entries), "entry is", "entries are")
        self._crew.say(Tag.STALE, f"{entries[0].key.kernel}: {reason}, so {number} stale and not served.")

    def amend(self, entry: Entry, amended: Entry) -> None:
        with self._writing():
            self.store.amend(entry, amended)

    def revoke(self, entry: Entry, reason: str) -> None:
        self.amend(entry, replace(entry, status="revoked", reason=reason))
        self._crew.say(Tag.REVOKED, f"{entry.key}: {reason}.")

    def record(self, winner: Entry, raced_against: Entry | None) -> Entry:
        """Returns the entry that stands afterwards."""
        standing = winner

        def decide(stored: Entry | None) -> Entry:
            nonlocal standing
            standing = self._better(stored, winner, is_unseen=stored != raced_against) if stored else winner
            return standing

        with self._writing():
            self.store.update(winner.device, winner.triton, winner.key, decide)
        return standing

    def _brought_up_to_date(self, entry: Entry, plan: KernelPlan, facts: KernelFacts) -> Entry:
        """With what may change and leave its proof standing: narrower limits, a new name, a new place."""
        proof, covers = entry.proof, entry.proof.covers
        where = tuple(dict.fromkeys([*limits_of(plan, entry.config, proof, entry.key.dtype), *entry.where]))
        forms = tuple(replace(form, kernel=facts.function or form.kernel) for form in covers.forms)
        has_moved = not self.store.campaign_file(entry).is_file()
        return replace(
            entry,
            where=where,
            proof=replace(proof, covers=replace(covers, forms=forms)),
            campaign=self.store.relative(plan.campaign_file) if has_moved else entry.campaign,
        )

    def _better(self, stored: Entry, winner: Entry, *, is_unseen: bool) -> Entry:
        if not stored.is_served or _terms(stored) != _terms(winner):
            return winner
        now, then = estimate_of(winner), estimate_of(stored)
        if stored.config == winner.config:
            moved = regression.differ(now, then) and not self._crew.device.is_rehearsal
            return winner if moved or stored.search != winner.search else stored
        if is_unseen and not now.beats(then):
            # Another sweep stored this while ours ran.
            tried = join_marks(stored.search.marks | winner.search.marks)
            return replace(stored, search=replace(winner.search, tried=tried))
        return winner

    def _require_same_campaign(self, plan: KernelPlan, entry: Entry) -> None:
        other = self.store.campaign_file(entry)
        if other == plan.campaign_file.resolve() or not other.is_file():
            return
        try:
            (campaign,) = load_campaigns([other], rehearsal=self._crew.device.is_rehearsal)
        except CampaignError:
            return
        if any(theirs.name == plan.name for theirs, _ in campaign.kernels):
            plan.source.fail(
                f"the store holds {plan.name} from another campaign of the same name, {other}, whose code "
                "differs. Give this one another `name:`, or use another --store."
            )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, StoreError) as error:
            cause = getattr(error, "strerror", None) or error
            self._crew.fault(
                f"Cannot write to the store {self.store.root}: {cause}. Its entries are intact: "
                "mend that and run the same command again.",
                go_on=False,
            )


def _terms(entry: Entry) -> tuple[object, ...]:
    """Two entries' times and proofs can be compared only if these are equal."""
    return entry.fingerprint, entry.timing.mode, entry.where, entry.proof.shapes, entry.proof.covers.readers
