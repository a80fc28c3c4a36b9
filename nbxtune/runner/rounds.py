"""Deals a kernel's candidates out in rounds, where a sweep is not to try them all at once."""

from __future__ import annotations

import random
from collections.abc import Sequence

from nbxtune.core.estimate import Estimate
from nbxtune.runner.contest import Contest
from nbxtune.search.guided import GuidedSearch, KeyState
from nbxtune.store.entry import mark

# Under a budget, every key first gets a winner from this many candidates, and each round then triples it.
_FIRST_SLICE = 2
_GROWTH = 3
# A guided search that has found no right config goes on blindly, this many at a time.
_SLICE_FOR_A_WINNER = 64


class Rounds:
    def __init__(self, contests: Sequence[Contest], seed: int, *, budgeted: bool) -> None:
        """The contests are one kernel's, and prepared."""
        self.contests = list(contests)
        self._slice = _FIRST_SLICE if budgeted else None
        self._guide = None
        self._wanted: set[str] | None = None
        if contests[0].kernel.plan.search == "guided":
            self._guide = GuidedSearch(self._states(), self._seeds(), random.Random(seed))
            self._wanted = set()

    def deal(self) -> list[tuple[Contest, set[str], bool]]:
        """Each open contest with its next candidates, and whether those are its last."""
        self.contests = [contest for contest in self.contests if not contest.is_finished]
        if (
            self._guide
            and self.contests
            and not self._guide.is_spent
            and not any(map(self._due, self.contests))
        ):
            self._wanted = self._guide.choose(self._states())
        dealt = []
        for contest in self.contests:
            due = self._due(contest)
            chosen = due[: self._slice]
            dealt.append((contest, set(chosen), chosen == due and (not self._guide or self._guide.is_spent)))
        self._slice = self._slice and self._slice * _GROWTH
        return dealt

    def _due(self, contest: Contest) -> list[str]:
        """By their hashes: as good as shuffled, and alike for all keys, which so share binaries."""
        if self._guide and self._guide.is_spent and not contest.has_winner and not self._wanted_of(contest):
            return sorted(contest.untried)[:_SLICE_FOR_A_WINNER]
        return self._wanted_of(contest)

    def _wanted_of(self, contest: Contest) -> list[str]:
        return sorted(name for name in contest.untried if self._wanted is None or name in self._wanted)

    def _states(self) -> list[KeyState]:
        return [
            KeyState(
                {**contest.work.key_plan.timed.shape, "dtype": contest.key.dtype},
                contest.untried,
                [
                    (entrant.config, Estimate.of(entrant.samples_us).us if entrant.is_running else None)
                    for entrant in contest.lineup.candidates.values()
                    if entrant.samples_us or entrant.exclusion
                ],
            )
            for contest in self.contests
        ]

    def _seeds(self) -> list[str]:
        """The defaults, then the stored winners of this kernel's keys."""
        first = self.contests[0]
        defaults = [c.lineup.default for c in self.contests]
        configs = [default.config for default in defaults if default and default.is_candidate]
        if ledger := first.kernel.ledger:
            device = first.work.crew.device
            stored = ledger.store.of_kernel(device.name, device.triton, first.key.kernel).entries
            configs += [entry.config for entry in stored if entry.status != "revoked"]
        return [mark(config) for config in configs]
