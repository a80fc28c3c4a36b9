"""A batched QR at two sizes: qr.py MODULE:FUNCTION, which returns what `torch.geqrf` does."""

import functools
import pkgutil
import sys

import measuring
import torch


def error_of(matrices, factors):
    reflectors, scales = (each.double() for each in factors)
    product = torch.linalg.householder_product(reflectors, scales) @ reflectors.triu()
    return measuring.relative_error(product, matrices.double())


def main(factorise):
    torch.manual_seed(0)
    for batch, side in ((16, 512), (4, 2048)):
        matrices = torch.randn(batch, side, side, device="cuda")
        call, check = functools.partial(factorise, matrices), functools.partial(error_of, matrices)
        measuring.run(f"QR of {batch}x{side}x{side}", call, check, 1e-5)


if __name__ == "__main__":
    main(pkgutil.resolve_name(sys.argv[1]))
    measuring.report()
