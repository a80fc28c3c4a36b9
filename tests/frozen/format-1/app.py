import os

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 3, 128)], key=["n"])
@triton.jit
def gather_kernel(table, index, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(table + tl.load(index + at, mask=at < n, other=0)), mask=at < n)


def gather(table, index):
    out, n = table.new_empty(len(index)), len(index)
    gather_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](table, index, out, n)
    return out


def reference(table, index):
    return table[index]


if __name__ == "__main__":
    assert os.environ["TRITON_INTERPRET"] == "1"
    gather(torch.randn(40), torch.arange(300) % 40)
    gather(torch.randn(40).half(), torch.arange(100) % 40)
