"""Smooth solids, as the isosurface of blended capsules."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ftorch.synthesis.assets.solids import Solid

_CELL_COUNT = 9000  # gives about 1,000 to 3,000 faces
_CELL_CORNERS = np.array(list(product((0, 1), repeat=3)))
_CELL_EDGES = np.array([(corner, corner | bit) for corner in range(8) for bit in (1, 2, 4) if not corner & bit])


class Capsule(NamedTuple):
    """A segment whose radius varies linearly from `start` to `end`."""

    start: ArrayLike
    end: ArrayLike
    start_radius: float
    end_radius: float


def blend_capsules(capsules: Sequence[Capsule], fillet: float) -> Solid:
    """The smooth union of capsules. `fillet` is the length over which they blend into each other."""
    endpoints = np.array([capsule[:2] for capsule in capsules], np.float32)
    radii = np.array([capsule[2:] for capsule in capsules], np.float32)
    margins = radii[..., None] + fillet * np.log(len(capsules))
    low, high = (endpoints - margins).min((0, 1)), (endpoints + margins).max((0, 1))
    cell_size = float((high - low).prod() / _CELL_COUNT) ** (1 / 3)
    half_counts = np.ceil((high - low) / 2 / cell_size).astype(int) + 1
    origin = (low + high) / 2 - cell_size * half_counts
    shape = tuple(2 * half_counts + 1)
    points = (origin[:, None] + cell_size * np.indices(shape).reshape(3, -1)).astype(np.float32)
    density = np.full(points.shape[1], 1e-30, np.float32)
    # A capsule thinner than a cell would break into fragments.
    for (start, end), (start_radius, end_radius) in zip(endpoints, radii.clip(0.9 * cell_size), strict=True):
        offsets, axis = points - start[:, None], end - start
        fraction = (axis @ offsets / (axis @ axis + 1e-12)).clip(0, 1)
        distance = np.sqrt(np.square(offsets - axis[:, None] * fraction).sum(0))
        density += np.exp((start_radius + fraction * (end_radius - start_radius) - distance) / fillet)
    return _extract_isosurface(np.log(density).reshape(shape)).transform(origin, scale=cell_size)


def _extract_isosurface(field: NDArray[np.float32]) -> Solid:
    """Surface nets (Gibson, 1998) around the positive values of an `(X, Y, Z)` grid, in units of its cells."""
    inside, quads = np.pad(field[1:-1, 1:-1, 1:-1] > 0, 1), []
    field = np.where(inside, field, np.minimum(field, -1e-6))
    for axis in range(3):
        edges = np.argwhere(np.diff(inside, axis=axis))
        cells = edges[:, None] - np.roll([(0, 1, 1), (0, 0, 1), (0, 0, 0), (0, 1, 0)], axis, 1)
        indices = np.ravel_multi_index(tuple(cells.T), field.shape).T
        quads.append(np.where(inside[*edges.T][:, None], indices, indices[:, ::-1]))
    indices, faces = np.unique(np.concatenate(quads), return_inverse=True)
    cells = np.stack(np.unravel_index(indices, field.shape), -1)
    first, second = field[*(cells[:, None] + _CELL_CORNERS).T][_CELL_EDGES.T]
    crossed = (first > 0) != (second > 0)
    fractions = first / np.where(crossed, first - second, 1) * crossed
    starts, ends = _CELL_CORNERS[_CELL_EDGES.T]
    offsets = (crossed.T @ starts + fractions.T @ (ends - starts)) / crossed.sum(0)[:, None]
    return Solid(cells + offsets, faces[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))
