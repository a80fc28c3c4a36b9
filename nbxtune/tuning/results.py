"""Reads a finished task: its winner, its candidates' verdicts, or why nothing won."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from nbxtune.model.estimate import Estimate
from nbxtune.model.events import CandidateResult, KeyResult, Outcome
from nbxtune.model.keys import Config, describe
from nbxtune.model.text import count
from nbxtune.model.trials import Built, PlainCall
from nbxtune.model.units import format_time_us
from nbxtune.model.verdicts import Cause, Verdict
from nbxtune.search.strategy import Result, SearchSpace
from nbxtune.store.entry import Measurement, SearchRecord, join_marks
from nbxtune.tuning.swept_kernel import SweptKernel
from nbxtune.worker.task import Task

# Other inputs and other right configs deviate somewhat more than the default did in the screen.
_MARGIN = 2
_NOT_ROUNDING = 0.25
# How `likely_cause` begins a hint for which the launch gave evidence.
_WITH_EVIDENCE = "Likely cause:"


def of_winner(task: Task, *, partial: bool) -> KeyResult | None:
    if (winner := task.candidates.winner) is None:
        return None
    timing = measurement(task)
    return KeyResult(
        task.key_spec.key,
        Outcome.TRIED if winner.proof else Outcome.REPLAYED,
        config=winner.config,
        time_us=winner.final_us,
        uncertainty_us=timing.uncertainty_us,
        default_us=timing.default_us,
        baseline_us=timing.baseline_us,
        deviation=winner.proof.deviation if winner.proof else None,
        partial=partial,
        caveats=winner.proof.caveats if winner.proof else {},
    )


def measurement(task: Task) -> Measurement:
    candidates, control_us = task.candidates, task.readings.control.typical_us
    winner, runner_up = candidates.winner, candidates.runner_up
    default, baseline = map(candidates.by_id.get, (candidates.default, PlainCall.BASELINE.name))
    assert winner is not None
    assert winner.final is not None
    return Measurement(
        mode=task.spec.timing,
        uncertainty_us=round(winner.final.error_us, 3),
        samples=winner.final.samples,
        default_us=default.final_us if default else None,
        baseline_us=baseline.final_us if baseline else None,
        runner_up=runner_up.config if runner_up else None,
        runner_up_us=runner_up.final_us if runner_up else None,
        control_us=control_us and round(control_us, 3),
        clocks_mhz=task.readings.clocks_mhz,
        overhead_us=round(task.readings.overhead_us, 3),
        default=default.config
        if task.spec.auto_grid and default and isinstance(default.trial, dict)
        else None,
        split=candidates.split or (),
        other_bits_us=round(free[1], 3) if (free := candidates.fastest_with_other_bits) else None,
    )


def cost_of_bits(task: Task) -> str:
    """Says how the winner compares with the one that `same_bits` or `invariant` has ruled out."""
    winner, free = task.candidates.winner, task.candidates.fastest_with_other_bits
    if not (task.spec.keeps_bits and winner and winner.final):
        return ""
    kept_us = winner.final.us
    if not free or free[1] >= kept_us:
        return "keeping the bits costs nothing, since no config that changes them is faster"
    return (
        f"keeping the bits leaves {free[1] / kept_us:.2f}x the speed: {format_time_us(kept_us)}, "
        f"where {free[0]} changes them and takes {format_time_us(free[1])}"
    )


def search_record(task: Task, kernel: SweptKernel, space: SearchSpace, *, partial: bool) -> SearchRecord:
    """Records which configs were tried. One that lacked memory is left out, to be tried next time."""
    mode = kernel.mode(space)
    tried = {
        name: c for name, c in task.candidates.by_id.items() if c.may_win and (c.samples_us or c.exclusion)
    }
    put_off = {
        name
        for name, c in tried.items()
        if (out := c.exclusion) and (out.is_for_lack_of_room or out.reason == Cause.CRASHED_ELSEWHERE)
    }
    grid = "" if put_off and mode == "exhaustive" else kernel.grid
    return SearchRecord(mode, partial, grid, join_marks({*space.left_out, *tried} - put_off))


def for_search(task: Task, built: Mapping[str, Built]) -> Iterator[Result]:
    for name, each in task.candidates.by_id.items():
        if each.may_win and (each.samples_us or each.exclusion):
            yield Result(
                name,
                each.config,
                None if each.exclusion else Estimate.of(each.samples_us).us,
                binary="".join(each.binaries),
                compile_s=sum(built[binary].seconds for binary in each.binaries if binary in built),
                is_too_large=bool(each.exclusion and each.exclusion.reason == Cause.OUT_OF_SHARED_MEMORY),
            )


def verdicts(task: Task, grid: Mapping[str, Config], won: KeyResult | None) -> tuple[CandidateResult, ...]:
    """Returns a verdict for each config of the grid, and for any other that may have won."""
    too_slow, found = task.too_slow, {}
    for name, each in task.candidates.by_id.items():
        if each.may_win:
            config, exclusion = each.config, each.exclusion
            verdict = Verdict.BEATEN if each.samples_us and won else Verdict.UNTRIED
            if won and each.final and config == won.config:
                verdict = Verdict.WON
            else:
                exclusion = exclusion or too_slow.get(name)
            verdict = exclusion.verdict if exclusion else verdict
            used = task.readings.resources.get(name)
            found[name] = CandidateResult(
                config, verdict, exclusion, each.deviation, each.samples_us, resources=used
            )
    return tuple(
        found.get(name) or CandidateResult(grid[name], Verdict.UNTRIED) for name in {**grid, **found}
    )


def advice_on_default(task: Task) -> str:
    """Says what tolerance would do, if the default config itself is over the present one."""
    default = task.candidates.by_id.get(task.candidates.default)
    out = default and default.exclusion
    if not out or out.reason != Cause.DEVIATION or not out.deviation or task.spec.judged_by == "application":
        return ""
    advice = f"The default config is itself over the tolerance, at {out.deviation:.2g}."
    if out.hint or out.deviation >= _NOT_ROUNDING:
        return f"{advice} {out.hint or 'Check that the reference computes the same thing.'}"
    return f"{advice} If that is only rounding, `tolerance: {_MARGIN * out.deviation:.1e}` would do."


def advice_on_losses(task: Task) -> str:
    """Says why some configs are likely to be wrong, and how to bring them back, if that is known."""
    spec, candidates = task.spec, task.candidates
    configs = (each for each in candidates.by_id.values() if not isinstance(each.trial, PlainCall))
    out = [(each.config, each.exclusion) for each in configs if each.exclusion]
    # With no winner, the key's own line has the hint. A wrong guess is not the user's to mend.
    for config, exclusion in out if candidates.winner and not spec.auto_grid else ():
        if exclusion.hint.startswith(_WITH_EVIDENCE):
            return f"{spec.name}: some configs are out, such as {describe(config)}. {exclusion.hint}"
    is_unwritten = any(exclusion.reason == Cause.UNWRITTEN for _, exclusion in out)
    if not (spec.captured and spec.judged_by == "application" and is_unwritten):
        return ""
    return (
        f"{spec.name}: some configs write fewer elements than the program's own, and are out. "
        "If the host only combines those elements, as with partial sums, give the kernel a `check` that "
        "does the same."
    )


def why_none_won(task: Task, candidates: Sequence[CandidateResult]) -> str:
    """Explains why a key has no winner. Raises CampaignError if the reference is plainly to blame."""
    spec, key = task.spec, task.key_spec.key
    screened = [c.exclusion for c in candidates if c.exclusion and c.verdict == Verdict.SCREEN]
    if spec.reference and screened and all(exclusion.reason == Cause.MISSHAPEN for exclusion in screened):
        spec.reference.source.fail(
            f"{spec.reference} does not match the call for {key}: {screened[0].detail}. "
            "It must return what `call` returns, and write what `call` writes."
        )
    tally = Counter(candidate.verdict for candidate in candidates)
    everyone = f"all {count(len(candidates), 'config')} were" if len(candidates) > 1 else "its one config was"
    if tally.keys() == {Verdict.REFUSED}:
        return f"{everyone} refused."
    numbers = ", ".join(f"{number} {verdict}" for verdict, number in tally.items())
    sentences = [
        f"{everyone} screened out." if len(screened) == len(candidates) else f"no config is left ({numbers})."
    ]
    if screened:
        closest = min(
            screened, key=lambda e: e.deviation if e.deviation and e.deviation < math.inf else math.inf
        )
        hint = advice_on_default(task) or closest.hint
        default = task.candidates.by_id.get(task.candidates.default)
        if not hint and default and default.has_passed and closest.reason != Cause.CAVEAT:
            hint = "The default config passes the screen."
        if not hint and closest.reason == Cause.DEVIATION and spec.judged_by != "application":
            hint = (
                "Check that the reference computes the same thing; if this is only rounding, set `tolerance`."
            )
        if not hint and len(screened) > 1 and not spec.captured and closest.reason != Cause.CAVEAT:
            hint = "If `call` keeps a workspace, one config can spoil it for the rest: try one with --config."
        sentences += [f"The closest: {closest}.", hint]
    return " ".join(filter(None, sentences))
