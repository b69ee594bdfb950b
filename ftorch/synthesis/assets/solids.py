"""Closed solid primitives, from which the procedural meshes are assembled."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ftorch.geometry.mesh import Mesh

Interval = tuple[float, float]


class Solid(NamedTuple):
    """`(V, 3)` vertices and `(F, 3)` triangles, counterclockwise as seen from outside."""

    vertices: NDArray[np.float64]
    faces: NDArray[np.int64]

    def transform(self, offset: ArrayLike = 0.0, *, scale: ArrayLike = 1.0) -> "Solid":
        """Scale about the origin by positive factors, then translate by `offset`."""
        return Solid(self.vertices * np.asarray(scale) + np.asarray(offset), self.faces)

    def rotate(self, angle: float, *, axis: int = 2) -> "Solid":
        """Rotate counterclockwise by `angle` radians about a coordinate axis."""
        cos, sin = np.cos(angle), np.sin(angle)
        rotation = np.roll([[1, 0, 0], [0, cos, -sin], [0, sin, cos]], axis, (0, 1))
        return Solid(self.vertices @ rotation.T, self.faces)

    def to_mesh(self, label: str) -> Mesh:
        """Convert to a mesh centered on its bounding box, whose `from_file` is the identity."""
        centered = Mesh.from_arrays(label, self.vertices, self.faces)
        return Mesh(label, centered.vertices, centered.faces)


def merge_solids(solids: Iterable[Solid]) -> Solid:
    """Concatenate solids. Where they overlap, the interior faces remain."""
    parts = list(solids)
    offsets = np.cumsum([0, *(len(part.vertices) for part in parts[:-1])])
    faces = [part.faces + offset for part, offset in zip(parts, offsets, strict=True)]
    return Solid(np.concatenate([part.vertices for part in parts]), np.concatenate(faces))


def loft_rings(rings: ArrayLike, *, closed: bool = False) -> Solid:
    """Connect `(K, M, 3)` rings, each counterclockwise as seen from the next.

    The two end rings must be convex, and are capped. If `closed`, the last ring connects to the first instead.
    """
    points = np.asarray(rings, np.float64)
    indices = np.arange(points.shape[0] * points.shape[1]).reshape(points.shape[:2])
    if closed:
        return Solid(points.reshape(-1, 3), connect_rings(np.concatenate([indices, indices[:1]])))
    ends = indices[0, ::-1], indices[-1]
    caps = [np.stack(np.broadcast_arrays(ring[0], ring[1:-1], ring[2:]), -1) for ring in ends]
    return Solid(points.reshape(-1, 3), np.concatenate([connect_rings(indices), *caps]))


def connect_rings(rings: NDArray[np.int64]) -> NDArray[np.int64]:
    """The `(F, 3)` triangles between consecutive rings of `(K, M)` vertex indices."""
    rolled = np.roll(rings, -1, 1)
    return np.stack([rings[:-1], rolled[:-1], rolled[1:], rings[:-1], rolled[1:], rings[1:]], -1).reshape(-1, 3)


def make_box(x: Interval, y: Interval, z: Interval) -> Solid:
    """An axis-aligned box, from its `(low, high)` coordinates."""
    return loft_rings([[(x[i], y[j], height) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))] for height in z])


def revolve_profile(profile: ArrayLike, *, axis: int = 2, side_count: int = 12, closed: bool = False) -> Solid:
    """A solid of revolution about a coordinate axis.

    Args:
        profile: `(K, 2)` positions along the axis and radii. The outer surface is listed by increasing position.
        axis: 0, 1 or 2 for x, y or z.
        side_count: The number of vertices in each ring.
        closed: Whether the profile is a loop, which leaves a bore along the axis.
    """
    position, radius = np.asarray(profile, np.float64).T[..., None]
    angles = np.arange(side_count) * 2 * np.pi / side_count
    rings = np.stack(np.broadcast_arrays(radius * np.cos(angles), radius * np.sin(angles), position), -1)
    return loft_rings(np.roll(rings, axis + 1, -1), closed=closed)


def make_cylinder(interval: Interval, radius: float, *, axis: int = 2, side_count: int = 12) -> Solid:
    """A cylinder that spans `interval` along a coordinate axis."""
    return revolve_profile([(interval[0], radius), (interval[1], radius)], axis=axis, side_count=side_count)


def make_sphere(*, side_count: int = 12) -> Solid:
    """A sphere of radius 1."""
    latitudes = np.linspace(-1.5, 1.5, side_count // 2 + 2)
    return revolve_profile(np.stack([np.sin(latitudes), np.cos(latitudes)], -1), side_count=side_count)


def make_hull(stations: Sequence[Sequence[float]]) -> Solid:
    """A vehicle body along x, from `(x, floor z, beltline z, roof z, half width, half width at the roof)` stations."""
    rings = []
    for x, floor, beltline, roof, half_width, roof_half_width in stations:
        side = [(half_width, floor), (half_width, beltline), (roof_half_width, roof)]
        rings.append([(x, y, z) for y, z in side] + [(x, -y, z) for y, z in reversed(side)])
    return loft_rings(rings)


def sweep_circle(path: ArrayLike, radius: float, *, inner_radius: float = 0.0, side_count: int = 16) -> Solid:
    """A rod along a `(K, 2)` path in the xz plane, or a pipe if `inner_radius` is positive."""
    centers = np.insert(np.asarray(path, np.float64), 1, 0, axis=1)
    segments = np.diff(centers, axis=0)
    segments /= np.linalg.norm(segments, axis=1, keepdims=True)
    tangents = np.concatenate([segments[:1], segments[:-1] + segments[1:], segments[-1:]])
    normals = np.cross([0, 1, 0], tangents / np.linalg.norm(tangents, axis=1, keepdims=True))
    angles = np.arange(side_count)[:, None] * 2 * np.pi / side_count
    offsets = np.cos(angles) * normals[:, None] + np.sin(angles) * [0, 1, 0]
    outer = centers[:, None] + radius * offsets
    if not inner_radius:
        return loft_rings(outer)
    return loft_rings(np.concatenate([outer, (centers[:, None] + inner_radius * offsets)[::-1]]), closed=True)
