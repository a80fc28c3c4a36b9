"""The reference sweep's campaign, and what the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
GRID = {"BM": [32, 64, 128], "BN": [32, 64, 128], "BK": [32, 64], "num_warps": [4, 8], "num_stages": [2, 4]}
MATMULS = [
    *((M, 256, 7168) for M in (16, 64, 256, 1024, 4096, 16384)),
    *((M, N, K) for M in (16384, 65536) for N, K in ((432, 144), (144, 288))),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
]
CONVOLUTIONS = [
    (side, side, *channels)
    for side in (128, 256, 448)
    for channels in ((64, 64), (96, 32), (160, 32), (192, 64))
]


def campaign(grid=GRID, kernels=("matmul", "conv"), copies=1):
    """With `copies`, each key is there that many times, told apart by a name that the kernel never sees."""
    described = {
        "matmul": ({"a": ["M", "K"], "b": ["N", "K"]}, ("M", "N", "K"), MATMULS),
        "conv": ({"x": ["H", "W", "CI"], "weight": ["CO", 3, 3, "CI"]}, ("H", "W", "CI", "CO"), CONVOLUTIONS),
    }
    extra = {"copy": list(range(copies))} if copies > 1 else {}
    code = HERE / "plain_kernels.py"
    return {
        "name": "reference",
        "kernels": {
            name: {
                "kernel": f"{code}:{name}_kernel",
                "call": f"{code}:{name}",
                "reference": f"{code}:{name}_reference",
                "dtype": "fp16",
                "inputs": inputs,
                "shapes": [dict(zip(names, sizes, strict=True), **extra) for sizes in shapes],
                "grid": grid,
            }
            for name, (inputs, names, shapes) in described.items()
            if name in kernels
        },
    }


def write(folder, name, document):
    (folder / name).write_text(json.dumps(document))
    return folder / name


def nbxtune(folder, store, *arguments):
    """A command line that keeps its store and its journal in the scratch folder."""
    places = ["--store", folder / store, "--out", folder / "runs"]
    return [sys.executable, "-m", "nbxtune", *arguments, *places, "--device", "cuda", "--json"]


def environment(cache):
    return {**os.environ, "TRITON_CACHE_DIR": str(cache)}


def timed(command, cache):
    """The wall time of a whole process, and the JSON that it prints."""
    began = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=environment(cache), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return time.perf_counter() - began, json.loads(done.stdout)


def label(kernel, shape):
    return f"{kernel.rpartition('/')[2]} {' '.join(map(str, shape.values()))}"


def picks_of(result):
    return {label(key["kernel"], key["key"]): key["config"] for key in result["keys"]}


def judged(folder, campaign_file, picks, cache):
    """Each tuner's regret as (geomean, worst, the worst one's key)."""
    command = [sys.executable, HERE / "judge.py", campaign_file, write(folder, "picks.json", picks)]
    return timed(command, cache)[1]
