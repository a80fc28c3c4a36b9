"""`compare` of a matmul with itself ten times, and with a version that does 5% more work: comparing.py

The runs start together, and take turns on the card.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import reference

RUNS = 10
GRID = {"BM": [64, 128], "BN": [64, 128], "BK": 64, "num_warps": 4, "num_stages": [3, 4]}
SHORT, MIDDLING, LONG = (256, 256, 512), (2048, 2048, 2048), (81920, 1024, 1024)
WASTEFUL = f"""
import runpy

plain = runpy.run_path({str(reference.HERE / "plain_kernels.py")!r})
matmul_kernel = plain["matmul_kernel"]

def matmul(a, b):
    grid, (a, b, out, M, N, K) = plain["matmul_launch"](a, b)
    matmul_kernel[grid](a, b, out, M, N, K)
    matmul_kernel[lambda meta: (M // 20 // meta["BM"], grid(meta)[1])](a, b, out, M, N, K)
    return out
"""


def campaign(folder, name, shapes, **fields):
    document = reference.campaign(GRID, ["matmul"])
    document["kernels"]["matmul"] |= {"shapes": [dict(zip("MNK", s, strict=True)) for s in shapes], **fields}
    return reference.write(folder, f"{name}.json", document)


def compare(old, new):
    command = [sys.executable, "-m", "nbxtune", "compare", old, new, "--json"]
    environment = reference.environment(old.parent / "cache")
    done = subprocess.run(command, cwd=old.parent, env=environment, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    return ", ".join(f"{key['verdict']} ({key['ratio']})" for key in json.loads(done.stdout)["keys"])


def main(folder):
    (folder / "wasteful.py").write_text(WASTEFUL)
    same = campaign(folder, "same", [SHORT, MIDDLING, LONG])
    planted = campaign(folder, "new", [LONG], kernel="wasteful.py:matmul_kernel", call="wasteful.py:matmul")
    print("5% more work:", compare(campaign(folder, "old", [LONG]), planted), flush=True)
    with ThreadPoolExecutor(RUNS) as threads:
        for verdicts in threads.map(compare, [same] * RUNS, [same] * RUNS):
            print("with itself:", verdicts, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
