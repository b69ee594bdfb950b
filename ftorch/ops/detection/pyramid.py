"""The bit planes of a scale pyramid, and the windows in it that could hold an object."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_triton
from ftorch.ops.correlation import PLANES
from ftorch.ops.detection.signed_pairs import (
    CELL_SIZE,
    HALO,
    MIN_EDGE_SLOPE,
    MIN_SLOPE,
    encode_signed_pairs,
    has_edge,
    sum_cells,
)
from ftorch.ops.filters import box_sum
from ftorch.ops.record_ops import register_record_op

_MAX_CELL_COUNT = 100  # sums saturate here, to stay within a byte
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 11, 1 << 20  # cells


class WindowShape(NamedTuple):
    """What a pyramid must know of a group of templates.

    Attributes:
        pixel_size: Meters per pixel.
        radius: Of the largest object, in meters.
        height: In cells; odd.
        width: In cells; odd.
        core_radius: In cells, of the square about a window's center that tells whether the window is empty.
        min_covered_cells: The number of that square's cells that must hold a surface at the level's range.
        min_edge_cells: The number of a window's cells that must hold an edge.
    """

    pixel_size: float
    radius: float
    height: int
    width: int
    core_radius: int
    min_covered_cells: int
    min_edge_cells: int


@dataclass(frozen=True)
class PyramidLayout:
    """Where each of the `V` rows of all levels reads a `SphericalImage`. The last row is empty, and serves as padding.

    Attributes:
        source_rows: `(V, 6)` int32, the image's row for each pixel of a cell and of its halo.
        source_columns: `(levels, 2 * C + 4)` int32, the image's column for each pixel of a level and of its halo.
        levels: `(V,)` each row's level.
        lengths: `(V,)` the number of each row's cells, which is at most `C`.
        gates: `(V, 2)` the minimum and maximum range of the surfaces that set bits.
        centers: `(V, 4)` the azimuth of a row's first cell, the angle of a cell, and its elevation and range.
        window: The templates' shape.
    """

    source_rows: Tensor
    source_columns: Tensor
    levels: Tensor
    lengths: Tensor
    gates: Tensor
    centers: Tensor
    window: WindowShape

    @property
    def column_count(self) -> int:
        """`C`."""
        return (self.source_columns.shape[1] - 2 * HALO) // CELL_SIZE


class PyramidCells(NamedTuple):
    """`R` rows of `C` cells for each of `B` images.

    Attributes:
        planes: `(B * R, C, 16)` int8 counts of signed pairs.
        is_candidate: `(B, R * C)` bool, whether the window that is centered on a cell could hold an object.
    """

    planes: Tensor
    is_candidate: Tensor


def _allocate_cells(
    ranges: Tensor, foreground: Tensor, layout: PyramidLayout, rows: Tensor, column_count: int
) -> PyramidCells:
    return PyramidCells(
        ranges.new_empty(rows.numel(), column_count, PLANES, dtype=torch.int8),
        ranges.new_empty(rows.shape[0], rows.shape[1] * column_count, dtype=torch.bool),
    )


@register_record_op(_allocate_cells)
def encode_pyramid(
    ranges: Tensor, foreground: Tensor, layout: PyramidLayout, rows: Tensor, column_count: int
) -> PyramidCells:
    """Count the signed pairs of the cells that lie on or beside a surface at their level's range.

    Args:
        ranges: `(B, H + 1, W + 1)` as in `SphericalImage`.
        foreground: The same, with NaN in the pixels that set no bits.
        layout: The rows of all levels.
        rows: `(B, R)` the ascending indices of those to encode.
        column_count: `C`, the number of each row's cells to encode.
    """
    if should_use_triton(ranges):
        from ftorch.kernels.detection import pyramid as kernels

        cells = _allocate_cells(ranges, foreground, layout, rows, column_count)
        kernels.encode_pyramid(ranges, foreground, layout, rows, cells, MIN_SLOPE, MIN_EDGE_SLOPE)
        return cells
    (batch_size, height, width), window, flat_rows = ranges.shape, layout.window, rows.flatten()
    first_rows = torch.arange(batch_size, dtype=torch.int32, device=rows.device)[:, None, None] * height
    row_starts = (layout.source_rows[rows] + first_rows).mul_(width).flatten(0, 1).T
    levels, (near, far), columns = layout.levels[flat_rows], layout.gates[flat_rows].T, layout.source_columns
    first_columns = columns[:, HALO : HALO + CELL_SIZE * column_count : CELL_SIZE].contiguous()
    samples = _read_pixels(foreground, first_columns.index_select(0, levels).add_(row_starts[HALO, :, None]))
    is_covered = ((samples > near[:, None]) & (samples < far[:, None])).view(torch.uint8)

    planes, is_edge = is_covered.new_zeros(*is_covered.shape, PLANES, dtype=torch.int8), torch.zeros_like(is_covered)
    patch = torch.arange(CELL_SIZE + 2 * HALO, device=ranges.device)[:, None]
    is_covered = is_covered.view(*rows.shape, column_count)
    chunk_size = _CPU_CHUNK_SIZE if planes.is_cpu else _GPU_CHUNK_SIZE
    for indices in box_sum(is_covered, (3, 3)).flatten().nonzero()[:, 0].split(chunk_size):
        row = indices // column_count
        patch_columns = columns.take(levels[row] * columns.shape[1] + CELL_SIZE * (indices % column_count) + patch)
        pixels = row_starts[:, None, row] + patch_columns
        centers = _read_pixels(foreground, pixels[HALO:-HALO, HALO:-HALO])
        bits = encode_signed_pairs(
            _read_pixels(ranges, pixels) / window.pixel_size, (centers > near[row]) & (centers < far[row])
        )
        counts = sum_cells(bits)[:, 0, 0].to(torch.int8)
        planes.view(-1, PLANES).index_copy_(0, indices, counts.T.contiguous())
        is_edge.view(-1).index_copy_(0, indices, has_edge(counts).byte())

    core_size, inner_size = (2 * window.core_radius + 1,) * 2, (window.height - 2, window.width - 2)
    is_candidate = box_sum(is_covered, core_size, max_value=_MAX_CELL_COUNT) >= window.min_covered_cells
    is_candidate &= box_sum(is_edge.view_as(is_covered), inner_size, max_value=_MAX_CELL_COUNT) >= window.min_edge_cells
    x, y = (torch.arange(length, device=rows.device) for length in (column_count, rows.shape[1]))
    last_columns = (layout.lengths[rows] - window.width // 2) * (y < rows.shape[1] - window.height // 2)
    is_candidate &= x.int() < last_columns.int()[..., None]
    is_candidate[:, : window.height // 2] = is_candidate[..., : window.width // 2] = False
    return PyramidCells(planes, is_candidate.flatten(1))


def _read_pixels(image: Tensor, indices: Tensor) -> Tensor:
    return image.reshape(-1).index_select(0, indices.flatten()).view(indices.shape)
