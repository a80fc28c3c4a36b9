"""How long Kernel Tuner's strategies need to reach a regret of 1.01: kernel_tuner_peer.py RUN

RUN is the directory of an exhaustive sweep of one kernel. Kernel Tuner (`pip install kernel_tuner`) has no
Triton backend, so it runs in its own simulation mode, on that sweep's times. The figure is a lower bound on
its wall time: each key stops the moment that it is within 1%, as no real run can know to, and only compiles
count, one at a time, each config once for all keys, at the sweep's mean.
"""

import json
import random
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import kernel_tuner
import numpy as np

STRATEGIES = (
    *("random_sample", "genetic_algorithm", "diff_evo", "pso", "simulated_annealing", "dual_annealing"),
    *("greedy_ils", "greedy_mls", "bayes_opt", "hybrid_vndx", "adaptive_tabu_greywolf"),
)
SEEDS, MOST_EVALUATIONS, MOST_STARTS = range(5), 200, 20


def write_cache(file, key):
    """Writes one key's times in Kernel Tuner's format, and returns its grid and its best time."""
    configs = [{name: int(value) for name, value in each["config"].items()} for each in key["candidates"]]
    grid = {name: sorted({config[name] for config in configs}) for name in configs[0]}
    times = [statistics.median(each["samples_us"] or [1e9]) for each in key["candidates"]]
    cache = {",".join(map(str, c.values())): {**c, "time": us} for c, us in zip(configs, times, strict=True)}
    header = {"device_name": "recorded", "kernel_name": "k", "problem_size": 1, "objective": "time"}
    file.write_text(
        json.dumps({**header, "tune_params_keys": list(grid), "tune_params": grid, "cache": cache})
    )
    return grid, min(times)


def configs_needed(file, grid, best_us, strategy):
    options = {"strategy": strategy, "strategy_options": {"max_fevals": MOST_EVALUATIONS}, "cache": str(file)}
    # A strategy that ends short of the goal starts again.
    for _ in range(MOST_STARTS):
        results, _ = kernel_tuner.tune_kernel(
            "k", "k", 1, [], grid, lang="C", simulation_mode=True, quiet=True, **options
        )
        for result in results:
            yield tuple(result[name] for name in grid)
            if result["time"] <= 1.01 * best_us:
                return


def main(run, folder):
    events = map(json.loads, (run / "journal.jsonl").read_text().splitlines())
    keys = [event for event in events if event["event"] == "KeyFinished"]
    compile_s = sum(key["compile_s"] for key in keys) / len(keys[0]["candidates"])
    caches = [(file := folder / f"{number}.json", *write_cache(file, key)) for number, key in enumerate(keys)]
    for strategy in STRATEGIES:
        counts = []
        for seed in SEEDS:
            random.seed(seed)
            np.random.seed(seed)
            counts.append(len({config for cache in caches for config in configs_needed(*cache, strategy)}))
        typical = statistics.median(counts)
        print(f"{strategy:24}{typical:5} configs {typical * compile_s:6.0f} s", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
