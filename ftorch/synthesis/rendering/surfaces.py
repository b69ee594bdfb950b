"""Ray intersection: meshes through Embree, and boxes and plates in closed form, which is several times faster."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray

from ftorch.geometry.mesh import Mesh
from ftorch.synthesis.rendering.caster import RayCaster

Rays = NDArray[np.float32]

_MIN_RAYS_TO_CULL = 2000


class Surface(ABC):
    """A shape in its own frame.

    Attributes:
        extents: `(3,)` the sides of a bounding box centered on the origin.
    """

    extents = np.ones(3)

    @abstractmethod
    def cast_rays(self, origins: Rays, directions: Rays) -> Rays:
        """The `(N,)` distances to the first hit of `(3, N)` or `(3, 1)` rays, in direction lengths; NaN for a miss."""


class MeshSurface(Surface):
    """A triangle mesh."""

    def __init__(self, mesh: Mesh) -> None:
        self.extents = 2 * np.abs(mesh.vertices).max(0).astype(np.float64)
        self._caster = RayCaster(mesh)

    def cast_rays(self, origins: Rays, directions: Rays) -> Rays:
        if directions.shape[1] < _MIN_RAYS_TO_CULL or origins.shape[1] > 1:
            return self._cast(origins, directions)
        entries, exits = _intersect_box(origins, directions, 0.501 * self.extents + 1e-3 * self.extents.max())
        candidates = np.flatnonzero(entries <= exits)
        distances = np.full(directions.shape[1], np.nan, np.float32)
        if len(candidates):
            distances[candidates] = self._cast(origins, directions.take(candidates, 1))
        return distances

    def _cast(self, origins: Rays, directions: Rays) -> Rays:
        origins, directions = (_transpose_rays(vectors, directions.shape[1]) for vectors in (origins, directions))
        return self._caster.distances(torch.from_numpy(origins), torch.from_numpy(directions)).numpy()


class Cube(Surface):
    """The cube of side 1, from outside."""

    def cast_rays(self, origins: Rays, directions: Rays) -> Rays:
        entries, exits = _intersect_box(origins, directions, self.extents / 2)
        entries[(entries > exits) | (entries <= 0)] = np.nan
        return entries


class Plate(Surface):
    """The square of side 1 in the plane z = 0."""

    extents = np.array([1.0, 1.0, 0.0])

    @np.errstate(divide="ignore", invalid="ignore")
    def cast_rays(self, origins: Rays, directions: Rays) -> Rays:
        distances = -origins[2] / directions[2]
        points = distances * directions[:2]
        points += origins[:2]
        outside = np.abs(points, out=points) > 0.5
        distances[outside[0] | outside[1] | (distances <= 0)] = np.nan
        return distances


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _intersect_box(origins: Rays, directions: Rays, half_extents: NDArray[np.float64]) -> tuple[Rays, Rays]:
    """The slab test: where rays enter and exit a box about the origin. They miss it if they exit first."""
    bounds = half_extents.astype(np.float32)[:, None]
    low, high = (-bounds - origins) / directions, (bounds - origins) / directions
    return np.minimum(low, high).max(0), np.maximum(low, high, out=high).min(0)


def _transpose_rays(vectors: Rays, ray_count: int) -> Rays:
    """`(3, N)` or `(3, 1)` vectors as `(N, 3)`, an axis at a time, which is faster than a transposing copy."""
    rows = np.empty((ray_count, 3), np.float32)
    rows[:, 0], rows[:, 1], rows[:, 2] = vectors
    return rows
