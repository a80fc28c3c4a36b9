"""A thin fp16 matmul at three sizes: gemm.py MODULE:FUNCTION, which returns `a @ b.T`."""

import pkgutil
import sys

import measuring
import torch


def main(multiply):
    torch.manual_seed(0)
    b = torch.randn(256, 7168, dtype=torch.float16, device="cuda")
    batches = [torch.randn(rows, 7168, dtype=torch.float16, device="cuda") for rows in (16, 1000, 4096)]

    def run(name, some, captured=True):
        def error_of(found):
            return max(map(measuring.relative_error, found, (a.double() @ b.double().T for a in some)))

        measuring.run(name, lambda: [multiply(a, b) for a in some], error_of, 1e-3, captured)

    for a in batches:
        run(f"M={len(a)}", [a])
    run("the three in turn", batches, captured=False)


if __name__ == "__main__":
    main(pkgutil.resolve_name(sys.argv[1]))
    measuring.report()
