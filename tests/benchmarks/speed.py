"""The reference sweep under nbxtune, stock and hurried stock: speed.py [TUNER...]

"nbxtune" has `search: auto`, and "exhaustive" is nbxtune without it.
Each is a whole process with an empty compile cache, and one judge scores all their picks.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import reference


def commands_for(folder, campaign):
    stock = [sys.executable, reference.HERE / "stock.py", campaign]
    return {
        "nbxtune": reference.nbxtune(folder, "store", "sweep", campaign, "--search", "auto"),
        "exhaustive": reference.nbxtune(folder, "exhaustive-store", "sweep", campaign),
        "hurried": [*stock, "hurried"],
        "stock": stock,
    }


def compare(tuners, tuned, judged):
    """Times each tuner on the campaign `tuned`, and scores its picks against the grid of `judged`."""
    # So that whoever goes first does not pay for reading torch and its libraries off a cold disk.
    warm_up = "import torch, triton; x = torch.ones(1, 8, 8, 8).double().cuda(); x @ x, torch.conv2d(x, x)"
    subprocess.run([sys.executable, "-c", warm_up], check=True)
    walls, picks = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        commands = commands_for(folder, reference.write(folder, "tuned.json", tuned))
        for tuner in tuners:
            walls[tuner], printed = reference.timed(commands[tuner], cache := folder / f"cache-{tuner}")
            picks[tuner] = reference.picks_of(printed) if "keys" in printed else printed
            print(f"{tuner}: {walls[tuner]:.1f} s", flush=True)
        regrets = reference.judged(folder, reference.write(folder, "judged.json", judged), picks, cache)
    print(f"\n{'tuner':10}{'wall':>9}{'over the fastest':>18}  regret: geomean, worst")
    for tuner, wall in walls.items():
        geomean, worst, key = regrets[tuner]
        ratio = wall / min(walls.values())
        print(f"{tuner:10}{wall:7.1f} s{ratio:17.1f}x  {geomean:.4f}, {worst:.4f} ({key})")


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["nbxtune", "exhaustive", "hurried", "stock"]
    compare(chosen, tuned=reference.campaign(), judged=reference.campaign())
