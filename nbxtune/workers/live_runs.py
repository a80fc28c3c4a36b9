"""Really launches a kernel at one size: under guard to check it, and bare to time it."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from nbxtune.core.trials import Checked, Rival, Samples, Subject, Trial
from nbxtune.core.verdicts import Cause, Exclusion, Verdict
from nbxtune.devices.interface import Device, Run, Timer
from nbxtune.launch.steering import Steering
from nbxtune.launch.tracing import Tracing
from nbxtune.proof.allocations import Allocations
from nbxtune.proof.arena import Arena
from nbxtune.proof.bench import Bench, blank_inputs
from nbxtune.proof.oracles import CheckOracle, Judgement, Oracle, ReferenceOracle
from nbxtune.proof.poison import HUGE, NOT_A_NUMBER, ROUNDS, Poison
from nbxtune.proof.randomness import has_drawn_since, rewinders, seed_everything
from nbxtune.rules.slowness import Budget
from nbxtune.workers.board import Board, Stage
from nbxtune.workers.kernel_code import KernelCode
from nbxtune.workers.witness import Witness

# Launches beyond one for each poison stop after this long.
_REPEATING_S = 1.0
_OTHER_DRAWS = 7
_DOES_NOTHING = (
    "returns nothing and changes no input, so there is nothing to check. "
    "It must return what `call` returns, and write what `call` writes."
)
_WRITES_NOTHING = (
    "changes no argument, so there is nothing to check. "
    "A launch returns nothing: write into the kernel's output, as in `out.copy_(...)`."
)
_NOTHING_TO_AGREE_ON = Exclusion(
    Verdict.SCREEN,
    "nothing to compare",
    "on the replayed inputs, the program's own config writes no finite value",
    hint="Tune this kernel through a `call` with `inputs` that suit it.",
)


class LiveRuns:
    def __init__(
        self, code: KernelCode, subject: Subject, device: Device, board: Board, *, proving: bool
    ) -> None:
        self.subject = subject
        self._code, self._device, self._board = code, device, board
        self._rules = subject.plan.rules
        self._timer: Timer | None = None
        self._runs: dict[str, Run] = {}
        # An integer output's true value can be one poison, but not both.
        poison = HUGE if proving else NOT_A_NUMBER
        seed_everything(subject.seed)
        with Allocations(None, poison) as allocations:
            inputs = code.inputs(subject.problem, device.torch_device)
        blank = blank_inputs(inputs, allocations, poison)
        arena = Arena(inputs, device.torch_device, ROUNDS[0])
        del inputs
        self.oracle_us: float | None = None
        self._is_blind = False
        self._rewinders = list(rewinders(arena.inputs))
        """They have each check draw the random numbers that the reference drew."""
        self._bench = Bench(arena, self._oracle(arena, blank), poison if blank else None)

    def screen(self, trial: Trial, budget: Budget | None) -> Checked:
        if trial is Rival.BASELINE:
            self._call(trial, self._steering(trial), contextlib.nullcontext(), None)
            self._wait(None)
            self._bench.note_changes()
            self._bench.restore()
            return Checked()
        if trial and not isinstance(trial, Rival) and self._is_blind:
            return Checked(_NOTHING_TO_AGREE_ON)
        steering = self._steering(trial)
        checked = self._check(trial, steering, ROUNDS[0], budget)
        plan = self.subject.plan
        if plan.kernel and self._code.function not in steering.launched:
            launched = ", ".join(sorted(function.__name__ for function in steering.launched)) or "no kernel"
            plan.call.source.fail(
                f"{plan.call} never launches {plan.kernel}; it launches {launched}. "
                "Name as `kernel` the one that this call launches."
            )
        return checked

    def prove(self, trial: Trial, launches: int) -> Checked:
        worst = Checked()
        stop_at = time.monotonic() + _REPEATING_S
        witness = Witness(self._code, self.subject.problem, self._bench.arena.inputs, trial)
        for done in range(1, launches + 1):
            steering = self._steering(trial)
            steering.witness = witness.see if done == 1 else None
            checked = self._check(trial, steering, ROUNDS[min(done, len(ROUNDS)) - 1], None)
            if checked.exclusion:
                return replace(checked, launches=done)
            worst = replace(checked if checked.deviation >= worst.deviation else worst, launches=done)
            if done >= len(ROUNDS) and time.monotonic() > stop_at:
                break
        if self.subject.plan.deterministic and not self._bench.repeats_agree:
            detail = (
                f"{worst.launches} launches did not agree bit for bit, which `deterministic: true` demands"
            )
            return replace(worst, exclusion=Exclusion(Verdict.SCREEN, Cause.NOT_DETERMINISTIC, detail))
        return replace(worst, bitwise=self._bench.repeats_agree, witnessed=tuple(witness.seen))

    def rehearse(self, trial: Trial) -> None:
        """Makes torch load what a check needs, while there is nothing else to do."""
        skipping = Tracing(self._code.function, [], self._code.others)
        call = functools.partial(self._call, trial, skipping, budget=None)
        self._bench.check(call, self._device.synchronize, ROUNDS[0])

    def restore(self) -> None:
        self._bench.arena.restore()

    def sample(self, trials: Sequence[Trial], order: Sequence[int]) -> Samples:
        if self._timer is None:
            restore = self._bench.restore if self._bench.inputs_change else None
            self._timer = self._device.timer(self.subject.plan.timing, restore)
        runs = [
            self._runs.get(str(trial)) or self._runs.setdefault(str(trial), self._run(trial))
            for trial in trials
        ]
        timeout_s = self._rules.launch_timeout_s
        try:
            return self._timer.sample(
                [runs[index] for index in order],
                lambda at: self._board.post(Stage.LAUNCH, timeout_s, order[at]),
            )
        finally:
            self._bench.restore()

    def _run(self, trial: Trial) -> Run:
        steering, call = self._steering(trial), self._code.host_call(trial, self._bench.arena.inputs)
        # It would also make a cycle, and keep this bench's memory until the collector came by.
        steering.compiling = None
        gradients = self._bench.arena.gradients

        def run() -> None:
            gradients.reset()
            with steering:
                call()

        return run

    def _oracle(self, arena: Arena, blank: list[str]) -> Oracle:
        code, dtype = self._code, self.subject.problem.dtype
        if code.check:
            return CheckOracle(arena, code.run_check, code.tolerance(dtype) or 0.0)
        # None of these refers to this object, whose memory must go as soon as it is dropped.
        oracle_of = functools.partial(
            ReferenceOracle,
            arena,
            blank=blank,
            tolerance_of=functools.partial(code.tolerance, dtype),
            other_inputs=functools.partial(_other_draws, code, self.subject, self._device),
        )
        if code.reference is None:
            agreement = oracle_of(functools.partial(_left_alone, code), widened=False)
            self._is_blind = not agreement.writes_numbers()
            return agreement
        times_us: list[float] = []
        seed_everything(seed := self.subject.seed + _OTHER_DRAWS + 1)
        oracle = oracle_of(functools.partial(_timed_reference, code, self._device, times_us), widened=True)
        if has_drawn_since(seed):
            self._rewinders.insert(0, functools.partial(seed_everything, seed))
        self.oracle_us = times_us[0]
        if not oracle.has_effect:
            lack = _WRITES_NOTHING if code.plan.captured else _DOES_NOTHING
            code.reference.ref.source.fail(f"{code.reference.ref} {lack}")
        return oracle

    def _check(self, trial: Trial, steering: Steering, poison: Poison, budget: Budget | None) -> Checked:
        for rewind in self._rewinders:
            rewind()
        began = time.perf_counter()
        waits_end: list[float] = []
        call = functools.partial(self._call, trial, steering, budget=budget)
        judgement = self._bench.check(call, lambda: waits_end.append(self._wait(budget)), poison)
        wall_us = (waits_end[0] - began) * 1e6
        exclusion = judgement.exclusion and replace(judgement.exclusion, hint=self._hint(judgement, steering))
        return Checked(exclusion, judgement.deviation, judgement.tolerance, wall_us)

    def _call(
        self,
        trial: Trial,
        steering: Steering | Tracing,
        watch: contextlib.AbstractContextManager[Any],
        budget: Budget | None,
    ) -> Any:
        stage, limit_s = self._deadline(budget)
        call = self._code.host_call(trial, self._bench.arena.inputs)
        # On a card the call only queues work, and may first load a library, which is no config's slowness.
        loading_s = 0 if self._device.info.is_rehearsal else self._rules.launch_timeout_s
        self._board.post(stage, max(limit_s, loading_s))
        with steering, watch:
            return call()

    def _wait(self, budget: Budget | None) -> float:
        """Returns when the device had finished."""
        self._board.post(*self._deadline(budget))
        self._device.synchronize()
        # The campaign's own check may be slow, but is not allowed to hang.
        self._board.post(Stage.LAUNCH, 10 * self._rules.launch_timeout_s)
        return time.perf_counter()

    def _deadline(self, budget: Budget | None) -> tuple[Stage, float]:
        if budget is None:
            return Stage.LAUNCH, self._rules.launch_timeout_s
        return Stage.BUDGETED_LAUNCH, budget.patience_s

    def _steering(self, trial: Trial) -> Steering:
        values = self._code.values_for_launch(trial, self._bench.arena.inputs)
        return Steering(self._code.function, values, self._code.others, self._compiling)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """Mostly this only reads the pool's work from the disk cache."""
        before = self._board.read()
        self._board.post(Stage.COMPILE, self._rules.compile_timeout_s, before.position)
        yield
        self._board.post(Stage(before.stage), before.deadline - before.began, before.position)

    def _hint(self, judgement: Judgement, steering: Steering) -> str:
        if judgement.looks_like_tf32 and steering.used_dot and not self._device.info.is_rehearsal:
            return (
                "Likely cause: Triton runs an fp32 `tl.dot` in TF32. "
                'Pass it input_precision="ieee", or set `tolerance: 1e-2`.'
            )
        cause = judgement.exclusion and judgement.exclusion.reason
        if cause == Cause.INPUT_CHANGED and self._code.reference:
            return "If the kernel is meant to write there, have the reference do so too, or use a `check`."
        is_fixed = isinstance(steering.grid, tuple | list) and not self._code.takes_config
        # A lone program may well be meant to do it all.
        if is_fixed and (cause == Cause.UNWRITTEN or math.prod(steering.grid) > 1):
            return (
                "Likely cause: the launch grid is a fixed tuple, which ignores the config. "
                "Make it a `lambda meta:`, or give `call` a `config` parameter."
            )
        return judgement.exclusion.hint if judgement.exclusion else ""


def _left_alone(code: KernelCode, inputs: dict[str, Any]) -> Any:
    values = code.values_for_launch(Rival.LEFT_ALONE, inputs)
    with Steering(code.function, values, code.others, contextlib.nullcontext):
        return code.host_call(Rival.LEFT_ALONE, inputs)()


def _timed_reference(code: KernelCode, device: Device, times_us: list[float], inputs: dict[str, Any]) -> Any:
    device.synchronize()
    began = time.perf_counter()
    answer = code.run_reference(inputs)
    device.synchronize()
    times_us.append((time.perf_counter() - began) * 1e6)
    return answer


def _other_draws(code: KernelCode, subject: Subject, device: Device) -> Iterator[dict[str, Any]]:
    for draw in range(1, _OTHER_DRAWS + 1):
        seed_everything(subject.seed + draw)
        yield code.inputs(subject.problem, device.torch_device)
