"""Right kernels of the everyday kinds, for the benchmark to break. Each program handles one row."""

import torch
import triton
import triton.language as tl

BLOCK = 256


@triton.jit
def softmax_kernel(x, out, n, x_stride, out_stride, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + columns, mask=columns < n, other=-float("inf")).to(tl.float32)
    peak = tl.max(values, 0)
    weights = tl.exp(values - peak)
    tl.store(out + row * out_stride + columns, weights / tl.sum(weights, 0), mask=columns < n)


def softmax(x):
    out, n = torch.empty_like(x), x.shape[1]
    softmax_kernel[(len(x),)](x, out, n, x.stride(0), out.stride(0), triton.next_power_of_2(n))
    return out


def softmax_reference(x):
    return x.softmax(1)


@triton.jit
def tiled_softmax_kernel(x, out, n, x_stride, out_stride, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x += row * x_stride
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, n, BLOCK):
        values = tl.load(x + start + lanes, mask=start + lanes < n, other=-float("inf"))
        peaks = tl.maximum(peaks, values.to(tl.float32))
    peak = tl.max(peaks, 0)
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        values = tl.load(x + start + lanes, mask=start + lanes < n, other=-float("inf"))
        totals += tl.exp(values.to(tl.float32) - peak)
    total = tl.sum(totals, 0)
    for start in range(0, n, BLOCK):
        values = tl.load(x + start + lanes, mask=start + lanes < n, other=0.0)
        weights = tl.exp(values.to(tl.float32) - peak) / total
        tl.store(out + row * out_stride + start + lanes, weights, mask=start + lanes < n)


def tiled_softmax(x):
    out = torch.empty_like(x)
    tiled_softmax_kernel[(len(x),)](x, out, x.shape[1], x.stride(0), out.stride(0), BLOCK)
    return out


tiled_softmax_reference = softmax_reference


