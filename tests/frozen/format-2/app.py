import json

import torch
import triton
import triton.language as tl

spans = []


@triton.jit
def window_kernel(x, out, n, window, SPAN: tl.constexpr):
    rows = tl.arange(0, 64)
    back = tl.arange(0, SPAN)[None, :]
    at = rows[:, None] - back
    values = tl.load(x + at, mask=(back < window) & (at >= 0) & (at < n), other=0.0)
    tl.store(out + rows, tl.sum(values, 1), mask=rows < n)


def window_sum(x, window, out=None):
    out = torch.empty_like(x) if out is None else out
    window_kernel[lambda meta: spans.append(meta["SPAN"]) or (1,)](x, out, len(x), window, SPAN=64)
    return out


def reference(x, window):
    return torch.nn.functional.pad(x, (window - 1, 0)).unfold(0, window, 1).sum(1)


if __name__ == "__main__":
    x = torch.randn(60)
    launches = {"proven": (11,), "probed": (16,), "too wide": (17,), "in place": (11, x)}
    for arguments in launches.values():
        window_sum(x, *arguments)
    print(json.dumps([name for name, span in zip(launches, spans) if span == 16]))
