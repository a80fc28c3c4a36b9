"""Split-K for matrix products: the buffer that takes the partial products, and their sum.

A product with few output tiles leaves most of the card idle. Splitting K gives every multiprocessor a share.
The shares are added by a second kernel rather than by atomics, so the result is the same on every run.
"""

import torch
import triton
import triton.language as tl

_VALUES_PER_PROGRAM = 2048


@triton.jit
def k_steps_of_split(split, splits, steps):
    """The first and one-past-last step along K of a split. Shares differ by at most one step."""
    return split * steps // splits, (split + 1) * steps // splits


@triton.jit
def store_partial(partials, tile, split, rows, cols, M, N):
    """Write one split's tile into the buffer from `allocate_partials`."""
    offsets = (split.to(tl.int64) * M + rows[:, None]) * N + cols[None, :]
    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(partials + offsets, tile.to(partials.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["splits"])
def sum_partials_kernel(partials, out, size, splits, BLOCK_SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    # One load for all splits: a loop over them would wait for memory once for each.
    split = tl.arange(0, BLOCK_SPLITS).to(tl.int64)[:, None]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    values = tl.load(partials + split * size + index[None, :], (split < splits) & inside[None, :], other=0.0)
    tl.store(out + index, tl.sum(values, axis=0).to(out.dtype.element_ty), mask=inside)


def allocate_partials(out: torch.Tensor, splits: int) -> torch.Tensor:
    """Returns the product kernel's output: an fp32 matrix for each split, or `out` if K is not split."""
    if splits < 1:
        raise ValueError(f"SPLIT_K must be at least 1, not {splits}")
    if splits == 1:
        return out
    return torch.empty((splits, *out.shape), dtype=torch.float32, device=out.device)


def sum_partials(partials: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Adds the splits' partial products into `out`, and returns it."""
    if partials is not out:
        splits = len(partials)
        block_splits = triton.next_power_of_2(splits)
        block = max(_VALUES_PER_PROGRAM // block_splits, 32)
        sum_partials_kernel[(triton.cdiv(out.numel(), block),)](
            partials, out, out.numel(), splits, BLOCK_SPLITS=block_splits, BLOCK=block
        )
    return out
