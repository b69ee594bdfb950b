"""Placing assets on the ground without overlap. The world frame has z up, in meters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ftorch.geometry.poses import make_view_rotations
from ftorch.synthesis.assets.clutter import sample_clutter_surface
from ftorch.synthesis.rendering.frame import Instance, Material
from ftorch.synthesis.rendering.surfaces import Surface
from ftorch.synthesis.rendering.viewport import Matrices
from ftorch.synthesis.scenes.config import SceneConfig
from ftorch.synthesis.scenes.rigid_body import RigidBody
from ftorch.synthesis.scenes.sampling import SceneGenerator
from ftorch.synthesis.scenes.terrain import compute_heights

Vector = Sequence[float] | NDArray[np.float64]

MAX_PLACEMENT_ATTEMPTS = 12

_UPRIGHT = np.eye(3)
_TOPPLED = np.array([[[1.0, 0, 0], [0, 0, -1], [0, 1, 0]], [[1, 0, 0], [0, 0, 1], [0, -1, 0]]])


class Asset(NamedTuple):
    """A surface that is ready to be placed.

    Attributes:
        linear: `(3, 3)`, which scales and rotates the surface.
        size: The sides of its bounding box after `linear`.
        label: The index of the object, or -1 for clutter.
        center: The center of that bounding box.
    """

    surface: Surface
    linear: Matrices
    size: list[float]
    material: Material
    label: int = -1
    center: NDArray[np.float64] = np.zeros(3)


class Footprint(NamedTuple):
    """An oriented rectangle on the ground: its center, the cosine and sine of its yaw, and its half sides."""

    x: float
    y: float
    cos: float
    sin: float
    half_length: float
    half_width: float

    def overlaps(self, others: Sequence["Footprint"]) -> bool:
        """Whether it overlaps any of `others`, by the separating axis theorem."""
        x, y, radius = self.x, self.y, math.hypot(self.half_length, self.half_width)
        return any(
            math.hypot(other.x - x, other.y - y) < radius + math.hypot(other.half_length, other.half_width)
            and not (self._has_separating_axis(other) or other._has_separating_axis(self))
            for other in others
        )

    def _has_separating_axis(self, other: "Footprint") -> bool:
        dx, dy = other.x - self.x, other.y - self.y
        cos, sin = abs(self.cos * other.cos + self.sin * other.sin), abs(self.cos * other.sin - self.sin * other.cos)
        return (
            abs(dx * self.cos + dy * self.sin) >= self.half_length + other.half_length * cos + other.half_width * sin
            or abs(dy * self.cos - dx * self.sin) >= self.half_width + other.half_length * sin + other.half_width * cos
        )


class SceneBuilder:
    """One scene under construction.

    Attributes:
        objects: The labeled meshes.
        length: The objects' typical longest side, which sets the size of clutter.
        ground: The surface on which assets rest.
        fixtures: Further instances, whose placement is final.
        occupied: The footprints that a new asset must not overlap.
        to_sensor: `(4, 4)` from the world frame to the sensor frame.
    """

    ground: Instance

    def __init__(
        self, objects: Sequence[RigidBody], config: SceneConfig, rng: SceneGenerator, *, length: float
    ) -> None:
        self.objects, self.config, self.rng, self.length = objects, config, rng, length
        self.fixtures: list[Instance] = []
        self.occupied: list[Footprint] = []
        self.to_sensor = np.eye(4)
        self._placed: list[tuple[Asset, Footprint, float]] = []

    def set_camera(self, position: Vector, azimuth: float, look_down: float) -> None:
        """Put the sensor at `position`, looking opposite to `azimuth` and `look_down` below the horizon."""
        angles = azimuth, look_down, math.radians(self.rng.uniform(*self.config.roll_deg))
        rotation = make_view_rotations(*torch.tensor(angles, dtype=torch.float64)).numpy()
        self.to_sensor[:3, :3], self.to_sensor[:3, 3] = rotation, -rotation @ position

    def sample_roughness(self) -> float:
        """The ground's RMS gradient, which is the lowest allowed in half of the scenes."""
        return self.rng.uniform(*self.config.roughness) if self.rng.bernoulli(0.5) else self.config.roughness[0]

    def sample_absorption(self) -> float:
        """The fraction of returns that an object's paint absorbs."""
        return self.rng.uniform(0.05, 0.9) if self.rng.bernoulli(self.config.dark) else 0.0

    def sample_object(self) -> Asset:
        """A labeled object, slightly scaled and deformed, and upright, on its side or in a stable pose."""
        config, rng = self.config, self.rng
        label = int(rng.integers(len(self.objects)))
        body, scale = self.objects[label], 1 + config.size_change * rng.uniform(-1, 1, 3)
        linear = (_TOPPLED[int(rng.bernoulli(0.5))] if rng.bernoulli(config.toppled) else _UPRIGHT) * scale
        material = Material(absorption=self.sample_absorption(), glass=rng.uniform(*config.glass))
        surface = body.sample_deformed_surface(rng, config.shape_change) if config.shape_change else body
        offset = np.array([0, 0, config.sinking and config.sinking * body.mesh.radius * rng.random() ** 1.5])
        if not (config.stable_poses and rng.bernoulli(config.stable_poses)):
            return Asset(surface, linear, (np.abs(linear) @ body.extents).tolist(), material, label, offset)
        linear = body.sample_stable_rotation(rng, scale) * scale
        corners = (body.hull.points[body.hull.vertices] + body.center_of_mass) @ linear.T
        low, high = corners.min(0), corners.max(0)
        return Asset(surface, linear, (high - low).tolist(), material, label, (low + high) / 2 + offset)

    def make_clutter(
        self, kind: str, size: Vector, *, porosity: float = 0, scatter: float = 0, toppled: bool = False
    ) -> Asset:
        """Clutter of `kind`, scaled to fill a box of `size`."""
        surface = sample_clutter_surface(kind, self.rng)
        rotation = _TOPPLED[0] if toppled else _UPRIGHT
        linear = rotation * (np.array(size) / np.abs(rotation @ surface.extents))[:, None]
        absorption = self.sample_absorption() * self.rng.bernoulli(0.3)
        return Asset(surface, linear, list(size), Material(porosity, scatter, absorption))

    def make_bush(self, size: Vector) -> Asset:
        """Foliage of `size`, from solid to sparse."""
        rng = self.rng
        if rng.bernoulli(0.45):
            return self.make_clutter("foliage", size)
        porosity = rng.uniform(0, 0.7) * rng.bernoulli(0.6)
        scatter = rng.uniform(0, 0.2) * min(size) * rng.bernoulli(0.8)
        return self.make_clutter("blob", size, porosity=porosity, scatter=scatter)

    def place(
        self, asset: Asset, x: float, y: float, yaw: float | None = None, *, z: float = 0, collide: bool = True
    ) -> bool:
        """Put `asset` at height `z` above the ground, and return whether there was room.

        Without `collide`, it neither checks nor occupies its footprint. The default `yaw` is random.
        """
        yaw = self.rng.uniform(0, math.tau) if yaw is None else yaw
        footprint = Footprint(x, y, math.cos(yaw), math.sin(yaw), asset.size[0] / 2, asset.size[1] / 2)
        if collide:
            if footprint.overlaps(self.occupied):
                return False
            self.occupied.append(footprint)
        self._placed.append((asset, footprint, z))
        return True

    def place_on_box(self, asset: Asset, x: float, y: float) -> bool:
        """Put `asset` on a box that is about as wide, and return whether there was room."""
        size = (*np.multiply(asset.size[:2], self.rng.uniform(0.7, 1.6, 2)), self.length * self.rng.uniform(0.15, 0.9))
        yaw = self.rng.uniform(0, math.tau)
        return self.place(self.make_clutter("box", size), x, y, yaw) and self.place(
            asset, x, y, yaw + self.rng.normal(0, 0.3), z=size[2], collide=False
        )

    def place_tree(self, x: float, y: float, height: float) -> None:
        """Place a trunk and, if there is room for that, a crown."""
        trunk_width, crown_width = height * self.rng.uniform(0.03, 0.08), height * self.rng.uniform(0.4, 0.8)
        if self.place(self.make_clutter("drum", (trunk_width, trunk_width, 0.7 * height)), x, y):
            clearance = height * self.rng.uniform(0.3, 0.5)
            crown = self.make_bush((crown_width, crown_width, height - clearance))
            self.place(crown, x, y, z=clearance, collide=False)

    def get_footprints(self) -> list[Footprint]:
        """The footprints of the placed assets, in order."""
        return [footprint for _, footprint, _ in self._placed]

    def build_instances(self) -> list[Instance]:
        """The ground, the fixtures, and then the assets, each tilted to the ground under it."""
        if not self._placed:
            return [self.ground, *self.fixtures]
        assets, footprints, heights = zip(*self._placed, strict=True)
        placements = _compute_ground_poses(self.ground, np.array(footprints))
        rotations, center_heights = placements[:, :3, :3], np.array([asset.size[2] / 2 for asset in assets]) + heights
        placements[:, :3, 3] += rotations[:, :, 2] * center_heights[:, None]
        placements[:, :3, 3:] -= rotations @ np.stack([asset.center for asset in assets])[..., None]
        placements[:, :3, :3] = rotations @ np.stack([asset.linear for asset in assets])
        pairs = zip(assets, placements, strict=True)
        placed = [Instance(asset.surface, placement, asset.material, asset.label) for asset, placement in pairs]
        return [self.ground, *self.fixtures, *placed]


def _compute_ground_poses(ground: Instance, footprints: Matrices) -> Matrices:
    """`(N, 4, 4)` poses of `(N, 6)` footprints, from the ground's height at the midpoints of their sides."""
    centers, headings, half_sides = footprints[:, :2], footprints[:, 2:4], footprints[:, 4:]
    half_sides = np.maximum(half_sides, 0.25 * half_sides.max(1, keepdims=True))
    offsets = np.stack([headings * half_sides[:, :1], headings[:, ::-1] * [-1, 1] * half_sides[:, 1:]])
    heights = compute_heights(ground, centers + np.stack([offsets, -offsets]))
    x, y = np.concatenate([2 * offsets, (heights[0] - heights[1])[..., None]], -1)
    x, z = (axis / np.linalg.norm(axis, axis=1, keepdims=True) for axis in (x, np.cross(x, y)))
    poses = np.tile(np.eye(4), (len(footprints), 1, 1))
    poses[:, :3] = np.stack([x, np.cross(z, x), z, np.column_stack([centers, heights.mean((0, 1))])], -1)
    return poses
