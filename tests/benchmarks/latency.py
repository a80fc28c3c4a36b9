"""What reading a store costs: lookups, listing, and the command's own start."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path

import reference
import torch

import nbxtune
from nbxtune.model.keys import Bucket, Key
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


def main(folder):
    campaign = reference.campaign({"BM": [32], "BN": [32], "BK": [32]}, kernels=["matmul"])
    campaign["kernels"]["matmul"] |= {"shapes": {"M": 32, "N": 32, "K": 32}, "buckets": {"M": "pow2"}}
    os.environ["NBXTUNE_STORE"] = str(folder / "store")
    with open(os.devnull, "w") as quiet:
        nbxtune.sweep(reference.write(folder, "c.json", campaign), out=folder / "runs", console=quiet)
    lookup = functools.partial(nbxtune.lookup, "reference/matmul", dtype=torch.float16, M=32, N=32, K=32)
    print(f"a repeated lookup: {best_us(lookup):.2f} us")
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
