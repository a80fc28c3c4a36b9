"""Makes a program's call once. With --measure, also prints its error and device time.

With --wall as well, it prints the call's wall time, plain and under `nbxtune.serve`.
"""

import contextlib
import functools
import json
import statistics
import sys
import time
import timeit

import torch
import triton
from torch.profiler import ProfilerActivity, profile

CALLS, WALL_ROUNDS = 20, 15
_measured = []


def run(name, call, error_of, tolerance, captured=True):
    """A call that is not `captured` is made only with --measure, so the tuner never sees it."""
    if "--measure" not in sys.argv:
        if captured:
            call()
        return
    launched, benchmarks, compiles = set(), [], []

    def note(metadata):
        launched.add(metadata.get()["name"])

    def counted(*args, **kwargs):
        benchmarks.append(None)
        return bench(*args, **kwargs)

    bench, triton.runtime.Autotuner._bench = triton.runtime.Autotuner._bench, counted
    triton.knobs.compilation.listener = lambda cache_hit, **_: compiles.append(not cache_hit)
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    first_s = time.perf_counter() - began
    triton.runtime.Autotuner._bench = bench
    triton.knobs.runtime.launch_enter_hook.add(note)
    error = error_of(call())
    triton.knobs.runtime.launch_enter_hook.remove(note)
    assert error < tolerance, f"{name} is {error} away from fp64"
    figures = {"first_s": first_s, "benchmarks": len(benchmarks), "compiles": sum(compiles)}
    figures |= wall_times(call) if "--wall" in sys.argv else {}
    _measured.append((call, launched, {"name": name, "error": error, **figures}))


def report():
    """Profiles each call, and prints its figures. It comes last, as the profiler slows later launches."""
    while _measured:
        call, launched, figures = _measured.pop(0)
        device_us = {kernel: us for kernel, us in device_times(call).items() if kernel in launched}
        print(json.dumps({**figures, "device_us": device_us}))


def run_with_gradients(name, function, reference, tensors, tolerance, captured=True):
    """Runs `function` forward and backward. Its result and gradients must match `reference` in fp64."""
    given = [tensor.requires_grad_() for tensor in tensors]

    @functools.cache
    def upstream(shape):
        return torch.randn(shape, device=given[0].device).to(given[0].dtype)

    def both_ways(forward, arguments):
        result = forward(*arguments)
        return result, *torch.autograd.grad(result, arguments, upstream(result.shape).to(result.dtype))

    def error_of(found):
        wide = [tensor.detach().double().requires_grad_() for tensor in given]
        return max(map(relative_error, found, both_ways(reference, wide)))

    run(name, lambda: both_ways(function, given), error_of, tolerance, captured)


def wall_times(call):
    """The median time of one call, until the card has finished it.

    The two sides take turns in one process, since two processes can differ by more than serving changes.
    """
    import nbxtune

    def finished():
        call()
        torch.cuda.synchronize()

    sides = {"plain_wall_us": contextlib.nullcontext, "served_wall_us": nbxtune.serve}
    seconds = {name: [] for name in sides}
    for _ in range(WALL_ROUNDS):
        for name, side in sides.items():
            with side():
                # The first call reads the store.
                finished()
                seconds[name] += timeit.repeat(finished, number=1, repeat=CALLS)
    return {name: statistics.median(each) * 1e6 for name, each in seconds.items()}


def device_times(call):
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    return {event.key: event.device_time_total / CALLS for event in profiler.key_averages()}


def relative_error(found, expected):
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm())
