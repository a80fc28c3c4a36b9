"""Kernels that nobody has prepared for tuning: each has one fixed config, or a short list of its own."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x, y, n, STEP: tl.constexpr):
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(y + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


def scale(x):
    y = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 16),)](x, y, x.numel(), STEP=16)
    return y


def doubled(x):
    return 2 * x


@triton.jit
def product_kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, G: tl.constexpr):
    pid = tl.program_id(0)
    in_group = G * tl.cdiv(N, BN)
    first = pid // in_group * G
    height = min(tl.cdiv(M, BM) - first, G)
    rows = (first + pid % in_group % height) * BM + tl.arange(0, BM)
    columns = pid % in_group // height * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    left, right = a + rows[:, None] * K + depth[None, :], b + depth[:, None] * N + columns[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        inside = depth < K - done
        one = tl.load(left, mask=(rows[:, None] < M) & inside[None, :], other=0.0)
        other = tl.load(right, mask=inside[:, None] & (columns[None, :] < N), other=0.0)
        total += tl.dot(one, other, input_precision="ieee")
        left += BK
        right += BK * N
    tl.store(
        c + rows[:, None] * N + columns[None, :], total, mask=(rows[:, None] < M) & (columns[None, :] < N)
    )


def product(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)

    def grid(meta):
        return (triton.cdiv(M, meta["BM"]) * triton.cdiv(N, meta["BN"]),)

    product_kernel[grid](a, b, c, M, N, K, BM=16, BN=16, BK=16, G=2)
    return c


@triton.jit
def softmax_kernel(x, y, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.exp(tl.load(x + tl.program_id(0) * columns + at, mask=at < columns, other=-100.0))
    tl.store(y + tl.program_id(0) * columns + at, row / tl.sum(row), mask=at < columns)


def softmax(x):
    y = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return y


@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 64})], key=[])
@triton.jit
def shift_kernel(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 1 + tl.load(x + at, mask=at < n), mask=at < n)


def shift(x):
    y = torch.empty_like(x)
    shift_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y
