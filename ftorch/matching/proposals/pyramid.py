"""The scale pyramid: for each range, the image resampled so that a pixel has the templates' size.

Only surfaces near a level's range set bits in it, so most of a level is empty. The occupied rows of every level and
image are stacked into one grid, and all later work is on a list of its windows.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from ftorch.geometry.pixels import compute_pixel_angle
from ftorch.geometry.sensors import SphericalSensor
from ftorch.ops.compaction import list_true_indices
from ftorch.ops.detection.pyramid import PyramidLayout, WindowShape, encode_pyramid
from ftorch.ops.detection.signed_pairs import CELL_SIZE, HALO
from ftorch.ops.detection.spherical_image import Resampling, SphericalImage

LEVEL_RATIO = 1.12
_MIN_RANGE = 1.5  # in object radii
_MIN_PIXEL_RATIO = 0.5  # of a template's pixel to the sensor's: objects under about 40 pixels are not searched for
# For each image, at a capacity of 1. A VGA view of a desk or a LiDAR scan of a street fills less than half of each.
_ROW_SLOT_COUNT, _WINDOW_SLOT_COUNT = 2048, 32768


class StaticPlan(NamedTuple):
    """The geometry and the buffer sizes of a search in images of one sensor and size.

    Attributes:
        resampling: The sensor's, or `None` for a spherical one.
        layouts: The pyramid of each group of objects.
        capacity: The factor on the numbers of rows and of windows that a pyramid holds. With 0 it has as many as the
            images need, which synchronizes with the host.
    """

    resampling: Resampling | None
    layouts: tuple[PyramidLayout, ...]
    capacity: int


@dataclass(frozen=True)
class Pyramid:
    """Bit counts, and `M` slots in each of `B` images for the windows that could hold an object.

    Attributes:
        planes: `(B * R, C, 16)` int8 counts of signed pairs in each cell.
        origins: `(B * M,)` each window's top-left cell, as a flat index; 0 in an empty slot.
        is_valid: `(B, M)` bool, false in an empty slot.
        window_counts: `(B,)` the number of windows.
        rows: `(B * R,)` each row's index in `layout`.
        layout: The geometry of the rows.
        overflow: `(B,)` bool, whether an image has more rows or windows than slots.
    """

    planes: Tensor
    origins: Tensor
    is_valid: Tensor
    window_counts: Tensor
    rows: Tensor
    layout: PyramidLayout
    overflow: Tensor

    def locate_centers(self, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The row in `layout`, and the column, of each window's center."""
        window, column_count = self.layout.window, self.planes.shape[1]
        centers = origins + (window.height // 2 * column_count + window.width // 2)
        return self.rows[centers // column_count], centers % column_count

    def compute_centers(self, origins: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The azimuth, elevation and range of each window's center."""
        rows, columns = self.locate_centers(origins)
        first_azimuths, cell_angles, elevations, ranges = self.layout.centers[rows].unbind(-1)
        return first_azimuths + columns * cell_angles, elevations, ranges

    def get_images(self, origins: Tensor) -> Tensor:
        """The image that each window is in."""
        return origins // (self.planes.shape[:2].numel() // len(self.is_valid))


def build_pyramid(image: SphericalImage, foreground: Tensor, layout: PyramidLayout, capacity: int) -> Pyramid:
    """The pyramid of a batch, for one group of objects.

    Args:
        image: The ranges.
        foreground: The same, with NaN in the pixels that set no bits.
        layout: From `make_pyramid_layout`.
        capacity: As in `StaticPlan`.
    """
    window, total_row_count = layout.window, len(layout.levels)
    sources, (near, far), margin = layout.source_rows[:, HALO], layout.gates.T, _compute_margin(window.height, window)
    nearest = foreground.nan_to_num(math.inf, math.inf).amin(2).index_select(1, sources)
    farthest = foreground.nan_to_num(0, 0).amax(2).index_select(1, sources)
    is_occupied = max_pool1d(((nearest < far) & (farthest > near)).float()[:, None], 2 * margin + 1, 1, margin)[:, 0]
    row_slot_count = min(capacity * _ROW_SLOT_COUNT, total_row_count)
    rows = list_true_indices(is_occupied > 0, row_slot_count, min_count=window.height, fill_value=total_row_count - 1)

    column_count = layout.column_count if capacity else max(window.width, int(layout.lengths[rows.indices].max()))
    planes, is_candidate = encode_pyramid(image.ranges, foreground, layout, rows.indices, column_count)
    cell_count, center = is_candidate.shape[1], window.height // 2 * column_count + window.width // 2
    windows = list_true_indices(is_candidate, min(capacity * _WINDOW_SLOT_COUNT, cell_count))
    first_origins = torch.arange(-center, len(is_candidate) * cell_count - center, cell_count, device=planes.device)
    is_valid = windows.indices >= 0
    return Pyramid(
        planes=planes,
        origins=(windows.indices + first_origins[:, None]).mul_(is_valid).flatten(),
        is_valid=is_valid,
        window_counts=windows.counts,
        rows=rows.indices.flatten(),
        layout=layout,
        overflow=(rows.counts > rows.indices.shape[1]) | (windows.counts > is_valid.shape[1]),
    )


@lru_cache(maxsize=32)
def make_pyramid_layout(
    grid: SphericalSensor, size: tuple[int, int], window: WindowShape, device: torch.device
) -> PyramidLayout:
    """The rows of all levels over a `SphericalImage` of this grid and size."""
    with torch.device("cpu"):  # so that every device has the same
        image, ranges = SphericalImage(torch.empty(0, size[0] + 1, size[1] + 1), grid), _list_level_ranges(grid, window)
        (left, right), (top, bottom), cell_angles = (
            image.azimuths,
            image.elevations,
            CELL_SIZE * window.pixel_size / ranges,
        )
        x_margin, y_margin = (_compute_margin(side, window) for side in (window.width, window.height))
        first_azimuths = left - (x_margin - 0.5) * cell_angles
        lengths = ((right - left) / cell_angles).ceil().long() + 2 * x_margin
        offsets = _compute_pixel_offsets(int(lengths.max()))
        columns = image.find_columns(first_azimuths[:, None] + offsets * cell_angles[:, None])

        row_counts = ((bottom - top) / cell_angles).ceil().long() + 2 * y_margin + 1
        levels = torch.repeat_interleave(row_counts)
        rows = torch.arange(len(levels)) - (row_counts.cumsum(0) - row_counts)[levels]
        elevations = top + (rows - (y_margin - 0.5)) * cell_angles[levels]
        pixel_elevations = elevations[:, None] + _compute_pixel_offsets(1) * cell_angles[levels, None]
        source_rows = image.find_rows(torch.zeros(1), pixel_elevations) // (size[1] + 1)
        half_level = math.sqrt(LEVEL_RATIO)
        gates = torch.stack([ranges / half_level - window.radius, ranges * half_level + window.radius / 2], 1)
        centers = torch.stack([first_azimuths[levels], cell_angles[levels], elevations, ranges[levels]], 1)
    return PyramidLayout(
        source_rows=pad(source_rows, (0, 0, 0, 1), value=size[0]).to(device),
        source_columns=columns.masked_fill_(offsets > lengths[:, None], size[1]).to(device),
        levels=pad(levels, (0, 1)).to(device),
        lengths=pad(lengths[levels], (0, 1)).to(device),
        gates=pad(gates[levels], (0, 0, 0, 1)).to(device),
        centers=pad(centers, (0, 0, 0, 1), value=1).to(device),
        window=window,
    )


def _list_level_ranges(grid: SphericalSensor, window: WindowShape) -> Tensor:
    """From just outside the objects to where the sensor's pixels become too coarse."""
    nearest = _MIN_RANGE * window.radius / window.pixel_size
    farthest = 1 / (_MIN_PIXEL_RATIO * compute_pixel_angle(grid))
    first, last = (round(math.log(distance, LEVEL_RATIO)) for distance in (nearest, max(nearest, farthest)))
    return torch.tensor([window.pixel_size * LEVEL_RATIO**level for level in range(first, last + 1)])


def _compute_margin(side: int, window: WindowShape) -> int:
    """The number of cells from a surface to the far side of a window whose core touches it."""
    return side // 2 + window.core_radius + 1


def _compute_pixel_offsets(cell_count: int) -> Tensor:
    """The positions of the pixels of a run of cells and of its halo, in cells from the center of the first."""
    return (torch.arange(CELL_SIZE * cell_count + 2 * HALO) - (HALO + (CELL_SIZE - 1) / 2)) / CELL_SIZE
