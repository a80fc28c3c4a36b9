"""Guided against exhaustive search on a card, over a grid of 1,536 configs and four convolutions."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import reference

GRID = {
    "BM": [16, 32, 64, 128],
    "BN": [16, 32, 64, 128],
    "BK": [16, 32, 64, 128],
    "num_warps": [4, 8],
    "num_stages": [1, 2, 3, 4, 5, 6],
    "enable_fp_fusion": [True, False],
}


def convolutions(grid):
    campaign = reference.campaign(grid, kernels=["conv"])
    # Each pair of channel counts once, at 256 x 256.
    campaign["kernels"]["conv"]["shapes"] = campaign["kernels"]["conv"]["shapes"][4:8]
    return campaign


def timed_sweep(folder, campaign, search):
    command = reference.nbxtune(folder, search, "sweep", campaign, "--search", search)
    return reference.timed(command, folder / f"cache-{search}")


def beside_stock(folder, campaign, limit_s):
    print(f"guided: {timed_sweep(folder, campaign, 'guided')[0]:.1f} s", flush=True)
    command = [sys.executable, reference.HERE / "stock.py", campaign, "hurried"]
    try:
        print(f"hurried stock: {reference.timed(command, folder / 'cache-stock', limit_s)[0]:.1f} s")
    except subprocess.TimeoutExpired:
        print(f"hurried stock: had not ended after {limit_s:.0f} s")


def beside_exhaustive(folder, campaign):
    picks = {}
    for search in ("guided", "exhaustive"):
        wall, result = timed_sweep(folder, campaign, search)
        picks[search] = reference.picks_of(result)
        tried = sum(
            n for key in result["keys"] for verdict, n in key["verdicts"].items() if verdict != "untried"
        )
        print(f"{search}: {wall:.1f} s, {tried:,} candidates tried", flush=True)
    picks_alone = reference.write(folder, "picks-alone.json", convolutions({}))
    for search, (geomean, worst, _) in reference.judged(
        folder, picks_alone, picks, folder / "cache-exhaustive"
    ).items():
        print(f"{search}: {geomean:.4f} x the better pick's time (geomean), {worst:.4f} at worst")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stock",
        type=float,
        metavar="SECONDS",
        help="compare with `stock.py hurried` instead, and stop it after this long",
    )
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        large = reference.write(Path(scratch), "large.json", convolutions(GRID))
        if asked.stock:
            beside_stock(Path(scratch), large, asked.stock)
        else:
            beside_exhaustive(Path(scratch), large)
