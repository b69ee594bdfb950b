"""The pyramid's bit planes, and then its candidate windows. A lane handles one cell."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import make_nan
from ftorch.kernels.launch import launch_elementwise

if TYPE_CHECKING:
    from ftorch.ops.detection.pyramid import PyramidCells, PyramidLayout

_COVERED, _EDGE = tl.constexpr(1), tl.constexpr(2)  # a cell's flags


def encode_pyramid(
    ranges: Tensor, foreground: Tensor, layout: "PyramidLayout", rows: Tensor, cells: "PyramidCells",
    min_slope: float, min_edge_slope: float,
) -> None:  # fmt: skip
    """Fill `cells`."""
    flags, shape = torch.empty_like(cells.is_candidate, dtype=torch.int8), (rows.shape[1], cells.planes.shape[1])
    launch_elementwise(
        _encode_cells_kernel, flags.numel(), ranges.device, ranges, foreground, layout, rows,
        cells.planes.view(torch.int32), flags, min_slope, min_edge_slope, *ranges.shape[1:],
        layout.source_columns.shape[1], *shape,
    )  # fmt: skip
    launch_elementwise(
        _find_windows_kernel, flags.numel(), ranges.device, flags, layout, rows, cells.is_candidate, *shape
    )


@triton.jit(do_not_specialize=["height", "width", "level_stride", "row_count", "column_count", "cell_count"])
def _encode_cells_kernel(
    ranges: tl.tensor, foreground: tl.tensor, layout: tl.tuple, rows: tl.tensor, planes: tl.tensor, flags: tl.tensor,
    min_slope: float, min_edge_slope: float, height: int, width: int, level_stride: int, row_count: int,
    column_count: int, cell_count: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), cell_count - 1)
    slot, column = cell // column_count, cell % column_count
    image = (slot // row_count).to(tl.int64) * height * width
    geometry = width, layout, level_stride
    is_covered, is_encoded = cell < 0, cell < 0
    for neighbor in tl.static_range(9):
        y, x = slot % row_count + (neighbor // 3 - 1), column + (neighbor % 3 - 1)
        mask = (y >= 0) & (y < row_count) & (x >= 0) & (x < column_count)
        row = tl.load(rows + slot + (neighbor // 3 - 1), mask, 0)
        values = _read_gated(foreground + image, geometry, row, 2, 2 + 2 * tl.where(mask, x, 0))
        is_encoded |= mask & (values == values)
        if neighbor == 4:
            is_covered = values == values

    words = tl.zeros((BLOCK, 4), tl.int32)  # each holds the four counts of one offset and its opposite
    if tl.max(is_encoded.to(tl.int32)) > 0:
        words = _count_pairs(
            ranges + image[:, None], foreground + image[:, None], geometry,
            tl.load(rows + slot)[:, None], column[:, None], min_slope, min_edge_slope,
        )  # fmt: skip
        words = tl.where(is_encoded[:, None], words, 0)
    tl.store(planes + cell.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :], words)
    has_edge = tl.max(words & 0x7F007F00, 1) > 0
    tl.store(flags + cell, (tl.where(is_covered, _COVERED, 0) + tl.where(has_edge, _EDGE, 0)).to(tl.int8))


@triton.jit(do_not_specialize=["row_count", "column_count", "cell_count"])
def _find_windows_kernel(
    flags: tl.tensor, layout: tl.tuple, rows: tl.tensor, is_candidate: tl.tensor, row_count: int, column_count: int,
    cell_count: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cell, window = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), cell_count - 1), layout.window
    y, x = cell // column_count % row_count, cell % column_count
    y_radius, x_radius = window.height // 2, window.width // 2
    length = tl.load(layout.lengths + tl.load(rows + cell // column_count))
    mask = (y >= y_radius) & (y < row_count - y_radius) & (x >= x_radius) & (x < length - x_radius)
    position, shape = (flags + cell, y, x), (row_count, column_count)
    mask &= (
        _count_flags(position, shape, mask, window.core_radius, window.core_radius, _COVERED)
        >= window.min_covered_cells
    )
    mask &= _count_flags(position, shape, mask, y_radius - 1, x_radius - 1, _EDGE) >= window.min_edge_cells
    tl.store(is_candidate + cell, mask)


@triton.jit
def _read_pixels(pixels: tl.tensor, geometry: tl.tuple, row: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The pixels at `y` in the patch of a layout's row, and at `x` in its level."""
    width, layout, level_stride = geometry
    columns = layout.source_columns + tl.load(layout.levels + row) * level_stride
    return tl.load(pixels + tl.load(layout.source_rows + row * 6 + y) * width + tl.load(columns + x))


@triton.jit
def _read_gated(pixels: tl.tensor, geometry: tl.tuple, row: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The same, with NaN outside the row's gate."""
    values, gates = _read_pixels(pixels, geometry, row, y, x), geometry[1].gates + row * 2
    return tl.where((values > tl.load(gates)) & (values < tl.load(gates + 1)), values, make_nan())


@triton.jit
def _count_pairs(
    ranges: tl.tensor, foreground: tl.tensor, geometry: tl.tuple, row: tl.tensor, column: tl.tensor,
    min_slope: tl.tensor, min_edge_slope: tl.tensor,
) -> tl.tensor:  # fmt: skip
    offsets, words = tl.arange(0, 4)[None, :], tl.zeros((row.shape[0], 4), tl.int32)
    dy, dx = tl.where(offsets == 0, 0, 2), tl.where(offsets < 2, 2, 4 - 2 * offsets)
    distances = tl.where(offsets % 2 == 0, 2.0, 2.8284271247461903) * geometry[1].window.pixel_size
    for pixel in tl.static_range(4):
        y, x = 2 + pixel // 2, 2 + pixel % 2 + 2 * column
        center = _read_gated(foreground, geometry, row, y, x)
        forward = _read_pixels(ranges, geometry, row, y + dy, x + dx) - center
        backward = _read_pixels(ranges, geometry, row, y - dy, x - dx) - center
        words += _encode_pair(forward, backward, min_slope * distances, min_edge_slope * distances)
        words += _encode_pair(backward, forward, min_slope * distances, min_edge_slope * distances) << 16
    return words


@triton.jit
def _encode_pair(step: tl.tensor, opposite: tl.tensor, slope_step: tl.tensor, edge_step: tl.tensor) -> tl.tensor:
    """The slope's bit in the first byte, and the edge's in the second."""
    return tl.where(step > slope_step, 1, 0) + tl.where(step - 2 * tl.abs(opposite) > edge_step, 256, 0)


@triton.jit
def _count_flags(
    position: tl.tuple, shape: tl.tuple, mask: tl.tensor, y_radius: tl.tensor, x_radius: tl.tensor, flag: tl.constexpr
) -> tl.tensor:
    """The number of cells with `flag` in the box about each masked cell."""
    centers, y, x = position
    counts = tl.zeros(mask.shape, tl.int32)
    index = 0
    area = tl.where(tl.max(mask.to(tl.int32)) > 0, (2 * y_radius + 1) * (2 * x_radius + 1), 0)
    while index < area:
        dy, dx = index // (2 * x_radius + 1) - y_radius, index % (2 * x_radius + 1) - x_radius
        is_inside = mask & (y + dy >= 0) & (y + dy < shape[0]) & (x + dx >= 0) & (x + dx < shape[1])
        counts += ((tl.load(centers + (dy * shape[1] + dx), is_inside, 0) & flag) != 0).to(tl.int32)
        index += 1
    return counts
