"""What reading a store costs: lookups, served launches, listing, and the command's own start.

The served launch is measured only on a card.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

import plain_kernels
import reference
import torch

import nbxtune
from nbxtune.core.keys import Bucket, Key
from nbxtune.store.store import Store

ENTRIES = 10_000
COMMAND = [sys.executable, "-m", "nbxtune"]
FIRST_LOOKUP = """
import time
began = time.perf_counter()
import nbxtune
nbxtune.lookup("many/matmul", dtype="fp16", M=77_777, N=32, K=32)
print(time.perf_counter() - began)
"""


def best_us(action, number=2000):
    return min(timeit.repeat(action, number=number, repeat=15)) / number * 1e6


def wall_s(*arguments):
    run = functools.partial(subprocess.run, [*COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL)
    return statistics.median(timeit.repeat(run, number=1, repeat=3))


def launch_costs():
    a, b = (torch.randn(32, 32, dtype=torch.float16, device="cuda") for _ in range(2))
    launch = functools.partial(plain_kernels.matmul, a, b)
    plain_us = best_us(launch, 500)
    with nbxtune.serve("error"):
        served_us = best_us(launch, 500)
        began = time.perf_counter()
        for rows in range(17, 32):
            plain_kernels.matmul(a[:rows], b)
        first_us = (time.perf_counter() - began) / 15 * 1e6
    print(f"a launch: {plain_us:.1f} us plain, {served_us:.1f} us served, {first_us:.0f} us at a new size")


def main(folder):
    campaign = reference.campaign({"BM": [32], "BN": [32], "BK": [32]}, kernels=["matmul"])
    campaign["kernels"]["matmul"] |= {"shapes": {"M": 32, "N": 32, "K": 32}, "buckets": {"M": "pow2"}}
    os.environ["NBXTUNE_STORE"] = str(folder / "store")
    with open(os.devnull, "w") as quiet:
        nbxtune.sweep(reference.write(folder, "c.json", campaign), out=folder / "runs", console=quiet)
    lookup = functools.partial(nbxtune.lookup, "reference/matmul", dtype=torch.float16, M=32, N=32, K=32)
    print(f"a repeated lookup: {best_us(lookup):.2f} us")
    if torch.cuda.is_available():
        launch_costs()
    print(f"--help: {wall_s('--help'):.2f} s")
    committed = reference.HERE.parent.parent / "results" / "store"
    print(f"show-store of sr.yaml's entries: {wall_s('show-store', 'sr', '--store', committed):.2f} s")

    store = Store(folder / "store")
    (model,) = store.list().entries
    store.folder(model.device, model.triton, "many/matmul").mkdir(parents=True)
    for index in range(ENTRIES):
        key = Key(
            "many/matmul", "fp16", (("M", Bucket(16 * index + 1, 16 * index + 16)), ("N", 32), ("K", 32))
        )
        store.path(model.device, model.triton, key).write_text(replace(model, key=key).dumps())
    first = subprocess.run([sys.executable, "-c", FIRST_LOOKUP], check=True, capture_output=True).stdout
    print(f"the first lookup in {ENTRIES:,} entries, with the import: {float(first):.2f} s")
    print(f"show-store of them: {wall_s('show-store'):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
