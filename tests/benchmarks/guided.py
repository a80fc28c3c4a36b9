"""Guided against exhaustive search on a card, over a grid of 1,536 configs and four convolutions."""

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


def main(folder):
    campaign = reference.write(folder, "large.json", convolutions(GRID))
    picks = {}
    for search in ("guided", "exhaustive"):
        command = reference.nbxtune(folder, search, "sweep", campaign, "--search", search)
        wall, result = reference.timed(command, folder / f"cache-{search}")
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
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
