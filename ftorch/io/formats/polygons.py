"""Triangulation of polygonal faces, concave ones included."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Polygons(NamedTuple):
    """Faces with any number of corners.

    Attributes:
        vertices: `(V, 3)` positions.
        indices: The vertex indices of all faces, concatenated.
        corner_counts: `(F,)` the number of indices that each face takes.
    """

    vertices: NDArray[np.float64]
    indices: NDArray[np.int64]
    corner_counts: NDArray[np.int64]


def triangulate_polygons(polygons: Polygons) -> NDArray[np.int64]:
    """Split each face into triangles that cover exactly its area. Faces with under three corners are dropped.

    A face with at most one reflex corner is a fan from that corner. Any other is split by ear clipping (Meisters,
    "Polygons have ears", 1975).

    >>> arrow = np.array([[0, 0, 0], [2, 1, 0], [0, 2, 0], [1, 1, 0]], float)
    >>> triangulate_polygons(Polygons(arrow, np.arange(4), np.array([4]))).tolist()
    [[3, 0, 1], [3, 1, 2]]
    """
    vertices, indices, corner_counts = polygons
    if len(indices) and (indices.min() < 0 or indices.max() >= len(vertices)):
        raise ValueError("its faces name vertices that it lacks")
    starts = corner_counts.cumsum() - corner_counts
    triangles = [np.empty((0, 3), np.int64)]
    for count in np.unique(corner_counts[corner_counts >= 3]):
        faces = indices[starts[corner_counts == count, None] + np.arange(count)]
        triangles.append(faces if count == 3 else _triangulate_faces(vertices, faces))
    return np.concatenate(triangles)


@np.errstate(all="ignore")
def _triangulate_faces(vertices: NDArray, faces: NDArray) -> NDArray[np.int64]:
    """Triangulate `(F, N)` faces of one corner count."""
    outlines, corner_count = _flatten_faces(vertices[faces]), faces.shape[1]
    incoming, outgoing = outlines - np.roll(outlines, 1, 1), np.roll(outlines, -1, 1) - outlines
    turns = _cross(incoming, outgoing)
    is_reflex = turns < 0
    is_repeated = ~incoming.any(-1)  # a repeated corner has no angle, and may be reflex
    is_fan = (is_reflex.sum(1) <= 1) & ~is_repeated.any(1)
    order = (is_reflex[is_fan].argmax(1)[:, None] + np.arange(corner_count)) % corner_count
    fans = np.take_along_axis(faces[is_fan], order, 1)
    triangles = np.stack(np.broadcast_arrays(fans[:, :1], fans[:, 1:-1], fans[:, 2:]), -1).reshape(-1, 3)
    clipped = (face[_clip_ears(outline)] for face, outline in zip(faces[~is_fan], outlines[~is_fan], strict=True))
    return np.concatenate([triangles, *clipped])


def _flatten_faces(corners: NDArray) -> NDArray:
    """Project `(F, N, 3)` corners along the axis nearest to each face's normal, so that they run counterclockwise."""
    corners = corners - corners[:, :1]
    normals = np.cross(corners, np.roll(corners, -1, 1)).sum(1)
    axis = np.abs(normals).argmax(1)[:, None]
    outlines = np.take_along_axis(corners, ((axis + np.array([1, 2])) % 3)[:, None], 2)
    outlines[..., 0] *= np.sign(np.take_along_axis(normals, axis, 1))
    return outlines


def _cross(first: NDArray, second: NDArray) -> NDArray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _clip_ears(outline: NDArray) -> NDArray[np.int64]:
    """The `(N - 2, 3)` corner indices of the triangles of a counterclockwise `(N, 2)` outline."""
    remaining, triangles, position, failure_count = list(range(len(outline))), [], 0, 0
    points = outline
    while len(remaining) > 3:
        position %= len(remaining)
        triangle = [remaining[(position + offset) % len(remaining)] for offset in (-1, 0, 1)]
        if failure_count < len(remaining) and not _is_ear(outline[triangle], points):
            position, failure_count = position + 1, failure_count + 1
            continue
        if failure_count >= len(remaining):  # a self-intersecting outline has no right answer
            break
        triangles.append(triangle)
        del remaining[position]
        points, position, failure_count = np.delete(points, position, 0), position - 1, 0
    triangles += [[remaining[0], *remaining[index : index + 2]] for index in range(1, len(remaining) - 1)]
    return np.array(triangles)


def _is_ear(triangle: NDArray, points: NDArray) -> bool:
    """Whether a triangle is degenerate, or convex with no other point inside. The bridge to a hole repeats points."""
    edges = triangle[[1, 2, 0]] - triangle
    area = _cross(edges[0], edges[1])
    if not area > 0:
        return bool(area == 0)
    offsets = points[:, None] - triangle
    return not ((_cross(edges, offsets) >= 0).all(1) & offsets.any(-1).all(1)).any()
