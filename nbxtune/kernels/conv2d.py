"""2-d convolution as an implicit matrix product: output pixels x (taps x channels) x filters."""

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
from nbxtune.kernels._indexing import aligned, alignment, locate_pixels, needs_int64, widened

DEFAULT = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}


# Image sizes have no bearing on vector loads, so one binary serves them all.
@triton.jit(do_not_specialize=["pixel_count", "in_h", "in_w", "out_h", "out_w"])
def conv2d_kernel(
    x, weight, bias, out,
    pixel_count, in_h, in_w, out_h, out_w, group_channels, group_filters,
    x_stride_n, x_stride_c, x_stride_h, x_stride_w,
    weight_stride_f, weight_stride_c, weight_stride_h, weight_stride_w,
    out_stride_n, out_stride_c, out_stride_pixel, bias_stride,
    TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
    STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr,
    PADDING_H: tl.constexpr, PADDING_W: tl.constexpr,
    DILATION_H: tl.constexpr, DILATION_W: tl.constexpr,
    GROUPS: tl.constexpr, ALIGN: tl.constexpr, INT64: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    group_channels = aligned(group_channels, ALIGN)
    x_stride_n = aligned(x_stride_n, ALIGN)
    x_stride_h = aligned(x_stride_h, ALIGN)
    x_stride_w = aligned(x_stride_w, ALIGN)
    weight_stride_f = aligned(weight_stride_f, ALIGN)
    weight_stride_h = aligned(weight_stride_h, ALIGN)
    weight_stride_w = aligned(weight_stride_w, ALIGN)

    # Neighbouring programs take the same pixels, which the later ones then find in L2.
    program = widened(tl.program_id(0), INT64)
    filter_tiles = tl.cdiv(group_filters, BLOCK_N)
    group = program // filter_tiles % GROUPS
    pixels = program // filter_tiles // GROUPS * BLOCK_M + tl.arange(0, BLOCK_M)
    filters = program % filter_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    is_pixel = (pixels < pixel_count)[:, None]
    is_filter = filters < group_filters
    filters += group * group_filters

    image, out_row, out_column = locate_pixels(pixels[:, None], out_h, out_w)
    top = out_row * STRIDE_H - PADDING_H
    left = out_column * STRIDE_W - PADDING_W
    corner = image * x_stride_n + group * group_channels * x_stride_c + top * x_stride_h + left * x_stride_w

    if bias is not None:
        # Asked for early, so that the loop hides the trip to memory.
        filter_bias = tl.load(bias + filters * bias_stride, mask=is_filter)

    # One loop over taps x channels: it pipelines across taps, and only its last tile is ever part
    # empty, whether there are 3 channels or 144.
    depth = widened(group_channels, INT64) * (TAPS_H * TAPS_W)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, depth, BLOCK_K):
        k = start + widened(tl.arange(0, BLOCK_K), INT64)
        tap, channel = k // group_channels, k % group_channels
        tap_row, tap_column = tap // TAPS_W, tap % TAPS_W
        down, across = tap_row * DILATION_H, tap_column * DILATION_W

        row, column = top + down[None, :], left + across[None, :]
        in_image = (row >= 0) & (row < in_h) & (column >= 0) & (column < in_w)
        from_corner = down * x_stride_h + across * x_stride_w + channel * x_stride_c
        patches = tl.load(
            x + (corner + from_corner[None, :]), mask=is_pixel & in_image & (k < depth)[None, :], other=0.0
        )
        in_filter = tap_row * weight_stride_h + tap_column * weight_stride_w + channel * weight_stride_c
        weights = tl.load(
            weight + (filters[None, :] * weight_stride_f + in_filter[:, None]),
            mask=is_filter[None, :] & (k < depth)[:, None],
            other=0.0,
        )
        total = tl.dot(patches, weights, total, input_precision="ieee")

    if bias is not None:
        total += filter_bias[None, :].to(tl.float32)
    pixel_offsets = image * out_stride_n + (out_row * out_w + out_column) * out_stride_pixel
    tl.store(
        out + (pixel_offsets + filters[None, :] * out_stride_c),
        total.to(out.dtype.element_ty),
        mask=is_pixel & is_filter[None, :],
    )


def conv2d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d` for any strides; fastest when `x` and `weight` are channels-last."""
    _check_tensors(x, weight, bias, groups)
    strides = as_pair("stride", stride, minimum=1)
    paddings = as_pair("padding", padding, minimum=0)
    dilations = as_pair("dilation", dilation, minimum=1)
    batch, channels, in_h, in_w = x.shape
    filters, group_channels, taps_h, taps_w = weight.shape
    out_h, out_w = window_positions((in_h, in_w), (taps_h, taps_w), strides, paddings, dilations)
    out = empty_images((batch, filters, out_h, out_w), like=x)
    if out.numel() == 0:
        return out

    pixel_count, group_filters = batch * out_h * out_w, filters // groups

    def grid(meta: Mapping[str, int]) -> tuple[int]:
        tiles = triton.cdiv(pixel_count, meta["BLOCK_M"]) * triton.cdiv(group_filters, meta["BLOCK_N"])
        return (tiles * groups,)

    config = nbxtune.lookup(
        "sr/conv2d", dtype=x.dtype, default=DEFAULT, C_in=channels, C_out=filters, H=in_h, W=in_w
    )
    conv2d_kernel[grid](
        x, weight, bias, out,
        pixel_count, in_h, in_w, out_h, out_w, group_channels, group_filters,
        *x.stride(), *weight.stride(),
        out.stride(0), out.stride(1), out.stride(3), 0 if bias is None else bias.stride(0),
        taps_h, taps_w, *strides, *paddings, *dilations,
        GROUPS=groups,
        ALIGN=alignment(group_channels, *(each.stride(axis) for each in (x, weight) for axis in (0, 2, 3))),
        INT64=needs_int64(x, weight, bias, out),
        **config,
    )  # fmt: skip
    return out


def _check_tensors(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, groups: int) -> None:
    check_rank(4, x=x, weight=weight)
    check_operands(x.dtype, x.device, weight=weight, bias=bias)
    filters, group_channels = weight.shape[:2]
    if groups < 1 or filters % groups:
        raise ValueError(f"groups must be a positive divisor of the {filters} filters, not {groups}")
    if x.shape[1] != group_channels * groups:
        raise ValueError(
            f"x has {x.shape[1]} channels, but weight takes {group_channels * groups} with groups={groups}"
        )
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"bias must have shape ({filters},), not {tuple(bias.shape)}")


def reference(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> torch.Tensor:
    """Computes the same in torch: the reference when given fp64, and the cuDNN baseline otherwise."""
    return torch.nn.functional.conv2d(x, weight, bias, stride, padding, dilation, groups)


baseline = reference
