"""Tunes a reference campaign with `triton.autotune`, and prints its picks: stock.py CAMPAIGN [hurried]"""

import functools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import triton
from plain_kernels import launches
from reference import label

OPTIONS = ("num_warps", "num_stages")


def autotuned(kernel, shape, configs, hurried):
    listed = [
        triton.Config({n: v for n, v in c.items() if n not in OPTIONS}, **{n: c[n] for n in OPTIONS})
        for c in configs
    ]
    bench = functools.partial(triton.testing.do_bench, warmup=5, rep=15) if hurried else None
    return triton.autotune(listed, key=list(shape), do_bench=bench)(kernel)


def main(campaign_file, hurried):
    tuners, picks = {}, {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        for name, kernel, shape, configs, grid, arguments in launches(
            json.loads(Path(campaign_file).read_text())
        ):
            tuner = tuners.get(name) or tuners.setdefault(name, autotuned(kernel, shape, configs, hurried))
            if hurried:
                with triton.AsyncCompileMode(threads):
                    for config in configs:
                        kernel.warmup(*arguments, grid=grid, **config)
            tuner[grid](*arguments)
            best = tuner.best_config.all_kwargs()
            picks[label(name, shape)] = {parameter: best[parameter] for parameter in configs[0]}
    print(json.dumps(picks))


if __name__ == "__main__":
    main(sys.argv[1], hurried=sys.argv[2:] == ["hurried"])
