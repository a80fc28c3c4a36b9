"""What one more key costs, and whether memory grows: the reference sweep, once and ten times over."""

import contextlib
import json
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pynvml
import reference

KEYS = len(reference.MATMULS) + len(reference.CONVOLUTIONS)


def watched(folder, copies, store):
    """Wall time, and the peak memory of all the sweep's processes and of the card."""
    campaign = reference.write(folder, f"{store}.json", reference.campaign(copies=copies))
    command = list(map(str, reference.nbxtune(folder, store, "sweep", campaign)))
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(card).used, psutil.virtual_memory().available
    host = device = 0
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=reference.environment(folder / "cache"), **quiet) as sweep:
        while sweep.poll() is None:
            host = max(host, idle[1] - psutil.virtual_memory().available)
            device = max(device, pynvml.nvmlDeviceGetMemoryInfo(card).used - idle[0])
            with contextlib.suppress(subprocess.TimeoutExpired):
                sweep.wait(0.1)
    assert sweep.returncode == 0, f"{command} failed"
    return time.perf_counter() - began, host / 1e9, device / 1e9


def main(folder):
    pynvml.nvmlInit()
    watched(folder, 1, "compiling")
    once, tenfold = watched(folder, 1, "once"), watched(folder, 10, "tenfold")
    for keys, (wall, host, device) in ((KEYS, once), (10 * KEYS, tenfold)):
        print(f"{keys:4} keys: {wall:5.1f} s, {host:.2f} GB on the host, {device:.2f} GB on the card")
    print(f"one more key: {(tenfold[0] - once[0]) / (9 * KEYS):.3f} s")
    steps = Counter()
    for line in max((folder / "runs").glob("*/journal.jsonl")).read_text().splitlines():
        steps.update(json.loads(line).get("seconds") if '"KeyFinished"' in line else {})
    print(", ".join(f"{step} {seconds / (10 * KEYS) * 1e3:.0f} ms" for step, seconds in steps.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
