"""Scores a guided search on recordings, with no card: replayed.py [--search HOW] [RECORDING...]

Regret is the pick's time over the best config's, each by the trimmed mean of its recorded samples.
"""

import argparse
import gzip
import io
import json
import statistics
import tempfile
from pathlib import Path

import nbxtune

SEEDS = range(12)


def trimmed_mean(samples):
    cut = len(samples) // 5
    return statistics.fmean(sorted(samples)[cut : len(samples) - cut])


def scored(file, search, seed, folder):
    """Returns each key's regret, and the share of its configs that a kernel had compiled."""
    recorded = json.loads(gzip.decompress(file.read_bytes()))
    result = nbxtune.sweep(replay=file, search=search, seed=seed, out=folder, console=io.StringIO())
    regrets = []
    for key, row in zip(result.keys, recorded["keys"], strict=True):
        times = {place: trimmed_mean(us) for place, us in enumerate(row["us"]) if us}
        regrets.append(times[recorded["configs"].index(key.config)] / min(times.values()))
    tried = {}
    for line in max(folder.glob("*/journal.jsonl")).read_text().splitlines():
        if (event := json.loads(line))["event"] == "KeyFinished":
            configs = (repr(each["config"]) for each in event["candidates"] if each["verdict"] != "untried")
            tried.setdefault(event["result"]["kernel"], set()).update(configs)
    return regrets, statistics.fmean(map(len, tried.values())) / len(recorded["configs"])


def main(files, search):
    print(f"{'recording':20}{'compiled':>9}{'regret':>8}  worst key: of a typical seed, of all")
    for file in files:
        runs = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as scratch:
                runs.append(scored(file, search, seed, Path(scratch)))
        share = statistics.fmean(share for _, share in runs)
        regret = statistics.geometric_mean(each for regrets, _ in runs for each in regrets)
        worst = [max(regrets) for regrets, _ in runs]
        print(f"{file.name:20}{share:9.1%}{regret:8.4f}  {statistics.median(worst):.3f}, {max(worst):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*", type=Path)
    parser.add_argument("--search", default="auto")
    asked = parser.parse_args()
    main(asked.recordings or sorted((Path(__file__).parents[1] / "fixtures").glob("*.json.gz")), asked.search)
