"""2-d average pooling over tiles of output pixels x channels."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl

import nbxtune
from nbxtune.kernels._arguments import (
    IntOrPair,
    as_pair,
    check_operands,
    check_rank,
    empty_images,
    window_positions,
)
from nbxtune.kernels._indexing import locate_pixels, needs_int64, widened

DEFAULT = {"BLOCK_PIXELS": 32, "BLOCK_CHANNELS": 32, "num_warps": 4}


@triton.jit(do_not_specialize=["pixel_count", "in_h", "in_w", "out_h", "out_w"])
def avg_pool2d_kernel(
    x, out,
    pixel_count, in_h, in_w, out_h, out_w, channel_count, divisor,
    x_stride_n, x_stride_c, x_stride_h, x_stride_w,
    out_stride_n, out_stride_c, out_stride_pixel,
    TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
    STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr,
    PADDING_H: tl.constexpr, PADDING_W: tl.constexpr,
    INT64: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """With a `divisor` of None, each sum is divided by the number of its taps inside the image."""
    program = widened(tl.program_id(0), INT64)
    channel_tiles = tl.cdiv(channel_count, BLOCK_CHANNELS)
    pixels = (program // channel_tiles * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS))[:, None]
    channels = (program % channel_tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    is_output = (pixels < pixel_count) & (channels < channel_count)

    image, out_row, out_column = locate_pixels(pixels, out_h, out_w)
    top = out_row * STRIDE_H - PADDING_H
    left = out_column * STRIDE_W - PADDING_W
    plane = image * x_stride_n + channels * x_stride_c

    # Unrolling puts all of a small window's loads in flight at once; the cap keeps large ones compilable.
    UNROLL: tl.constexpr = min(TAPS_H * TAPS_W, 9)
    total = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    for tap in tl.range(0, TAPS_H * TAPS_W, loop_unroll_factor=UNROLL):
        row, column = top + tap // TAPS_W, left + tap % TAPS_W
        in_image = (row >= 0) & (row < in_h) & (column >= 0) & (column < in_w)
        offsets = plane + row * x_stride_h + column * x_stride_w
        total += tl.load(x + offsets, mask=is_output & in_image, other=0.0).to(tl.float32)

    if divisor is None:
        rows_inside = tl.minimum(top + TAPS_H, in_h) - tl.maximum(top, 0)
        columns_inside = tl.minimum(left + TAPS_W, in_w) - tl.maximum(left, 0)
        total /= tl.maximum(rows_inside * columns_inside, 1).to(tl.float32)
    else:
        total /= divisor
    pixel_offsets = image * out_stride_n + (out_row * out_w + out_column) * out_stride_pixel
    tl.store(out + (pixel_offsets + channels * out_stride_c), total.to(out.dtype.element_ty), mask=is_output)


def avg_pool2d(
    x: torch.Tensor,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    *,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.avg_pool2d` for any strides; fastest when `x` is channels-last."""
    check_rank(4, x=x)
    check_operands(x.dtype, x.device)
    window = as_pair("kernel_size", kernel_size, minimum=1)
    strides = window if stride is None else as_pair("stride", stride, minimum=1)
    paddings = as_pair("padding", padding, minimum=0)
    if any(2 * pad > taps for pad, taps in zip(paddings, window, strict=True)):
        raise ValueError(f"padding {paddings} must be at most half of kernel_size {window}")
    if divisor_override == 0:
        raise ValueError("divisor_override must not be zero")
    batch, channels, in_h, in_w = x.shape
    out_h, out_w = window_positions((in_h, in_w), window, strides, paddings)
    out = empty_images((batch, channels, out_h, out_w), like=x)
    if out.numel() == 0:
        return out

    pixel_count = batch * out_h * out_w
    divisor = divisor_override or (window[0] * window[1] if count_include_pad else None)

    def grid(meta: Mapping[str, int]) -> tuple[int]:
        pixel_tiles = triton.cdiv(pixel_count, meta["BLOCK_PIXELS"])
        return (pixel_tiles * triton.cdiv(channels, meta["BLOCK_CHANNELS"]),)

    config = nbxtune.lookup(
        "sr/avg_pool2d", dtype=x.dtype, default=DEFAULT, C=channels, H=in_h, W=in_w, window=window[0]
    )
    avg_pool2d_kernel[grid](
        x, out,
        pixel_count, in_h, in_w, out_h, out_w, channels, None if divisor is None else float(divisor),
        *x.stride(), out.stride(0), out.stride(1), out.stride(3),
        *window, *strides, *paddings,
        INT64=needs_int64(x, out),
        **config,
    )  # fmt: skip
    return out


def reference(
    x: torch.Tensor,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    *,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor:
    """Computes the same in torch: the reference when given fp64, and the baseline otherwise."""
    return torch.nn.functional.avg_pool2d(
        x,
        kernel_size,
        stride,
        padding,
        count_include_pad=count_include_pad,
        divisor_override=divisor_override,
    )


baseline = reference
