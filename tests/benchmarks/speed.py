"""The reference sweep under nbxtune, stock and hurried stock: speed.py [TUNER...]

"nbxtune" has `search: auto`, and "exhaustive" is nbxtune without it.
Each is a whole process with an empty compile cache, and one judge scores all their picks.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import reference


def main(folder, tuners):
    campaign = reference.write(folder, "reference.json", reference.campaign())
    stock = [sys.executable, reference.HERE / "stock.py", campaign]
    commands = {
        "nbxtune": reference.nbxtune(folder, "store", "sweep", campaign, "--search", "auto"),
        "exhaustive": reference.nbxtune(folder, "exhaustive-store", "sweep", campaign),
        "hurried": [*stock, "hurried"],
        "stock": stock,
    }
    # So that whoever goes first does not pay for reading torch and its libraries off a cold disk.
    warm_up = "import torch, triton; x = torch.ones(1, 8, 8, 8).double().cuda(); x @ x, torch.conv2d(x, x)"
    subprocess.run([sys.executable, "-c", warm_up], check=True)
    walls, picks = {}, {}
    for tuner in tuners or commands:
        walls[tuner], printed = reference.timed(commands[tuner], folder / f"cache-{tuner}")
        picks[tuner] = reference.picks_of(printed) if "keys" in printed else printed
        print(f"{tuner}: {walls[tuner]:.1f} s", flush=True)
    regrets = reference.judged(folder, campaign, picks, folder / f"cache-{list(walls)[-1]}")
    print(f"\n{'tuner':10}{'wall':>9}{'over the fastest':>18}  regret: geomean, worst")
    for tuner, wall in walls.items():
        geomean, worst, key = regrets[tuner]
        ratio = wall / min(walls.values())
        print(f"{tuner:10}{wall:7.1f} s{ratio:17.1f}x  {geomean:.4f}, {worst:.4f} ({key})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
