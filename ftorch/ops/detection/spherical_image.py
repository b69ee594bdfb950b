"""Range images on an equal-angle grid, whatever the sensor, so that every scale is a choice of rows and columns."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.geometry.sensors import Sensor, SphericalSensor


class Resampling(NamedTuple):
    """An equal-angle grid over a sensor's view, and the `(H + 1, W + 1)` source pixel and ray length of its pixels."""

    grid: SphericalSensor
    sources: Tensor
    lengths: Tensor


@dataclass(frozen=True)
class SphericalImage:
    """Ranges along the ray.

    Attributes:
        ranges: `(B, H + 1, W + 1)`. No return is infinite. What the sensor does not see is NaN, as are the last row
            and column, which every direction off the image reads.
        grid: The directions of the pixels.
    """

    ranges: Tensor
    grid: SphericalSensor

    @classmethod
    def from_depth(cls, depth: Tensor, sensor: Sensor, resampling: Resampling | None = None) -> Self:
        """Resample `(B, H, W)` images that are marked as in `DepthImages`. `resampling` is the sensor's, if known."""
        if isinstance(sensor, SphericalSensor):
            return cls(pad(depth, (0, 1, 0, 1), value=math.nan), sensor)
        grid, sources, lengths = resampling or build_resampling(sensor, (depth.shape[1], depth.shape[2]), depth.device)
        ranges = depth.flatten(1).gather(1, sources.flatten().expand(len(depth), -1))
        return cls(ranges.view(-1, *lengths.shape) * lengths, grid)

    @property
    def size(self) -> tuple[int, int]:
        return self.ranges.shape[1] - 1, self.ranges.shape[2] - 1

    @property
    def azimuths(self) -> tuple[float, float]:
        """The left and right edges."""
        step, left = self.grid.azimuth_step, -0.5 - self.grid.cx
        return left * step, (left + self.size[1]) * step

    @property
    def elevations(self) -> tuple[float, float]:
        """The top and bottom edges."""
        step, top = self.grid.elevation_step, -0.5 - self.grid.cy
        return top * step, (top + self.size[0]) * step

    def find_columns(self, azimuths: Tensor) -> Tensor:
        """The int32 column that holds each azimuth."""
        x, width = azimuths / self.grid.azimuth_step + (self.grid.cx + 0.5), self.size[1]
        return x.floor_().int() % width if self.grid.wraps(width) else _floor_to_index(x, width)

    def find_rows(self, batch: Tensor, elevations: Tensor) -> Tensor:
        """For each elevation in an image of the batch, the int32 flat index at which its row starts."""
        height, width = self.size
        y = _floor_to_index(elevations / self.grid.elevation_step + (self.grid.cy + 0.5), height)
        return y.add_(batch.int() * (height + 1)).mul_(width + 1)

    def read_ranges(self, indices: Tensor) -> Tensor:
        """The ranges at sums of `find_rows` and `find_columns`."""
        return self.ranges.view(-1).index_select(0, indices.flatten()).view(indices.shape)


def make_ray_frames(azimuths: Tensor, elevations: Tensor) -> Tensor:
    """`(N, 3, 3)` rotations to the sensor's frame from cameras that look along these directions, without roll."""
    cos_a, sin_a, cos_e, sin_e = azimuths.cos(), azimuths.sin(), elevations.cos(), elevations.sin()
    elements = cos_a, -sin_e * sin_a, cos_e * sin_a, torch.zeros_like(cos_a), cos_e, sin_e, -sin_a, -sin_e * cos_a
    return torch.stack([*elements, cos_e * cos_a], -1).unflatten(-1, (3, 3))


def _floor_to_index(positions: Tensor, length: int) -> Tensor:
    """Round down; anything outside `[0, length)` becomes `length`."""
    floors = positions.clamp_(-1, length).floor_()
    return floors.sub_(floors.clamp(max=0), alpha=length + 1).int()


@lru_cache(maxsize=4)
def build_resampling(sensor: Sensor, size: tuple[int, int], device: torch.device) -> Resampling:
    """The resampling of a camera's images of `size`."""
    (height, width), rays = size, sensor.ray_grid(size, device=torch.device("cpu"))
    border = torch.cat([rays[0], rays[-1], rays[:, 0], rays[:, -1]])
    x, y, _ = SphericalSensor(*sensor.pixel_angles, 0, 0).project(border)
    grid = SphericalSensor(*sensor.pixel_angles, -float(x.min()), -float(y.min()))
    column_count, row_count = (round(float(values.max() - values.min())) + 1 for values in (x, y))
    x, y, _ = (
        values.round() for values in sensor.project(grid.ray_grid((row_count, column_count), device=rays.device))
    )
    in_view = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    sources = (y.long() * width + x.long()).where(in_view, 0)
    lengths = rays.norm(dim=-1).flatten()[sources].where(in_view, math.nan)
    return Resampling(
        grid, pad(sources, (0, 1, 0, 1)).to(device), pad(lengths, (0, 1, 0, 1), value=math.nan).to(device)
    )
