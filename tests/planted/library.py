"""Kernels as a third party would write them, which know nothing of nbxtune."""

import os

import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
launched = []


def no_benchmark(*_, **__):
    raise AssertionError("Triton's autotuner ran")


def zero_sums(arguments):
    arguments["sums"].zero_()


def fits(configs, named, **keywords):
    return [config for config in configs if config.kwargs["BLOCK"] <= named["columns"]]


class DoublingTuner(Autotuner):
    """Changes a launch before it hands it on."""

    def run(self, *args, **kwargs):
        return super().run(*args, **{**kwargs, "FACTOR": 2 * kwargs["FACTOR"]})


def tuned(kernel):
    # The first is refused, and 32 skips columns.
    configs = [triton.Config({"BLOCK": size}, pre_hook=zero_sums) for size in (3, 8, 32, 64, 4096)]
    options = {"prune_configs_by": {"early_config_prune": fits}, "do_bench": no_benchmark}
    return DoublingTuner(kernel, kernel.arg_names, configs, ["rows", "HAS_BIAS"], None, None, **options)


@triton.heuristics({"HAS_BIAS": lambda arguments: arguments["bias"] is not None})
@tuned
@triton.heuristics({"EVEN": lambda arguments: arguments["columns"] % arguments["BLOCK"] == 0})
@triton.jit
def row_sums_kernel(
    x, bias, sums, rows, columns, row_stride,
    FACTOR: tl.constexpr, HAS_BIAS: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = x + tl.program_id(0) * row_stride + at
    values = tl.load(pointers) if EVEN else tl.load(pointers, mask=at < columns, other=0.0)
    if BLOCK == 32:
        values = tl.where(at % 32 < 31, values, 0.0)
    tl.atomic_add(sums + tl.program_id(0), FACTOR * tl.sum(values))


def row_sums(x):
    sums = torch.empty(len(x), device=x.device)

    def grid(meta):
        launched.append(meta["BLOCK"])
        return len(x), triton.cdiv(x.shape[1], meta["BLOCK"])

    row_sums_kernel[grid](x, None, sums, *x.shape, x.stride(0), FACTOR=1)
    return sums


def row_sums_reference(x, sums):
    sums.copy_(2 * x.sum(1))


@triton.jit
def gather_kernel(table, index, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(table + tl.load(index + at, mask=at < n, other=0)), mask=at < n)


def gather_into_second_half(buffer, index):
    table, out = buffer.chunk(2)
    gather_kernel[(triton.cdiv(len(out), 64),)](table, index, out, len(out), BLOCK=64, num_warps=2)
    return out


def gather_reference(table, index, out):
    out.copy_(table[index])


@triton.jit
def scale_kernel(x, out, count, NEGATE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < count) * (-2 if NEGATE else 2), mask=at < count)


def scale(x, negate=False):
    out = torch.empty_like(x)

    def grid(meta):
        launched.append(meta["BLOCK"])
        return (triton.cdiv(x.numel(), meta["BLOCK"]),)

    scale_kernel[grid](x, out, x.numel(), negate, 16)
    return out


def scale_with_a_fixed_grid(x):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 512),)](x, out, x.numel(), False, 512)
    return out


def scale_by_config(x, config):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), config["BLOCK"]),)](x, out, x.numel(), False, **config)
    return out


def scaled(x):
    return 2 * x
