"""Shows a run as it happens: tagged lines, a progress bar on a terminal, and the closing table."""

from __future__ import annotations

from typing import TextIO

from rich import progress

from nbxtune.core.events import (
    Event,
    KeyFinished,
    KeyResult,
    Notice,
    Outcome,
    Progress,
    RunResult,
    RunStarted,
)
from nbxtune.core.trials import INTERPRETER
from nbxtune.core.verdicts import EXCLUDING, Tag
from nbxtune.report import lines
from nbxtune.report.screen import Screen
from nbxtune.report.winners import LEGEND, show_winners

_SHORT = {"refused": "ref", "footprint": "mem", "screen": "wrong"}


class RunConsole:
    def __init__(self, stream: TextIO, *, verbose: bool = False) -> None:
        self._screen = Screen(stream)
        self._lines = lines.KeyLines(verbose=verbose)
        self._bar: progress.Progress | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._say(
                Tag.DEVICE, ": ".join(filter(None, (f"{event.device}, Triton {event.triton}", event.remark)))
            )
        elif isinstance(event, Notice):
            self._say(event.tag, event.text)
        elif isinstance(event, KeyFinished):
            for tag, text in self._lines.of(event):
                self._say(tag, text)
        elif isinstance(event, Progress):
            self._advance(event)
        else:
            self.close()
            self._conclude(event.result)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _say(self, tag: Tag | None, text: str) -> None:
        if tag:
            self._screen.tagged(tag, text)
        else:
            self._screen.line(text)

    def _advance(self, event: Progress) -> None:
        if self._screen.terminal is None:
            return
        if self._bar is None:
            self._bar = progress.Progress(
                progress.SpinnerColumn("line"),
                progress.BarColumn(bar_width=24),
                progress.TextColumn("{task.completed}/{task.total} keys"),
                progress.TimeRemainingColumn(compact=True),
                progress.TextColumn("left  {task.description}"),
                console=self._screen.terminal,
                transient=True,
                refresh_per_second=4,
                speed_estimate_period=600,
            )
            self._bar.add_task("")
            self._bar.start()
        compiling = f"{event.compiling} to compile" if event.compiling else ""
        self._bar.update(
            self._bar.task_ids[0], completed=event.done, total=event.total, description=compiling
        )

    def _conclude(self, result: RunResult) -> None:
        screen = self._screen
        for key in result.keys if not result.interrupted and not result.faults else ():
            if key.outcome == Outcome.UNFINISHED:
                screen.tagged(Tag.FAILED, f"{key.key}: {key.reason}")
        if shown := [key for key in result.keys if key.outcome != Outcome.UNFINISHED]:
            is_sweep = result.command == "sweep"
            show_winners(
                screen, shown, "excluded" if is_sweep else "verdict", _exclusions if is_sweep else _verdict
            )
            screen.line()
            screen.paragraph(LEGEND, "dim")
        for line in lines.against_library(result.keys) if result.device != INTERPRETER else ():
            screen.paragraph(line)
        if result.store:
            screen.line(f"Store: {result.store}")
        screen.line(f"Journal and log: {result.run_directory}")
        screen.tagged(Tag.SUMMARY, lines.summary(result))


def _verdict(result: KeyResult) -> str:
    return result.outcome


def _exclusions(result: KeyResult) -> str:
    counts = [f"{result.verdicts[v]} {_SHORT.get(v, v)}" for v in EXCLUDING if v in result.verdicts]
    is_plain = result.outcome in (Outcome.TUNED, Outcome.REPLAYED, Outcome.TRIED)
    return ", ".join(
        [*(() if is_plain else (result.outcome,)), *(("partial",) if result.partial else ()), *counts]
    )
