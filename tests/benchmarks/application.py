"""Takes a script in programs/ through nbxtune, and measures it under `run`, beside the plain program."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import reference

NBXTUNE = [sys.executable, "-m", "nbxtune"]
ROWS = {
    "first call, s": ("first_s", ".1f"),
    "configs that Triton benchmarked": ("benchmarks", ""),
    "binaries that Triton compiled": ("compiles", ""),
    "error against fp64": ("error", ".1e"),
}


def step(folder, command, cache="cache", **variables):
    """Runs a command, shows what it says on stderr, and returns its stdout."""
    variables |= {"NBXTUNE_STORE": str(folder / "store")}
    began = time.perf_counter()
    environment = reference.environment(folder / cache) | variables
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    print(f"{time.perf_counter() - began:.1f} s:", *command[1:], flush=True)
    if done.returncode:
        sys.exit(f"{done.stdout}It ended with {done.returncode}.")
    return done.stdout


def main(folder, options):
    program = [sys.executable, options.program.resolve(), *options.arguments]
    if options.tune:
        print(step(folder, [*NBXTUNE, "tune", "--", *program]), flush=True)
    else:
        step(folder, [*NBXTUNE, "capture", "--out", "app.yaml", "--", *program])
        print(step(folder, [*NBXTUNE, "sweep", "app.yaml", "--device", "cuda"]), flush=True)
    measure = [*program, "--measure"]
    runs = {"served": step(folder, [*NBXTUNE, "run", "--", *measure])}
    if options.export:
        print(step(folder, [*NBXTUNE, "export", "--format", "triton-cache"], "cache-exported"), flush=True)
        runs["exported"] = step(folder, measure, "cache-exported", TRITON_CACHE_AUTOTUNING="1")
    if options.hand_grid:
        runs["hand grid"] = step(folder, [sys.executable, reference.HERE / "hand_grid.py", *measure[1:-1]])
    # A miss may have left Triton's own pick beside the binaries.
    for saved in (folder / "cache").rglob("*.autotune.json"):
        saved.unlink()
    runs["stock"] = step(folder, [*measure, "--wall"], "cache" if options.warm else "cache-stock")
    for lines in zip(*(printed.splitlines() for printed in runs.values()), strict=True):
        show(dict(zip(runs, map(json.loads, lines), strict=True)))


def show(runs):
    def row(label, values, style):
        print(f"{label:60}", *(f"{value:>10{style}}" for value in values))

    row(f"\n{runs['served']['name']:60}", runs, "")
    for label, (name, style) in ROWS.items():
        row(label, (each[name] for each in runs.values()), style)
    for kernel in runs["served"]["device_us"]:
        row(f"{kernel}, us", (each["device_us"][kernel] for each in runs.values()), ".1f")
    totals = {name: sum(each["device_us"].values()) for name, each in runs.items()}
    row("all Triton kernels, us", totals.values(), ".1f")
    row("speed-up over stock", (totals["stock"] / total for total in totals.values()), ".3f")
    print(
        "wall time of a call: {plain_wall_us:.0f} us, and {served_wall_us:.0f} us served".format(
            **runs["stock"]
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="use `tune`, and not `capture` and `sweep`")
    parser.add_argument("--warm", action="store_true", help="give the plain program the sweep's binaries")
    parser.add_argument("--export", action="store_true", help="also run it on an export to Triton's cache")
    parser.add_argument("--hand-grid", action="store_true", help="also run it under hand_grid.py")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work in this empty folder")
    parser.add_argument("program", type=Path)
    parser.add_argument("arguments", nargs="*")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main((given.keep or Path(scratch)).resolve(), given)
