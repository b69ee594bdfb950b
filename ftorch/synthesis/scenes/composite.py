"""A data set of meshes composited into real frames."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import cv2
import numpy as np
import torch

from ftorch.core.files import PathLike
from ftorch.geometry.mesh import Mesh
from ftorch.geometry.sensors import Sensor
from ftorch.io.samples import RangeSample, Target
from ftorch.synthesis.rendering.frame import DepthBuffer
from ftorch.synthesis.rendering.random_fields import Image
from ftorch.synthesis.scenes.backgrounds import PLANE_TOLERANCE, Background, load_backgrounds
from ftorch.synthesis.scenes.builder import Asset, SceneBuilder
from ftorch.synthesis.scenes.dataset import Scenes
from ftorch.synthesis.scenes.estimation import fit_scene_config
from ftorch.synthesis.scenes.presets import scene_config
from ftorch.synthesis.scenes.terrain import make_terrain

_ATTEMPT_COUNT = 24
_MAX_POINTS = 20_000
_MAX_OBSTACLE_POINTS = 2  # tolerates stray returns
_MIN_SUPPORTED_FRACTION = 0.5  # of a footprint must be visible support plane; the rest may be occluded or missing
_OUTLINE_MARGIN = 6  # pixels around an object in which its shadow and outline errors replace the frame
_FOOTPRINT_GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 5)] * 2), -1).reshape(-1, 2)


class CompositeScenes(Scenes):
    """Meshes at rest on the support plane of real frames, with exact ground truth.

    Objects are placed where the frame shows free space. They occlude, and are occluded by, what it contains, and get
    the noise that is estimated from it. The rest of the frame is unchanged.

    Samples are as from `Scenes`. The ground truth lists only the added objects, so each target also has `rendered`,
    an `(H, W)` mask of their pixels: elsewhere, a frame may contain unlabeled copies of the meshes.

    Args:
        meshes: Meshes, mesh files, or names such as `"builtin:car"`.
        frames: Real frames, as for `estimate_scene_config`. Their labels are ignored.
        config: By default `estimate_scene_config(frames)`. A mapping overrides fields of that estimate.
        count: The number of scenes in an epoch.
        seed: Different seeds give independent scenes.
        units: The mesh files' units, as in `ftorch.io.load_mesh`.
        length: In place of `units`, each mesh's longest side in meters.
        up: The mesh files' up axis.

    >>> frames = Scenes(["builtin:car"], {"objects": 0, "clutter": 3, "look_down_deg": 15}, count=2)
    >>> CompositeScenes(["builtin:car"], frames, {"objects": 1})[0].target["names"]
    ['car']
    """

    def __init__(
        self,
        meshes: Iterable[Mesh | PathLike],
        frames: Sequence[RangeSample],
        config: Mapping[str, Any] | None = None,
        *,
        count: int = 100,
        seed: int = 0,
        units: str | None = None,
        length: float | None = None,
        up: str | None = None,
    ) -> None:
        sensor, self._backgrounds = load_backgrounds(frames)
        estimate = fit_scene_config(sensor, self._backgrounds)
        overridden = scene_config(asdict(estimate) | dict(config or {}))
        if (overridden.sensor, overridden.size) != (estimate.sensor, estimate.size):
            raise ValueError("config must not change projection, size, pixel_angles or axis, which the frames fix")
        super().__init__(meshes, overridden, count=count, seed=seed, units=units, length=length, up=up)
        self.sensor = sensor

    def _generate(self, builder: SceneBuilder) -> tuple[Image, Target]:
        rng = builder.rng
        background = self._backgrounds[rng.integers(len(self._backgrounds))]
        builder.ground = make_terrain(rng, self.config.distances[1], slope=(0, 0), roughness=0)
        free_space = _FreeSpace(background, self.sensor, self.config.distances)
        for _ in range(rng.discrete_uniform(*self.config.objects)):
            free_space.place(builder, builder.sample_object())
        # The plane's own noise must not occlude the thin objects that lie on it.
        occluders = np.where(background.on_plane, np.float32("nan"), background.depth)
        buffer = DepthBuffer(self._viewport, rng, occluders)
        target = self._draw(buffer, builder.build_instances()[1:], background.to_sensor)
        exact = buffer.get_depth()
        rendered = (exact > 0) & (exact != occluders)
        exact = np.where(rendered, exact, background.depth)
        degraded = self._degrade(exact, buffer.absorption, rng)
        # Near an outline, take only the lost returns and the pixels that moved to another surface: the frame's
        # surfaces already have their noise.
        is_near = cv2.dilate(rendered.view(np.uint8), np.ones((2 * _OUTLINE_MARGIN + 1,) * 2, np.uint8)).view(bool)
        is_same_surface = np.abs(degraded - exact) < exact * (4 * PLANE_TOLERANCE * self.sensor.pixel_angles[0])
        is_replaced = rendered | (is_near & ~is_same_surface)
        return np.where(is_replaced, degraded, background.depth), target | {"rendered": torch.from_numpy(rendered)}


class _FreeSpace:
    """The unoccupied part of a background's support plane that lies within `distances` of the sensor."""

    def __init__(self, background: Background, sensor: Sensor, distances: tuple[float, float]) -> None:
        self._background, self._sensor = background, sensor
        stride = math.ceil(math.sqrt(background.depth.size / _MAX_POINTS))
        depth, on_plane = background.depth[::stride, ::stride], background.on_plane[::stride, ::stride]
        rows, columns = (stride * torch.arange(count) for count in depth.shape)
        points = sensor.rays(columns, rows[:, None]).numpy() * depth[..., None]
        points = (points - background.to_sensor[:3, 3]) @ background.to_sensor[:3, :3]
        self._positions = points[on_plane & (depth >= distances[0]) & (depth <= distances[1])][:, :2]
        self._obstacles = points[points[..., 2] > 2 * PLANE_TOLERANCE * sensor.pixel_angles[0] * depth][:, :2]

    def place(self, builder: SceneBuilder, asset: Asset) -> None:
        """Place `asset` at a random free position, if one is found."""
        half_sides = np.array(asset.size[:2]) / 2
        for _ in range(_ATTEMPT_COUNT if len(self._positions) else 0):
            position, yaw = builder.rng.choice(self._positions), builder.rng.uniform(0, math.tau)
            axes = np.array([[math.cos(yaw), math.sin(yaw)], [-math.sin(yaw), math.cos(yaw)]])
            if (
                self._is_supported(position + (_FOOTPRINT_GRID * half_sides) @ axes)
                and (np.abs((self._obstacles - position) @ axes.T) < half_sides).all(1).sum() <= _MAX_OBSTACLE_POINTS
                and builder.place(asset, position[0], position[1], yaw)
            ):
                return

    def _is_supported(self, positions: np.ndarray) -> bool:
        """Whether the plane is seen at enough of `(N, 2)` positions, and the sensor sees past none of them."""
        depth, to_sensor, on_plane = self._background
        points = torch.from_numpy(positions @ to_sensor[:3, :2].T + to_sensor[:3, 3])
        x, y, ranges = (values.numpy() for values in self._sensor.project(points))
        inside = (ranges > 0) & (x > -0.5) & (x < depth.shape[1] - 0.5) & (y > -0.5) & (y < depth.shape[0] - 0.5)
        pixels = np.rint(y[inside]).astype(int), np.rint(x[inside]).astype(int)
        is_past_edge = ~on_plane[pixels] & (depth[pixels] > 1.05 * ranges[inside])
        return bool(on_plane[pixels].sum() >= _MIN_SUPPORTED_FRACTION * len(positions) and not is_past_edge.any())
