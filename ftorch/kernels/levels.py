"""Window filters over all levels of a pyramid. Each program computes a block of one plane's concatenated pixels."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 256
_SIZE_ARGUMENTS = ["level_count", "input_count", "output_count", "channel_count", "radius", "padding"]


def differentiate_levels(levels: Any, *, sigma: float, radius: int) -> Tensor:
    """The values of `ftorch.ops.levels.differentiate_levels`."""
    batch_size, _, pixel_count = levels.values.shape
    outputs, concentration = levels.values.new_empty(batch_size, 3, pixel_count), 0.5 / sigma**2
    total = sum(math.exp(-concentration * shift**2) for shift in range(-radius, radius + 1))
    with torch.cuda.device_of(outputs):
        _derivative_kernel[(batch_size * triton.cdiv(pixel_count, _BLOCK_SIZE),)](
            levels.values.contiguous(), levels.layouts, outputs, len(levels.shapes), pixel_count, radius,
            concentration, 1 / total**2, BLOCK_SIZE=_BLOCK_SIZE,
        )  # fmt: skip
    return outputs


def reduce_windows(
    levels: Any, output_layouts: Tensor, output_count: int, *, radius: int, padding: int, maximum: bool
) -> Tensor:
    """The mean or the maximum of each output pixel's cell and of `radius` pixels around it; 0 in the `padding`."""
    batch_size, channel_count, input_count = levels.values.shape
    outputs = levels.values.new_empty(batch_size, channel_count, output_count)
    with torch.cuda.device_of(outputs):
        _window_kernel[(batch_size * channel_count * triton.cdiv(output_count, _BLOCK_SIZE),)](
            levels.values.contiguous(), levels.layouts, outputs, output_layouts, len(levels.shapes), input_count,
            output_count, radius, padding, MAXIMUM=maximum, BLOCK_SIZE=_BLOCK_SIZE,
        )  # fmt: skip
    return outputs


def pool_table_rows(indices: Any, table: Tensor, output_layouts: Tensor, output_count: int) -> Tensor:
    """The values of `ftorch.ops.levels.pool_table_rows`."""
    (batch_size, _, input_count), channel_count = indices.values.shape, table.shape[1]
    outputs = table.new_empty(batch_size, channel_count, output_count, dtype=torch.float32)
    with torch.cuda.device_of(outputs):
        _table_kernel[(batch_size * triton.cdiv(output_count, _BLOCK_SIZE),)](
            indices.values.contiguous(), indices.layouts, table.contiguous(), outputs, output_layouts,
            len(indices.shapes), input_count, output_count, channel_count, BLOCK_SIZE=_BLOCK_SIZE,
            CHANNELS=triton.next_power_of_2(channel_count), num_warps=8,
        )  # fmt: skip
    return outputs


