"""Records every config's times on a card, as a file for `sweep --replay`: record.py FOLDER [SPACE...]

Each config gets 6 cold samples. Those within 1.3 x of their key's best get 60 in their place.
"""

import functools
import gzip
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import torch
import triton
import triton.language as tl


@triton.jit
def attention_kernel(q, k, v, out, LQ, LK, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head, lanes = tl.program_id(1), tl.arange(0, D)[None, :]
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    queries = tl.load(q + (head * LQ + rows) * D + lanes, mask=rows < LQ, other=0.0)
    peak, weight = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, D), tl.float32)
    for start in range(0, LK, BN):
        places = start + tl.arange(0, BN)
        at, inside = (head * LK + places[:, None]) * D + lanes, places[:, None] < LK
        scores = tl.dot(queries, tl.load(k + at, mask=inside, other=0.0).T) * D**-0.5
        scores = tl.where(places[None, :] < LK, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, shares = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = tl.dot(shares.to(tl.float16), tl.load(v + at, mask=inside, other=0.0), total * fade[:, None])
        peak, weight = new_peak, weight * fade + tl.sum(shares, 1)
    tl.store(out + (head * LQ + rows) * D + lanes, (total / weight[:, None]).to(tl.float16), mask=rows < LQ)


@triton.jit
def norms_kernel(x, out, M, N, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, N, COLUMNS, num_stages=STAGES):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        part = tl.load(x + rows[:, None] * N + columns, mask=(rows[:, None] < M) & (columns < N), other=0.0)
        total += part.to(tl.float32) * part.to(tl.float32)
    tl.store(out + rows, tl.sqrt(tl.sum(total, 1)).to(tl.float16), mask=rows < M)


def half(*sizes):
    return torch.randn(sizes, dtype=torch.float16, device="cuda")


def attention(heads, LQ, LK):
    tensors = [half(heads, length, 64) for length in (LQ, LK, LK, LQ)]
    return attention_kernel, lambda meta: (triton.cdiv(LQ, meta["BM"]), heads), (*tensors, LQ, LK, 64)


def norms(M, N):
    return norms_kernel, lambda meta: (triton.cdiv(M, meta["ROWS"]),), (half(M, N), half(M), M, N)


SIDES = [16, 32, 64, 128]
SPACES = {
    "attention": (
        attention,
        {"BM": SIDES, "BN": [*SIDES, 256], "num_warps": [2, 4, 8], "num_stages": [1, 2, 3, 4]},
        [
            {"heads": heads, "LQ": queries, "LK": keys}
            for heads, queries, keys in [
                *((8, 256, 256), (32, 16, 4096), (256, 16, 1024), (16, 1024, 1024)),
                *((32, 4096, 4096), (64, 4096, 80), (4, 2048, 8192), (1024, 64, 64)),
            ]
        ],
    ),
    "norms": (
        norms,
        {
            "ROWS": [1, 2, 4, 8, 16],
            "COLUMNS": [64, 128, 256, 512, 1024, 2048],
            "num_warps": [1, 2, 4, 8, 16],
            "STAGES": [1, 2, 3],
        },
        [
            {"M": rows, "N": columns}
            for rows, columns in [
                *((262144, 64), (65536, 256), (16384, 768), (8192, 4096)),
                *((1024, 32000), (128, 131072), (16, 262144), (512, 1024)),
            ]
        ],
    ),
}


def compile_one(name, config):
    """Returns the seconds that it took, and the binary's shared memory."""
    launch, _, shapes = SPACES[name]
    kernel, grid, arguments = launch(**shapes[0])
    began = time.perf_counter()
    binary = kernel.warmup(*arguments, grid=grid, **config)
    return round(time.perf_counter() - began, 2), binary.metadata.shared


def configs_of(name):
    grid = SPACES[name][1]
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def times_us(name, shape):
    import judge

    kernel, grid, arguments = SPACES[name][0](**shape)
    runs = [functools.partial(kernel[grid], *arguments, **config) for config in configs_of(name)]
    runs = {place: run for place, run in enumerate(runs) if judge.launchable(run)}
    found = dict(zip(runs, judge.samples_ms(list(runs.values()), 6), strict=True))
    best_ms = min(map(statistics.median, found.values()))
    close = [place for place in found if statistics.median(found[place]) < 1.3 * best_ms]
    found |= zip(close, judge.samples_ms([runs[place] for place in close], 60), strict=True)
    return [
        [round(ms * 1e3, 2) for ms in found.get(place, ())] or None for place in range(len(configs_of(name)))
    ]


def main(folder, names):
    # The pool is forked before this process opens the card.
    with multiprocessing.get_context("fork").Pool() as pool:
        compiled = {n: pool.starmap(compile_one, [(n, c) for c in configs_of(n)], chunksize=1) for n in names}
    for name in names:
        seconds, shared_bytes = zip(*compiled[name], strict=True)
        recording = {
            "device": torch.cuda.get_device_name(),
            "triton": triton.__version__,
            "configs": configs_of(name),
            "compile": {name: {"seconds": seconds, "shared_bytes": shared_bytes}},
            "keys": [{"kernel": name, "shape": s, "us": times_us(name, s)} for s in SPACES[name][2]],
        }
        (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(recording).encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(SPACES))
