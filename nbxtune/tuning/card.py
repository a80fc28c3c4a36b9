"""One card, as the main process sees it: a device worker that is started again whenever it is lost."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar, cast

from nbxtune.executor.interface import Node, NoWorkersError, Worker, WorkerLostError
from nbxtune.model.spec import Rules
from nbxtune.model.trials import DeviceInfo
from nbxtune.model.units import format_duration
from nbxtune.model.verdicts import Cause, Exclusion, Verdict
from nbxtune.rules import slowness
from nbxtune.tuning.compiler import Compiler
from nbxtune.tuning.crashed_guesses import CrashedGuesses
from nbxtune.worker.activity import Note
from nbxtune.worker.device_worker import CallFailedError, DeviceWorker
from nbxtune.worker.runtime import Runtime

P = ParamSpec("P")
R = TypeVar("R")

_ACTIONS = {"setup": "the inputs and the reference", "compile": "a compile", "launch": "a launch"}
_SMALLER_SHAPES = "; if this size is just too big for the interpreter, give small shapes under `rehearsal:`"


class Card:
    """Calls functions in one card's worker, and turns its crashes and hangs into `CallFailedError`."""

    info: DeviceInfo
    """The card's name and target. Set by `open`."""

    def __init__(self, node: Node, runtime: Runtime, name: str, index: int = 0) -> None:
        self.node = node
        self.name = name
        """A name such as `cuda:0`. One node's interpreter workers share theirs, as they fail alike."""
        self.compiler: Compiler | None = None
        self.crashed_guesses = CrashedGuesses()
        self._make_state = functools.partial(
            DeviceWorker, runtime.open_runner, replace(node.choice, index=index)
        )
        self._worker: Worker[DeviceWorker] | None = None
        self._news_sent = 0

    @property
    def is_open(self) -> bool:
        return self._worker is not None

    async def open(self) -> Worker[DeviceWorker]:
        """Starts the worker. Raises NoWorkersError if it cannot open the card."""
        worker = await self.node.spawn(self._make_state)
        try:
            self.info = await worker.call(DeviceWorker.info)
        except WorkerLostError as lost:
            how = f"took over {format_duration(lost.took_s)}" if lost.overran else f"ended with {lost.how}"
            raise NoWorkersError(f"The device is there but unusable: opening it {how}.") from None
        self._worker, self._news_sent = worker, 0
        return worker

    async def close(self) -> None:
        """Ends the worker. The next call starts another."""
        worker, self._worker = self._worker, None
        if worker:
            await worker.end()

    async def call(
        self,
        rules: Rules,
        function: Callable[Concatenate[DeviceWorker, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Runs a function in the worker. Raises CallFailedError if it raises, crashes or hangs."""
        worker = self._worker or await self.open()
        news = self.compiler.news[self._news_sent :] if self.compiler else []
        self._news_sent += len(news)
        try:
            return cast(R, await worker.call(DeviceWorker.serve, news, function, *args))
        except WorkerLostError as lost:
            self._worker = None
            note = Note.of(lost.beat.note)
            raise CallFailedError(self._why_lost(lost, note, rules), note, lost.checkpoint, False) from None
        except CallFailedError as failure:
            if not failure.worker_survives:
                await self.close()
            raise

    def _why_lost(self, lost: WorkerLostError, note: Note, rules: Rules) -> Exclusion:
        if not lost.overran:
            return Exclusion(Verdict.FAULT, Cause.CRASH, f"{lost.how}, during {_ACTIONS[note.action]}")
        if note.is_out_of_time:
            return Exclusion(Verdict.SLOW, Cause.TOO_BIG)
        if note.action == "compile":
            return slowness.compile_overran(rules, lost.took_s)
        if note.budget:
            return note.budget.exclude(lost.took_s * 1e6, ended=True)
        detail = f"{_ACTIONS[note.action]} ran for {format_duration(lost.took_s)}"
        return Exclusion(
            Verdict.FAULT, Cause.LAUNCH_TIMEOUT, detail + _SMALLER_SHAPES * self.info.is_rehearsal
        )
