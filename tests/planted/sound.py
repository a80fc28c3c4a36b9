"""Right kernels of the kinds that a careless check rejects."""

import torch
import triton
import triton.language as tl


def _over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def axpy_kernel(x, y, out, n, x_step, y_step, out_step, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    values = tl.load(x + at * x_step, mask=inside).to(tl.float32) * scale
    tl.store(out + at * out_step, values + tl.load(y + at * y_step, mask=inside).to(tl.float32), mask=inside)


def axpy_into(x, y, out, scale=2.0):
    axpy_kernel[_over(len(x))](x, y, out, len(x), x.stride(0), y.stride(0), out.stride(0), scale, BLOCK=64)
    return out


def accumulate(x, y):
    axpy_into(x, y, y)


def accumulated(x, y):
    y += 2 * x


def axpy(x, y):
    return axpy_into(x, y, torch.empty_like(x))


def axpy_reference(x, y):
    return 2 * x + y


def cancel(x):
    return axpy_into(x, x, torch.empty_like(x), -1.0)


def to_fp8(x, y):
    return axpy_into(x, y, torch.empty_like(x, dtype=torch.float8_e5m2))


def strided_and_broadcast(n, dtype, device):
    x = torch.randn(n, 3, dtype=dtype, device=device)[:, 1]
    return {"x": x, "y": torch.randn(1, dtype=dtype, device=device).expand(n)}


def interleaved(n, dtype, device):
    both = torch.randn(n, 2, dtype=dtype, device=device)
    return {"x": both[:, 0], "y": both[:, 1]}


def aliased(n, dtype, device):
    x = torch.randn(n, dtype=dtype, device=device)
    return {"x": x, "y": x}


def with_minus_infinity(n, dtype, device):
    x, y = torch.randn(2, n, dtype=dtype, device=device)
    return {"x": x, "y": y.masked_fill(y > 0, -torch.inf)}


def in_containers(n, dtype, device):
    x, y = torch.randn(2, n, dtype=dtype, device=device)
    return {"data": ([x], {"y": y})}


def axpy_of_containers(data):
    return [axpy(data[0][0], data[1]["y"]), 7]


def containers_reference(data):
    assert data[0][0].dtype == data[1]["y"].dtype == torch.float64
    return 2 * data[0][0] + data[1]["y"], 7


@triton.jit
def gather_kernel(table, places, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(table + tl.load(places + at, mask=at < n, other=0)), mask=at < n)


def gather(table, places):
    out = table.new_empty(len(places))
    gather_kernel[_over(len(places))](table, places, out, len(places), BLOCK=64)
    return out


def gathered(table, places):
    return table[places]


@triton.jit
def split_sum_kernel(x, out, n, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, COLUMNS)
    part = tl.load(x + rows * COLUMNS + columns[None, :], mask=rows < n, other=0.0)
    tl.atomic_add(out + columns, tl.sum(part.to(tl.float32), 0))


def split_sum(x):
    out = torch.zeros(x.shape[1], dtype=torch.float32, device=x.device)
    split_sum_kernel[_over(len(x))](x, out, len(x), x.shape[1], BLOCK=1024)
    return out.to(x.dtype)


def column_sums(x):
    return x.sum(0)


@triton.jit
def softmax_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        total += tl.exp(tl.load(x + start + at).to(tl.float32))
    scale = 1 / tl.sum(total)
    for start in range(0, n, BLOCK):
        tl.store(out + start + at, tl.exp(tl.load(x + start + at).to(tl.float32)) * scale)


def softmax(x):
    out = torch.empty_like(x)
    softmax_kernel[(1,)](x, out, len(x), BLOCK=16384, num_warps=16)
    return out


def softmax_reference(x):
    return x.softmax(0)


def _clear(arguments):
    arguments["out"].zero_()


@triton.autotune(
    [triton.Config({"BLOCK": size}, pre_hook=_clear) for size in (32, 64, 128, 4096)],
    key=["n"],
    prune_configs_by={"early_config_prune": lambda configs, arguments, **_: configs[:3]},
)
@triton.heuristics({"EVEN": lambda arguments: arguments["n"] % arguments["BLOCK"] == 0})
@triton.jit
def hooked_sum_kernel(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at) if EVEN else tl.load(x + at, mask=at < n, other=0.0)
    tl.atomic_add(out, tl.sum(values * values))


def hooked_sum(x):
    out = x.new_empty(())
    hooked_sum_kernel[_over(len(x))](x, out, len(x))
    return out


def sum_of_squares(x):
    return (x * x).sum()


def axpy_by_config(x, y, config):
    out = torch.empty_like(x)
    grid = (triton.cdiv(len(x), config["BLOCK"]),)
    axpy_kernel[grid](x, y, out, len(x), 1, 1, 1, 2.0, config.pop("BLOCK"))
    return out


def residual(inputs, result):
    return (result - inputs["y"] - 2 * inputs["x"]).abs().max()
