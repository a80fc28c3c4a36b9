"""Breaks a captured key's tie on another of its launches.

Such a key stands for launches of many sizes. Configs that memory bandwidth makes equal at the timed size
can be 15% apart at a smaller one.
"""

from __future__ import annotations

from nbxtune.core.verdicts import ExcludedError
from nbxtune.runner.entrants import Entrant
from nbxtune.runner.jobs import Steps
from nbxtune.runner.key_work import KeyWork


def break_tie(work: KeyWork, ranking: list[Entrant]) -> Steps[list[Entrant]]:
    if not (work.plan.captured and work.key_plan.also_proven and ranking and (leading := ranking[0].final)):
        return ranking
    tied = {
        entrant: entrant.final.us for entrant in ranking if entrant.final and not leading.beats(entrant.final)
    }
    if len(tied) < 2:
        return ranking
    elsewhere = work.at(work.key_plan.also_proven[0])
    stand_ins = [Entrant(entrant.trial, is_candidate=False) for entrant in tied]
    # Whatever fails there is left to the proof, which meets it too and reports it.
    try:
        yield from elsewhere.build(stand_ins)
        elsewhere.screen(stand_ins)
        elsewhere.race(stand_ins, stand_ins)
    except ExcludedError:
        return ranking
    for entrant, stand_in in zip(tied, stand_ins, strict=True):
        if stand_in.final_us is None or elsewhere.control.fired:
            return ranking
        tied[entrant] += stand_in.final_us
    return [*sorted(tied, key=tied.__getitem__), *(entrant for entrant in ranking if entrant not in tied)]
