"""What the card's timer measures."""

import pytest
import torch

from tests.support import axpy

pytestmark = pytest.mark.gpu


def test_warm_timing_tells_apart_kernels_of_a_few_microseconds(project):
    project.write(
        "short.py",
        """
        import torch, triton, triton.language as tl
        from pace import dawdle

        @triton.jit
        def kernel(x, out, steps, TWIN: tl.constexpr):
            at = tl.arange(0, 64)
            tl.store(out + at, dawdle(tl.load(x + at), steps))

        def run(x):
            out = torch.empty_like(x)
            kernel[(1,)](x, out, 20, 0)
            return out
        """,
    )
    kernel = {"kernel": "short.py:kernel", "call": "short.py:run", "reference": "hazards.py:copied"}
    kernel |= {"inputs": {"x": [64]}, "grid": {"steps": [30, 20], "TWIN": [0, 1]}, "timing": "warm"}
    project.run("sweep", project.campaign(k=kernel))
    (entry,) = project.entries()
    timing = entry["timing"]
    assert (entry["config"]["steps"], timing["runner_up"]["steps"], timing["mode"]) == (20, 20, "warm")
    assert timing["clocks_mhz"]["sm"] > 0


def test_a_time_less_its_overhead_is_the_profilers(project):
    kernel = axpy(shapes={"n": 1024}, grid={"BLOCK": [1024]})
    project.run("sweep", project.campaign(k=kernel))
    (entry,) = project.entries()
    x = torch.ones(1024, device="cuda")
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profiler:
        for _ in range(10):
            torch.add(x, x)
        torch.cuda.synchronize()
    profiled_us = max(event.device_time for event in profiler.key_averages())
    # The profiled kernel finds its inputs in L2, which saves it about a microsecond.
    assert entry["time_us"] - entry["timing"]["overhead_us"] == pytest.approx(profiled_us, abs=1.5)


def test_clean_timing_spares_a_kernel_the_write_back_of_the_flush(project):
    kernel = axpy(shapes={"n": 2**22}, grid={"BLOCK": [2048]}, values="declared")
    project.run("sweep", project.campaign(**{mode: kernel | {"timing": mode} for mode in ("cold", "clean")}))
    entries = {entry["timing"]["mode"]: entry for entry in project.entries()}
    cold, clean = entries["cold"], entries["clean"]
    assert clean["time_us"] < 0.95 * cold["time_us"]
    assert clean["timing"]["control_us"] == pytest.approx(cold["timing"]["control_us"], rel=0.15)


def test_a_slow_host_is_no_part_of_a_configs_time(project):
    project.write(
        "idle.py",
        """
        import time, sound

        def run(x, y, config):
            time.sleep(config["HOST_MS"] / 1000)
            return sound.axpy(x, y)
        """,
    )
    kernel = axpy(kernel=None, call="idle.py:run", grid={"HOST_MS": [0, 3]})
    assert min(project.run("sweep", project.campaign(k=kernel)).candidates()[3]["samples_us"]) < 1000


def test_cold_timing_leaves_no_input_in_the_cache(project):
    project.write(
        "chain.py",
        """
        import torch, triton, triton.language as tl

        @triton.jit
        def kernel(links, out, hops):
            at = 0
            for _ in range(hops):
                at = tl.load(links + at)
            tl.store(out, at)

        def run(links):
            out = links.new_empty(1)
            kernel[(1,)](links, out, len(links) // 256)
            return out

        def inputs(n, device):
            return {"links": torch.arange(n, dtype=torch.int32, device=device) + 256}

        def reference(links):
            return links[-256:-255].clone()
        """,
    )
    kernel = {"kernel": "chain.py:kernel", "call": "chain.py:run", "reference": "chain.py:reference"}
    kernel |= {"inputs": "chain.py:inputs", "shapes": {"n": 2**18}, "grid": {"num_warps": [1]}}
    modes = {mode: axpy(**kernel, timing=mode) for mode in ("cold", "warm")}
    project.run("sweep", project.campaign(**modes))
    times_us = {entry["timing"]["mode"]: entry["time_us"] for entry in project.entries()}
    assert times_us["cold"] > 1.3 * times_us["warm"]
