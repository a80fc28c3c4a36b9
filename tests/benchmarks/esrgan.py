"""Real-ESRGAN x4 with random weights, on the bundled convolution.

The winners run under `serve("error")`, so a miss ends it. Each time is from replays of a CUDA graph.
"""

import functools
import os
import tempfile

import torch
import triton
from torch.nn import functional

import nbxtune
from nbxtune.kernels import conv2d

TILE = (240, 320)
BLOCKS, FEATURES, GROWTH = 23, 64, 32


@functools.cache
def parameters(layer, channels, filters):
    weight = torch.randn(filters, channels, 3, 3, device="cuda") / (9 * channels) ** 0.5
    return weight.half().contiguous(memory_format=torch.channels_last), torch.randn(
        filters
    ).half().cuda() / 10


def upscale(image, convolve):
    def layer(x, name, filters):
        weight, bias = (each.to(x.dtype) for each in parameters(name, x.shape[1], filters))
        return convolve(x, weight, bias, padding=1)

    def activated(x, name, filters):
        return functional.leaky_relu(layer(x, name, filters), 0.2)

    def dense_block(x, name):
        features = x
        for step in range(4):
            features = torch.cat([features, activated(features, (name, step), GROWTH)], 1)
        return x + 0.2 * layer(features, (name, 4), FEATURES)

    head = x = layer(image, "head", FEATURES)
    for block in range(BLOCKS):
        inner = functools.reduce(dense_block, [(block, step) for step in range(3)], x)
        x = x + 0.2 * inner
    x = head + layer(x, "body", FEATURES)
    for step in range(2):
        x = activated(functional.interpolate(x, scale_factor=2), ("up", step), FEATURES)
    return layer(activated(x, "large", FEATURES), "tail", 3)


def measure(label, image, expected, convolve):
    error = float((upscale(image, convolve) - expected).norm() / expected.norm())
    assert error < 1e-2, f"{label} is {error} away from torch in fp32"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        upscale(image, convolve)
    print(f"{label}: {triton.testing.do_bench(graph.replay, rep=300):.1f} ms, {error:.1e} from torch in fp32")


def main():
    torch.manual_seed(0)
    image = torch.rand(1, 3, *TILE, device="cuda").half().contiguous(memory_format=torch.channels_last)
    torch.backends.cudnn.allow_tf32 = False
    expected = upscale(image.float(), functional.conv2d)
    with nbxtune.serve("error"):
        measure("winners", image, expected, conv2d.conv2d)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["NBXTUNE_STORE"] = empty
        measure("default configs", image, expected, conv2d.conv2d)
    torch.backends.cudnn.benchmark = True
    measure("cuDNN", image, expected, functional.conv2d)


if __name__ == "__main__":
    main()
