"""Range images of several surfaces. Each is cast in its own frame, with only the rays that can reach it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ftorch.core.checks import check_shape
from ftorch.core.limits import check_limit
from ftorch.geometry.mesh import Mesh
from ftorch.geometry.sensors import Sensor
from ftorch.synthesis.rendering.random_fields import STREAKS, WHITE, Image, sample_uniform_field
from ftorch.synthesis.rendering.surfaces import MeshSurface, Rays, Surface
from ftorch.synthesis.rendering.viewport import Matrices, Viewport, Window, shift_window


class Material(NamedTuple):
    """How a surface returns rays.

    Attributes:
        porosity: The fraction of rays that pass through.
        scatter: The mean depth in meters to which the others penetrate, as in foliage. It is negative for grass.
        absorption: The fraction of returns that are lost.
        glass: The fraction of rays that a vehicle's windows do not return from their surface.
    """

    porosity: float = 0.0
    scatter: float = 0.0
    absorption: float = 0.0
    glass: float = 0.0


class Instance(NamedTuple):
    """A surface in a scene. `placement` is the `(4, 4)` affine map from its frame; `label` is -1 for clutter."""

    surface: Surface
    placement: Matrices
    material: Material = Material()
    label: int = -1


class Visibility(NamedTuple):
    """The visible `fraction` of a labeled instance's silhouette, and the `x0, y0, x1, y1` box of that silhouette."""

    instance_index: int
    fraction: float
    box: tuple[float, float, float, float]


class _Silhouette(NamedTuple):
    """An instance's unoccluded `ranges` in `window`, and its `area` in pixels, including those outside the image."""

    window: Window
    ranges: Image
    area: int


def render_depth(meshes: Sequence[Mesh], poses: Tensor, sensor: Sensor, size: tuple[int, int]) -> Tensor:
    """Render the exact range image of meshes by ray casting.

    Args:
        meshes: `N` meshes, which may repeat.
        poses: `(N, 4, 4)` from each mesh file's coordinates, in meters, to the sensor frame, as in detections.
        sensor: A pinhole or spherical sensor.
        size: The image's `(height, width)`.

    Returns:
        `(1, H, W)` in meters, with NaN where no mesh is hit.

    >>> from ftorch import PinholeSensor
    >>> from ftorch.synthesis import vehicle
    >>> from_below = torch.eye(4)[None]
    >>> from_below[0, 2, 3] = 10
    >>> render_depth([vehicle("car")], from_below, PinholeSensor(fx=100, fy=100, cx=0, cy=0), (1, 1))
    tensor([[[9.4500]]])
    """
    check_shape(poses, "poses", f"{len(meshes)} 4 4")
    check_limit(size[0] * size[1], "pixels", "size")
    surfaces = {mesh: MeshSurface(mesh) for mesh in set(meshes)}
    pairs = zip(meshes, poses.detach().cpu().double().numpy(), strict=True)
    instances = [Instance(surfaces[mesh], pose @ np.linalg.inv(mesh.from_file)) for mesh, pose in pairs]
    buffer = DepthBuffer(Viewport(sensor, size), np.random.default_rng(0))
    buffer.draw(instances, np.eye(4))
    return torch.from_numpy(buffer.get_depth())[None].to(poses.device)


