"""Trains flash-linear-attention's RetNet on random lengths. `tests/benchmarks/changing_sizes.py` runs this.

    python random_lengths.py STEPS SEED BATCH LAYERS [--profile] [--in-turns]

With --profile it then waits for a line on standard input, repeats the steps, and prints each Triton kernel's
device time.
"""

import json
import random
import sys
import time
from collections import Counter

import torch
import triton.testing
from fla.models import RetNetConfig, RetNetForCausalLM
from torch.profiler import ProfilerActivity, profile

SHORTEST, LONGEST, HIDDEN, VOCABULARY = 200, 2000, 1024, 32000


def train(model, batch, lengths):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for length in lengths:
        tokens = torch.randint(VOCABULARY, (batch, length), device="cuda")
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
    return loss.item()


def device_times(model, batch, lengths):
    launched, device_us = set(), Counter()

    def note(metadata):
        launched.add(metadata.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(note)
    train(model, batch, lengths[:1])
    triton.knobs.runtime.launch_enter_hook.remove(note)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        train(model, batch, lengths)
    # `key_averages` takes longer than the steps.
    for event in profiler.profiler.kineto_results.events():
        if event.name() in launched:
            device_us[event.name()] += event.duration_ns() / 1e3
    return device_us


def benchmark_in_turns():
    """Makes Triton's benchmarks and a sweep beside them take turns on the card. Returns the waits."""
    from nbxtune.devices.cuda import CardLock

    lock, waits_s = CardLock(f"GPU-{torch.cuda.get_device_properties(0).uuid}"), []
    do_bench = triton.testing.do_bench

    def in_turn(call, *args, **kwargs):
        # This compiles, and needs no turn.
        call()
        began = time.perf_counter()
        with lock:
            waits_s.append(time.perf_counter() - began)
            return do_bench(call, *args, **kwargs)

    triton.testing.do_bench = in_turn
    return waits_s


def main():
    waits_s = benchmark_in_turns() if "--in-turns" in sys.argv else []
    steps, seed, batch, layers = map(int, sys.argv[1:5])
    torch.manual_seed(seed)
    lengths = random.Random(seed).choices(range(SHORTEST, LONGEST + 1), k=steps)
    with torch.device("cuda"):
        model = RetNetForCausalLM(RetNetConfig(hidden_size=HIDDEN, num_hidden_layers=layers))
    model = model.bfloat16().train()
    loss = train(model, batch, lengths)
    print(
        json.dumps({"card": torch.cuda.get_device_name(), "loss": loss, "waited_s": sum(waits_s)}), flush=True
    )
    if "--profile" in sys.argv:
        input()
        print(json.dumps(device_times(model, batch, lengths)), flush=True)


if __name__ == "__main__":
    main()
