"""Tunes a RetNet from 30 steps of random lengths, and compares 200 new steps with the plain program's.

    python tests/benchmarks/changing_sizes.py [--layers 6] [--batch 2] [--budget 1m] [--side-by-side]

It needs a card and flash-linear-attention. The targets: 99% of the launches hit, no kernel takes over 2% more
device time, and after `run --record` and `sweep` a new batch size has no miss. Each side starts with an empty
Triton cache. --side-by-side runs the programs at once, which saves time. Their benchmarks then take turns on
the card, and a program's waits for its turn are left out of its time.
"""

import argparse
import copy
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LEAST_HITS, MOST_SLOWDOWN = 0.99, 1.02
TUNED_STEPS, LOOP_STEPS = 30, 8
NBXTUNE = [sys.executable, "-m", "nbxtune"]
BEGAN = time.perf_counter()


def say(text):
    print(f"[{time.perf_counter() - BEGAN:4.0f} s] {text}", flush=True)


class Side:
    """Runs commands in a folder, with a store and caches of its own."""

    def __init__(self, folder):
        places = {"TRITON_CACHE_DIR": "triton", "NBXTUNE_STORE": "store", "NBXTUNE_CACHE": "cache"}
        for place in places.values():
            (folder / place).mkdir(parents=True)
        variables = {name: str(folder / place) for name, place in places.items()}
        self.folder, self.options = folder, {"cwd": folder, "env": os.environ | variables, "text": True}

    def with_a_copy_of_its_results(self):
        other = copy.deepcopy(self)
        for variable in ("TRITON_CACHE_DIR", "NBXTUNE_STORE"):
            folder = self.options["env"][variable]
            other.options["env"][variable] = shutil.copytree(folder, f"{folder}-copy")
        return other

    def run(self, *command):
        """Returns whether it succeeded, and the seconds that it took."""
        began = time.perf_counter()
        code = subprocess.run(command, check=False, **self.options).returncode
        seconds = time.perf_counter() - began
        say(f"{' '.join(command[len(NBXTUNE) :][:2])} ended with {code}, after {seconds:.1f} s")
        return not code, seconds

    def train(self, *command):
        """Waits until the program has made its steps. It then stays, for `profile`."""
        began, self.log = time.perf_counter(), self.folder / "log"
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen([*command, "--profile"], **pipes, **self.options)
        result = next((line for line in self.process.stdout if line.startswith("{")), "{}")
        self.seconds = time.perf_counter() - began - json.loads(result).get("waited_s", 0)
        say(f"{self.folder.name}: {result.strip()} after {self.seconds:.1f} s")

    def profile(self):
        printed, _ = self.process.communicate("\n")
        print(*(line[:300] for line in self.log.read_text().splitlines()[-40:]), sep="\n")
        return json.loads(printed.splitlines()[-1]) if printed else {}


def compare(plain, served):
    """Prints the device times and the share of hits. Returns whether both meet their targets."""
    after, before = served.profile(), plain.profile()
    for name in sorted(before.keys() & after.keys(), key=before.get, reverse=True):
        times = f"{before[name] / 1e3:8.2f} ms plain, {after[name] / 1e3:8.2f} ms served"
        say(f"{name:40} {times}, {before[name] / after[name]:.3f}x")
    counts = re.search(r"([\d,]+) hits?, ([\d,]+) miss", served.log.read_text())
    if not (counts and before and before.keys() == after.keys()):
        return False
    hits, misses = (int(each.replace(",", "")) for each in counts.groups())
    say(f"all kernels: {sum(before.values()) / sum(after.values()):.3f}x; hits: {hits / (hits + misses):.2%}")
    is_as_fast = all(after[name] <= MOST_SLOWDOWN * before[name] for name in before)
    return is_as_fast and hits >= LEAST_HITS * (hits + misses)


def measure(options, folder):
    def program(steps, seed, batch):
        arguments = steps, seed, batch, options.layers, *["--in-turns"] * options.side_by_side
        return sys.executable, str(options.program.resolve()), *map(str, arguments)

    plain, served = Side(folder / "plain"), Side(folder / "served")
    new_steps, budget = (
        program(options.steps, 1, options.batch),
        ["--budget", options.budget] * bool(options.budget),
    )
    larger = program(LOOP_STEPS, 2, 2 * options.batch)

    def go_round_the_loop(side):
        side.run(*NBXTUNE, "run", "--record", "app.yaml", "--", *larger)
        side.run(*NBXTUNE, "sweep", "app.yaml", *budget)
        return side.run(*NBXTUNE, "run", "--fail-on-miss", "--", *larger)[0]

    with ThreadPoolExecutor(3 if options.side_by_side else 1) as pool:
        pool.submit(plain.train, *new_steps)
        tune = (*NBXTUNE, "tune", "--out", "app.yaml", *budget, "--", *program(TUNED_STEPS, 0, options.batch))
        _, tune_s = pool.submit(served.run, *tune).result()
        # What the loop compiles and stores must be of no use to the 200 steps.
        other = served.with_a_copy_of_its_results()
        pool.submit(served.train, *NBXTUNE, "run", "--", *new_steps)
        loop = pool.submit(go_round_the_loop, other)
    say(f"from a cold start: {plain.seconds:.0f} s plain, and {tune_s:.0f} + {served.seconds:.0f} s tuned")
    return compare(plain, served) and loop.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path(__file__).parent / "programs/random_lengths.py")
    parser.add_argument("--folder", type=Path, help="a new folder in which to keep the stores and logs")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--budget")
    parser.add_argument("--side-by-side", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        is_met = measure(options, (options.folder or Path(scratch)).resolve())
    say("every target is met" if is_met else "a target is missed")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
