"""C = A @ B.T in fp16 or bf16, as a linear layer computes it, with grouped tile order and split-K."""

import torch
import triton
import triton.language as tl

import nbxtune
from nbxtune.kernels.gemm_split_k import allocate_partials, k_steps_of_split, store_partial, sum_partials

DEFAULT = {
    "BLOCK_M": 128,
    "BLOCK_N": 128,
    "BLOCK_K": 64,
    "GROUP_M": 8,
    "SPLIT_K": 1,
    "num_warps": 8,
    "num_stages": 3,
}


# M, the group and the split are run-time values, so that one binary serves them all.
@triton.jit(do_not_specialize=["M", "group_m"])
def gemm_kernel(
    a,
    b,
    partials,
    M,
    N,
    K,
    stride_am,
    stride_ak,
    stride_bn,
    stride_bk,
    group_m,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
):
    tile, split = tl.program_id(0), tl.program_id(1)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    # Programs that run together cover a squarish patch of C, and so share their operands in L2.
    tile_m, tile_n = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, group_m)
    first_step, end_step = k_steps_of_split(split, tl.num_programs(1), tl.cdiv(K, BLOCK_K))

    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    a_tile = a + rows.to(tl.int64)[:, None] * stride_am + depth.to(tl.int64)[None, :] * stride_ak
    b_tile = b + cols.to(tl.int64)[None, :] * stride_bn + depth.to(tl.int64)[:, None] * stride_bk

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first_step, end_step):
        k = tl.cast(step, tl.int64) * BLOCK_K
        a_inside, b_inside = rows[:, None] < M, cols[None, :] < N
        if not EVEN_K:
            a_inside = a_inside & (depth[None, :] < K - k)
            b_inside = b_inside & (depth[:, None] < K - k)
        a_values = tl.load(a_tile + k * stride_ak, a_inside, other=0.0)
        b_values = tl.load(b_tile + k * stride_bk, b_inside, other=0.0)
        total = tl.dot(a_values, b_values, total)
    store_partial(partials, total, split, rows, cols, M, N)


def gemm(a: torch.Tensor, b: torch.Tensor, config: dict[str, int] | None = None) -> torch.Tensor:
    """`a @ b.T` for `a` of [M, K] and `b` of [N, K], accumulated in fp32. Any strides will do."""
    _validate(a, b)
    (M, K), N = a.shape, len(b)
    if config is None:
        config = nbxtune.lookup("gemm/gemm", dtype=a.dtype, default=DEFAULT, M=M, N=N, K=K)

    c = torch.empty((M, N), dtype=a.dtype, device=a.device)
    partials = allocate_partials(c, config["SPLIT_K"])
    tiles = triton.cdiv(M, config["BLOCK_M"]) * triton.cdiv(N, config["BLOCK_N"])
    gemm_kernel[(tiles, config["SPLIT_K"])](
        a,
        b,
        partials,
        M,
        N,
        K,
        *a.stride(),
        *b.stride(),
        config["GROUP_M"],
        EVEN_K=K % config["BLOCK_K"] == 0,
        **{name: config[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")},
    )
    return sum_partials(partials, c)


def torch_gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Computes the same in torch: the reference when given fp64, and the cuBLAS baseline otherwise."""
    return a @ b.T


def _validate(a: torch.Tensor, b: torch.Tensor) -> None:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(f"a must be [M, K] and b [N, K], not {list(a.shape)} and {list(b.shape)}")
    if a.dtype != b.dtype or a.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"a and b must both be fp16 or both bf16, not {a.dtype} and {b.dtype}")
    if a.device != b.device:
        raise ValueError(f"a and b must be on one device, not {a.device} and {b.device}")
