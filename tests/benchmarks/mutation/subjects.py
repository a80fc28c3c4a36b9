"""The kernels that are mutated, each with its host function, its reference and its inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import row_kernels

from nbxtune.kernels import _product, avg_pool2d, conv2d, gemm, matmul


@dataclass(frozen=True)
class Subject:
    module: ModuleType
    kernel_name: str
    call: Callable
    reference: Callable
    inputs: dict
    """As a campaign declares them."""
    shape: dict
    """The listed size. It is ragged, so that `allclose` has a chance to see a bad mask."""
    bucketed: tuple
    """These sizes have buckets of powers of two."""

    def run(self, kernel, inputs):
        """Calls the host function with another kernel in the place of its own, or with None its own."""
        own = getattr(self.module, self.kernel_name)
        setattr(self.module, self.kernel_name, kernel or own)
        try:
            return self.call(*inputs)
        finally:
            setattr(self.module, self.kernel_name, own)


def _own(name, shape=None, bucketed=("n",), **inputs):
    call, reference = getattr(row_kernels, name), getattr(row_kernels, f"{name}_reference")
    return Subject(row_kernels, f"{name}_kernel", call, reference, inputs, shape or {"n": 1000}, bucketed)


def _channels_last(*shape):
    return {"shape": list(shape), "layout": "channels_last"}


_ROWS = [4, "n"]
_PRODUCT = {"M": 50, "N": 56, "K": 120}
_POOLING = {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}

SUBJECTS = {
    "softmax": _own("softmax", x=_ROWS),
    "tiled_softmax": _own("tiled_softmax", x=_ROWS),
    "cross_entropy": _own(
        "cross_entropy", x=_ROWS, labels={"shape": [4], "dtype": "int64", "fill": {"randint": [0, 500]}}
    ),
    "layer_norm": _own("layer_norm", x=_ROWS, weight=["n"], bias=["n"]),
    "rms_norm": _own("rms_norm", x=_ROWS, weight=["n"]),
    "row_range": _own("row_range", x=_ROWS),
    "row_dot": _own("row_dot", x=_ROWS, y=_ROWS),
    "softplus_gate": _own("softplus_gate", x=_ROWS, gate=["n"]),
    "attention": _own("attention", {"m": 50, "n": 120}, ("m", "n"), q=["m", 16], k=["n", 16], v=["n", 16]),
    "matmul": Subject(
        _product,
        "product_kernel",
        lambda a, b, bias: matmul.addmm(bias, a, b),
        matmul.reference,
        {"a": ["M", "K"], "b": ["K", "N"], "bias": ["N"]},
        _PRODUCT,
        ("M", "K"),
    ),
    "gemm": Subject(
        gemm,
        "gemm_kernel",
        functools.partial(gemm.gemm, config=gemm.DEFAULT | {"BLOCK_M": 32, "BLOCK_N": 32, "num_warps": 4}),
        gemm.torch_gemm,
        {"a": ["M", "K"], "b": ["N", "K"]},
        _PRODUCT,
        ("M", "K"),
    ),
    "conv2d": Subject(
        conv2d,
        "conv2d_kernel",
        functools.partial(conv2d.conv2d, padding=1),
        functools.partial(conv2d.reference, padding=1),
        {"x": _channels_last(1, 8, 7, "W"), "weight": _channels_last(24, 8, 3, 3), "bias": [24]},
        {"W": 13},
        ("W",),
    ),
    "avg_pool2d": Subject(
        avg_pool2d,
        "avg_pool2d_kernel",
        functools.partial(avg_pool2d.avg_pool2d, **_POOLING),
        functools.partial(avg_pool2d.reference, **_POOLING),
        {"x": _channels_last(2, 24, 7, "W")},
        {"W": 13},
        ("W",),
    ),
}
