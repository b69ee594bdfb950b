"""Missing returns, margins and noise: the occupied lines, then each image's statistics, then its pixels."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import INF, compute_quantile, make_nan
from ftorch.kernels.launch import launch, launch_elementwise

if TYPE_CHECKING:
    from ftorch.ops.detection.preprocessing import MarkedDepth

_NOISE_BLOCK, _LINE_BLOCK = 8192, 1024


def mark_depth(
    depth: Tensor, marked: "MarkedDepth", wraps: bool, stride: int, quantile: float, difference_per_deviation: float
) -> None:
    """Fill `marked`."""
    (batch_size, height, width), device, depth = depth.shape, depth.device, depth.contiguous()
    is_occupied = depth.new_zeros(batch_size, height + width, dtype=torch.int8)
    margins = depth.new_empty(batch_size, 4, dtype=torch.int32)
    launch_elementwise(_find_lines_kernel, depth.numel(), device, depth, is_occupied, height, width)
    arguments = depth, is_occupied, margins, marked.noise, wraps, quantile, difference_per_deviation
    options = {"NOISE_BLOCK": _NOISE_BLOCK, "LINE_BLOCK": _LINE_BLOCK, "num_warps": 16}
    launch(_measure_images_kernel, batch_size, device, *arguments, height, width, stride, **options)
    launch_elementwise(_mark_pixels_kernel, depth.numel(), device, depth, margins, marked.depth, height, width)


@triton.jit(do_not_specialize=["height", "width", "element_count"])
def _find_lines_kernel(
    depth: tl.tensor, is_occupied: tl.tensor, height: int, width: int, element_count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = _load_returns(depth + index, index < element_count)
    lines = is_occupied + index // width // height * (height + width)
    tl.store(lines + index // width % height, 1, values == values)
    tl.store(lines + height + index % width, 1, values == values)


@triton.jit(do_not_specialize=["height", "width", "stride"])
def _measure_images_kernel(
    depth: tl.tensor, is_occupied: tl.tensor, margins: tl.tensor, noise: tl.tensor,
    wraps: float, quantile: float, difference_per_deviation: float, height: int, width: int, stride: int,
    NOISE_BLOCK: tl.constexpr, LINE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image = tl.program_id(0).to(tl.int64)
    rows, columns = is_occupied + image * (height + width), is_occupied + image * (height + width) + height
    top, bottom = (
        _measure_margin(rows, 1, height, LINE_BLOCK),
        _measure_margin(rows + height - 1, -1, height, LINE_BLOCK),
    )
    left = _measure_margin(columns, 1, width, LINE_BLOCK)
    right = _measure_margin(columns + width - 1, -1, width, LINE_BLOCK)
    has_margins = 2 * tl.maximum(height - top - bottom, 0) * tl.maximum(width - left - right, 0) > height * width
    tl.store(margins + image * 4, tl.where(has_margins, top, 0))
    tl.store(margins + image * 4 + 1, tl.where(has_margins, bottom, 0))
    tl.store(margins + image * 4 + 2, tl.where(has_margins & (wraps == 0), left, 0))
    tl.store(margins + image * 4 + 3, tl.where(has_margins & (wraps == 0), right, 0))

    pixels = tl.arange(0, NOISE_BLOCK) * stride
    start, mask = depth + image * height * width + pixels, pixels < height * width - 2
    differences = tl.abs(
        _load_returns(start, mask) - 2 * _load_returns(start + 1, mask) + _load_returns(start + 2, mask)
    )
    tl.store(noise + image, compute_quantile(differences, differences < INF, quantile, 0.0) / difference_per_deviation)


@triton.jit(do_not_specialize=["height", "width", "element_count"])
def _mark_pixels_kernel(
    depth: tl.tensor, margins: tl.tensor, marked: tl.tensor, height: int, width: int, element_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), element_count - 1)
    x, y, margin = index % width, index // width % height, margins + index // width // height * 4
    values = _load_returns(depth + index, True)
    in_view = (y >= tl.load(margin)) & (y < height - tl.load(margin + 1))
    in_view &= (x >= tl.load(margin + 2)) & (x < width - tl.load(margin + 3))
    tl.store(marked + index, tl.where(in_view, tl.where(values == values, values, INF), make_nan()))


@triton.jit
def _load_returns(pixels: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pixels, mask, 0.0)
    return tl.where((values > 0) & (values < INF), values, make_nan())


@triton.jit
def _measure_margin(first: tl.tensor, step: tl.constexpr, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The number of lines before the second occupied one, or 0 if the first line is occupied."""
    occupied_count, margin, start = tl.load(first).to(tl.int32), 0, 0
    while start < length:
        lines = start + tl.arange(0, BLOCK)
        is_occupied = tl.load(first + lines * step, lines < length, 0).to(tl.int32)
        margin += tl.sum(((occupied_count + tl.cumsum(is_occupied) <= 1) & (lines < length)).to(tl.int32))
        occupied_count += tl.sum(is_occupied)
        start += BLOCK
    return margin
