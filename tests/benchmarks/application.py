"""Other people's programs, served and under stock tuning: application.py [--warm] [--tune] PROGRAM [ARG...]

A program is a script in programs/. Both tuners start from an empty compile cache, unless --warm gives
stock tuning the sweep's. With --tune, `nbxtune tune` takes the place of `capture` and `sweep`.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import reference


def step(folder, command, cache="cache"):
    environment = reference.environment(folder / cache) | {"NBXTUNE_STORE": str(folder / "store")}
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return time.perf_counter() - began, done


def main(folder, script, arguments, warm, tune):
    nbxtune = [sys.executable, "-m", "nbxtune"]
    program = [sys.executable, Path(script).resolve(), *arguments]
    if tune:
        tune_s, tuned = step(folder, [*nbxtune, "tune", "--", *program])
        print(f"tune {tune_s:.1f} s\n{tuned.stdout}{tuned.stderr}", flush=True)
    else:
        capture_s, _ = step(folder, [*nbxtune, "capture", "--out", "app.yaml", "--", *program])
        sweep_s, swept = step(folder, [*nbxtune, "sweep", "app.yaml", "--device", "cuda"])
        print(f"capture {capture_s:.1f} s, sweep {sweep_s:.1f} s\n{swept.stdout}", flush=True)
    _, served = step(folder, [*nbxtune, "run", "--", *program, "--measure"])
    print(served.stderr.splitlines()[-1], flush=True)
    _, stock = step(folder, [*program, "--measure"], "cache" if warm else "cache-stock")
    for ours, theirs in zip(served.stdout.splitlines(), stock.stdout.splitlines(), strict=True):
        compare(json.loads(ours), json.loads(theirs))


def compare(served, stock):
    # At a size that was not captured, a launch may miss, and Triton then tunes it as usual.
    assert served["benchmarks"] == 0 or not served["captured"]
    print(f"\n{served['name']:60}{'served':>10}{'stock':>10}")
    print(f"{'first call, s':60}{served['first_s']:10.1f}{stock['first_s']:10.1f}")
    print(f"{'configs that Triton benchmarked':60}{served['benchmarks']:10}{stock['benchmarks']:10}")
    print(f"{'error against fp64':60}{served['error']:10.1e}{stock['error']:10.1e}")
    print(f"{'wall time of a call, us':60}{served['wall_us']:10.1f}{stock['wall_us']:10.1f}")
    for kernel, time_us in served["device_us"].items():
        print(f"{kernel + ', us':60}{time_us:10.1f}{stock['device_us'][kernel]:10.1f}")
    ours, theirs = (sum(each["device_us"].values()) for each in (served, stock))
    print(f"{'all Triton kernels, us':60}{ours:10.1f}{theirs:10.1f}{ours / theirs - 1:+8.1%}")


if __name__ == "__main__":
    given = [argument for argument in sys.argv[1:] if argument not in ("--warm", "--tune")]
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), given[0], given[1:], warm="--warm" in sys.argv, tune="--tune" in sys.argv)
