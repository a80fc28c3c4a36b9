"""Times calls with CUDA events, and keeps the host's launch cost out of the timed span.

A sample counts only if the card had not reached it by the time that the host had queued all of it. When the
card catches up, it is made to wait and the sample is taken again. So a busy host cannot move a time.
"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nbxtune.core.trials import Samples
from nbxtune.devices.interface import Run

# The cache is not strictly least-recently-used, so it takes more than its own size to empty it.
_FLUSH_PER_L2_BYTE = 2
_SMALLEST_FLUSH_BYTES = 32 * 2**20
_CYCLES_PER_US = 2000
_HEAD_START_US = 300.0
_LEAST_RETAKE_WAIT_US = 600.0
_ATTEMPTS = 4
# After this long without work a card may have lowered its clocks.
_IDLE_S = 0.25
_WARM_UP_FLUSHES = 150
_CLOCK_READING_S = 0.5
# A card that is ours alone answers in tens of microseconds. Another process keeps it for milliseconds.
_PROMPT_ANSWER_S = 300e-6
# Enough to span several of those turns, which a short race can slip between and a long launch can hide.
_CONTROLS_IN_DOUBT = 256
_CONTROLS_WHEN_WARM = 32
# A graph repeats a short call until this much time has passed, which drowns the events' own cost.
_GRAPH_SPAN_US = 200.0
_MOST_REPEATS = 32


class Track:
    """What all timers of a card share."""

    def __init__(self, l2_bytes: int, read_clocks: Callable[[], dict[str, int]]) -> None:
        self.flush_bytes = max(_FLUSH_PER_L2_BYTE * l2_bytes, _SMALLEST_FLUSH_BYTES)
        self.flush = torch.empty(self.flush_bytes // 4, dtype=torch.int32, device="cuda").zero_
        self.quiet_control_us = math.inf
        self.busy_at = -math.inf
        self._events: list[tuple[Any, Any, Any]] = []
        self._read_clocks = read_clocks
        self._clocks: tuple[float, dict[str, int]] = (-math.inf, {})

    def events(self, samples: int) -> list[tuple[Any, Any, Any]]:
        event = torch.cuda.Event
        while len(self._events) < samples:
            self._events.append(
                (event(enable_timing=True), event(enable_timing=True), event(enable_timing=True))
            )
        return self._events[:samples]

    def warm_up(self) -> None:
        if time.monotonic() - self.busy_at > _IDLE_S:
            for _ in range(_WARM_UP_FLUSHES):
                self.flush()

    def answers_promptly(self) -> bool:
        stream = torch.cuda.current_stream()
        stream.synchronize()
        began = time.perf_counter()
        _hold(1)
        stream.synchronize()
        return time.perf_counter() - began < _PROMPT_ANSWER_S

    def clocks_mhz(self) -> dict[str, int]:
        if time.monotonic() - self._clocks[0] > _CLOCK_READING_S:
            self._clocks = (time.monotonic(), self._read_clocks())
        return self._clocks[1]


@dataclass
class _Runner:
    launch: Run
    repeats: int = 1
    host_us: float = math.inf
    waits_for_card: bool = False
    """It reads a result back, so no head start can hide the host."""


class EventTimer:
    def __init__(self, track: Track, restore: Callable[[], None] | None, *, warm: bool) -> None:
        self._track = track
        self._restore = restore or (lambda: None)
        self._warm = warm
        self._runners: dict[Run, _Runner] = {}
        # A call that changes its inputs cannot be repeated inside the timed span.
        self._repeats = 1 if restore else 0
        self._graph_pool: Any = None

    def sample(self, runs: Sequence[Run], at: Callable[[int], None]) -> Samples:
        self._track.warm_up()
        control_us = [] if self._track.answers_promptly() else self._control_alone(_CONTROLS_IN_DOUBT)
        for position, run in enumerate(runs):
            if run not in self._runners:
                at(position)
                self._runners[run] = self._graphed(run) if self._warm else _Runner(run)
        samples = self._time([self._runners[run] for run in runs], at)
        return replace(samples, control_us=[*control_us, *samples.control_us])

    def _time(self, runners: Sequence[_Runner], at: Callable[[int], None]) -> Samples:
        track = self._track
        events = track.events(len(runners))
        stream = torch.cuda.current_stream()
        _hold(_HEAD_START_US)
        for position, (runner, marks) in enumerate(zip(runners, events, strict=True)):
            at(position)
            self._queue(runner, marks, stream)
        clocks = track.clocks_mhz()
        times_us, control_us = [], []
        for position, (runner, (control, start, end)) in enumerate(zip(runners, events, strict=True)):
            at(position)
            end.synchronize()
            times_us.append(start.elapsed_time(end) * 1e3 / runner.repeats)
            if not runner.waits_for_card and not self._warm:
                control_us.append(control.elapsed_time(start) * 1e3)
        if self._warm:
            # There is no flush between its samples to serve as the control.
            control_us = self._control_alone(_CONTROLS_WHEN_WARM)
        if len(control_us) >= 3:
            track.quiet_control_us = min(track.quiet_control_us, statistics.median(control_us))
        track.busy_at = time.monotonic()
        quiet_us = track.quiet_control_us if math.isfinite(track.quiet_control_us) else None
        return Samples(times_us, control_us, quiet_us, clocks)

    def _queue(self, runner: _Runner, marks: tuple[Any, Any, Any], stream: Any) -> None:
        control, start, end = marks
        slow_host = _HEAD_START_US < runner.host_us < math.inf
        wait_us = 1.5 * runner.host_us if slow_host and not runner.waits_for_card else 0.0
        for _ in range(_ATTEMPTS):
            began = time.perf_counter()
            if wait_us:
                _hold(wait_us)
            if self._warm:
                self._restore()
                runner.launch()
            self._restore()
            control.record(stream)
            if not self._warm:
                self._track.flush()
            start.record(stream)
            runner.launch()
            end.record(stream)
            host_us = (time.perf_counter() - began) * 1e6
            runner.host_us = min(runner.host_us, host_us)
            if runner.waits_for_card or not control.query():
                return
            wait_us = max(_LEAST_RETAKE_WAIT_US, 2 * min(host_us, runner.host_us + 2 * wait_us))
        runner.waits_for_card = True

    def _control_alone(self, samples: int) -> list[float]:
        idle = EventTimer(self._track, None, warm=False)
        return idle._time([_Runner(lambda: None)] * samples, lambda _: None).control_us

    def _graphed(self, run: Run) -> _Runner:
        plain = _Runner(run)
        time_us = self._time([plain], lambda _: None).times_us[0]
        if plain.waits_for_card:
            return plain
        # One count for all entrants, so that the events' cost weighs on each alike.
        self._repeats = self._repeats or max(1, min(_MOST_REPEATS, int(_GRAPH_SPAN_US / max(time_us, 1.0))))
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also collect garbage and empty the allocator, at many times the cost.
        with torch.cuda.stream(_capture_stream()):
            graph.capture_begin(self._graph_pool)
            try:
                for _ in range(self._repeats):
                    run()
            finally:
                graph.capture_end()
        return _Runner(graph.replay, self._repeats)


@functools.cache
def _capture_stream() -> Any:
    """With its own cuBLAS workspace made beforehand, since nothing may be set up during a capture."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.current_blas_handle()
    return stream


def _hold(microseconds: float) -> None:
    torch.cuda._sleep(int(microseconds * _CYCLES_PER_US))
