"""Causal attention, forward and backward: attention.py MODULE, which is Triton's fused-attention tutorial."""

import functools
import importlib
import sys

import measuring
import torch

BATCH, HEADS, WIDTH = 2, 16, 64


def main(attention):
    torch.manual_seed(0)
    plain = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)

    def fused(q, k, v):
        return attention(q, k, v, True, WIDTH**-0.5)

    for length, captured in ((2048, True), (1664, False)):
        given = [torch.randn(BATCH, HEADS, length, WIDTH, device="cuda").half() for _ in "qkv"]
        measuring.run_with_gradients(f"attention over {length} tokens", fused, plain, given, 2e-3, captured)


if __name__ == "__main__":
    main(importlib.import_module(sys.argv[1]).attention)
    measuring.report()
