"""Times calls with CUDA events, and keeps the host's launch cost out of the timed span.

The host must queue a whole sample before the card reaches it, or the card would wait for the host between the
two events. If the card catches up, it is given a sleep to run and the sample is taken again. So a busy host
cannot change a time.

The cache flush before each sample is timed too, as a control. It is always the same work, so it is slow only
when something else is using the card.
"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from nbxtune.devices.interface import Run
from nbxtune.model.spec import Timing
from nbxtune.model.trials import Limits, Samples

# The cache is not strictly least-recently-used, so it takes more than its own size to empty it.
_FLUSH_PER_CACHE_BYTE = 2
_MIN_FLUSH_BYTES = 32 * 2**20
# AMD's cards have a last-level cache behind the L2 that they report. An MI300X reports 4 MB, and has this.
_AMD_LAST_LEVEL_BYTES = 256 * 2**20
_CYCLES_PER_US = 2000
# The card sleeps this long before a batch of samples, so that the host gets ahead.
_HEAD_START_US = 300.0
_MIN_RETRY_WAIT_US = 600.0
_ATTEMPTS = 5
# After this long without work a card may have lowered its clocks.
_IDLE_S = 0.25
_WARM_UP_FLUSHES = 150
_CLOCK_INTERVAL_S = 0.5
# An idle card runs an empty kernel in tens of microseconds. Another process's time slice takes milliseconds.
_PROMPT_ANSWER_S = 300e-6
# Enough controls to span several time slices. A few short samples could fall between two, and miss them.
_CONTROLS_WHEN_BUSY = 256
_CONTROLS_WHEN_WARM = 32
# A CUDA graph repeats a short call to fill this much time, so that the events' own cost is negligible.
_GRAPH_SPAN_US = 200.0
_MAX_REPEATS = 32
_OVERHEAD_SAMPLES = 9
# What a profiler shows for a kernel that does nothing, on an H100.
_EMPTY_KERNEL_US = 0.9
# What one load and one store add to that.
_MEMORY_LATENCY_US = 1.0


def flush_bytes(l2_bytes: int, backend: str) -> int:
    """Returns how much must be written to push everything else out of a card's caches."""
    cache_bytes = max(l2_bytes, _AMD_LAST_LEVEL_BYTES) if backend == "amd" else l2_bytes
    return max(_FLUSH_PER_CACHE_BYTE * cache_bytes, _MIN_FLUSH_BYTES)


class _Events(NamedTuple):
    """The CUDA events of one sample."""

    control: Any
    flushed: Any
    start: Any
    end: Any


