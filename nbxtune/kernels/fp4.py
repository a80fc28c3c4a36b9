"""C = A @ B.T for block-scaled FP4 operands: a persistent kernel fed by TMA descriptors, with split-K.

From sm_100 on, the tensor cores multiply FP4 directly, in tiles of 128 rows or more. That path compiles, but
has not been run on a card. Otherwise each tile is decoded to fp16 first. `fp4_format` describes the operands.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import nbxtune
from nbxtune.kernels.fp4_format import VALUES_PER_SCALE
from nbxtune.kernels.gemm_split_k import allocate_partials, k_steps_of_split, store_partial, sum_partials

DEFAULT = {
    "BLOCK_M": 128,
    "BLOCK_N": 128,
    "BLOCK_K": 256,
    "GROUP_M": 8,
    "SPLIT_K": 1,
    "PROGRAMS_PER_SM": 1,
    "num_warps": 8,
    "num_stages": 3,
}

_TMA_BYTES = 16  # a tensor's address, its rows and a block's rows must all be multiples of this
K_MULTIPLE = _TMA_BYTES * VALUES_PER_SCALE
_LEAST_NATIVE_BLOCK_M = 128  # the block-scaled instruction has no shorter tile
_INTERPRETER_SMS = 2

# Decoded values are 2^-7 of the true ones, so their products are 2^-14.
_UNDO_DECODE_SCALE = tl.constexpr(2.0**14)


@triton.jit
def _decode(packed, scales):
    """A tile's even and odd values along K, in fp16, times 2^-7."""
    # With its bits moved to the same fields of an fp16, an e2m1 value reads as 2^-14 of itself. The scale can
    # make up for 2^7 of that without overflowing, and every product is then still exact.
    factors = scales.to(tl.float16) * 128.0
    factors = tl.broadcast_to(factors[:, :, None], (scales.shape[0], scales.shape[1], 8)).reshape(
        packed.shape
    )
    bits = packed.to(tl.uint16)
    even = ((bits & 0x08) << 12) | ((bits & 0x07) << 9)
    odd = ((bits & 0x80) << 8) | ((bits & 0x70) << 5)
    return even.to(tl.float16, bitcast=True) * factors, odd.to(tl.float16, bitcast=True) * factors


