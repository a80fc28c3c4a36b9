"""Launches neurobrix's own matmul kernel on torch tensors."""

import importlib
import os

import torch
import triton

# Otherwise neurobrix takes over the launches, and accepts only its own tensors.
os.environ["NBX_LAUNCHER"] = "triton"
# From under its tuner, which would go to neurobrix's own store and timer.
matmul_kernel = importlib.import_module("neurobrix.kernels.ops.matmul").matmul_kernel.fn


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty(m, n, dtype=a.dtype, device=a.device)
    matmul_kernel[lambda meta: (triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),)](
        a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride(), BLOCK_M=64, BLOCK_N=64, BLOCK_K=32
    )
    return c


def reference(a, b):
    return a @ b
