"""Rigid symmetries of a surface, and the pose distance that accounts for them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftorch.core.checks import check_shape
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses, transform_points
from ftorch.geometry.views import sample_viewpoints

Array = NDArray[np.float64]

MAX_SYMMETRIES = 128
CONTINUOUS_STEPS = 36

_MIN_POINTS, _MAX_POINTS = 100, 30_000
_NEIGHBOR_COUNT = 10
_PROBE_COUNT, _COARSE_PROBE_COUNT = 320, 64
_OUTLIER_COUNT, _OUTLIER_FRACTION = 4, 1.5e-4  # so many points may miss the surface, through sampling gaps
_GAP_FACTOR = 1.25  # the widest gap that random sampling leaves, in radii of a point's neighborhood
_DEGENERATE_RATIO = 0.8  # principal axes whose standard deviations are this similar have no reliable direction
_RADIAL_TOLERANCE = 0.06  # of the radius about an axis: separates a 12-gon (3.4% from round) from a hexagon (13%)
_MAX_FAILURES = 4  # half-turn candidates that are refined in vain before the search stops


def find_symmetries(points: Tensor, *, tolerance: float = 0.015) -> Tensor:
    """Find the rigid transforms that map a surface onto itself.

    The principal axes propose rotation axes, which ICP refines. The group is the rotations about the axis of highest
    order, composed with one half turn for each direction to which that axis can be mapped.

    Args:
        points: `(N, 3)` unoriented points that cover the surface, from 3,000 to 30,000. A feature smaller than the
            gaps between them cannot break a symmetry.
        tolerance: The largest distance from a transformed point to the surface, as a fraction of the diameter.

    Returns:
        `(S, 4, 4)` float32 transforms in the frame of `points`, with the identity first and `S <= 128`. A continuous
        axis is sampled at 36 angles, and a sphere at 128 rotations.

    >>> grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 25)] * 3)
    >>> cube = grid[grid.abs().amax(1) == 1]
    >>> len(find_symmetries(cube)), len(find_symmetries(cube * torch.tensor([1, 2, 3])))
    (24, 4)
    """
    check_shape(points, "points", "N 3")
    if len(points) < _MIN_POINTS or not points.isfinite().all() or (points == points[0]).all():
        raise ValueError(f"points must be at least {_MIN_POINTS} finite points that do not all coincide")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be a fraction of the diameter between 0 and 1, not {tolerance}")
    cloud = np.random.default_rng(0).permutation(points.detach().cpu().double().numpy())[:_MAX_POINTS]
    centroid = cloud.mean(0)
    extremes = cloud[(_sample_directions()[::4] @ cloud.T).argmax(1)]
    diameter = np.linalg.norm(extremes[:, None] - extremes, axis=-1).max()
    transforms = _find_group(_Surface((cloud - centroid) / diameter, (extremes - centroid) / diameter, tolerance))
    transforms[:, :3, 3] = diameter * transforms[:, :3, 3] + centroid - transforms[:, :3, :3] @ centroid
    return torch.from_numpy(transforms).to(points.device, torch.float32)


def compute_mssd(poses: Tensor, references: Tensor, points: Tensor, symmetries: Tensor) -> Tensor:
    """Compute the maximum symmetry-aware surface distance (Hodan et al., 2020): `min_S max_x |P x - Q S x|`.

    The leading dimensions of the arguments broadcast. Pad `symmetries` to a common length with the identity.

    Args:
        poses: `(..., 4, 4)` poses `P`.
        references: `(..., 4, 4)` poses `Q`.
        points: `(..., N, 3)` points `x` in the object frame. A few vertices of the convex hull are enough.
        symmetries: `(..., S, 4, 4)` transforms `S` in the object frame.

    Returns:
        `(...)` distances, in the units of `points`.

    >>> identity, half_turn = torch.eye(4), torch.diag(torch.tensor([-1.0, -1, 1, 1]))
    >>> points = torch.tensor([[1.0, 0, 0]])
    >>> compute_mssd(half_turn, identity, points, identity[None])
    tensor(2.)
    >>> compute_mssd(half_turn, identity, points, torch.stack([identity, half_turn]))
    tensor(0.)
    """
    differences = poses[..., None, :, :] - references[..., None, :, :] @ symmetries
    return transform_points(differences, points[..., None, :, :]).norm(dim=-1).amax(-1).amin(-1)


class _Axis(NamedTuple):
    point: Array
    direction: Array

    def make_cyclic_group(self, order: int) -> Array:
        return _make_rotations(np.arange(order)[:, None] * math.tau / order * self.direction, self.point)


class _LocalPlanes(NamedTuple):
    """Planes through the nearest points of queries: the queries' signed `offsets`, and the points' RMS `thickness`."""

    normals: Array
    offsets: Array
    thickness: Array
    radii: Array


class _Surface:
    """Surface points of diameter 1 about their centroid, with tests of whether a transform preserves them.

    Tests run on a few `probes` first. A transform that fails only on all points adds the empty locations that it
    mapped points to, such as the centers of holes, to `voids`, which later candidates must map to empty locations.
    """

    def __init__(self, points: Array, extremes: Array, tolerance: float) -> None:
        from scipy.spatial import KDTree

        self.points, self.tolerance = points, tolerance
        self.tree = KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)
        self.probes = np.concatenate([extremes[::2], points[:_PROBE_COUNT]])
        self.voids, self.void_distances = np.zeros((0, 3)), np.zeros(0)
        self.spacing = float(np.median(self.tree.query(self.probes, [_NEIGHBOR_COUNT])[0]))

    def measure_distances(self, queries: Array, limit: float = 0.1) -> Array:
        """The distances from `(..., 3)` queries to their nearest points, clamped to `limit`."""
        return np.minimum(self.tree.query(queries, distance_upper_bound=limit)[0], limit)

    def compute_errors(self, transforms: Array) -> Array:
        """A cheap `(T,)` RMS misalignment, by which candidates are ranked."""
        errors = np.square(self.measure_distances(_apply(transforms, self.probes[:_COARSE_PROBE_COUNT]))).mean(1)
        if len(self.voids):
            errors += np.square(self._measure_void_errors(transforms)).mean(1)
        return np.sqrt(errors)

    def is_plausible(self, error: float) -> bool:
        """Whether a candidate with this result of `compute_errors` is worth refining."""
        return error < 2 * self.tolerance + self.spacing / 2

    def refine(self, transform: Array) -> Array:
        """Point-to-plane ICP of the transformed probes to the surface."""
        for _ in range(8):
            queries = _apply(transform, self.probes)
            normals, offsets, thickness, _ = self._fit_planes(queries)
            weights = 1 / (1 + (np.square(offsets) + np.square(4 * thickness)) / self.tolerance**2)
            jacobian = np.hstack([np.cross(queries, normals), normals])
            hessian = (jacobian.T * weights) @ jacobian
            # Damping keeps the initial axis where the surface slides along itself, as a hemisphere does.
            step = -np.linalg.solve(hessian + 2e-3 * hessian.trace() * np.eye(6), jacobian.T @ (weights * offsets))
            transform = _make_rotations(step[:3], np.zeros(3)) @ transform
            transform[:3, 3] += step[3:]
            if np.abs(step).max() < self.tolerance / 10:
                break
        return transform

    def is_invariant(self, transforms: Array, tolerance: float) -> bool:
        """Test `(T, 4, 4)` transforms on the probes, and the first and the middle one on all points."""
        if len(self.voids) and ((self._measure_void_errors(transforms) > tolerance).mean(1) > 0.25).any():
            return False
        for subset in (transforms[:1], transforms):
            if len(self._find_outliers(subset, self.probes, tolerance)) > _OUTLIER_COUNT + len(subset) / 2:
                return False
        for transform in transforms[sorted({0, len(transforms) // 2})]:
            outliers = self._find_outliers(transform, self.points, tolerance)
            if len(outliers) > _OUTLIER_COUNT + _OUTLIER_FRACTION * len(self.points):
                distances = self.measure_distances(outliers)
                farthest = np.argsort(-distances, kind="stable")[:16]
                self.voids = np.concatenate([self.voids, outliers[farthest]])
                self.void_distances = np.concatenate([self.void_distances, distances[farthest]])
                return False
        return True

    def _measure_void_errors(self, transforms: Array) -> Array:
        return (self.void_distances - self.measure_distances(_apply(transforms, self.voids))).clip(0)

    def _find_outliers(self, transforms: Array, points: Array, tolerance: float) -> Array:
        """The transformed `points` that are farther than `tolerance` from the surface, allowing for sampling gaps."""
        queries = _apply(transforms, points).reshape(-1, 3)
        # The approximate search is faster, and clears most queries.
        suspects = np.flatnonzero(self.tree.query(queries, eps=1, distance_upper_bound=tolerance)[0] > tolerance)
        distances = self.measure_distances(queries[suspects])
        suspects, distances = suspects[distances > tolerance], distances[distances > tolerance]
        # The neighborhood of a point shows how sparse and how curved the surface is around its image.
        source, target = self._fit_planes(points[suspects % len(points)]), self._fit_planes(queries[suspects])
        is_off_plane = np.abs(target.offsets) > tolerance + np.abs(source.offsets) + target.thickness + source.thickness
        is_off_plane &= source.radii < 2 * self.spacing  # in a sparsely sampled bore, neighbors lie on other walls
        gaps = _GAP_FACTOR * source.radii
        return queries[suspects[is_off_plane | (distances > np.hypot(tolerance, gaps))]]

    def _fit_planes(self, queries: Array) -> _LocalPlanes:
        distances, indices = self.tree.query(queries, _NEIGHBOR_COUNT)
        neighbors = self.points[indices]
        centers = neighbors.mean(1)
        neighbors -= centers[:, None]
        variances, axes = np.linalg.eigh(neighbors.mT @ neighbors / _NEIGHBOR_COUNT)
        offsets = ((queries - centers) * axes[..., 0]).sum(1)
        return _LocalPlanes(axes[..., 0], offsets, np.sqrt(variances[:, 0].clip(0)), distances[:, -1])


def _find_group(surface: _Surface) -> Array:
    variances, axes = np.linalg.eigh(np.cov(surface.points.T))
    principal_axes, degenerate = axes.T, variances[:-1] > _DEGENERATE_RATIO**2 * variances[1:]
    if degenerate.all() and (rotations := _find_sphere_group(surface)) is not None:
        return rotations
    # Where two principal axes are degenerate, only the third can have an order above 2.
    main_directions = principal_axes[[2 * degenerate[0]]] if degenerate.sum() == 1 else principal_axes
    angles = np.radians(np.arange(120, 181, 2))  # every cyclic group has an angle in this range
    candidates = [direction * angles[:, None] for direction in main_directions]
    half_turn_directions = [principal_axes]
    if degenerate.all():
        candidates += [_sample_directions() * math.tau / order for order in (3, 4, 5)]
        half_turn_directions.append(_sample_directions())
    sweep = np.radians(np.arange(1, 180))[:, None]
    for index in np.flatnonzero(degenerate):
        half_turn_directions.append(np.cos(sweep) * principal_axes[index] + np.sin(sweep) * principal_axes[index + 1])
    axis, order = _find_main_axis(surface, candidates)
    half_turns = _make_rotations(math.pi * np.concatenate(half_turn_directions), np.zeros(3))
    cosets = _find_cosets(surface, half_turns, axis.direction if order > 1 else None, MAX_SYMMETRIES // order)
    return (cosets[:, None] @ axis.make_cyclic_group(order)).reshape(-1, 4, 4)


def _find_sphere_group(surface: _Surface) -> Array | None:
    """A super-Fibonacci sample of SO(3) (Alexa, 2022) if the surface is a sphere."""
    from scipy.spatial.transform import Rotation

    points = surface.points
    center = np.linalg.lstsq(np.insert(2 * points, 3, 1, axis=1), np.square(points).sum(1))[0][:3]
    steps = np.arange(MAX_SYMMETRIES)[:, None] + 0.5
    radii = np.sqrt(np.hstack([steps, MAX_SYMMETRIES - steps]))
    angles = math.tau * steps / [math.sqrt(2), 1.533751168755204]
    rotations = Rotation.from_quat(np.hstack([radii * np.sin(angles), radii * np.cos(angles)]))
    transforms = _make_rotations((rotations * rotations[0].inv()).as_rotvec(), center)
    transforms[0] = np.eye(4)
    return transforms if surface.is_invariant(transforms[1::16], surface.tolerance) else None


def _find_main_axis(surface: _Surface, candidates: list[Array]) -> tuple[_Axis, int]:
    """The axis of highest order, and that order. Each `(T, 3)` set of axis-angle candidates proposes one axis."""
    from scipy.spatial.transform import Rotation

    best = _Axis(np.zeros(3), np.zeros(3)), 1
    for axis_angles in candidates:
        transforms = _make_rotations(axis_angles, np.zeros(3))
        errors = surface.compute_errors(transforms)
        if not surface.is_plausible(errors.min()):
            continue
        transform = surface.refine(transforms[errors.argmin()])
        axis_angle = Rotation.from_matrix(transform[:3, :3]).as_rotvec()
        point = np.linalg.lstsq(np.eye(3) - transform[:3, :3], transform[:3, 3], rcond=1e-6)[0]
        axis = _Axis(point, axis_angle / np.linalg.norm(axis_angle))
        order = _find_order(surface, axis, above=best[1])
        best = (axis, order) if order > best[1] else best
    return best


def _find_order(surface: _Surface, axis: _Axis, *, above: int) -> int:
    """The order of the rotations about `axis`, `CONTINUOUS_STEPS` if it is continuous, or 1 if it is not `above`."""
    radius = np.linalg.norm(np.cross(surface.points - axis.point, axis.direction), axis=1).max()
    # Multiples of the golden angle, which no finite group contains.
    arbitrary = _make_rotations(np.arange(1, 9)[:, None] * math.pi * (3 - 5**0.5) * axis.direction, axis.point)
    is_resolved = surface.spacing < 2 * _RADIAL_TOLERANCE * radius
    tolerance = min(surface.tolerance, _RADIAL_TOLERANCE * radius) if is_resolved else surface.tolerance
    if surface.is_invariant(arbitrary, tolerance):
        return CONTINUOUS_STEPS
    # The hexagonal head of a long bolt is round within the tolerance, but is 6-fold if the points resolve it.
    is_nearly_round = tolerance < surface.tolerance and surface.is_invariant(arbitrary, surface.tolerance)
    if is_nearly_round:
        above = max(above, 2)
    else:
        tolerance = surface.tolerance
    # A step that moves no point by much more than the tolerance would pass for any shape.
    max_order = min(MAX_SYMMETRIES // 2, max(8, int(2 * radius / surface.tolerance)))
    orders = np.arange(max_order, 1, -1)
    multiples = np.stack([np.ones_like(orders), (orders + 1) // 3, orders // 2, (orders + 3) // 5])
    fractions, indices = np.unique((multiples / orders).round(3), return_inverse=True)
    errors = surface.compute_errors(_make_rotations(math.tau * fractions[:, None] * axis.direction, axis.point))
    errors = errors[indices].max(0)
    for order in orders[(orders > above) & (errors < errors.min() + tolerance / 2)].tolist():
        if surface.is_invariant(axis.make_cyclic_group(order)[1 : order // 2 + 1], tolerance):
            return order
    return CONTINUOUS_STEPS if is_nearly_round else 1


def _find_cosets(surface: _Surface, half_turns: Array, direction: Array | None, max_count: int) -> Array:
    """The identity and the half turns that are symmetries, one for each image of the main axis's `direction`."""
    reference = np.eye(3) if direction is None else direction[:, None]

    def is_new(transforms: Array) -> NDArray[np.bool_]:
        differences = (transforms[:, None] - np.stack(cosets))[..., :3, :3] @ reference
        return (np.linalg.norm(differences, axis=(-1, -2)) > 0.5).all(1)

    cosets, failure_count = [np.eye(4)], 0
    half_turns = half_turns[is_new(half_turns)]
    errors = surface.compute_errors(half_turns)
    while (
        len(errors) and surface.is_plausible(errors.min()) and failure_count < _MAX_FAILURES and len(cosets) < max_count
    ):
        candidate = half_turns[errors.argmin()]
        refined, void_count = surface.refine(candidate)[None], len(surface.voids)
        if is_new(refined)[0] and surface.is_invariant(refined, surface.tolerance):
            cosets.append(refined[0])
        else:
            failure_count += 1
        remaining = is_new(half_turns) & (np.linalg.norm(half_turns - candidate, axis=(1, 2)) > 0.15)
        half_turns = half_turns[remaining]
        errors = errors[remaining] if len(surface.voids) == void_count else surface.compute_errors(half_turns)
    return np.stack(cosets)


def _sample_directions() -> Array:
    """`(D, 3)` unit vectors, evenly spread over the sphere."""
    azimuth, elevation = sample_viewpoints("sphere")[0].double().numpy().T
    return np.stack([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)], -1)


def _make_rotations(axis_angles: Array, center: Array) -> Array:
    """`(..., 4, 4)` rotations by `(..., 3)` axis-angle vectors about `center`."""
    rotations, point = axis_angle_to_matrix(torch.from_numpy(axis_angles)), torch.from_numpy(center)
    return make_poses(rotations, point - rotations @ point).numpy()


def _apply(transforms: Array, points: Array) -> Array:
    return points @ transforms[..., :3, :3].mT + transforms[..., None, :3, 3]