class SharedTimerState:
    """The flush buffer, events and readings that all timers of a card share."""

    def __init__(self, flush_bytes: int, read_clocks: Callable[[], dict[str, int]]) -> None:
        buffer = torch.empty(flush_bytes // 4, dtype=torch.int32, device="cuda")
        self.flush, self._flush_bytes = buffer.zero_, flush_bytes
        # The flush leaves L2 full of lines that are yet to be written back. Reading the buffer evicts them.
        self.write_back = buffer.amax
        self.quiet_control_us = math.inf
        self.busy_at = -math.inf
        self._events: list[_Events] = []
        self._read_clocks = read_clocks
        self._clocks: tuple[float, dict[str, int]] = (-math.inf, {})

    def events(self, samples: int) -> list[_Events]:
        """Returns reusable events for each sample."""
        while len(self._events) < samples:
            self._events.append(_Events(*(torch.cuda.Event(enable_timing=True) for _ in _Events._fields)))
        return self._events[:samples]

    def warm_up(self) -> None:
        """Raises the clocks of a card that has been idle."""
        if time.monotonic() - self.busy_at > _IDLE_S:
            for _ in range(_WARM_UP_FLUSHES):
                self.flush()

    def answers_promptly(self) -> bool:
        """Tells whether the card seems free of other processes' work."""
        stream = torch.cuda.current_stream()
        stream.synchronize()
        began = time.perf_counter()
        _sleep_on_card(1)
        stream.synchronize()
        return time.perf_counter() - began < _PROMPT_ANSWER_S

    @functools.cached_property
    def overhead_us(self) -> float:
        """The time that the events and the launch add to a cold sample, beyond the kernel's own."""
        return max(
            0.0, statistics.median(self.time_empty_kernel(_OVERHEAD_SAMPLES).times_us) - _EMPTY_KERNEL_US
        )

    @property
    def limits(self) -> Limits:
        """The card's least launch time, and its memory's speed as measured by the cache flush."""
        empty_us = self.overhead_us + _EMPTY_KERNEL_US
        writing_us = max(0.0, self.quiet_control_us - empty_us)
        return Limits(empty_us + _MEMORY_LATENCY_US, writing_us / self._flush_bytes)

    def time_empty_kernel(self, samples: int) -> Samples:
        """Times a kernel that does nothing, with a timed cache flush before each sample."""
        calls = [_TimedCall(functools.partial(_sleep_on_card, 0))] * samples
        return EventTimer(self, "cold", None)._time(calls, lambda _: None)

    def clocks_mhz(self) -> dict[str, int]:
        if time.monotonic() - self._clocks[0] > _CLOCK_INTERVAL_S:
            self._clocks = (time.monotonic(), self._read_clocks())
        return self._clocks[1]


@dataclass
class _TimedCall:
    """A call to be timed, and what has been learnt about it."""

    launch: Run
    repeats: int = 1
    host_us: float = math.inf
    """The least time that the host has taken to queue one sample."""
    waits_for_card: bool = False
    """The call synchronises with the card, so the host's time cannot be kept out of its samples."""


class EventTimer:
    """Times calls with CUDA events, with a cold, clean or warm cache."""

    def __init__(
        self,
        shared: SharedTimerState,
        timing: Timing,
        restore: Callable[[], None] | None,
        *,
        may_graph: bool = True,
    ) -> None:
        self._shared = shared
        self._restore = restore or (lambda: None)
        self._warm, self._clean = timing == "warm", timing == "clean"
        self._uses_graphs = self._warm and may_graph
        self._calls: dict[Run, _TimedCall] = {}
        # A call that changes its inputs cannot be repeated inside the timed span.
        self._repeats = 1 if restore else 0
        self._graph_pool: Any = None

    def sample(self, runs: Sequence[Run], at: Callable[[int], None]) -> Samples:
        shared = self._shared
        shared.warm_up()
        is_busy = not shared.answers_promptly()
        control_us = shared.time_empty_kernel(_CONTROLS_WHEN_BUSY).control_us if is_busy else []
        for position, run in enumerate(runs):
            if run not in self._calls:
                at(position)
                self._calls[run] = self._graphed(run) if self._uses_graphs else _TimedCall(run)
        samples = self._time([self._calls[run] for run in runs], at)
        samples = replace(samples, control_us=[*control_us, *samples.control_us])
        if self._warm:
            return samples
        return replace(samples, overhead_us=shared.overhead_us, limits=shared.limits)

    def _time(self, calls: Sequence[_TimedCall], at: Callable[[int], None]) -> Samples:
        shared = self._shared
        events = shared.events(len(calls))
        stream = torch.cuda.current_stream()
        _sleep_on_card(_HEAD_START_US)
        for position, (call, own_events) in enumerate(zip(calls, events, strict=True)):
            at(position)
            self._queue(call, own_events, stream)
        clocks = shared.clocks_mhz()
        times_us, control_us = [], []
        for position, (call, (control, flushed, start, end)) in enumerate(zip(calls, events, strict=True)):
            at(position)
            end.synchronize()
            times_us.append(start.elapsed_time(end) * 1e3 / call.repeats)
            if not call.waits_for_card and not self._warm:
                control_us.append(control.elapsed_time(flushed if self._clean else start) * 1e3)
        if self._warm:
            # There is no flush between its samples to serve as the control.
            control_us = shared.time_empty_kernel(_CONTROLS_WHEN_WARM).control_us
        if len(control_us) >= 3:
            shared.quiet_control_us = min(shared.quiet_control_us, statistics.median(control_us))
        shared.busy_at = time.monotonic()
        quiet_us = shared.quiet_control_us if math.isfinite(shared.quiet_control_us) else None
        return Samples(times_us, control_us, quiet_us, clocks)

    def _queue(self, call: _TimedCall, events: _Events, stream: Any) -> None:
        """Queues one sample. If the card had to wait for the host, queues it again after a sleep kernel."""
        control, flushed, start, end = events
        slow_host = _HEAD_START_US < call.host_us < math.inf
        wait_us = 1.5 * call.host_us if slow_host and not call.waits_for_card else 0.0
        for _ in range(_ATTEMPTS):
            began = time.perf_counter()
            if wait_us:
                _sleep_on_card(wait_us)
            if self._warm:
                self._restore()
                call.launch()
            self._restore()
            control.record(stream)
            if not self._warm:
                self._shared.flush()
            if self._clean:
                flushed.record(stream)
                self._shared.write_back()
            start.record(stream)
            call.launch()
            end.record(stream)
            host_us = (time.perf_counter() - began) * 1e6
            # A first launch may load its binary, which waits for all that is queued. A sleep as long as
            # that would be waited for by the next load, and so the sleeps would grow with each config.
            needed_us = 0.0 if call.host_us == math.inf else min(host_us, call.host_us + 2 * wait_us)
            call.host_us = min(call.host_us, host_us)
            if call.waits_for_card or not control.query():
                return
            wait_us = max(_MIN_RETRY_WAIT_US, 2 * needed_us)
        call.waits_for_card = True

    def _graphed(self, run: Run) -> _TimedCall:
        """Captures the call in a CUDA graph, unless it synchronises with the card."""
        plain = _TimedCall(run)
        time_us = self._time([plain], lambda _: None).times_us[0]
        if plain.waits_for_card:
            return plain
        # All candidates repeat equally often, so that the events' cost adds the same to each.
        self._repeats = self._repeats or max(1, min(_MAX_REPEATS, int(_GRAPH_SPAN_US / max(time_us, 1.0))))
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
        return _TimedCall(graph.replay, self._repeats)


@functools.cache
def _capture_stream() -> Any:
    """Returns a stream whose cuBLAS workspace exists already, since a capture cannot allocate one."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.current_blas_handle()
    return stream


def _sleep_on_card(microseconds: float) -> None:
    torch.cuda._sleep(int(microseconds * _CYCLES_PER_US))