@triton.jit(do_not_specialize=["M", "group_m", "splits"])
def fp4_gemm_kernel(
    a,
    a_scales,
    b,
    b_scales,
    partials,
    M,
    N,
    K,
    group_m,
    splits,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NATIVE: tl.constexpr,
):
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    tiles = tiles_m * tiles_n
    for job in range(tl.program_id(0), tiles * splits, tl.num_programs(0)):
        tile, split = job % tiles, job // tiles
        tile_m, tile_n = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, group_m)
        row, col = tile_m * BLOCK_M, tile_n * BLOCK_N
        first_step, end_step = k_steps_of_split(split, splits, tl.cdiv(K, BLOCK_K))

        # A descriptor reads zeros beyond its tensor, so ragged edges need no masks.
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(first_step, end_step):
            a_packed = a.load([row, step * (BLOCK_K // 2)])
            b_packed = b.load([col, step * (BLOCK_K // 2)])
            a_scale = a_scales.load([row, step * (BLOCK_K // 16)])
            b_scale = b_scales.load([col, step * (BLOCK_K // 16)])
            if NATIVE:
                total = tl.dot_scaled(a_packed, a_scale, "e2m1", b_packed.T, b_scale, "e2m1", total)
            else:
                # The order of a sum is free, so two dots spare interleaving the halves of each byte.
                a_even, a_odd = _decode(a_packed, a_scale)
                b_even, b_odd = _decode(b_packed, b_scale)
                total = tl.dot(a_even, b_even.T, total)
                total = tl.dot(a_odd, b_odd.T, total)
        if not NATIVE:
            total *= _UNDO_DECODE_SCALE
        store_partial(partials, total, split, row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), M, N)


def fp4_gemm(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    out_dtype: torch.dtype = torch.float16,
    config: dict[str, int] | None = None,
) -> torch.Tensor:
    """The [M, N] product of packed `a`, [M, K / 2], and `b`, [N, K / 2]. K must be a multiple of 256."""
    _validate(a, a_scales, b, b_scales, out_dtype)
    M, N, K = len(a), len(b), 2 * a.shape[1]
    if config is None:
        config = nbxtune.lookup("fp4/fp4_gemm", dtype=out_dtype, default=DEFAULT, M=M, N=N, K=K)
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    if block_k % K_MULTIPLE:
        raise ValueError(f"BLOCK_K must be a multiple of {K_MULTIPLE}, not {block_k}")

    c = torch.empty((M, N), dtype=out_dtype, device=a.device)
    partials = allocate_partials(c, config["SPLIT_K"])
    jobs = triton.cdiv(M, block_m) * triton.cdiv(N, block_n) * config["SPLIT_K"]
    sms, has_fp4_cores = _describe_device(a.device)
    fp4_gemm_kernel[(min(jobs, sms * config["PROGRAMS_PER_SM"]),)](
        *_descriptors(a, a_scales, block_m, block_k),
        *_descriptors(b, b_scales, block_n, block_k),
        partials,
        M,
        N,
        K,
        config["GROUP_M"],
        config["SPLIT_K"],
        NATIVE=has_fp4_cores and block_m >= _LEAST_NATIVE_BLOCK_M,
        **{name: config[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")},
    )
    return sum_partials(partials, c)


def _descriptors(
    packed: torch.Tensor, scales: torch.Tensor, block_rows: int, block_k: int
) -> tuple[TensorDescriptor, TensorDescriptor]:
    return (
        TensorDescriptor.from_tensor(packed, [block_rows, block_k // 2]),
        TensorDescriptor.from_tensor(scales, [block_rows, block_k // VALUES_PER_SCALE]),
    )


def _describe_device(device: torch.device) -> tuple[int, bool]:
    """Returns the number of multiprocessors, and whether the tensor cores take FP4."""
    if device.type == "cpu":
        return _INTERPRETER_SMS, False
    major, _ = torch.cuda.get_device_capability(device)
    return torch.cuda.get_device_properties(device).multi_processor_count, major >= 10


def _validate(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, out_dtype: torch.dtype
) -> None:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1] or 0 in (*a.shape, *b.shape):
        raise ValueError(
            f"a must be [M, K / 2] and b [N, K / 2], neither empty, not {list(a.shape)} and {list(b.shape)}"
        )
    K = 2 * a.shape[1]
    if K % K_MULTIPLE:
        raise ValueError(f"K must be a multiple of {K_MULTIPLE}, for TMA to read rows of scales, not {K}")
    if out_dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"out_dtype must be fp16, bf16 or fp32, not {out_dtype}")
    for name, tensor, dtype, shape in (
        ("a", a, torch.uint8, [len(a), K // 2]),
        ("b", b, torch.uint8, [len(b), K // 2]),
        ("a_scales", a_scales, torch.float8_e4m3fn, [len(a), K // VALUES_PER_SCALE]),
        ("b_scales", b_scales, torch.float8_e4m3fn, [len(b), K // VALUES_PER_SCALE]),
    ):
        if tensor.dtype != dtype or list(tensor.shape) != shape:
            raise ValueError(f"{name} must be {dtype} of {shape}, not {tensor.dtype} of {list(tensor.shape)}")
        if tensor.device != a.device:
            raise ValueError(f"{name} must be on {a.device} as a is, not {tensor.device}")
        if tensor.stride(1) != 1 or tensor.stride(0) % _TMA_BYTES or tensor.data_ptr() % _TMA_BYTES:
            raise ValueError(f"each row of {name} must be contiguous and aligned to {_TMA_BYTES} bytes")
