"""Row sums whose configs add in the same order or in another."""

import triton
import triton.language as tl
from library import launched


@triton.jit
def sums_kernel(x, out, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """ROWS leaves the order alone. BLOCK changes it once a row is longer than the smaller of two."""
    for row in tl.static_range(ROWS):
        at = tl.program_id(0) * ROWS + row
        total = 0.0
        for start in range(0, N, BLOCK):
            columns = start + tl.arange(0, 128)
            is_used = columns < tl.minimum(N, start + BLOCK)
            total += tl.sum(tl.load(x + at % M * N + columns, mask=is_used, other=0.0))
        tl.store(out + at, total, mask=at < M)


def _launch(x, block):
    out = x.new_empty(len(x))

    def grid(meta):
        launched.append(meta["BLOCK"])
        return (triton.cdiv(len(x), meta["ROWS"]),)

    sums_kernel[grid](x, out, *x.shape, ROWS=1, BLOCK=block)
    return out


def sums(x):
    return _launch(x, 32)


def sums_by_batch(x):
    """Picks its tile by the number of rows, as many libraries do."""
    return _launch(x, 128 if len(x) <= 2 else 32)


def unrepeatable_sums(x):
    return sums(x) * (1 + len(launched) * 2**-22)


def reference(x):
    return x.sum(1)
