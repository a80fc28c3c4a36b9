"""Judges an exported MoE table against the engine's own, in CUDA graphs, with none of nbxtune's timing code.

python -m tests.benchmarks.moe judge moe.yaml tables/     the export, the shipped table and the default
python -m tests.benchmarks.moe stock moe.yaml             times a sample of the engine's tuning script's work
"""

import itertools
import os
import random
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
import yaml

from nbxtune.moe.shape import LayerShape
from tests.moe.lookups import engine_lookup

# Each has weights and routes of its own, as a model's layers do, so that no call finds its weights in L2.
LAYERS = 8
ROUNDS = 21
STOCK_SAMPLE = 2
STOCK_CALLS, STOCK_REPLAYS = 10, 20


class Campaign:
    def __init__(self, file):
        (kernel,) = yaml.safe_load(Path(file).read_text())["kernels"].values()
        (row,) = kernel["shapes"]
        self.sizes, self.routing, self.shape = row["M"], row["routing"][0], LayerShape.among(row)
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[kernel["dtype"]]
        self.layer = runpy.run_path(str(Path(file).with_name("moe_layer.py")))["layer"]

    def batch(self, tokens):
        device = torch.device("cuda")
        return self.layer.inputs(tokens, self.routing, self.dtype, device, **self.shape.names)["batch"]


def graph_of(call, batches):
    call(batches[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for batch in batches:
            # An engine sorts the tokens here, in a small kernel. Without one, SGLang's programmatic launch
            # starts a layer's blocks during the layer before, and a time at 2 tokens varies by over 10%.
            batch.down.slot_weights.mul_(1)
            call(batch)
    return graph


def replay_us(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The first replay keeps the card busy while the host queues the timed one.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


def times_us(campaign, tokens, exported):
    layer, batches = campaign.layer, [campaign.batch(tokens) for _ in range(LAYERS)]
    default = layer.defaults(tokens, **campaign.shape.names)[0]
    calls = {
        "exported": lambda batch: layer.run(batch, exported),
        "shipped": layer.as_shipped,
        "default": lambda batch: layer.run(batch, default),
    }
    graphs = {name: graph_of(call, batches) for name, call in calls.items()}
    samples = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        for name in random.sample(list(graphs), len(graphs)):
            samples[name].append(replay_us(graphs[name]) / LAYERS)
    return {name: statistics.median(each) for name, each in samples.items()}


def judge(campaign, tables):
    source = campaign.layer._engine.source.folder
    look_up = engine_lookup(campaign.shape, source, Path(tables).absolute(), torch.cuda.get_device_name())
    gains = {"shipped": [], "default": []}
    print("tokens  exported us  vs shipped  vs default  config")
    for tokens in campaign.sizes:
        times = times_us(campaign, tokens, config := look_up(tokens))
        for name, each in gains.items():
            each.append(times[name] / times["exported"])
        ratios = "".join(f"{each[-1]:12.3f}" for each in gains.values())
        print(f"{tokens:6}{times['exported']:13.1f}{ratios} ", *config.values())
    for name, each in gains.items():
        print(f"against {name}: geomean {statistics.geometric_mean(each):.3f}, worst size {min(each):.3f}")


def stock(campaign):
    """The script also routes and activates, and makes inputs for each config, so this is a lower bound."""
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
    names = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
    axes = [16, 32, 64, 128, 256], [32, 64, 128, 256], [64, 128, 256], [1, 16, 32, 64], [4, 8], [2, 3, 4, 5]
    block = campaign.shape.block or 1
    grid = [each for each in itertools.product(*axes) if not (each[1] % block or each[2] % block)]
    batches = [campaign.batch(tokens) for tokens in campaign.sizes]
    seconds = []
    for values in random.Random(0).sample(grid, STOCK_SAMPLE):
        config, began = dict(zip(names, values, strict=True)), time.perf_counter()
        for batch in batches:
            try:
                graph = graph_of(lambda b, c=config: campaign.layer.run(b, c), [batch] * STOCK_CALLS)
            except triton.runtime.OutOfResources:
                continue
            for _ in range(STOCK_REPLAYS):
                graph.replay()
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
        print(f"{seconds[-1]:.1f} s for", *values, flush=True)
    print(f"at that rate, {len(grid)} configs take {statistics.fmean(seconds) * len(grid) / 60:.0f} minutes")


if __name__ == "__main__":
    {"judge": judge, "stock": stock}[sys.argv[1]](Campaign(sys.argv[2]), *sys.argv[3:])