class DepthBuffer:
    """A z-buffer, initially empty or holding the `(H, W)` image `background`.

    Attributes:
        absorption: `(H, W)` the material's absorption at the nearest surface.
    """

    def __init__(self, viewport: Viewport, rng: Generator, background: Image | None = None) -> None:
        self._viewport, self._rng = viewport, rng
        self._depth = np.full(viewport.size, np.inf, np.float32)
        self.absorption = np.zeros(viewport.size, np.float32)
        if background is not None:
            np.fmin(self._depth, background, out=self._depth)

    def get_depth(self) -> Image:
        """The `(H, W)` image, with NaN where nothing was hit."""
        return np.where(self._depth < np.inf, self._depth, np.float32("nan"))

    def draw(self, instances: Sequence[Instance], to_sensor: Matrices) -> list[Visibility]:
        """Draw `instances`, and return the visibility of each labeled one that has a visible pixel."""
        placements = to_sensor @ np.reshape([instance.placement for instance in instances], (-1, 4, 4))
        extents = np.reshape([instance.surface.extents for instance in instances], (-1, 3))
        to_objects, silhouettes = np.linalg.inv(placements).astype(np.float32), {}
        for index, windows in enumerate(self._viewport.compute_windows(placements, extents)):
            if windows and (silhouette := self._draw_instance(instances[index], to_objects[index], windows)):
                silhouettes[index] = silhouette
        visibilities = [self._measure_visibility(index, silhouette) for index, silhouette in silhouettes.items()]
        return [visibility for visibility in visibilities if visibility]

    def _draw_instance(self, instance: Instance, to_object: Rays, windows: tuple[Window, Window]) -> _Silhouette | None:
        """Draw one instance, and return its silhouette if it is labeled."""
        window, cast_window = windows[0], windows[instance.label >= 0]
        rays, origin = self._viewport.compute_rays(cast_window, to_object[:3, :3]), to_object[:3, 3:]
        exact = instance.surface.cast_rays(origin, rays.reshape(3, -1)).reshape(rays.shape[1:])
        inside = shift_window(window, -cast_window[0].start, -cast_window[1].start)
        ranges = self._apply_porosity(exact[inside], instance.material, window)
        if instance.material.glass:
            points = exact[inside] * rays[:, *inside] + origin[..., None]
            ranges, absorption = self._apply_glass(ranges, points, instance, window)
            self._write(window, ranges, absorption)
        else:
            self._write(window, ranges, instance.material.absorption)
        return None if instance.label < 0 else _Silhouette(window, exact[inside], int(np.count_nonzero(exact > 0)))

    def _write(self, window: Window, ranges: Image, absorption: Image | float) -> None:
        np.copyto(self.absorption[window], absorption, where=ranges < self._depth[window])
        np.fmin(self._depth[window], ranges, out=self._depth[window])

    def _sample_uniform(self, window: Window, correlation_length: tuple[float, float] = WHITE) -> Image:
        return sample_uniform_field(self._rng, self._viewport.size, correlation_length)[window]

    def _apply_porosity(self, ranges: Image, material: Material, window: Window) -> Image:
        if material.scatter:
            ranges = ranges - material.scatter * np.log(1 - self._sample_uniform(window))
        if material.porosity:
            ranges = np.where(self._sample_uniform(window) < material.porosity, np.float32("nan"), ranges)
        return ranges

    def _apply_glass(self, ranges: Image, points: Rays, instance: Instance, window: Window) -> tuple[Image, Image]:
        """The ranges and the absorption of a vehicle that was hit at `(3, h, w)` points in its own frame.

        Between the beltline and the roof, except at pillars, rays are lost, return from inside, or pass through.
        Glossy paint also loses more returns toward the top, where it faces the sky.
        """
        (length, width, height), material = instance.surface.extents.tolist(), instance.material
        beltline, pillar_phase, glass_absorption, transmission = self._rng.random(4).tolist()
        relative_height = points[2] / height + 0.5
        is_pillar = np.abs(np.sin(12 / length * points[0] + 3 * pillar_phase)) < 0.22
        is_pillar &= np.abs(points[1]) > 0.3 * width
        is_glass = (relative_height > 0.6 + 0.1 * beltline) & (relative_height < 0.94) & ~is_pillar
        samples = np.where(is_glass, self._sample_uniform(window, STREAKS), 1)
        ranges = ranges + (samples < material.glass) * self._sample_uniform(window, STREAKS) * width
        ranges[samples < material.glass * transmission * 0.8] = np.nan
        paint_absorption = material.absorption * (0.5 + relative_height)
        return ranges, np.maximum(paint_absorption, is_glass * np.float32(glass_absorption**0.5 * material.glass))

    def _measure_visibility(self, index: int, silhouette: _Silhouette) -> Visibility | None:
        window, ranges, area = silhouette
        visible_count = np.count_nonzero(ranges <= self._depth[window])
        if not visible_count:
            return None
        hit = ranges > 0
        rows, columns = np.flatnonzero(hit.any(1)) + window[0].start, np.flatnonzero(hit.any(0)) + window[1].start
        box = columns[0] - 0.5, rows[0] - 0.5, columns[-1] + 0.5, rows[-1] + 0.5
        return Visibility(index, visible_count / area, box)
