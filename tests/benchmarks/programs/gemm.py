"""A thin fp16 matmul at three sizes: gemm.py MODULE:FUNCTION, which returns `a @ b.T`."""

import functools
import pkgutil
import sys

import measuring
import torch


def main(multiply):
    torch.manual_seed(0)
    b = torch.randn(256, 7168, dtype=torch.float16, device="cuda")
    for rows in (16, 1000, 4096):
        a = torch.randn(rows, 7168, dtype=torch.float16, device="cuda")
        check = functools.partial(measuring.relative_error, expected=a.double() @ b.double().T)
        measuring.run(f"M={rows}", functools.partial(multiply, a, b), check, 1e-3)


if __name__ == "__main__":
    main(pkgutil.resolve_name(sys.argv[1]))
