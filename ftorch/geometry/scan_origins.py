"""Estimating the position of a sensor from its points."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftorch.geometry.neighbors import MIN_POINT_COUNT, sample_neighborhoods

_SLOPE_SCALE = 0.05  # elevation per azimuth, at which a chord counts as half off its ring
_RANSAC_SAMPLE_COUNT, _REFINEMENT_STEPS = 128, 24
_MIN_COST_INCREASE = 0.015  # from a minimum to its neighbors
_MIN_COST_GAIN = 0.1  # from the origin to a position that replaces it
_MAX_DISTANCE = 20  # from the cloud to a scanner, in median radii of the cloud
_PROBE_DISTANCE = 0.1  # of the median range
_NEIGHBOR_OFFSETS = np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])


class Chords(NamedTuple):
    """Segments from sample points to their nearest neighbors: `(N, 3)` midpoints and `(N, 3)` directions.

    In the scan of a spinning LiDAR, most join two returns of one beam, and so have constant elevation as seen from
    the scanner, and from nowhere else.
    """

    midpoints: NDArray[np.float64]
    directions: NDArray[np.float64]


def sample_chords(points: NDArray) -> Chords | None:
    """Sample the chords of `(N, 3)` finite points, or return None if there are too few."""
    if len(points) < MIN_POINT_COUNT:
        return None
    probes, first, second = sample_neighborhoods(points, 2, tree_size=10_000).swapaxes(0, 1)
    neighbors = np.where((first == probes).all(1, keepdims=True), second, first)  # a duplicate gives no direction
    return Chords((probes + neighbors) / 2, neighbors - probes)


@np.errstate(all="ignore")
def compute_ring_cost(chords: Chords, origins: NDArray) -> NDArray[np.float64]:
    """For `(K, 3)` scanner positions with z up, the `(K,)` soft fractions of chords that change elevation."""
    x, y, z = chords.midpoints.T[:, None] - origins.T[..., None]
    dx, dy, dz = chords.directions.T
    squared_radius = x * x + y * y
    # The changes of elevation and of azimuth along a chord, both multiplied by the same factor.
    elevation = np.square(dz * squared_radius - z * (x * dx + y * dy))
    azimuth = np.square(x * dy - y * dx) * (squared_radius + z * z)
    return np.nan_to_num(elevation / (elevation + _SLOPE_SCALE**2 * azimuth), nan=1).mean(1)


def find_other_scanner_position(chords: Chords) -> NDArray[np.float64] | None:
    """The position of a level spinning LiDAR that explains the chords far better than one at the origin, if any."""
    origin = np.zeros(3)
    if _is_sharp_minimum(chords, origin):
        return None
    position = _fit_scanner_position(chords)
    origin_cost, cost = compute_ring_cost(chords, np.stack([origin, position]))
    # From just above a horizontal plane, all of its chords have low cost. On rings, rotating the chords raises it.
    rotated = chords._replace(directions=chords.directions[:, [1, 0, 2]] * [-1, 1, 1])
    rotated_cost = compute_ring_cost(rotated, position[None])[0]
    is_better = cost < min(origin_cost - _MIN_COST_GAIN, rotated_cost - 2 * _MIN_COST_GAIN)
    is_distinct = np.linalg.norm(position) > _PROBE_DISTANCE / 2 * _compute_median_range(chords, position)
    return position if is_better and is_distinct and _is_sharp_minimum(chords, position) else None


def fit_camera_pose(points: NDArray, valid: NDArray[np.bool_]) -> NDArray[np.float64] | None:
    """The `(4, 4)` pose of the pinhole camera that maps `(H, W, 3)` points to their own pixels; None if degenerate.

    This is the direct linear transform (Hartley and Zisserman, "Multiple View Geometry", section 7.1).
    """
    pixels = np.argwhere(valid)
    if len(pixels) < MIN_POINT_COUNT:
        return None
    pixels = np.random.default_rng(0).choice(pixels, min(len(pixels), 4096), replace=False)
    samples = points[pixels[:, 0], pixels[:, 1]].astype(np.float64)
    center, scale = samples.mean(0), samples.std(0).max() or 1
    world = np.column_stack([(samples - center) / scale, np.ones(len(samples))])
    v, u = ((pixels - pixels.mean(0)) / max(valid.shape)).T[..., None]
    equations = np.block([[world, 0 * world, -u * world], [0 * world, world, -v * world]])
    _, singular_values, solutions = np.linalg.svd(equations, full_matrices=False)
    if not singular_values[-2] > 10 * singular_values[-1]:  # a plane, or no pinhole at all
        return None
    projection = solutions[-1].reshape(3, 4) * np.sign(solutions[-1, -1])  # the points lie in front
    if not np.linalg.det(projection[:, :3]) > 1e-9:
        return None
    forward = projection[2, :3] / np.linalg.norm(projection[2, :3])
    right = np.cross(projection[1, :3], forward)
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3, :3] = np.column_stack([right, np.cross(forward, right), forward])
    pose[:3, 3] = center - scale * np.linalg.solve(projection[:, :3], projection[:, 3])
    return pose


def _compute_median_range(chords: Chords, position: NDArray) -> float:
    return float(np.median(np.linalg.norm(chords.midpoints - position, axis=1)))


def _is_sharp_minimum(chords: Chords, position: NDArray) -> bool:
    """Whether a step along any axis raises the cost. A position in the plane of flat ground has only a valley."""
    step = _PROBE_DISTANCE * _compute_median_range(chords, position)
    costs = compute_ring_cost(chords, position + step * _NEIGHBOR_OFFSETS)
    return bool((costs[1:] > costs[0] + _MIN_COST_INCREASE).all())


def _fit_scanner_position(chords: Chords) -> NDArray[np.float64]:
    """Minimize the ring cost by RANSAC, and then by compass search.

    Constant elevation along a chord is linear in the position `(a, b, c)` and the products `a^2 + b^2`, `ac` and `bc`.
    """
    center = np.median(chords.midpoints, 0)
    scale = _compute_median_range(chords, center) or 1
    (x, y, z), (dx, dy, dz) = ((chords.midpoints - center) / scale).T, chords.directions.T
    radial = x * dx + y * dy
    equations = np.stack([z * dx - 2 * x * dz, z * dy - 2 * y * dz, radial, dz, -dx, -dy], 1)
    constants = z * radial - dz * (x * x + y * y)
    rows = np.random.default_rng(0).integers(len(x), size=(_RANSAC_SAMPLE_COUNT, 8))
    solutions = (np.linalg.pinv(equations[rows]) @ constants[rows, None])[:, :3, 0]
    candidates = center + scale * solutions * (np.abs(solutions).max(1, keepdims=True) < _MAX_DISTANCE)
    position = candidates[compute_ring_cost(chords, candidates).argmin()]
    step = _PROBE_DISTANCE * scale
    for _ in range(_REFINEMENT_STEPS):
        candidates = position + step * _NEIGHBOR_OFFSETS
        best = compute_ring_cost(chords, candidates).argmin()
        position, step = candidates[best], step if best else step / 2
    return position
