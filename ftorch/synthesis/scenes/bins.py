"""Piles of parts in an open container, seen from above."""

import math
from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from ftorch.synthesis.assets.shapes import make_random_shape
from ftorch.synthesis.rendering.frame import Instance, Material
from ftorch.synthesis.rendering.surfaces import Cube
from ftorch.synthesis.rendering.viewport import Matrices
from ftorch.synthesis.scenes.builder import SceneBuilder
from ftorch.synthesis.scenes.rigid_body import CELLS_PER_DIAMETER, RigidBody
from ftorch.synthesis.scenes.sampling import SceneGenerator
from ftorch.synthesis.scenes.terrain import make_terrain

_SINGLE_PART_PROBABILITY = 0.6
_DISTRACTOR_COUNT = 32
_DISTRACTOR_SEED = 2**40  # far from the seeds that users give to `make_random_shape`
_MAX_PILE_HEIGHT = 2.5  # diameters; a full container takes no more parts
_CLEARANCE = 0.4  # cells; covers an edge that dips between its sample points
_START_COUNT = 3  # a part starts at the lowest of this many positions, as if it slid off the pile's peaks
_CANDIDATE_COUNT = 20
_STEP_SIZES = 0.5, 0.4, 0.3, 0.2, 0.12, 0.08, 0.05, 0.03  # radians; translations are proportional


def arrange_bin(builder: SceneBuilder) -> None:
    """Drop copies of one object, or a mixture of objects, into a container, and aim the sensor at it."""
    config, rng = builder.config, builder.rng
    distance = rng.log_uniform(*config.distances)
    parts = _sample_parts(builder)
    diameter = max((2 * body.mesh.radius * scale.max() for body, scale, _ in parts), default=builder.length)
    # Small containers stack the parts in layers; large ones leave part of the floor bare.
    sides = diameter * (1 + math.sqrt(len(parts)) * rng.uniform(0.15, 0.6)) * rng.uniform(1, [1.2, 1.7])
    sides = np.minimum(sides, 2 * distance * config.spread * np.tan(np.minimum(config.half_view, 1))).clip(
        1.2 * diameter
    )
    pile = Pile(sides, diameter / CELLS_PER_DIAMETER, rng)
    center, deviation = sides * rng.uniform(-0.15, 0.15, 2), sides * rng.uniform(0.1, 0.35)
    for body, scale, label in parts:
        if pile.top > min(_MAX_PILE_HEIGHT * diameter, distance / 2):
            break
        placement = pile.drop(body, scale, rng.normal(center, deviation, (_START_COUNT, 2)))
        builder.fixtures.append(Instance(body, placement, Material(absorption=builder.sample_absorption()), label))
    builder.ground = make_terrain(rng, distance, slope=(0, 0), roughness=0)
    builder.fixtures += _make_walls(rng, sides, max(0.85 * pile.top, diameter * rng.uniform(0.3, 1.2)))
    elevation = math.radians(rng.uniform(*config.look_down_deg))
    target = np.array([*(sides * rng.uniform(-0.1, 0.1, 2)), pile.top / 2])
    builder.set_camera(target + distance * np.array([math.cos(elevation), 0, math.sin(elevation)]), 0, elevation)


