"""What goes into an entry or a result, worked out from a key's entrants."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Sequence

from nbxtune.campaign.candidates import meets_where
from nbxtune.core.events import CandidateResult
from nbxtune.core.expressions import Expression, ExpressionError
from nbxtune.core.keys import Config
from nbxtune.core.plan import KernelPlan, KeyPlan
from nbxtune.core.text import count
from nbxtune.core.trials import KernelFacts
from nbxtune.core.verdicts import Cause, Verdict
from nbxtune.runner.entrants import Entrant
from nbxtune.runner.key_work import KeyWork
from nbxtune.runner.lineup import Lineup
from nbxtune.store.entry import Entry, Measurement, Proof


def measurement(work: KeyWork, lineup: Lineup, winner: Entrant, runner_up: Entrant | None) -> Measurement:
    assert winner.final is not None
    control_us = work.control.typical_us
    return Measurement(
        mode=work.plan.timing,
        uncertainty_us=round(winner.final.error_us, 3),
        samples=winner.final.samples,
        default_us=lineup.default.final_us if lineup.default else None,
        baseline_us=lineup.baseline.final_us if lineup.baseline else None,
        runner_up=runner_up.config if runner_up else None,
        runner_up_us=runner_up.final_us if runner_up else None,
        control_us=control_us and round(control_us, 3),
        clocks_mhz=work.clocks_mhz,
    )


def limits_of(plan: KernelPlan, config: Config, proof: Proof, dtype: str) -> tuple[str, ...]:
    """A condition on configs that one of the proven sizes breaks only prunes, and limits nothing."""
    limits = [condition.expression for condition in plan.shape_conditions]
    for condition in plan.open_conditions:
        limit = condition.expression.substitute({n: Expression.parse(repr(v)) for n, v in config.items()})
        with contextlib.suppress(ExpressionError):
            if all(limit.evaluate({**shape, "dtype": dtype}) for shape in proof.shapes):
                limits.append(limit)
    return tuple(dict.fromkeys(limit.text for limit in limits))


def why_unfit(entry: Entry, plan: KernelPlan, facts: KernelFacts) -> str | None:
    """Why its config may not win under today's campaign, however well it does."""
    if facts.tunable_names and (gone := entry.config.keys() - facts.tunable_names):
        return f"its winner sets {min(gone)}, which the kernel no longer has"
    is_kept = meets_where(plan, entry.proof.shapes[0], entry.config, entry.key.dtype)
    return None if is_kept else "`where` rules out its winner"


def proves(entry: Entry, plan: KernelPlan, key_plan: KeyPlan) -> bool:
    """Whether its proof has all that the campaign now asks of one."""
    proof = entry.proof
    shapes = (*proof.shapes, *proof.skipped_for_memory)
    return (
        entry.where == limits_of(plan, entry.config, proof, entry.key.dtype)
        and all(problem.shape in shapes for problem in (key_plan.timed, *key_plan.also_proven))
        and (plan.key_readers.items() <= proof.covers.readers.items() or proof.covers.needs_config)
    )


def why_none_won(plan: KernelPlan, candidates: Sequence[CandidateResult]) -> str:
    verdicts = Counter(candidate.verdict for candidate in candidates)
    everyone = f"all {count(len(candidates), 'config')} were" if len(candidates) > 1 else "its one config was"
    if verdicts.keys() == {Verdict.REFUSED}:
        return f"{everyone} refused."
    tally = ", ".join(f"{number} {verdict}" for verdict, number in verdicts.items())
    screened = [c.exclusion for c in candidates if c.exclusion and c.verdict == Verdict.SCREEN]
    sentences = [
        f"{everyone} screened out." if len(screened) == len(candidates) else f"no config is left ({tally})."
    ]
    if screened:
        closest = min(
            screened, key=lambda e: e.deviation if e.deviation and e.deviation < math.inf else math.inf
        )
        hint = closest.hint
        if not hint and closest.reason == Cause.DEVIATION and plan.judged_by != "application":
            hint = (
                "Check that the reference computes the same thing; if this is only rounding, set `tolerance`."
            )
        if not hint and len(screened) > 1 and not plan.captured:
            hint = "If `call` keeps a workspace, one config can spoil it for the rest: try one with --config."
        sentences += [f"The closest: {closest}.", hint]
    return " ".join(filter(None, sentences))
