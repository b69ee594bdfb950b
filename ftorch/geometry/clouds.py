"""From a point cloud to a range image and the sensor that would have measured it."""

import math
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ftorch.core.limits import check_limit
from ftorch.geometry.projections import Projection, find_view_direction, project_pinhole, project_spherical
from ftorch.geometry.rasters import subsample
from ftorch.geometry.scan_origins import compute_ring_cost, find_other_scanner_position, fit_camera_pose, sample_chords
from ftorch.geometry.sensors import Sensor, SphericalSensor

MAX_POINT_COLUMNS = 12  # x, y, z and attributes such as intensity, color and normals

_MAX_MEDIAN_RANGE = 10_000.0  # meters
_MAX_HIDDEN_FRACTION = 0.15  # a single scan hides under 0.04 of its points
_VIEWPOINT_MARGIN = 0.05  # by which another pose must fit better than the stated viewpoint
_ORIGIN_HINT = (
    "give the scanner's position as `origin`: in a sensor.json such as "
    '{{"kind": "cloud", "origin": {}}}, or to `project_cloud`'
)


def project_cloud(
    points: Tensor | ArrayLike, *, origin: ArrayLike | None = None, viewpoint: ArrayLike | None = None
) -> tuple[Tensor, Sensor, Tensor]:
    """Make a range image of a cloud, with pixels as fine as its points are spaced.

    A cloud that lies within a camera's view along +z or -z gives a pinhole image. Any other is taken as a scan with
    z up, and gives a level spherical image: of its own sector, or of a full revolution. The nearest point in a pixel
    is kept, gaps between beams are filled, and a thinned or merged cloud is resampled into its visible surfaces.
    Neither stray points nor the order of the points matter.

    Args:
        points: `(N, C)`, or `(H, W, C)` for an organized cloud. The first three columns are x, y and z in meters.
            Points that are not finite, or that lie at the origin, are no returns.
        origin: The sensor's position in the cloud's frame. By default it is `viewpoint`'s or `(0, 0, 0)`, and a cloud
            that cannot have been measured from there is refused.
        viewpoint: The sensor's `(4, 4)` pose, as PCD files state it. Files use it both for points in the sensor's
            frame and for points in the world's, so it is applied only if the points agree with it.

    Returns:
        The `(1, H, W)` float32 image on the CPU, with NaN for no return; its sensor; and the `(4, 4)` float64 pose
        from the sensor's frame to the cloud's.

    >>> angle, z = torch.meshgrid(torch.arange(1024) * math.tau / 1024, torch.arange(-8, 8) / 16, indexing="ij")
    >>> wall = torch.stack([10 * angle.cos(), 10 * angle.sin(), z], -1).reshape(-1, 3)
    >>> depth, sensor, to_cloud = project_cloud(wall)
    >>> depth.shape[-1], sensor.wraps(1024), round(depth.nanmedian().item(), 1)
    (1024, True, 10.0)
    """
    cloud = np.asarray(points.detach().cpu() if isinstance(points, Tensor) else points)
    if cloud.ndim not in (2, 3) or not 3 <= cloud.shape[-1] <= MAX_POINT_COLUMNS:
        raise ValueError(
            f"points must have shape (N, 3), (H, W, 3) or up to {MAX_POINT_COLUMNS} columns, not {cloud.shape}"
        )
    check_limit(math.prod(cloud.shape[:-1]), "points", "points")
    with np.errstate(all="ignore"):
        projection = _project_from_best_pose(cloud[..., :3], _list_poses(origin, viewpoint), verify=origin is None)
    return torch.from_numpy(projection.depth)[None], projection.sensor, torch.from_numpy(projection.to_cloud)


def _list_poses(origin: ArrayLike | None, viewpoint: ArrayLike | None) -> list[NDArray[np.float64]]:
    """The poses that the sensor may have had, in order of preference."""
    translation = np.eye(4)
    if origin is not None:
        translation[:3, 3] = origin
        return [translation]
    if viewpoint is None:
        return [translation]
    pose = np.asarray(viewpoint, np.float64)
    if pose.shape != (4, 4):
        raise ValueError(f"viewpoint must have shape (4, 4), not {pose.shape}")
    rotation, translation[:3, 3] = pose[:3, :3], np.nan_to_num(pose[:3, 3])
    is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-3) and np.linalg.det(rotation) > 0
    poses = [translation, np.eye(4)] if translation[:3, 3].any() else [translation]
    if is_rotation and not np.allclose(rotation, np.eye(3)):
        left, _, right = np.linalg.svd(rotation)  # a file's digits leave it slightly skewed
        poses.insert(0, np.block([[left @ right, translation[:3, 3:]], [translation[3:]]]))
    return poses


