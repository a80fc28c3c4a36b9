"""Runs the tuners of speed.py on a grid of 1,536 configs and four convolutions: guided.py [TUNER...]

The judge times the picks alone, so regret is against the best pick of any tuner.
"""

import sys

import reference
import speed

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


if __name__ == "__main__":
    tuners = sys.argv[1:] or ["nbxtune", "hurried", "exhaustive"]
    speed.compare(tuners, tuned=convolutions(GRID), judged=convolutions({}))