@triton.jit
def locate_pixels(layouts, level_count, pixel_count, BLOCK_SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's plane; and its pixels' indices, levels, rows and columns. Those past the end repeat the last."""
    block_count = tl.cdiv(pixel_count, BLOCK_SIZE)
    index = tl.minimum(tl.program_id(0) % block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE), pixel_count - 1)
    level, next_level = tl.zeros([BLOCK_SIZE], tl.int32), 1
    while next_level < level_count:
        level += (index >= tl.load(layouts + 3 * next_level)).to(tl.int32)
        next_level += 1
    start, _, width = load_layout(layouts, level)
    return (
        (tl.program_id(0) // block_count).to(tl.int64),
        index,
        level,
        (index - start) // width,
        (index - start) % width,
    )


@triton.jit
def load_layout(layouts, level):  # type: ignore[no-untyped-def]
    """A level's first index, height and width."""
    row = layouts + 3 * level
    return tl.load(row).to(tl.int32), tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _derivative_kernel(  # type: ignore[no-untyped-def]
    inputs, layouts, outputs, level_count, input_count, radius, concentration, scale, BLOCK_SIZE: tl.constexpr
):
    plane, index, level, y, x = locate_pixels(layouts, level_count, input_count, BLOCK_SIZE)
    start, height, width = load_layout(layouts, level)
    image = inputs + plane * input_count + start
    center = tl.load(image + y * width + x)  # subtracted, so that a constant region has derivatives of exactly 0
    dx, dy, blurred = tl.zeros_like(center), tl.zeros_like(center), tl.zeros_like(center)
    row = -radius - 1
    while row <= radius + 1:
        y_weight, y_difference = _compute_taps(row, radius, concentration)
        pixels, column = image + tl.minimum(tl.maximum(y + row, 0), height - 1) * width, -radius - 1
        while column <= radius + 1:
            x_weight, x_difference = _compute_taps(column, radius, concentration)
            value = (tl.load(pixels + tl.minimum(tl.maximum(x + column, 0), width - 1)) - center) * scale
            dx += x_difference * y_weight * value
            dy += x_weight * y_difference * value
            blurred += x_weight * y_weight * value
            column += 1
        row += 1
    output = outputs + plane * 3 * input_count + index
    tl.store(output, dx)
    tl.store(output + input_count, dy)
    tl.store(output + 2 * input_count, blurred + center)


@triton.jit
def _compute_taps(shift, radius, concentration):  # type: ignore[no-untyped-def]
    """The truncated Gaussian, and the weight of its central difference."""
    before = tl.where(tl.abs(shift - 1) <= radius, tl.exp(-concentration * (shift - 1) * (shift - 1)), 0.0)
    after = tl.where(tl.abs(shift + 1) <= radius, tl.exp(-concentration * (shift + 1) * (shift + 1)), 0.0)
    return tl.where(tl.abs(shift) <= radius, tl.exp(-concentration * shift * shift), 0.0), before - after


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _window_kernel(  # type: ignore[no-untyped-def]
    inputs, layouts, outputs, output_layouts, level_count, input_count, output_count, radius, padding,
    MAXIMUM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    plane, index, level, y, x = locate_pixels(output_layouts, level_count, output_count, BLOCK_SIZE)
    start, height, width = load_layout(layouts, level)
    cell_side = width // (load_layout(output_layouts, level)[2] - 2 * padding)
    top, left, side = (y - padding) * cell_side - radius, (x - padding) * cell_side - radius, cell_side + 2 * radius
    bottom, right, max_side = tl.minimum(top + side, height), tl.minimum(left + side, width), tl.max(side)
    top, left, image = tl.maximum(top, 0), tl.maximum(left, 0), inputs + plane * input_count + start
    neutral: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    result, step = tl.full([BLOCK_SIZE], neutral, tl.float32), 0
    while step < max_side * max_side:
        row, column = top + step // max_side, left + step % max_side
        value = tl.load(image + row * width + column, (row < bottom) & (column < right), other=neutral)
        result = tl.maximum(result, value) if MAXIMUM else result + value
        step += 1
    if not MAXIMUM:
        result /= tl.maximum((bottom - top) * (right - left), 1)
    tl.store(outputs + plane * output_count + index, result)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _table_kernel(  # type: ignore[no-untyped-def]
    indices, layouts, table, outputs, output_layouts, level_count, input_count, output_count, channel_count,
    BLOCK_SIZE: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    plane, index, level, y, x = locate_pixels(output_layouts, level_count, output_count, BLOCK_SIZE)
    start, height, width = load_layout(layouts, level)
    cell_side, channel = width // load_layout(output_layouts, level)[2], tl.arange(0, CHANNELS)[:, None]
    image, max_side = indices + plane * input_count + start, tl.max(cell_side)
    total, step = tl.zeros([CHANNELS, BLOCK_SIZE], tl.int32), 0
    while step < max_side * max_side:
        in_cell = (channel < channel_count) & (tl.maximum(step // max_side, step % max_side) < cell_side)[None, :]
        maximum = tl.zeros_like(total)
        for neighbor in range(9):
            row = tl.minimum(tl.maximum(y * cell_side + step // max_side + neighbor // 3 - 1, 0), height - 1)
            column = tl.minimum(tl.maximum(x * cell_side + step % max_side + neighbor % 3 - 1, 0), width - 1)
            entries = table + tl.load(image + row * width + column)[None, :] * channel_count + channel
            maximum = tl.maximum(maximum, tl.load(entries, in_cell, other=0).to(tl.int32))
        total += maximum
        step += 1
    output = outputs + (plane * channel_count + channel) * output_count + index[None, :]
    tl.store(output, total.to(tl.float32) / (cell_side * cell_side)[None, :], channel < channel_count)