class Pile:
    """Bodies in a container about the origin, with the floor at z = 0.

    A height map bounds the pile from above, and each body is lowered onto it. So bodies never interpenetrate, and
    never move under an overhang. Contact holds to about one cell.

    Args:
        sides: The `(2,)` inner size of the container along x and y.
        cell_size: The side of a cell of the height map.
        rng: The source of the bodies' orientations.
    """

    def __init__(self, sides: NDArray[np.float64], cell_size: float, rng: Generator) -> None:
        self._half_sides, self._cell_size, self._rng = sides / 2, cell_size, rng
        self._margin = 3
        self._heights = np.zeros((sides / cell_size).astype(int) + 2 * self._margin + 1, np.float32)

    @property
    def top(self) -> float:
        """The height of the highest point."""
        return float(self._heights.max())

    def drop(self, body: RigidBody, scale: NDArray[np.float64], starts: Matrices) -> Matrices:
        """Settle `body`, stretched by `scale`, from the lowest of `(K, 2)` `starts`. Returns its `(4, 4)` placement."""
        rotation, position = self._find_resting_pose(body, scale, starts)
        points = (rotation * scale).astype(np.float32) @ body.dense_points
        position, height, cells = (values[0] for values in self._lower(points[None], position[None]))
        # Raising the neighboring cells too covers the surface between the points.
        stride, tops = self._heights.shape[1], points[2] + height + np.float32(_CLEARANCE * self._cell_size)
        for offset in np.add.outer([-stride, 0, stride], [-1, 0, 1]).flat:
            np.maximum.at(self._heights.ravel(), cells + offset, tops)
        placement = np.eye(4)
        placement[:3, :3] = rotation * scale
        placement[:3, 3] = [*position, height] - placement[:3, :3] @ body.center_of_mass
        return placement

    def _find_resting_pose(
        self, body: RigidBody, scale: NDArray[np.float64], starts: Matrices
    ) -> tuple[Matrices, Matrices]:
        """Lower the center of mass by a random search with shrinking steps, from a stable pose."""
        rng, radius = self._rng, body.mesh.radius * scale.max()
        yaw = Rotation.from_rotvec([0, 0, rng.uniform(0, math.tau)]).as_matrix()
        rotation = yaw @ body.sample_stable_rotation(rng, scale)
        steps = rng.normal(size=(len(_STEP_SIZES), _CANDIDATE_COUNT, 5)) * np.reshape(_STEP_SIZES, (-1, 1, 1))
        steps[:, 0] = 0  # the current pose
        steps[:, 1:4, :2] = 0  # sliding without tilting
        steps[:, 4:10, 2:] = 0  # tilting without sliding
        increments = Rotation.from_rotvec(steps[..., :3].reshape(-1, 3)).as_matrix().reshape(*steps.shape[:2], 3, 3)
        points = (rotation * scale).astype(np.float32) @ body.coarse_points
        positions, heights, _ = self._lower(points[None], starts)
        position = positions[heights.argmin()]
        if heights.min() + points[2].min() < 1e-4 * radius:  # it rests on the floor
            return rotation, position
        for increment, translations in zip(increments, 0.6 * radius * steps[..., 3:], strict=True):
            rotations = increment @ rotation
            points = ((rotations * scale).astype(np.float32).reshape(-1, 3) @ body.coarse_points).reshape(
                len(increment), 3, -1
            )
            positions, heights, _ = self._lower(points, position + translations)
            best = heights.argmin()
            rotation, position = rotations[best], positions[best]
        return rotation, position

    def _lower(self, points: NDArray[np.float32], positions: Matrices) -> tuple[Matrices, NDArray, NDArray]:
        """Move `(K, 3, N)` point sets to `(K, 2)` positions, but inside the walls, and lower them until they touch.

        Returns:
            The `(K, 2)` positions, the `(K,)` heights, and the `(K, N)` flat indices of the points' cells.
        """
        xy = points[:, :2]
        positions = positions.clip(-self._half_sides - xy.min(2), self._half_sides - xy.max(2))
        offsets = ((positions + self._half_sides) / self._cell_size + self._margin).astype(np.float32)
        cells = (xy * np.float32(1 / self._cell_size) + offsets[..., None]).astype(np.int32)
        cells = cells[:, 0] * self._heights.shape[1] + cells[:, 1]
        return positions, (self._heights.take(cells) - points[:, 2]).max(1), cells


def _sample_parts(builder: SceneBuilder) -> list[tuple[RigidBody, NDArray[np.float64], int]]:
    """Each part's body, `(3,)` scale and label, in the order in which they are dropped."""
    config, rng = builder.config, builder.rng
    labels = rng.integers(len(builder.objects), size=rng.discrete_uniform(*config.objects))
    if rng.bernoulli(_SINGLE_PART_PROBABILITY):
        labels[:] = labels[:1]
    parts = [(builder.objects[i], 1 + config.size_change * rng.uniform(-1, 1, 3), i) for i in labels.tolist()]
    length = max((body.extents.max() for body, _, _ in parts), default=builder.length)
    for index in rng.integers(_DISTRACTOR_COUNT, size=rng.discrete_uniform(*config.clutter)).tolist():
        body = _make_distractor(index)
        parts.append((body, length * rng.uniform(0.6, 1, 3) / body.extents.max(), -1))
    return [parts[index] for index in rng.permutation(len(parts))]


@cache
def _make_distractor(index: int) -> RigidBody:
    return RigidBody(make_random_shape(_DISTRACTOR_SEED + index))


def _make_walls(rng: SceneGenerator, sides: NDArray[np.float64], height: float) -> list[Instance]:
    """Four walls around a floor of `sides`, vertical or drafted outward."""
    thickness = sides.min() * rng.log_uniform(0.01, 0.06)
    overhang = height * rng.uniform(0, 0.2) * rng.bernoulli(0.5)
    walls = []
    for axis, sign in (0, 1), (0, -1), (1, 1), (1, -1):
        placement = np.diag([*(sides + 2 * (thickness + overhang)), height, 1])
        placement[axis, axis], placement[axis, 2] = thickness, sign * overhang
        placement[axis, 3], placement[2, 3] = sign * (sides[axis] + thickness + overhang) / 2, height / 2
        walls.append(Instance(Cube(), placement))
    return walls
