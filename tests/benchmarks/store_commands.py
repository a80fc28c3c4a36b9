"""Times each store command, as a new process, on stores of 1,000 and 10,000 entries. It needs no GPU.

All the entries are buckets of one kernel, which is the hardest case for finding overlaps.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(REPOSITORY))

from nbxtune.devices.discovery import triton_version  # noqa: E402
from nbxtune.model.keys import Bucket  # noqa: E402
from tests.built import CARD, entry, launching, raced, run_of, store_of  # noqa: E402

SIZES = (1_000, 10_000)
REPEATS = 3
MOST_GROWTH = 12
COMMANDS = {
    "show-store": "show-store --store old",
    "show-store --json": "show-store --store old --json",
    "diff, with every entry changed": "diff old new",
    "merge into an empty store": "merge old --store scratch",
    "merge that replaces every entry": "merge new --store scratch",
    "prune of every entry": "prune --store scratch",
    "export --format csv": "export --store old --out winners.csv",
    "export --format python": "export --store old --out winners.py",
    "report of a run of every entry": "report run --store old --out report.md",
}
STARTS_FROM = {"merge that replaces every entry": "old", "prune of every entry": "stale"}
LOOKUP = f"import nbxtune; nbxtune.set_store('old'); nbxtune.lookup('c/k', device={CARD!r}, n=1)"


def build(folder, size):
    proof = launching("k", dict.fromkeys("abc", "fp16 2-d contiguous"), readers={"n": "n"}, untuned=())
    old = [entry(Bucket(16 * n + 1, 16 * n + 16), triton=triton_version(), proof=proof) for n in range(size)]
    store_of(folder / "old", *old)
    store_of(folder / "new", *(replace(each, config={"BLOCK": 128}, time_us=50.0) for each in old))
    store_of(folder / "stale", *(replace(each, status="stale") for each in old))
    run_of(folder / "run", [raced(each) for each in old])


def seconds(folder, arguments, starts_from=None):
    environment = {name: value for name, value in os.environ.items() if name != "NBXTUNE_STORE"}
    environment["PYTHONPATH"] = str(REPOSITORY)
    times = []
    for _ in range(REPEATS):
        shutil.rmtree(folder / "scratch", ignore_errors=True)
        if starts_from:
            shutil.copytree(folder / starts_from, folder / "scratch")
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, check=True
        )
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main(scratch):
    for size in SIZES:
        build(scratch / str(size), size)
    runs = {name: ["-m", "nbxtune", *line.split()] for name, line in COMMANDS.items()}
    runs["a program's first lookup"] = ["-c", LOOKUP]
    too_steep = []
    for name, arguments in runs.items():
        few, many = (seconds(scratch / str(size), arguments, STARTS_FROM.get(name)) for size in SIZES)
        print(f"{name:32} {few:5.2f} s for {SIZES[0]:,}, {many:5.2f} s for {SIZES[1]:,}", flush=True)
        too_steep += [name] * (many > MOST_GROWTH * few)
    return f"Grew more than {MOST_GROWTH} times: {', '.join(too_steep)}" if too_steep else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
