"""What serving adds to the host's cost of a launch, at a size that it has seen and at a new one.

On a card the launches are real. With no GPU the kernel's own `run` is replaced by one that does nothing, so
only the added cost means anything. Usage: serving.py [FOLDER], where FOLDER keeps the sweep between runs.
"""

import contextlib
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

HAS_GPU = torch.cuda.is_available()
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"

import plain_kernels  # noqa: E402
import reference  # noqa: E402
import triton  # noqa: E402

import nbxtune  # noqa: E402

CONFIG = {"BM": 32, "BN": 32, "BK": 32}
ROUNDS = 40
# The store has 16 keys, and the launches are for the last of them.
ROWS, COLUMNS = range(65, 129), [16, 32]

plain_kernel = plain_kernels.matmul_kernel
tuned_kernel = triton.autotune([triton.Config(CONFIG)], key=["N"])(plain_kernel)


def launch(kernel, a, b, out, **config):
    (M, K), N = a.shape, b.shape[0]
    kernel[lambda meta: (-(-M // meta["BM"]), -(-N // meta["BN"]))](a, b, out, M, N, K, **config)
    return out


def plain(a, b, out):
    return launch(plain_kernel, a, b, out, **CONFIG)


def tuned(a, b, out):
    return launch(tuned_kernel, a, b, out)


def product(a, b, out):
    return out.copy_(a @ b.T)


def sweep(folder):
    common = {
        "reference": f"{__file__}:product",
        "dtype": "fp16",
        "inputs": {"a": ["M", "K"], "b": ["N", "K"], "out": ["M", "N"]},
        "shapes": {"M": [2**power for power in range(8)], "N": COLUMNS, "K": 32},
        "buckets": {"M": "pow2"},
        "grid": {name: [value] for name, value in CONFIG.items()},
    }
    kernels = {
        name: {"kernel": f"{__file__}:{name}_kernel", "call": f"{__file__}:{name}", **common}
        for name in ("plain", "tuned")
    }
    campaign = reference.write(folder, "serving.json", {"kernels": kernels})
    with open(os.devnull, "w") as quiet:
        nbxtune.sweep(campaign, out=folder / "runs", console=quiet)


def mean_us(call, launches):
    began = time.perf_counter()
    for arguments in launches:
        call(*arguments)
    return (time.perf_counter() - began) / len(launches) * 1e6


def measure(call, columns):
    """Returns the least of many rounds: unserved, served at new sizes, and served at those sizes again."""

    def tensor(*shape):
        return torch.zeros(shape, dtype=torch.float16, device="cuda" if HAS_GPU else "cpu")

    first, *others = ((tensor(rows, 32), tensor(columns, 32), tensor(rows, columns)) for rows in ROWS)
    least = [math.inf] * 3
    for _ in range(ROUNDS):
        times = [mean_us(call, others)]
        with nbxtune.serve("error" if columns in COLUMNS else "default"):
            # The first launch reads the store.
            call(*first)
            times += [mean_us(call, others), mean_us(call, others)]
        least = list(map(min, least, times))
    return least


def main(folder):
    os.environ["NBXTUNE_STORE"] = str(folder / "store")
    sweep(folder)
    if not HAS_GPU:
        type(plain_kernel).run = lambda *args, **kwargs: None
    for name, call, columns in (
        ("@triton.jit", plain, 32),
        ("@triton.autotune", tuned, 32),
        ("a miss", plain, 48),
    ):
        with open(os.devnull, "w") as quiet, contextlib.redirect_stderr(quiet):
            unserved, new, seen = measure(call, columns)
        print(
            f"{name}: {unserved:.1f} us unserved. Serving adds {seen - unserved:.1f} us, "
            f"and {new - unserved:.0f} us at a new size"
        )


if __name__ == "__main__":
    with contextlib.nullcontext(sys.argv[1]) if sys.argv[1:] else tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
