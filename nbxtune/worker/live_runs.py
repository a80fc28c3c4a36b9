"""Launches a kernel at one size: on guarded inputs for the screen and the proof, and bare for the race."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from nbxtune.correctness.allocations import Allocations
from nbxtune.correctness.checker import Checker, blank_inputs
from nbxtune.correctness.expected import Expected, ExpectedByCheck, ExpectedByReference, Judgement
from nbxtune.correctness.guarded_inputs import HUGE, NOT_A_NUMBER, ROUNDS, GuardedInputs, Poison
from nbxtune.correctness.inputs import has_drawn_since, rewinders, seed_everything
from nbxtune.devices.interface import Device, Run, Timer
from nbxtune.model.spec import Timing
from nbxtune.model.trials import Checked, PlainCall, Samples, Trial, Workload
from nbxtune.model.verdicts import Cause, Exclusion, Verdict
from nbxtune.rules.slowness import Budget
from nbxtune.triton_adapter import intercept
from nbxtune.triton_adapter.config_override import ConfigOverride
from nbxtune.triton_adapter.repeating import Repeater
from nbxtune.triton_adapter.tracing import Tracing
from nbxtune.user_code.kernel_code import KernelCode
from nbxtune.worker.activity import Activity
from nbxtune.worker.screen.kept_call import KeptCall
from nbxtune.worker.screen.likely_cause import likely_cause

_Instead: TypeAlias = Callable[[Any], Any]

# Launches beyond one for each poison stop after this long.
_REPEATING_S = 1.0
_OTHER_DRAWS = 7
_PADDING = "part of an output is written by neither the kernel nor the reference"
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
    "on the recorded inputs, the program's own config writes no finite value",
    hint="Tune this kernel through a `call` with `inputs` that suit it.",
)
_NO_WORK = Exclusion(Verdict.SCREEN, Cause.NO_WORK)


class LiveRuns:
    """The guarded inputs and the expected result of one workload, with the ways to launch on them."""

    def __init__(
        self, code: KernelCode, workload: Workload, device: Device, activity: Activity, *, proving: bool
    ) -> None:
        self.workload = workload
        self.code, self.device, self.activity = code, device, activity
        self._rules = workload.spec.rules
        self._timers: dict[Timing | None, Timer] = {}
        self._runs: dict[str, Run] = {}
        self._may_keep = not (code.takes_config or code.spec.captured)
        self._kept: KeptCall | None = None
        # An integer output's true value can be one poison, but not both.
        poison = HUGE if proving else NOT_A_NUMBER
        seed_everything(workload.seed)
        with Allocations(None, poison) as allocations:
            inputs = code.inputs(workload.problem, device.torch_device)
        self.blank = blank_inputs(inputs, allocations, poison)
        """The names of the inputs that were allocated and never filled."""
        self.blank_poison = poison if self.blank else None
        self.arena = arena = GuardedInputs(inputs, device.torch_device, ROUNDS[0])
        del inputs
        self.reference_us: float | None = None
        self._nothing_to_compare: Exclusion | None = None
        self._rewinders = list(rewinders(arena.inputs))
        self.other_draws = functools.partial(_other_draws, code, workload, device)
        self.expected = self._expected(arena, self.blank)
        self._checker = Checker(arena, self.expected, self.blank_poison)

    def screen(self, trial: Trial, budget: Budget | None) -> Checked:
        if trial is PlainCall.BASELINE:
            self.call(trial, self.override(trial), contextlib.nullcontext(), None)
            self.wait(None)
            self._checker.note_changes()
            self._checker.restore()
            return Checked()
        if trial and not isinstance(trial, PlainCall) and self._nothing_to_compare:
            return Checked(self._nothing_to_compare)
        override = self.override(trial)
        checked = self._screen(trial, override, budget)
        spec = self.workload.spec
        if spec.kernel and self.code.function not in override.launched:
            launched = ", ".join(sorted(function.__name__ for function in override.launched)) or "no kernel"
            spec.call.source.fail(
                f"{spec.call} never launches {spec.kernel}; it launches {launched}. "
                "Name as `kernel` the one that this call launches."
            )
        return checked

    def _screen(self, trial: Trial, override: ConfigOverride, budget: Budget | None) -> Checked:
        if isinstance(trial, PlainCall) or not self._may_keep:
            return self._check(trial, override, ROUNDS[0], budget)
        if (kept := self._kept) is None:
            return self._screen_and_keep(trial, override, budget)
        checked = self._check(trial, override, ROUNDS[0], budget, kept.repeat)
        if checked.exclusion and not kept.is_trusted:
            if checked.exclusion.reason == Cause.STRAY_WRITE:
                return checked
            # The host code may do work outside torch, without which no config is right.
            if self._check(kept.trial, self.override(kept.trial), ROUNDS[0], None, kept.repeat).exclusion:
                self._kept, self._may_keep = None, False
                return self._screen(trial, self.override(trial), budget)
        kept.is_trusted = True
        return checked

    def _screen_and_keep(self, trial: Trial, override: ConfigOverride, budget: Budget | None) -> Checked:
        call, found = self.code.host_call(trial, self.arena.inputs), list[KeptCall]()

        def watched(allocations: Allocations) -> Any:
            kept = KeptCall(trial, self.arena, allocations)
            override.on_launch, override.through = kept.see, kept.make_launch
            try:
                result = call()
            finally:
                override.on_launch, override.through = None, intercept.pass_on
            found.extend([kept] * kept.can_be_repeated(result))
            return result

        checked = self._check(trial, override, ROUNDS[0], budget, watched)
        if not checked.exclusion:
            self._kept, self._may_keep = (found[0], True) if found else (None, False)
        return checked

    def check_repeatedly(self, trial: Trial, launches: int) -> Checked:
        """Checks several launches with each poison in turn, and notes their arguments for the guards."""
        worst = Checked()
        stop_at = time.monotonic() + _REPEATING_S
        observer = self.code.observer(self.workload.problem, self.arena.inputs, trial)
        for done in range(1, launches + 1):
            override = self.override(trial)
            override.on_launch = observer.see if done == 1 else None
            checked = self._check(trial, override, ROUNDS[min(done, len(ROUNDS)) - 1], None)
            if checked.exclusion:
                return replace(checked, launches=done)
            worst = replace(checked if checked.deviation >= worst.deviation else worst, launches=done)
            if done >= len(ROUNDS) and time.monotonic() > stop_at:
                break
        if self.workload.spec.deterministic and not self._checker.repeats_agree:
            detail = (
                f"{worst.launches} launches did not agree bit for bit, which `deterministic: true` demands"
            )
            return replace(worst, exclusion=Exclusion(Verdict.SCREEN, Cause.NOT_DETERMINISTIC, detail))
        others = () if self.code.takes_config else override.launched - {self.code.function}
        return replace(
            worst,
            bitwise=self._checker.repeats_agree,
            proven_launches=tuple(observer.seen),
            other_kernels=frozenset(function.__name__ for function in others),
        )

    def check_without_launching(self, trial: Trial) -> None:
        """Runs a screen with the launches skipped, which makes torch load all that a real one needs."""
        skipping = Tracing(self.code.function, [], self.code.others)
        call = functools.partial(self.call, trial, skipping, budget=None)
        self._checker.check(call, self.device.synchronize, ROUNDS[0])

    def restore(self) -> None:
        self.arena.restore()

    def sample(
        self, trials: Mapping[str, Trial], order: Sequence[str], other_timing: Timing | None
    ) -> Samples:
        if other_timing not in self._timers:
            restore = self._checker.restore if self._checker.inputs_change else None
            timing = other_timing or self.workload.spec.timing
            self._timers[other_timing] = self.device.timer(timing, restore, may_graph=not other_timing)
        self._runs |= {name: self._run(trials[name]) for name in set(order) - self._runs.keys()}

        def announce(position: int) -> None:
            self.activity.candidate = order[position]
            self.activity.post("launch", self._rules.launch_timeout_s)

        try:
            return self._timers[other_timing].sample([self._runs[name] for name in order], announce)
        finally:
            self._checker.restore()

    def _run(self, trial: Trial) -> Run:
        if (kept := self._kept) and kept.is_trusted and kept.launch and not isinstance(trial, PlainCall):
            values = self.code.values_for_launch(trial, self.arena.inputs)
            return Repeater(kept.launch, values, may_go_direct=kept.is_bare)
        override, call = self.override(trial), self.code.host_call(trial, self.arena.inputs)
        # The screen has compiled everything, and watching for compiles would slow the host down.
        override.compiling = None
        gradients = self.arena.gradients

        def run() -> None:
            gradients.reset()
            with override:
                call()

        return run

    def _expected(self, arena: GuardedInputs, blank: list[str]) -> Expected:
        code, dtype = self.code, self.workload.problem.dtype
        if code.check:
            return ExpectedByCheck(arena, code.run_check, code.tolerance(dtype) or 0.0)
        # None of these refers to this object, whose memory must go as soon as it is dropped.
        expected_by = functools.partial(
            ExpectedByReference,
            arena,
            blank=blank,
            tolerance_of=functools.partial(code.tolerance, dtype),
            other_inputs=self.other_draws,
            shows_values=not code.spec.captured,
        )
        by_own_config = functools.partial(expected_by, functools.partial(left_alone, code), widened=False)
        if code.reference is None:
            if not (agreement := by_own_config()).writes_numbers():
                self._nothing_to_compare = _NOTHING_TO_AGREE_ON if agreement.written else _NO_WORK
            return agreement
        times_us: list[float] = []
        seed_everything(seed := self.workload.seed + _OTHER_DRAWS + 1)
        expected = expected_by(functools.partial(_timed_reference, code, self.device, times_us), widened=True)
        if has_drawn_since(seed):
            self._rewinders.insert(0, functools.partial(seed_everything, seed))
        self.reference_us = times_us[0]
        if not expected.has_effect and code.spec.captured and not by_own_config().written:
            self._nothing_to_compare = _NO_WORK
        elif not expected.has_effect:
            lack = _WRITES_NOTHING if code.spec.captured else _DOES_NOTHING
            code.reference.ref.source.fail(f"{code.reference.ref} {lack}")
        return expected

    def judge(
        self,
        trial: Trial,
        override: ConfigOverride,
        poison: Poison = ROUNDS[0],
        budget: Budget | None = None,
        checker: Checker | None = None,
        instead: _Instead | None = None,
    ) -> tuple[Judgement, float]:
        """Makes one guarded call. Returns its judgement, and the time that it took in us."""
        self.rewind()
        began = time.perf_counter()
        waits_end: list[float] = []
        call = functools.partial(self.call, trial, override, budget=budget, instead=instead)
        checker = checker or self._checker
        judgement = checker.check(call, lambda: waits_end.append(self.wait(budget)), poison)
        return judgement, (waits_end[0] - began) * 1e6

    def rewind(self) -> None:
        """Resets the random generators, so that the next call draws the numbers that the reference drew."""
        for rewind in self._rewinders:
            rewind()

    def _check(
        self,
        trial: Trial,
        override: ConfigOverride,
        poison: Poison,
        budget: Budget | None,
        instead: _Instead | None = None,
    ) -> Checked:
        judgement, wall_us = self.judge(trial, override, poison, budget, instead=instead)
        exclusion = judgement.exclusion and replace(
            judgement.exclusion, hint=likely_cause(judgement, override, self.code, self.device.info)
        )
        caveats = {_PADDING: judgement.unwritten_padding} if judgement.unwritten_padding else {}
        return Checked(exclusion, judgement.deviation, judgement.tolerance, wall_us, caveats=caveats)

    def call(
        self,
        trial: Trial,
        override: ConfigOverride | Tracing,
        watch: contextlib.AbstractContextManager[Any],
        budget: Budget | None = None,
        instead: _Instead | None = None,
    ) -> Any:
        """Calls the host function on the guarded inputs, under a deadline. `instead` may replace it."""
        call = functools.partial(instead, watch) if instead else self.code.host_call(trial, self.arena.inputs)
        # On a card the call only queues work, and may first load a library, which is no config's slowness.
        loading_s = 0 if self.device.info.is_rehearsal else self._rules.launch_timeout_s
        self.activity.post("launch", max(self._limit_s(budget), loading_s), budget)
        with override, watch:
            return call()

    def wait(self, budget: Budget | None = None) -> float:
        """Waits for the device, and returns the time at which it finished."""
        self.activity.post("launch", self._limit_s(budget), budget)
        self.device.synchronize()
        # The campaign's own check may be slow, but is not allowed to hang.
        self.activity.post("launch", 10 * self._rules.launch_timeout_s)
        return time.perf_counter()

    def _limit_s(self, budget: Budget | None) -> float:
        return budget.patience_s if budget else self._rules.launch_timeout_s

    def override(self, trial: Trial) -> ConfigOverride:
        values = self.code.values_for_launch(trial, self.arena.inputs)
        compiling = functools.partial(self.activity.compiling, self._rules.compile_timeout_s)
        return ConfigOverride(self.code.function, values, self.code.others, compiling)


def left_alone(code: KernelCode, inputs: dict[str, Any]) -> Any:
    """Makes the call under the program's own config, which stands in for a missing reference."""
    values = code.values_for_launch(PlainCall.DEFAULT, inputs)
    with ConfigOverride(code.function, values, code.others, contextlib.nullcontext):
        return code.host_call(PlainCall.DEFAULT, inputs)()


def _timed_reference(code: KernelCode, device: Device, times_us: list[float], inputs: dict[str, Any]) -> Any:
    device.synchronize()
    began = time.perf_counter()
    answer = code.run_reference(inputs)
    device.synchronize()
    times_us.append((time.perf_counter() - began) * 1e6)
    return answer


def _other_draws(code: KernelCode, workload: Workload, device: Device) -> Iterator[dict[str, Any]]:
    for draw in range(1, _OTHER_DRAWS + 1):
        seed_everything(workload.seed + draw)
        yield code.other_inputs(workload.problem, device.torch_device)