@triton.jit
def cross_entropy_kernel(x, labels, out, n, x_stride, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x += row * x_stride
    peak, total = -float("inf"), 0.0
    for start in range(0, n, BLOCK):
        values = tl.load(x + start + lanes, mask=start + lanes < n, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(values, 0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak), 0)
        peak = new_peak
    chosen = tl.load(x + tl.load(labels + row)).to(tl.float32)
    tl.store(out + row, tl.log(total) - (chosen - peak))


def cross_entropy(x, labels):
    out = x.new_empty(len(x))
    cross_entropy_kernel[(len(x),)](x, labels, out, x.shape[1], x.stride(0), BLOCK)
    return out


def cross_entropy_reference(x, labels):
    return -x.log_softmax(1).gather(1, labels[:, None])[:, 0]


@triton.jit
def layer_norm_kernel(x, weight, bias, out, n, x_stride, out_stride, eps, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x += row * x_stride
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        sums += tl.load(x + start + lanes, mask=start + lanes < n, other=0.0).to(tl.float32)
    mean = tl.sum(sums, 0) / n
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        values = tl.load(x + start + lanes, mask=start + lanes < n, other=0.0).to(tl.float32)
        centred = tl.where(start + lanes < n, values - mean, 0.0)
        squares += centred * centred
    scale = 1 / tl.sqrt(tl.sum(squares, 0) / n + eps)
    for start in range(0, n, BLOCK):
        columns = start + lanes
        values = tl.load(x + columns, mask=columns < n, other=0.0).to(tl.float32)
        scaled = (values - mean) * scale * tl.load(weight + columns, mask=columns < n)
        shifted = scaled + tl.load(bias + columns, mask=columns < n)
        tl.store(out + row * out_stride + columns, shifted, mask=columns < n)


def layer_norm(x, weight, bias):
    out = torch.empty_like(x)
    layer_norm_kernel[(len(x),)](x, weight, bias, out, x.shape[1], x.stride(0), out.stride(0), 1e-5, BLOCK)
    return out


def layer_norm_reference(x, weight, bias):
    return torch.nn.functional.layer_norm(x, x.shape[1:], weight, bias, 1e-5)


@triton.jit
def rms_norm_kernel(x, weight, out, n, x_stride, out_stride, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + columns, mask=columns < n, other=0.0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(values * values, 0).to(tl.float32) / n + eps)
    scaled = values * scale * tl.load(weight + columns, mask=columns < n)
    tl.store(out + row * out_stride + columns, scaled, mask=columns < n)


def rms_norm(x, weight):
    out, n = torch.empty_like(x), x.shape[1]
    rms_norm_kernel[(len(x),)](x, weight, out, n, x.stride(0), out.stride(0), 1e-6, triton.next_power_of_2(n))
    return out


def rms_norm_reference(x, weight):
    return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight


@triton.jit
def row_range_kernel(x, lowest, highest, n, x_stride, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x += row * x_stride
    lows = tl.full((BLOCK,), float("inf"), tl.float32)
    highs = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, n, BLOCK):
        values = tl.load(x + start + lanes, mask=start + lanes < n, other=float("inf"))
        lows = tl.minimum(lows, values.to(tl.float32))
    for start in range(0, n, BLOCK):
        values = tl.load(x + start + lanes, mask=start + lanes < n, other=-float("inf"))
        highs = tl.maximum(highs, values.to(tl.float32))
    tl.store(lowest + row, tl.min(lows, 0))
    tl.store(highest + row, tl.max(highs, 0))


def row_range(x):
    lowest, highest = x.new_empty(len(x)), x.new_empty(len(x))
    row_range_kernel[(len(x),)](x, lowest, highest, x.shape[1], x.stride(0), BLOCK)
    return lowest, highest


def row_range_reference(x):
    return x.amin(1), x.amax(1)


@triton.jit
def row_dot_kernel(x, y, out, n, x_stride, y_stride, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        left = tl.load(x + row * x_stride + start + lanes, mask=start + lanes < n, other=0.0)
        right = tl.load(y + row * y_stride + start + lanes, mask=start + lanes < n, other=0.0)
        sums += left.to(tl.float32) * right.to(tl.float32)
    tl.store(out + row, tl.sum(sums, 0) / n)


def row_dot(x, y):
    out = x.new_empty(len(x))
    row_dot_kernel[(len(x),)](x, y, out, x.shape[1], x.stride(0), y.stride(0), BLOCK)
    return out


def row_dot_reference(x, y):
    return (x * y).mean(1)


@triton.jit
def softplus_gate_kernel(x, gate, out, n, x_stride, out_stride, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    for start in range(0, n, BLOCK):
        columns = start + lanes
        values = tl.load(x + row * x_stride + columns, mask=columns < n).to(tl.float32)
        gates = tl.load(gate + columns, mask=columns < n).to(tl.float32)
        soft = tl.where(values < 20, tl.log(1 + tl.exp(values)), values)
        grown = tl.exp(2 * tl.minimum(gates, 20.0))
        tl.store(out + row * out_stride + columns, soft * (grown - 1) / (grown + 1), mask=columns < n)


def softplus_gate(x, gate):
    out = torch.empty_like(x)
    softplus_gate_kernel[(len(x),)](x, gate, out, x.shape[1], x.stride(0), out.stride(0), BLOCK)
    return out


def softplus_gate_reference(x, gate):
    return torch.nn.functional.softplus(x) * gate.tanh()


@triton.jit
def attention_kernel(q, k, v, out, m, n, q_stride, k_stride, v_stride, D: tl.constexpr, BLOCK: tl.constexpr):
    """Here a program handles a tile of rows."""
    rows, depth = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + rows * q_stride + depth, mask=rows < m, other=0.0)
    peak = tl.full((BLOCK,), -float("inf"), tl.float32)
    total, mixed = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, n, BLOCK):
        places = start + tl.arange(0, BLOCK)
        keys = tl.load(k + places[:, None] * k_stride + depth, mask=places[:, None] < n, other=0.0)
        values = tl.load(v + places[:, None] * v_stride + depth, mask=places[:, None] < n, other=0.0)
        scores = tl.where(places[None, :] < n, tl.dot(queries, tl.trans(keys)) * 0.25, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + tl.dot(weights.to(tl.float16), values)
        peak = new_peak
    tl.store(out + rows * D + depth, mixed / total[:, None], mask=rows < m)


def attention(q, k, v):
    out, (m, depth) = torch.empty_like(q), q.shape
    strides = q.stride(0), k.stride(0), v.stride(0)
    attention_kernel[(triton.cdiv(m, 32),)](q, k, v, out, m, len(k), *strides, depth, 32)
    return out


def attention_reference(q, k, v):
    return (q @ k.T * 0.25).softmax(1) @ v
