"""Measures a program with the best configs of a hand-written grid, using no code of nbxtune's:

    hand_grid.py PROGRAM [ARG...]

It records the launches of the kernels in GRIDS, and profiles every config on each. Then it runs the program
with --measure, and gives each launch its fastest config.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import runpy
import statistics
import sys
from pathlib import Path

import torch
import triton
from torch.profiler import ProfilerActivity, profile

SAMPLES = 5
SIDES = (16, 32, 64, 128, 256)
launch = triton.JITFunction.run


def gemm_configs(_):
    for rows, columns, depth, warps, stages in itertools.product(SIDES, SIDES, SIDES[2:], (4, 8), (3, 4, 6)):
        if 2 <= rows * columns / (32 * warps) <= 128 and 2 * (rows + columns) * depth * stages <= 227 * 1024:
            tiles = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": columns, "BLOCK_SIZE_K": depth}
            yield {**tiles, "num_warps": warps, "num_stages": stages}


def attention_configs(own):
    steps = (32, 64, 128)
    for tile, rows, columns, slices, warps, stages in itertools.product(
        (64, 128), steps, steps, (1, 2), (4, 8), (2, 3, 4)
    ):
        if max(rows, columns) <= tile and 16 * warps <= tile:
            tiles = {"BLOCK_M1": rows, "BLOCK_N1": tile, "BLOCK_M2": tile, "BLOCK_N2": columns}
            grid = (own["grid"][0] * own["BLOCK_N1"] // tile, *own["grid"][1:])
            yield {
                **tiles,
                "BLK_SLICE_FACTOR": slices,
                "num_warps": warps,
                "num_stages": stages,
                "grid": grid,
            }


GRIDS = {"gemm_kernel": gemm_configs, "_attn_bwd": attention_configs}


def run_program(on_launch, *more):
    triton.JITFunction.run = on_launch
    script, arguments = sys.argv[1], sys.argv[2:]
    sys.path.insert(0, str(Path(script).parent))
    own_argv, sys.argv = sys.argv, [script, *arguments, *more]
    runpy.run_path(script, run_name="__main__")
    sys.argv = own_argv


def identity(kernel, args):
    return kernel.__name__, *(each for each in args if isinstance(each, int))


def recorded_launches():
    """For each launch of a kernel in GRIDS, its configs, and a function that launches one."""
    found = {}

    def record(kernel, *args, **kwargs):
        if kernel.__name__ in GRIDS:
            configs = list(GRIDS[kernel.__name__](kwargs))
            found[identity(kernel, args)] = configs, functools.partial(launch, kernel, *args, **kwargs)

    autotune, triton.runtime.Autotuner.run = triton.runtime.Autotuner.run, lambda *_, **__: None
    run_program(record)
    triton.runtime.Autotuner.run = autotune
    return found


def compile_share(share, shares):
    for configs, run in recorded_launches().values():
        for config in configs[share::shares]:
            run(**config, warmup=True)


def fastest(configs, run):
    fitting = []
    for config in configs:
        with contextlib.suppress(triton.OutOfResources):
            run(**config)
            fitting.append(config)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for config in fitting * SAMPLES:
            run(**config)
        torch.cuda.synchronize()
    launches = (event for event in profiler.events() if event.name in GRIDS)
    times = [event.device_time for event in sorted(launches, key=lambda event: event.time_range.start)]
    assert len(times) == SAMPLES * len(fitting)
    best = fitting[min(range(len(fitting)), key=lambda i: statistics.median(times[i :: len(fitting)]))]
    print(f"the best of {len(fitting)} configs: {best}", file=sys.stderr)
    return best


def main():
    cores = len(os.sched_getaffinity(0))
    # The pool is forked before this process opens the card.
    with multiprocessing.get_context("fork").Pool(cores, maxtasksperchild=1) as pool:
        pool.starmap(compile_share, [(share, cores) for share in range(cores)], chunksize=1)
    best = {name: fastest(*each) for name, each in recorded_launches().items()}

    def with_the_best(kernel, *args, **kwargs):
        return launch(kernel, *args, **kwargs | best.get(identity(kernel, args), {}))

    run_program(with_the_best, "--measure")


if __name__ == "__main__":
    main()
