"""A compiled training step with two Triton kernels. It prints its losses, and each kernel's launch grid."""

import json

import torch
import triton
import triton.language as tl
from torch.profiler import ProfilerActivity, profile

# So small that any search finds a faster tile.
TILE = 32


@triton.jit
def square_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < n)
    tl.store(out + at, value * value, mask=at < n)


@triton.jit
def slope_kernel(x, above, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < n) * tl.load(above + at, mask=at < n), mask=at < n)


def launch(kernel, *tensors):
    out, n = torch.empty_like(tensors[0]), tensors[0].numel()
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](*tensors, out, n, BLOCK=TILE)
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return launch(square_kernel, x)

    @staticmethod
    def backward(context, above):
        return launch(slope_kernel, *context.saved_tensors, above.contiguous())


@torch.compile(fullgraph=True)
def loss_of(weight, x):
    return (Square.apply(x @ weight) - 1).abs().mean()


def step(weight, x):
    loss = loss_of(weight, x)
    weight.data -= torch.autograd.grad(loss, weight)[0]
    return loss.item()


torch.manual_seed(0)
weight, x = (torch.randn(64, 1024, device="cuda") / 4).requires_grad_(), torch.randn(4096, 64, device="cuda")
losses = [step(weight, x) for _ in range(3)]
with profile(activities=[ProfilerActivity.CUDA]) as profiler:
    step(weight, x)
profiler.export_chrome_trace("trace.json")
with open("trace.json") as trace:
    kernels = [event for event in json.load(trace)["traceEvents"] if event.get("cat") == "kernel"]
programs = {
    name: event["args"]["grid"][0]
    for name in ("square_kernel", "slope_kernel")
    for event in kernels
    if event["name"].startswith(name)
}
print(json.dumps({"losses": losses, "programs": programs}))
