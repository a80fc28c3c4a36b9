"""The reference sweep's two kernels, as anyone would first write them, with its keys and its grid."""

import itertools

import torch
import triton
import triton.language as tl


@triton.jit
def matmul_kernel(a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + k[None, :], mask=(rows < M) & (k[None, :] < K), other=0.0)
        right = tl.load(b + columns * K + k[:, None], mask=(columns < N) & (k[:, None] < K), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total.to(tl.float16), mask=(rows < M) & (columns < N))


@triton.jit
def conv_kernel(x, weight, out, H, W, CI, CO, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    pixels = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    filters = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    steps = tl.cdiv(CI, BK)
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(9 * steps):
        tap = step // steps
        channels = step % steps * BK + tl.arange(0, BK)
        row, column = pixels // W + tap // 3 - 1, pixels % W + tap % 3 - 1
        inside = (row >= 0) & (row < H) & (column >= 0) & (column < W) & (channels[None, :] < CI)
        patch = tl.load(x + (row * W + column) * CI + channels[None, :], mask=inside, other=0.0)
        used = (filters < CO) & (channels[:, None] < CI)
        total = tl.dot(
            patch, tl.load(weight + (filters * 9 + tap) * CI + channels[:, None], used, 0.0), total
        )
    tl.store(out + pixels * CO + filters, total.to(tl.float16), mask=(pixels < H * W) & (filters < CO))


def _tiles(rows, columns):
    return lambda meta: (triton.cdiv(rows, meta["BM"]), triton.cdiv(columns, meta["BN"]))


def matmul_launch(a, b):
    (M, K), N = a.shape, len(b)
    return _tiles(M, N), (a, b, a.new_empty(M, N), M, N, K)


def conv_launch(x, weight):
    (H, W, CI), CO = x.shape, len(weight)
    return _tiles(H * W, CO), (x, weight, x.new_empty(H, W, CO), H, W, CI, CO)


def matmul(a, b):
    grid, arguments = matmul_launch(a, b)
    matmul_kernel[grid](*arguments, BM=64, BN=64, BK=32, num_warps=4, num_stages=2)
    return arguments[2]


def conv(x, weight):
    grid, arguments = conv_launch(x, weight)
    conv_kernel[grid](*arguments, BM=64, BN=64, BK=32, num_warps=4, num_stages=2)
    return arguments[2]


def matmul_reference(a, b):
    return a @ b.T


def conv_reference(x, weight):
    return torch.conv2d(x.permute(2, 0, 1)[None], weight.permute(0, 3, 1, 2), padding=1)[0].permute(1, 2, 0)


KERNELS = {"matmul": (matmul_kernel, matmul_launch), "conv": (conv_kernel, conv_launch)}


def launches(campaign):
    """Each key of the campaign as (name, kernel, its shape, its configs, its launch grid, its arguments)."""
    for name, written in campaign["kernels"].items():
        kernel, launch = KERNELS[name]
        grid = written["grid"]
        configs = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        for shape in written["shapes"]:
            sizes = [[shape.get(size, size) for size in sizes] for sizes in written["inputs"].values()]
            inputs = [torch.randn(size, dtype=torch.float16, device="cuda") for size in sizes]
            yield name, kernel, shape, configs, *launch(*inputs)
