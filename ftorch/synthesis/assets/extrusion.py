"""Plane polygons, and their extrusion into solids with holes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import Delaunay

from ftorch.synthesis.assets.solids import Interval, Solid, connect_rings

Polygon = NDArray[np.float64]
"""`(N, 2)` vertices in counterclockwise order."""

_MAX_SUBDIVISIONS = 12


def make_arc(radius: ArrayLike, start: float, stop: float, vertex_count: int) -> Polygon:
    """Points at `radius`, a number or `(vertex_count,)`, from the angle `start` to `stop` inclusive."""
    angles = np.linspace(start, stop, vertex_count)
    return (np.asarray(radius) * np.stack([np.cos(angles), np.sin(angles)])).T


def make_circle(radius: ArrayLike, vertex_count: int = 16) -> Polygon:
    """A regular polygon about the origin, or a star-shaped one if `radius` is `(vertex_count,)`."""
    return make_arc(radius, 0, math.tau * (1 - 1 / vertex_count), vertex_count)


def make_rectangle(length: float, width: float, corner_radius: float = 0.0) -> Polygon:
    """A rectangle about the origin. `corner_radius` must be less than half of each side."""
    centers = np.array([(1, 1), (-1, 1), (-1, -1), (1, -1)]) * (np.array([length, width]) / 2 - corner_radius)
    corners = [make_arc(corner_radius, i * math.pi / 2, (i + 1) * math.pi / 2, 5) for i in range(4)]
    return (centers[:, None] + corners).reshape(-1, 2) if corner_radius else centers


def extrude_polygon(outline: ArrayLike, z: Interval, holes: Sequence[Polygon] = ()) -> Solid:
    """Extrude a simple counterclockwise polygon over the interval `z`. `holes` are disjoint and lie inside it.

    >>> len(extrude_polygon(make_rectangle(4, 4), (0, 1), [make_rectangle(1, 1)]).faces)
    32
    """
    loops, cap = _triangulate([np.asarray(outline, np.float64), *(hole[::-1] for hole in holes)])
    points = np.concatenate(loops)
    bottom_rings = np.split(np.arange(len(points)), np.cumsum([len(loop) for loop in loops[:-1]], dtype=int))
    walls = [connect_rings(np.stack([ring, ring + len(points)])) for ring in bottom_rings]
    vertices = np.concatenate([np.insert(points, 2, height, axis=1) for height in z])
    return Solid(vertices, np.concatenate([cap[:, ::-1], cap + len(points), *walls]))


def _triangulate(loops: list[Polygon]) -> tuple[list[Polygon], NDArray[np.int64]]:
    """Conforming Delaunay triangulation: bisect the boundary edges until each one is an edge of a triangle."""
    for _ in range(_MAX_SUBDIVISIONS):
        starts, ends = np.concatenate(loops), np.concatenate([np.roll(loop, -1, 0) for loop in loops])
        # Distant corners keep collinear boundary vertices off the convex hull, where Qhull makes zero-area triangles.
        points = np.concatenate([starts, starts.mean(0) + make_rectangle(4, 4) * np.ptp(starts, axis=0).max()])
        triangles = Delaunay(points).simplices.astype(np.int64)
        has_edge = np.zeros((len(points), len(points)), bool)
        has_edge[triangles, np.roll(triangles, -1, 1)] = True
        rings = np.split(np.arange(len(starts)), np.cumsum([len(loop) for loop in loops[:-1]], dtype=int))
        missing = [np.flatnonzero(~has_edge[ring, np.roll(ring, -1)]) for ring in rings]
        if not any(map(len, missing)):
            return loops, triangles[_is_inside(points[triangles].mean(1), starts, ends)]
        midpoints = (starts + ends) / 2
        loops = [
            np.insert(loop, edges + 1, midpoints[ring[edges]], axis=0)
            for loop, ring, edges in zip(loops, rings, missing, strict=True)
        ]
    raise ValueError("the outline and the holes must not intersect")


def _is_inside(points: Polygon, starts: Polygon, ends: Polygon) -> NDArray[np.bool_]:
    """The even-odd rule for `(N, 2)` points and the edges from `starts` to `ends`."""
    x, y = np.moveaxis(points[:, None] - starts, -1, 0)
    dx, dy = (ends - starts).T
    straddles = (points[:, 1:] < starts[:, 1]) != (points[:, 1:] < ends[:, 1])
    return (straddles & ((x * dy < y * dx) == (dy > 0))).sum(1) % 2 == 1
