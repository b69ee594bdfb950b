"""The maximum correlation of many sparse templates with every window. No template's sums are written to memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.levels import load_layout, locate_pixels

_BLOCK_SIZE = 512
_MIN_PROGRAM_COUNT = 2048  # enough to fill a large GPU; small maps reach it by splitting the templates
_TAP_UNROLL = 4


def max_sparse_correlation(
    maps: Any, taps: Tensor, weights: Tensor, *, window_size: int, output_layouts: Tensor, output_count: int
) -> Tensor:
    """The values of `ftorch.ops.sparse_correlation.max_sparse_correlation` for float32."""
    (batch_size, channel_count, input_count), (group_count, template_count, tap_count) = maps.values.shape, taps.shape
    block_count = batch_size * group_count * triton.cdiv(output_count, _BLOCK_SIZE)
    split_size = triton.cdiv(template_count, triton.cdiv(_MIN_PROGRAM_COUNT, block_count))
    maxima = weights.new_empty(triton.cdiv(template_count, split_size), batch_size, group_count, output_count)
    with torch.cuda.device_of(maxima):
        _max_correlation_kernel[(block_count, len(maxima))](
            maps.values.contiguous(), maps.layouts, _decode_taps(taps, window_size, channel_count),
            weights.contiguous(), maxima, output_layouts, len(maps.shapes), input_count, output_count, batch_size,
            channel_count, group_count, template_count, tap_count, split_size,
            BLOCK_SIZE=_BLOCK_SIZE, TAP_UNROLL=_TAP_UNROLL,
        )  # fmt: skip
    return maxima.amax(0)


def _decode_taps(taps: Tensor, window_size: int, channel_count: int) -> Tensor:
    """`(..., 3)` each tap's row, column and channel, so that the inner loop does not divide."""
    cells = taps // channel_count
    return torch.stack([cells // window_size, cells % window_size, taps % channel_count], -1).contiguous()


@triton.jit(
    do_not_specialize=[
        "level_count", "input_count", "output_count", "batch_size", "channel_count", "group_count", "template_count",
        "tap_count", "split_size",
    ]
)  # fmt: skip
def _max_correlation_kernel(  # type: ignore[no-untyped-def]
    maps, layouts, taps, weights, maxima, output_layouts, level_count, input_count, output_count, batch_size,
    channel_count, group_count, template_count, tap_count, split_size,
    BLOCK_SIZE: tl.constexpr, TAP_UNROLL: tl.constexpr,
):  # fmt: skip
    plane, index, level, y, x = locate_pixels(output_layouts, level_count, output_count, BLOCK_SIZE)
    start, _, width = load_layout(layouts, level)
    windows, split = maps + plane // group_count * channel_count * input_count + start + y * width + x, tl.program_id(1)
    template = plane % group_count * template_count + split * split_size
    template_end = tl.minimum(template + split_size, (plane % group_count + 1) * template_count)
    maximum = tl.full([BLOCK_SIZE], float("-inf"), tl.float32)
    while template < template_end:
        total = tl.zeros([BLOCK_SIZE], tl.float32)
        tap, tap_end = template * tap_count, (template + 1) * tap_count
        while tap < tap_end:
            for step in tl.static_range(TAP_UNROLL):
                mask = tap + step < tap_end
                row, column, channel = _load_tap(taps + 3 * (tap + step), mask)
                offset = channel.to(tl.int64) * input_count + column
                total += tl.load(weights + tap + step, mask, other=0.0) * tl.load(windows + offset + row * width)
            tap += TAP_UNROLL
        maximum = tl.maximum(maximum, total)
        template += 1
    tl.store(maxima + (split * batch_size * group_count + plane) * output_count + index, maximum)


@triton.jit
def _load_tap(tap, mask):  # type: ignore[no-untyped-def]
    return tl.load(tap, mask, other=0), tl.load(tap + 1, mask, other=0), tl.load(tap + 2, mask, other=0)
