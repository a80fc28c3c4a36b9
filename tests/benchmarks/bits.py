"""What `same_bits` and `invariant` cost, and whether served results have the bits: bits.py

With no GPU it is a rehearsal, at small sizes.
"""

import os
import tempfile
from pathlib import Path

import reference

import nbxtune
from nbxtune.devices.discovery import card_is_present

DEVICE = "cuda" if card_is_present() else "cpu"
MOST, N, K = (4096, 256, 7168) if DEVICE == "cuda" else (20, 16, 96)
CODE = reference.HERE / "bit_kernels.py"
TILES = (
    {"BM": [16, 128], "BN": [32, 128], "BK": [64, 128]}
    if DEVICE == "cuda"
    else {"BM": 16, "BN": 16, "BK": 32}
)
NORMS = {"BLOCK": [1024, 8192], "num_warps": [4, 8, 16]} if DEVICE == "cuda" else {"BLOCK": [32, 1024]}
EDGES = [16, 4096] if DEVICE == "cuda" else [4, 20]


def campaign():
    product = {"reference": f"{CODE}:product_reference", "inputs": {"a": ["M", "K"], "b": ["N", "K"]}}
    product |= {"dtype": "fp16", "shapes": {"M": EDGES[0], "N": N, "K": K}}
    matmul = {**product, "kernel": f"{CODE}:product_kernel", "call": f"{CODE}:matmul", "grid": TILES}
    norm = {
        "kernel": f"{CODE}:norm_kernel",
        "call": f"{CODE}:layer_norm",
        "reference": f"{CODE}:norm_reference",
    }
    norm |= {"inputs": {"x": ["M", "K"]}, "shapes": {"M": MOST, "K": K}, "grid": NORMS}
    split = {**product, "call": f"{CODE}:split_k", "grid": {**TILES, "SPLIT": [1, 8]}}
    split["default"] = {"BM": 64, "BN": 64, "BK": 32, "SPLIT": 1}
    batches = {"shapes": {"M": EDGES, "N": N, "K": K}, "buckets": {"M": EDGES}, "invariant": "M"}
    kernels = {"matmul": matmul, "split_k": split, "layer_norm": norm}
    kernels = {name: {**fields, "same_bits": True} for name, fields in kernels.items()}
    return {"name": "bits", "kernels": {**kernels, "invariant": {**split, **batches}}}


def compare_bits():
    import bit_kernels
    import torch

    def split_k(kernel, a):
        config = nbxtune.lookup(f"bits/{kernel}", dtype=a.dtype, M=len(a), N=N, K=K)
        return bit_kernels.split_k(a, b, config)

    a, b = (torch.randn(rows, K, device=DEVICE).half() for rows in (MOST, N))
    few, x = a[: EDGES[0]], a.float()
    untuned = bit_kernels.matmul(few, b), bit_kernels.layer_norm(x), bit_kernels.split_k(few, b)
    with nbxtune.serve("error"):
        tuned = bit_kernels.matmul(few, b), bit_kernels.layer_norm(x)
    same = map(torch.equal, (*tuned, split_k("split_k", few)), untuned)
    print("the untuned bits:", dict(zip(("matmul", "layer norm", "split-K"), same, strict=True)))
    whole = split_k("invariant", a)
    others = [M for M in range(1, MOST + 1) if not torch.equal(split_k("invariant", a[:M]), whole[:M])]
    print(f"M from 1 to {MOST}: {len(others)} give a row other bits", *others[:8])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["NBXTUNE_STORE"] = str(folder / "store")
        nbxtune.sweep(reference.write(folder, "bits.json", campaign()), out=folder / "runs")
        if DEVICE == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"
        compare_bits()
