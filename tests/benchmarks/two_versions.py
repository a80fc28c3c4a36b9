"""Times tuning under this checkout and under another, each from an empty compile cache.

    python tests/benchmarks/two_versions.py OTHER_CHECKOUT BENCHMARK...

A benchmark is `reference`, `key` (one more key of the reference sweep, with its binaries compiled), `retnet`
(`tune` on that training step), or a campaign's file. It prints the wall time, the peak memory of the command,
of its largest worker and of the card, and how fast this checkout's winners are beside the other's, by their
stored times.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pynvml
import reference

COPIES = 5


class Run(NamedTuple):
    seconds: float
    command_gb: float
    worker_gb: float
    card_gb: float
    times_us: dict


def peak_memory_gb(process):
    """Waits for the process. Returns its peak, that of its largest worker, and that of the first card."""
    pynvml.nvmlInit()
    handle, command, worker, card = pynvml.nvmlDeviceGetHandleByIndex(0), 0, 0, 0
    while process.poll() is None:
        card = max(card, pynvml.nvmlDeviceGetMemoryInfo(handle).used)
        with contextlib.suppress(psutil.Error):
            command = max(command, process.memory_info().rss)
            forks = (
                each for each in process.children(recursive=True) if "fork_server" in str(each.cmdline())
            )
            worker = max(worker, *(each.memory_info().rss for each in forks), 0)
        time.sleep(0.1)
    return command / 1e9, worker / 1e9, card / 1e9


def run(checkout, folder, *arguments):
    """Runs a command with a new store. Commands that are given one folder share its compile cache."""
    here = Path(tempfile.mkdtemp(dir=folder))
    environment = reference.environment(folder / "cache") | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")])),
        "NBXTUNE_STORE": str(here / "store"),
        "NBXTUNE_CACHE": str(here / "tensors"),
    }
    command, began = [sys.executable, "-m", "nbxtune", *map(str, arguments)], time.perf_counter()
    with (here / "log").open("w") as log:
        process = psutil.Popen(command, cwd=here, env=environment, stdout=log, stderr=log)
        memory_gb = peak_memory_gb(process)
    seconds = time.perf_counter() - began
    if process.returncode:
        sys.exit(f"{command} ended with {process.returncode}:\n{(here / 'log').read_text()[-3000:]}")
    entries = {file.name + file.parent.name: file for file in (here / "store").rglob("*.json")}
    return Run(
        seconds, *memory_gb, {name: json.loads(file.read_text())["time_us"] for name, file in entries.items()}
    )


def measure(benchmark, checkout, folder):
    def sweep_reference(copies):
        return run(
            checkout, folder, "sweep", reference.write(folder, "r.json", reference.campaign(copies=copies))
        )

    if benchmark == "reference":
        return sweep_reference(1)
    if benchmark == "key":
        _, once, often = map(sweep_reference, (1, 1, COPIES))
        return often._replace(
            seconds=(often.seconds - once.seconds) / (len(often.times_us) - len(once.times_us))
        )
    if benchmark == "retnet":
        return run(
            checkout, folder, "tune", "--", sys.executable, reference.HERE / "programs/models.py", "retnet"
        )
    return run(checkout, folder, "sweep", Path(benchmark).resolve())


def main(other, benchmarks):
    # So that whoever goes first does not pay for reading torch off a cold disk.
    subprocess.run([sys.executable, "-c", "import torch, triton"], check=True)
    for benchmark in benchmarks:
        runs = {}
        for side, checkout in {"this": reference.HERE.parents[1], "other": other}.items():
            with tempfile.TemporaryDirectory() as scratch:
                runs[side] = each = measure(benchmark, checkout, Path(scratch))
            memory = "command {:.2f} GB, worker {:.2f} GB, card {:.1f} GB".format(*each[1:4])
            print(f"{benchmark}, {side}: {each.seconds:.3g} s, {memory}", flush=True)
        ours, theirs = runs.values()
        print(f"{benchmark}: tuned {theirs.seconds / ours.seconds:.2f}x as fast")
        if ratios := [
            theirs.times_us[key] / us for key, us in ours.times_us.items() if key in theirs.times_us
        ]:
            print(
                f"  winners of {len(ratios)} shared keys: {statistics.geometric_mean(ratios):.3f}x",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
