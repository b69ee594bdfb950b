"""The image windows that bound 3D boxes, and their rays. Windows extend past the border, to measure truncation."""

import math
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray

from ftorch.geometry.sensors import PinholeSensor, Sensor, SphericalSensor
from ftorch.synthesis.rendering.surfaces import Rays

Matrices = NDArray[np.float64]
Window = tuple[slice, slice]

_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
_OVERSCAN = 512  # pixels
_GRID_SIZE = 33


class Viewport:
    """The pixels of one sensor and size."""

    def __init__(self, sensor: Sensor, size: tuple[int, int]) -> None:
        if not isinstance(sensor, PinholeSensor | SphericalSensor):
            raise TypeError(f"sensor must be a PinholeSensor or a SphericalSensor, not {type(sensor).__name__}")
        self.sensor, self.size = sensor, (size[0], size[1])
        self._overscan = _compute_overscan(sensor, size)
        y, x = (torch.arange(-pad, n + pad, dtype=torch.float64) for n, pad in zip(size, self._overscan, strict=True))
        self._is_distorted = isinstance(sensor, PinholeSensor) and bool(sensor.distortion)
        # Without distortion, a ray is its column's horizontal ray times its row's factor, plus its row's offset in y.
        self._horizontal_rays = sensor.rays(x, x.new_tensor(sensor.cy)).T.float().numpy()
        _, self._row_offsets, self._row_factors = sensor.rays(y.new_tensor(sensor.cx), y).T.float().numpy()[..., None]

    def compute_rays(self, window: Window, linear: Rays) -> Rays:
        """The `(3, h, w)` rays of a window, mapped by a `(3, 3)` matrix."""
        if self._is_distorted:
            y, x = (torch.arange(span.start, span.stop, dtype=torch.float32) for span in window)
            return np.einsum("ij,hwj->ihw", linear, self.sensor.rays(x, y[:, None]).numpy(), order="C")
        rows, columns = shift_window(window, *self._overscan)
        rays = (linear @ self._horizontal_rays[:, columns])[:, None] * self._row_factors[rows]
        rays += linear[:, 1, None, None] * self._row_offsets[rows]
        return rays

    def compute_windows(self, placements: Matrices, extents: Matrices) -> list[tuple[Window, Window] | None]:
        """For each box, its window clipped to the image and its window in the overscan; `None` if out of view."""
        corners = (_CORNERS * extents[:, None]) @ placements[:, :3, :3].swapaxes(1, 2) + placements[:, None, :3, 3]
        low, high = self._compute_bounds(corners)
        if isinstance(self.sensor, SphericalSensor):  # a box can wrap around in azimuth
            period = math.tau / self.sensor.azimuth_step
            wraps = (low[:, 1] + period < self.size[1]) | (high[:, 1] - period > 0)
            low[wraps, 1], high[wraps, 1] = -math.inf, math.inf
        overscan = np.array(self._overscan)
        clipped, extended = (
            np.stack([low, high], -1).clip(-pad[:, None], (self.size + pad)[:, None]).astype(int).tolist()
            for pad in (0 * overscan, overscan)
        )
        return [
            ((slice(*rows), slice(*columns)), (slice(*unclipped[0]), slice(*unclipped[1])))
            if rows[0] < rows[1] and columns[0] < columns[1]
            else None
            for (rows, columns), unclipped in zip(clipped, extended, strict=True)
        ]

    @np.errstate(divide="ignore", invalid="ignore")
    def _compute_bounds(self, corners: Matrices) -> tuple[Matrices, Matrices]:
        """The inclusive lower and exclusive upper `(row, column)` bounds of boxes with `(N, 8, 3)` corners."""
        project_bounds = _bound_pinhole if isinstance(self.sensor, PinholeSensor) else _bound_spherical
        vertical, horizontal, is_unbounded = project_bounds(*np.moveaxis(corners, -1, 0))
        width, height = self.sensor.pixel_angles
        rows, columns = vertical / height + self.sensor.cy, horizontal / width + self.sensor.cx
        if self._is_distorted:
            rows, columns = self._distort_bounds(vertical, horizontal)
        low, high = np.stack([rows.min(1), columns.min(1)], 1), np.stack([rows.max(1), columns.max(1)], 1)
        low[is_unbounded], high[is_unbounded] = -math.inf, math.inf
        return np.floor(np.nan_to_num(low)), np.floor(np.nan_to_num(high)) + 2

    def _distort_bounds(self, vertical: Matrices, horizontal: Matrices) -> tuple[Matrices, Matrices]:
        """Rows and columns that bound the distorted image of the rectangle around each box's `(N, 8)` tangents."""
        y, x = (torch.linspace(-_OVERSCAN, n + _OVERSCAN, _GRID_SIZE, dtype=torch.float64) for n in self.size)
        limits = self.sensor.rays(x, y[:, None]).flatten(0, 1).numpy()  # clipping to them keeps the grid fine
        u, v = (
            np.linspace(tangents.min(1), tangents.max(1), _GRID_SIZE, axis=1)
            for tangents in (
                np.nan_to_num(horizontal).clip(limits[:, 0].min(), limits[:, 0].max()),
                np.nan_to_num(vertical).clip(limits[:, 1].min(), limits[:, 1].max()),
            )
        )
        points = np.stack(np.broadcast_arrays(u[:, None], v[:, :, None], 1.0), -1).reshape(len(u), _GRID_SIZE**2, 3)
        columns, rows, _ = (values.numpy() for values in self.sensor.project(torch.from_numpy(points)))
        return np.hstack([rows - 2, rows + 2]), np.hstack([columns - 2, columns + 2])  # edges bulge between samples


def shift_window(window: Window, vertical: int, horizontal: int) -> Window:
    """Translate `window` by whole pixels."""
    rows, columns = window
    return slice(rows.start + vertical, rows.stop + vertical), slice(
        columns.start + horizontal, columns.stop + horizontal
    )


def _compute_overscan(sensor: PinholeSensor | SphericalSensor, size: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of overscan: a spherical sensor's must not reach the poles or wrap around."""
    if isinstance(sensor, PinholeSensor):
        return _OVERSCAN, _OVERSCAN
    rows = math.pi / 2 / sensor.elevation_step - max(sensor.cy, size[0] - sensor.cy)
    columns = (math.tau / sensor.azimuth_step - size[1]) / 2
    return int(min(max(rows, 0), _OVERSCAN)), int(min(max(columns, 0), _OVERSCAN))


def _bound_pinhole(x: Matrices, y: Matrices, z: Matrices) -> tuple[Matrices, Matrices, NDArray[np.bool_]]:
    """Vertical and horizontal tangents whose extremes bound each box, and which boxes are unbounded."""
    forward = z.max(1) > 0
    return np.where(forward[:, None], y / z, -1e9), x / z, forward & (z.min(1) <= 0)


def _bound_spherical(x: Matrices, y: Matrices, z: Matrices) -> tuple[Matrices, Matrices, NDArray[np.bool_]]:
    """As `_bound_pinhole`, in angles. An edge can project beyond its corners, so the minimum distance is used too."""
    heading = np.arctan2(x.mean(1), z.mean(1))[:, None]
    forward, lateral = x * np.sin(heading) + z * np.cos(heading), x * np.cos(heading) - z * np.sin(heading)
    nearest, farthest = forward.min(1, keepdims=True), np.hypot(x, z).max(1, keepdims=True)
    vertical = np.hstack([np.arctan2(y, nearest), np.arctan2(y, farthest)])
    return vertical, heading + np.arctan2(lateral, forward), nearest[:, 0] <= 0
