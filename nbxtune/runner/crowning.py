"""From screened candidates to a proven winner."""

from __future__ import annotations

from nbxtune.core.verdicts import Cause, Exclusion
from nbxtune.rules.slowness import Budget, Pace
from nbxtune.runner.entrants import Entrant
from nbxtune.runner.jobs import Steps
from nbxtune.runner.key_work import KeyWork
from nbxtune.runner.lineup import Lineup
from nbxtune.runner.ties import break_tie

_MOST_PROOFS_AT_ONCE = 32


def crown(work: KeyWork, lineup: Lineup, *, proving: bool) -> Steps[list[Entrant]]:
    """The winner, then the others by their pace. Empty if no candidate is left."""
    # Whoever lost an earlier round's heats stays out, unless those who beat it turn out to be wrong.
    contenders = [entrant for entrant in lineup.running if entrant.final or not entrant.samples_us]
    while True:
        ranking = work.race(contenders, lineup.guests) if contenders else []
        if proving:
            ranking = yield from break_tie(work, ranking)
        ranking = _with_privileges(work, lineup, ranking)
        if revived := _wrongly_ended(work, lineup):
            work.screen(revived, lineup.fastest_us)
        elif ranking and not _all_too_slow(work, lineup):
            if proving and not ranking[0].proof:
                yield from _prove_down(work, ranking)
            if ranking[0].is_running:
                return ranking
        elif not lineup.running:
            return []
        contenders = lineup.running


def slowness_of(work: KeyWork, lineup: Lineup) -> dict[Entrant, Exclusion]:
    """Judged afresh whenever it is asked, since the fastest candidate may yet fail its proof."""
    if (budget := _budget(work, lineup)) is None:
        return {}
    times = {entrant: min(entrant.samples_us) for entrant in lineup.running if entrant.samples_us}
    return {entrant: budget.exclude(time_us) for entrant, time_us in times.items() if time_us > budget.us}


def _budget(work: KeyWork, lineup: Lineup) -> Budget | None:
    return Pace(work.oracle_us, lineup.fastest_us).budget(work.plan.rules)


def _all_too_slow(work: KeyWork, lineup: Lineup) -> bool:
    slow = slowness_of(work, lineup)
    if len(slow) < len(lineup.running):
        return False
    for entrant, exclusion in slow.items():
        entrant.exclusion = exclusion
    return True


def _wrongly_ended(work: KeyWork, lineup: Lineup) -> list[Entrant]:
    """Launches that were ended under a budget which no longer holds get another turn."""
    budget = _budget(work, lineup)
    revived = [
        entrant
        for entrant in lineup.candidates.values()
        if (ended := entrant.exclusion) and ended.reason == Cause.ENDED
        if budget is None or budget.us > (ended.took_us or 0.0)
    ]
    for entrant in revived:
        entrant.exclusion = None
    return revived


def _with_privileges(work: KeyWork, lineup: Lineup, ranking: list[Entrant]) -> list[Entrant]:
    """The stored winner keeps a tie, and a default outside the grid takes a clear win."""
    if not ranking or (leading := ranking[0].final) is None:
        return ranking
    first, incumbent, default = ranking[0], lineup.incumbent, lineup.default
    if incumbent and incumbent.is_running and incumbent.final and not leading.beats(incumbent.final):
        first, leading = incumbent, incumbent.final
    if default and not default.is_candidate and default.is_running and default.final:
        has_real_times = not work.rig.info.is_rehearsal
        if has_real_times and lineup.default_may_win and default.final.beats(leading):
            first = lineup.promote_default()
    return [first, *(entrant for entrant in ranking if entrant is not first)]


def _prove_down(work: KeyWork, ranking: list[Entrant]) -> Steps[None]:
    """A defect is often shared by many configs, so each failure doubles how many are prepared at once."""
    start, size = 0, 1
    while batch := ranking[start : start + size]:
        if unproven := batch[: next((at for at, entrant in enumerate(batch) if entrant.proof), size)]:
            yield from work.prove_first(unproven)
        if any(entrant.proof for entrant in batch):
            return
        start, size = start + size, min(2 * size, _MOST_PROOFS_AT_ONCE)
