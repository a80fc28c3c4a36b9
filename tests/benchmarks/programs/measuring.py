"""Makes a program's call once. With --measure, also prints its error and its kernels' device time."""

import json
import sys
import time

import torch
import triton
from torch.profiler import ProfilerActivity, profile

CALLS = 20


def run(name, call, error_of, tolerance):
    if "--measure" not in sys.argv:
        call()
        return
    launched, benchmarks = set(), []

    def note(metadata):
        launched.add(metadata.get()["name"])

    def counted(*args, **kwargs):
        benchmarks.append(None)
        return bench(*args, **kwargs)

    bench, triton.runtime.Autotuner._bench = triton.runtime.Autotuner._bench, counted
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    first_s = time.perf_counter() - began
    triton.runtime.Autotuner._bench = bench
    triton.knobs.runtime.launch_enter_hook.add(note)
    error = error_of(call())
    triton.knobs.runtime.launch_enter_hook.remove(note)
    assert error < tolerance, f"{name} is {error} away from fp64"
    device_us = {kernel: us for kernel, us in device_times(call).items() if kernel in launched}
    figures = {"first_s": first_s, "benchmarks": len(benchmarks), "error": error, "device_us": device_us}
    print(json.dumps({"name": name, **figures}))


def device_times(call):
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    return {event.key: event.device_time_total / CALLS for event in profiler.key_averages()}


def relative_error(found, expected):
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm())