def _project_from_best_pose(cloud: NDArray, poses: list[NDArray], *, verify: bool) -> Projection:
    x, y, z = np.moveaxis(cloud, -1, 0)
    valid = np.isfinite(x + 0.0 + y + z) & ((x != 0) | (y != 0) | (z != 0))
    points = cloud.reshape(-1, 3) if valid.all() else cloud[valid]
    if not len(points):
        return _make_empty_projection(poses[-1])
    grid = valid if valid.ndim == 2 else None
    for pose in poses:
        is_in_view = find_view_direction(_transform_to_sensor(subsample(points), pose)) is not None
        if is_in_view and (projection := _project(points, pose, grid, exact_only=True)):
            return projection
    camera_pose = None if grid is None else fit_camera_pose(cloud, grid)
    if camera_pose is not None and (projection := _project(points, camera_pose, grid, exact_only=True)):
        return projection
    pose = poses[0] if len(poses) == 1 else _choose_pose(points, poses)
    if verify:
        _check_scanner_position(points, pose)
    projection = _project(points, pose, None) or _make_empty_projection(pose)
    if verify and isinstance(projection.sensor, SphericalSensor) and projection.hidden_fraction > _MAX_HIDDEN_FRACTION:
        raise ValueError(
            f"seen from {_format_point(pose[:3, 3])}, {projection.hidden_fraction:.0%} of the points lie behind "
            f"others, so the scanner stood elsewhere; {_ORIGIN_HINT.format('[x, y, z]')}"
        )
    return projection


def _transform_to_sensor(points: NDArray, pose: NDArray) -> NDArray[np.float32]:
    """`(3, N)` coordinates in the frame of `pose`. The subtraction is in float64, which survey coordinates need."""
    if not np.array_equal(pose, np.eye(4)):
        points = (points - pose[:3, 3]) @ pose[:3, :3]
    return points.T.astype(np.float32, order="C")


def _project(points: NDArray, pose: NDArray, grid: NDArray | None, *, exact_only: bool = False) -> Projection | None:
    """Project from `pose`. With `exact_only`, only recover the pixels of a pinhole image that the points came from."""
    xyz = _transform_to_sensor(points, pose)
    projection = project_pinhole(xyz, grid, exact_only=exact_only)
    if projection is None and not exact_only:
        projection = project_spherical(xyz)
    return projection and projection._replace(to_cloud=pose @ projection.to_cloud)


def _make_empty_projection(pose: NDArray) -> Projection:
    return Projection(np.full((1, 1), np.nan, np.float32), SphericalSensor(0.01, 0.01, 0, 0), pose)


def _choose_pose(points: NDArray, poses: list[NDArray]) -> NDArray:
    """The first pose from which the points look about as much like a single scan as from any of the others."""
    costs = np.full(len(poses), np.inf)
    for index, pose in enumerate(poses):
        with suppress(ValueError):  # from a wrong pose, the image may be past the limit
            chords, projection = sample_chords(_transform_to_sensor(points, pose).T), _project(points, pose, None)
            ring_cost = compute_ring_cost(chords, np.zeros((1, 3)))[0] if chords else 0
            costs[index] = ring_cost + 2 * projection.hidden_fraction if projection else np.inf
    return poses[int((costs <= costs.min() + _VIEWPOINT_MARGIN).argmax())]


def _check_scanner_position(points: NDArray, pose: NDArray) -> None:
    local_points = points if np.array_equal(pose, np.eye(4)) else (points - pose[:3, 3]) @ pose[:3, :3]
    chords = sample_chords(local_points)
    if chords and (position := find_other_scanner_position(chords)) is not None:
        raise ValueError(
            f"its beams do not meet at its viewpoint, {_format_point(pose[:3, 3])}, as happens in a vehicle's, a world "
            f"or a survey frame; {_ORIGIN_HINT.format(_format_point(pose[:3, :3] @ position + pose[:3, 3]))}"
        )
    median_range = np.median(np.linalg.norm(subsample(local_points).astype(np.float64), axis=1))
    if median_range > _MAX_MEDIAN_RANGE:
        raise ValueError(
            f"its median range is {median_range:,.0f}; if that may not be meters, give --depth-units; for survey "
            f"coordinates, {_ORIGIN_HINT.format('[x, y, z]')}"
        )


def _format_point(point: NDArray) -> str:
    return str((point.round(2) + 0.0).tolist())
