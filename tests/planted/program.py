"""A script with no main guard: importing it would run it."""

import sys
import threading
from pathlib import Path

import library
import torch
import triton
import triton.language as tl

with open("runs.log", "a") as log:
    log.write("ran\n")

configs = []
for size in (16, 128):
    configs.append(triton.Config({"BLOCK": size}))
STEP = tl.constexpr(3)
x = torch.randn(100, device=library.DEVICE)


@triton.autotune(configs, key=["n"], restore_value=["x"], do_bench=library.no_benchmark)
@triton.jit
def add_in_place_kernel(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + STEP, mask=at < n)


def add_in_place(x):
    add_in_place_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x))


def add_in_place_reference(x):
    x += 3


before = x.clone()
add_in_place(x)
thread = threading.Thread(target=add_in_place, args=(x,))
thread.start()
thread.join()
torch.testing.assert_close(x, before + 6)

for columns in (128, 100, 128):
    matrix = torch.randn(3, 160, device=library.DEVICE)[:, :columns]
    torch.testing.assert_close(library.row_sums(matrix), 2 * matrix.sum(1), atol=1e-4, rtol=1e-4)

buffer, index = torch.randn(256, device=library.DEVICE), torch.arange(127, -1, -1, device=library.DEVICE)
assert torch.equal(library.gather_into_second_half(buffer, index), buffer[:128].flip(0))
assert torch.equal(library.gather_into_second_half(buffer, index.int()), buffer[:128].flip(0))
Path(sys.argv[1]).write_text(str(library.launched[-1]))
