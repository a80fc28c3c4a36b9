"""The one process that opens a device. It answers the requests of a `WorkerRig`, a method each."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nbxtune.core import tuning
from nbxtune.core.errors import CampaignError
from nbxtune.core.plan import KernelPlan
from nbxtune.core.trials import Checked, KernelFacts, Opened, Rival, Samples, Subject, Survey, Traced, Trial
from nbxtune.core.verdicts import Cause, ExcludedError
from nbxtune.devices import host
from nbxtune.devices.discovery import DeviceChoice
from nbxtune.devices.interface import Device, open_device
from nbxtune.launch.binaries import Specialisation
from nbxtune.launch.failures import classify
from nbxtune.launch.interpreter import Unrehearsable
from nbxtune.rules import slowness, swap
from nbxtune.workers.batches import BatchingConnection
from nbxtune.workers.board import Board, Stage
from nbxtune.workers.captured_code import CapturedCode
from nbxtune.workers.dry_runs import DryRuns
from nbxtune.workers.host_code import HostCode
from nbxtune.workers.kernel_code import KernelCode
from nbxtune.workers.live_runs import LiveRuns
from nbxtune.workers.messages import Done, Failed

# Inputs and an oracle may take long, but one that hangs must not hold a night's run for ever.
_SETUP_TIMEOUTS = 10
_LEAST_SETUP_S = 300.0


def serve(connection: BatchingConnection, board: Board, choice: DeviceChoice) -> None:
    tuning.in_worker = True
    try:
        device = open_device(choice)
    except Exception as error:
        traceback.print_exc()
        connection.send(Failed(classify(error), Stage.SETUP, 0, worker_is_spent=True))
        return
    connection.send(device.info)
    desk = _Desk(device, board)
    while True:
        request, arguments = connection.recv()
        ending: Done | Failed | CampaignError = Done()
        try:
            with device.hosting():
                for answer in getattr(desk, request)(*arguments):
                    connection.send(answer)
        except CampaignError as error:
            ending = error
        except (Exception, SystemExit, Unrehearsable) as error:
            ending = desk.failure(error)
        board.post(Stage.IDLE)
        connection.send(ending)
        if choice.kind == "card":
            connection.stay_awake()


class _Desk:
    def __init__(self, device: Device, board: Board) -> None:
        self._device, self._board = device, board
        self._codes: dict[str, KernelCode] = {}
        self._code: KernelCode | None = None
        self._sent: dict[str, Specialisation] = {}
        self._live: LiveRuns | None = None

    def describe(self, plan: KernelPlan) -> Iterator[KernelFacts]:
        yield self._set_up(plan).facts()

    def survey(self, subject: Subject) -> Iterator[Survey]:
        yield self._dry_runs(subject).survey()

    def trace(self, subject: Subject, trials: Sequence[Trial]) -> Iterator[Traced]:
        dry_runs = self._dry_runs(subject)
        for batch in dry_runs.batches(trials):
            self._board.post(Stage.LAUNCH, subject.plan.rules.launch_timeout_s)
            yield from dry_runs.trace(batch)
        self._device.synchronize()

    def preload(self, binaries: Sequence[str]) -> Iterator[None]:
        for binary in self._sent.keys() & binaries:
            # The screen meets the same failure, and knows whom to blame.
            with contextlib.suppress(Exception):
                self._sent[binary].load()
        yield None

    def warm_up(self, subject: Subject, trial: Trial) -> Iterator[None]:
        live = self._live_runs(subject)
        if subject.plan.baseline:
            live.screen(Rival.BASELINE, None)
        live.rehearse(trial)
        self._live = None
        yield None

    def open(self, subject: Subject) -> Iterator[Opened]:
        swap_bytes = self._swap(subject)
        yield Opened(self._live_runs(subject).oracle_us, swap_bytes)

    def screen(self, subject: Subject, trials: Sequence[Trial], pace: slowness.Pace) -> Iterator[Checked]:
        for trial in trials:
            checked = self._live_runs(subject).screen(trial, pace.budget(subject.plan.rules))
            yield self._vetted(replace(checked, swap_bytes=self._swap(subject)))
            pace = pace.after(trial, checked)

    def sample(self, subject: Subject, trials: Sequence[Trial], order: Sequence[int]) -> Iterator[Samples]:
        yield replace(self._live_runs(subject).sample(trials, order), swap_bytes=self._swap(subject))

    def prove(self, subject: Subject, trials: Sequence[Trial], launches: int) -> Iterator[Checked]:
        for trial in trials:
            self._live = None
            checked = self._live_runs(subject, proving=True).prove(trial, launches)
            self._live = None
            yield self._vetted(checked)

    def failure(self, error: BaseException) -> Failed:
        note = self._board.read()
        if not isinstance(error, ExcludedError):
            traceback.print_exc()
        exclusion = classify(error, self._code.refusals if self._code else ())
        spent = exclusion.reason in (Cause.OUT_OF_MEMORY, Cause.STRAY_WRITE)
        self._board.post(
            Stage.LAUNCH, self._code.plan.rules.launch_timeout_s if self._code else _LEAST_SETUP_S
        )
        try:
            # A call that stopped half way may have changed its inputs. And this fails in a poisoned context.
            if self._live:
                self._live.restore()
            self._device.synchronize()
        except Exception:
            spent = True
        return Failed(exclusion, Stage(note.stage), note.position, spent)

    def _vetted(self, checked: Checked) -> Checked:
        """A write that went past a margin may have hit anything that this process has on the device."""
        if checked.exclusion and checked.exclusion.reason == Cause.STRAY_WRITE:
            self._live = None
            if self._device.info.is_rehearsal:
                raise ExcludedError(checked.exclusion)
        return checked

    def _set_up(self, plan: KernelPlan) -> KernelCode:
        self._board.post(Stage.SETUP, max(_LEAST_SETUP_S, _SETUP_TIMEOUTS * plan.rules.launch_timeout_s))
        if plan.name not in self._codes or self._codes[plan.name].plan.campaign_file != plan.campaign_file:
            kind = CapturedCode if plan.captured else HostCode
            self._codes[plan.name] = kind(plan, self._device.info)
        self._code = self._codes[plan.name]
        return self._code

    def _clear(self) -> None:
        self._live = None
        self._device.tidy()

    def _dry_runs(self, subject: Subject) -> DryRuns:
        self._clear()
        return DryRuns(self._set_up(subject.plan), subject, self._device, self._sent)

    def _live_runs(self, subject: Subject, *, proving: bool = False) -> LiveRuns:
        # Seeds differ between keys, sizes and purposes.
        if self._live is None or self._live.subject.seed != subject.seed:
            self._clear()
            self._live = LiveRuns(
                self._set_up(subject.plan), subject, self._device, self._board, proving=proving
            )
        return self._live

    def _swap(self, subject: Subject) -> int | None:
        return host.swap_used_bytes() if swap.applies(subject.plan.rules, self._device.info) else None
