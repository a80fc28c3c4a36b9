"""Scores tuners' picks, with no code of nbxtune's: judge.py CAMPAIGN PICKS

Regret is a pick's time over the best config's. Every config gets a few samples; the picks and all configs
within 1.3 x of the best then get 120 fresh ones, shuffled, each after zeroing 256 MB as do_bench does.
A campaign with an empty grid is judged on the picks alone.
"""

import functools
import json
import random
import statistics
import sys
from pathlib import Path

import torch
import triton
from plain_kernels import launches
from reference import label

FLUSH = torch.empty(64 * 2**20, dtype=torch.int32, device="cuda")


def samples_ms(runs, samples):
    order = [index for index in range(len(runs)) for _ in range(samples)]
    random.shuffle(order)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
    torch.cuda._sleep(10_000_000)
    for index, (start, end) in zip(order, events, strict=True):
        FLUSH.zero_()
        start.record()
        runs[index]()
        end.record()
    torch.cuda.synchronize()
    times = [[] for _ in runs]
    for index, (start, end) in zip(order, events, strict=True):
        times[index].append(start.elapsed_time(end))
    return times


def trimmed_means(runs, samples):
    cut = max(1, samples // 5)
    return [statistics.fmean(sorted(each)[cut:-cut]) for each in samples_ms(runs, samples)]


def launchable(run):
    try:
        run()
    except triton.OutOfResources:
        return False
    return True


def summary(regrets):
    worst = max(regrets, key=regrets.get)
    return statistics.geometric_mean(regrets.values()), regrets[worst], worst


def main(campaign_file, picks_file):
    picks = json.loads(Path(picks_file).read_text())
    regrets = {tuner: {} for tuner in picks}
    for name, kernel, shape, configs, grid, arguments in launches(
        json.loads(Path(campaign_file).read_text())
    ):
        run = functools.partial(functools.partial, kernel[grid], *arguments)
        picked = {tuner: chosen[label(name, shape)] for tuner, chosen in picks.items()}
        configs = [config for config in configs if config and launchable(run(**config))]
        rough = trimmed_means([run(**config) for config in configs], 3)
        close = [config for config, time in zip(configs, rough, strict=True) if time < 1.3 * min(rough)]
        for config in picked.values():
            if config not in close and launchable(run(**config)):
                close.append(config)
        times = trimmed_means([run(**config) for config in close], 120)
        for tuner, config in picked.items():
            key = f"{label(name, shape)}, {min(times) * 1e3:.1f} us"
            regrets[tuner][key] = times[close.index(config)] / min(times)
    print(json.dumps({tuner: summary(by_key) for tuner, by_key in regrets.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
