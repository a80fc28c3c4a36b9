"""Runs the user's Triton kernels on a card, in the interpreter, or dry for a card that is not there."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from nbxtune.capture.captured_code import CapturedCode
from nbxtune.devices.discovery import DeviceChoice
from nbxtune.devices.opening import open_device
from nbxtune.devices.targets import with_occupancy
from nbxtune.executor.interface import NoWorkersError
from nbxtune.model import process_mode
from nbxtune.model.events import Resources
from nbxtune.model.guards import Probed
from nbxtune.model.keys import Config
from nbxtune.model.spec import KernelSpec, Rules
from nbxtune.model.trials import (
    Binary,
    BitsPlan,
    Checked,
    KernelFacts,
    PlainCall,
    ProbeRequest,
    ProofPlan,
    Samples,
    Survey,
    Traced,
    Trial,
    Workload,
)
from nbxtune.model.verdicts import Cause, ExcludedError, Exclusion
from nbxtune.rules.slowness import Budget
from nbxtune.torch_adapter.eager import force_eager
from nbxtune.triton_adapter.binaries import Specialisation
from nbxtune.triton_adapter.failures import classify
from nbxtune.user_code import imports
from nbxtune.user_code.imports import import_from
from nbxtune.user_code.kernel_code import HostCode, KernelCode
from nbxtune.worker.activity import SETUP_TIMEOUTS, Activity
from nbxtune.worker.kept_inputs import KeptInputs
from nbxtune.worker.live_runs import LiveRuns
from nbxtune.worker.proof.bit_runs import BitRuns
from nbxtune.worker.proof.probe_runs import ProbeRuns
from nbxtune.worker.proof.prover import Prover
from nbxtune.worker.race.resized import ResizedRuns
from nbxtune.worker.results_apart import Side, how_results_differ
from nbxtune.worker.runner import Runner
from nbxtune.worker.trace.dry_runs import DryRuns, traced_as
from nbxtune.worker.trace.proposal import propose

# Opening a card, making inputs and running a reference may take long, but a hang must not cost a whole night.
_LEAST_SETUP_S = 300.0
# The inputs of all the sizes that are surveyed together have to fit in memory.
_MOST_SURVEYED = 8


class TritonRunner(Runner):
    """The `Runner` for real kernels. It keeps each kernel's code, and the inputs of one workload."""

    def __init__(self, choice: DeviceChoice, activity: Activity) -> None:
        # Only this runner has a process to itself. A replay's runs in the process that asked for the sweep.
        process_mode.in_worker = True
        force_eager()
        activity.post("setup", _LEAST_SETUP_S)
        try:
            self._device = open_device(choice)
        except Exception as error:
            traceback.print_exc()
            raise NoWorkersError(
                f"The device is there but unusable: {classify(error)}. Check the driver and that torch "
                "was built for it, or use --device cpu for a rehearsal."
            ) from None
        self.info = self._device.info
        self._activity = activity
        self._codes: dict[tuple[Path, str], KernelCode] = {}
        self._code: KernelCode | None = None
        self._traced: dict[str, Specialisation] = {}
        """The binaries that dry runs have found, by their id and by that of their launcher."""
        self._live: LiveRuns | None = None
        self._bit_runs: BitRuns | None = None
        """The bit comparisons that go with `_live`."""
        self._held: list[LiveRuns] = []
        self._kept = KeptInputs(self._device)
        self._prover = Prover(self._device)

    def describe(self, spec: KernelSpec) -> KernelFacts:
        return self._load(spec).facts()

    def survey(self, workload: Workload) -> Survey:
        defaults = self._load(workload.spec).defaults(workload.problem)
        if not defaults:
            return self._dry_runs(workload).survey()
        has_grid = bool(workload.spec.parameter_sources)
        own_configs = () if has_grid else self._dry_runs(workload).survey().own_configs
        return Survey(defaults[0], own_configs, tuple(defaults[1:]))

    def propose(self, workloads: Sequence[Workload]) -> Survey:
        spec, others = workloads[0].spec, []
        if not (timed := self._dry_runs(workloads[0]).launches()):
            spec.call.source.fail(
                f"{spec.call} never launches {spec.kernel}. Name the kernel that it launches."
            )
        for workload in workloads[1:_MOST_SURVEYED]:
            # The proof meets the same obstacle at this size, and says what it is.
            with contextlib.suppress(Exception):
                others += self._dry_runs(workload).launches()
        return propose(
            timed,
            others,
            spec.parameter_sources,
            frees_slots=spec.check is not None,
            is_rehearsal=self.info.is_rehearsal,
            is_captured=bool(spec.captured),
        )

    def trace(self, workload: Workload, trials: Mapping[str, Trial]) -> dict[str, Traced]:
        dry_runs = self._dry_runs(workload)
        traces: dict[str, Traced] = {}
        for batch in dry_runs.batches(trials):
            self._activity.candidate = batch[0]
            self._activity.post("launch", workload.spec.rules.launch_timeout_s)
            traces |= zip(batch, dry_runs.trace([trials[name] for name in batch]), strict=True)
        needed_bytes = max(each.needed_bytes for each in traces.values()) if traces else 0
        self._kept.offer(workload, dry_runs, needed_bytes - self._device.own_bytes)
        return traces

    def keep_inputs(self, workload: Workload) -> None:
        self._kept.want(workload)

    def release_inputs(self, workload: Workload) -> None:
        self._kept.release(workload)

    def prepare(self, workload: Workload) -> float | None:
        return self._live_runs(workload).reference_us

    def screen(self, workload: Workload, trial: Trial, budget: Budget | None) -> Checked:
        return self._after_wrong_launch(self._live_runs(workload).screen(trial, budget))

    def sample(self, workload: Workload, trials: Mapping[str, Trial], order: Sequence[str]) -> Samples:
        return self._live_runs(workload).sample(trials, order, workload.other_timing)

    def resized(
        self,
        workload: Workload,
        configs: Mapping[str, Config],
        changes: Sequence[tuple[str, int]],
        require: Callable[[Sequence[Traced]], None],
    ) -> Iterator[tuple[tuple[str, int], Callable[[Sequence[str]], Samples]]]:
        launch = self._dry_runs(workload).launches()[0]
        runs = ResizedRuns(self._load(workload.spec), workload, self._device, self._activity, launch, configs)
        changes = [each for each in changes if runs.can_change(each[0])]
        require([traced_as(needs, self._traced) for each in changes for needs in runs.needs(*each)])
        return ((each, runs.sample) for each in changes if runs.resize(*each))

    @contextlib.contextmanager
    def holding(self, workloads: Sequence[Workload]) -> Iterator[None]:
        self._free_memory()
        try:
            for workload in workloads:
                code = self._load_beside_another(workload.spec)
                self._held.append(LiveRuns(code, workload, self._device, self._activity, proving=False))
            yield
        finally:
            self._held.clear()

    def compare_results(self, old: Workload, new: Workload) -> str:
        self._free_memory()
        sides = [Side(self._load_beside_another(each.spec), each) for each in (old, new)]
        return how_results_differ(sides[0], sides[1], self._device.torch_device)

    def prove(self, workload: Workload, trial: Trial, plan: ProofPlan) -> Checked:
        self._live = None
        checked = self._prover.prove(self._live_runs(workload, proving=True), trial, plan)
        self._live = None
        return self._after_wrong_launch(checked)

    def compare_bits(self, workload: Workload, trial: Trial, plan: BitsPlan) -> Checked:
        live = self._live_runs(workload)
        # It writes other values into the inputs.
        self._kept.release(workload)
        if not plan.is_proof:
            self._bit_runs = self._bit_runs or BitRuns(live, plan)
            return self._bit_runs.check(trial)
        self._live = None
        return BitRuns(live, plan).prove(trial)

    def probe(
        self, workload: Workload, request: ProbeRequest, require: Callable[[Sequence[Traced]], None]
    ) -> Probed:
        self._free_memory()
        runs = ProbeRuns(self._load(workload.spec), workload, self._device, self._activity, request)
        return runs.run(lambda wanted: require([traced_as(needs, self._traced) for needs in wanted]))

    def binary(self, name: str) -> Binary | None:
        needed = self._traced[name]
        recipe = needed.recipe()
        if recipe and name != needed.id:
            return Binary(name, recipe, is_launcher=True)
        return Binary(name, recipe, family=needed.family) if recipe else None

    def resources(self, binaries: Sequence[str]) -> Resources | None:
        traced = [self._traced[name] for name in binaries if name in self._traced]
        own = [each for each in traced if self._code and each.kernel.fn is self._code.function] or traced
        used = max(filter(None, (each.resources() for each in own)), key=lambda r: r.registers, default=None)
        if used and self.info.target and self.info.target.backend == "cuda":
            return with_occupancy(used, torch.cuda.get_device_properties(self._device.torch_device))
        return used

    def load(self, binary: str) -> None:
        self._activity.post("setup", _LEAST_SETUP_S)
        # The screen meets the same failure, and knows which config to blame.
        with contextlib.suppress(Exception):
            self._traced[binary].load()

    def warm_up(self, workload: Workload, trial: Trial) -> None:
        live = self._live_runs(workload)
        if workload.spec.baseline:
            live.screen(PlainCall.BASELINE, None)
        # This spoils the inputs.
        self._kept.release(workload)
        self._prover.warm_up(live, trial)
        self._live = None

    def synchronize(self) -> None:
        self._device.synchronize()

    def hosting(self) -> contextlib.AbstractContextManager[object]:
        return self._device.hosting()

    def recover(self, error: BaseException) -> tuple[Exclusion, bool]:
        if not isinstance(error, ExcludedError):
            traceback.print_exception(error)
        self._kept.clear()
        exclusion = classify(error, self._code.refusals if self._code else ())
        self._activity.post("launch", (self._code.spec.rules if self._code else Rules()).launch_timeout_s)
        try:
            # A call that stopped half way may have changed its inputs.
            if self._live:
                self._live.restore()
            self._device.synchronize()
        except Exception:
            # After an illegal address, every use of the card fails until its process ends.
            return exclusion, False
        return exclusion, exclusion.reason not in (Cause.OUT_OF_MEMORY, Cause.STRAY_WRITE)

    def _after_wrong_launch(self, checked: Checked) -> Checked:
        """Drops the inputs that a wrong launch may have changed. Raises if it may have harmed the process."""
        if checked.exclusion:
            self._kept.clear()
        if checked.exclusion and checked.exclusion.reason == Cause.STRAY_WRITE:
            self._live = None
            if self.info.is_rehearsal:
                raise ExcludedError(checked.exclusion)
        return checked

    def _load(self, spec: KernelSpec) -> KernelCode:
        self._activity.post("setup", max(_LEAST_SETUP_S, SETUP_TIMEOUTS * spec.rules.launch_timeout_s))
        if (place := (spec.campaign_file, spec.name)) not in self._codes:
            import_from(spec.import_roots)
            kind = CapturedCode if spec.captured else HostCode
            self._codes[place] = kind(spec, self.info)
        self._code = self._codes[place]
        return self._code

    def _load_beside_another(self, spec: KernelSpec) -> KernelCode:
        """Loads a kernel's code without the same-named modules that another version has imported."""
        imports.prefer(spec.campaign_file.parent)
        return self._load(spec)

    def _free_memory(self) -> None:
        self._live = self._bit_runs = None
        self._device.tidy()

    def _dry_runs(self, workload: Workload) -> DryRuns:
        self._free_memory()
        code = self._load(workload.spec)
        if kept := self._kept.get(workload):
            return kept.dry
        return DryRuns(code, workload, self._device, self._traced, self._kept.make_room)

    def _live_runs(self, workload: Workload, *, proving: bool = False) -> LiveRuns:
        for live in self._held:
            if live.workload is workload:
                return live
        if self._live is None or self._live.workload.identity != workload.identity:
            self._free_memory()
            code, kept = self._load(workload.spec), self._kept.get(workload)
            self._live = (kept and kept.live) or LiveRuns(
                code, workload, self._device, self._activity, proving=proving
            )
            if kept:
                kept.live = self._live
        return self._live
