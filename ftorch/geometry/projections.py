"""The two projections of points in a sensor's frame: onto a pinhole image, and onto a spherical one."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftorch.geometry.neighbors import MIN_POINT_COUNT
from ftorch.geometry.rasters import estimate_spacing, fill_holes, rasterize_min, subsample
from ftorch.geometry.resampling import choose_pixel_angle, densify_depth, estimate_spacing_profile
from ftorch.geometry.sensors import PinholeSensor, Sensor, SphericalSensor

_MAX_CAMERA_SLOPE = 3.0  # 71 degrees off the axis
_MAX_STRAY_FRACTION = 0.02
_MAX_SCATTER_ASPECT = 3.0  # samples that are spaced more unevenly along the two axes lie on beams
_MAX_GAP_FRACTION = 0.25  # of samples before an empty pixel: a scan has 0.05 to 0.12, and voxels leave over 0.4
_MAX_PARALLAX_FRACTION = 0.06  # of points that a single scan hides, by the offsets of its lasers and by motion
_MAX_BEAM_GAP = math.radians(10)
_MAX_PIXEL_ASPECT = 2  # sparse beams get extra rows, so that each lands near its true elevation
_SECTOR_COUNT = 72  # the image's borders lie on these divisions of a revolution, so that similar scans can batch
_SECTOR_ANGLE = math.tau / _SECTOR_COUNT
_HIDDEN_DEPTH, _HIDDEN_PIXELS = 0.03, 10  # a hidden point is behind by this fraction, and by this many pixel widths


class Projection(NamedTuple):
    """A range image of a cloud.

    Attributes:
        depth: `(H, W)`, with NaN for no return.
        sensor: Its sensor.
        to_cloud: `(4, 4)`, from the sensor's frame to that of the points.
        hidden_fraction: The fraction of the points that lie well behind the value of their pixel.
    """

    depth: NDArray[np.float32]
    sensor: Sensor
    to_cloud: NDArray[np.float64]
    hidden_fraction: float = 0.0


class _AxisFit(NamedTuple):
    """`pixel = focal_length * slope + center`, along one axis of an image."""

    focal_length: float
    center: float


def find_view_direction(xyz: NDArray) -> int | None:
    """1 or -1 if all but stray ones of `(3, N)` points lie in the view of a camera along +z or -z; otherwise None."""
    probes = subsample(xyz.T).T
    directions = (sign for sign in (1, -1) if _mask_in_view(probes, sign).mean() >= 1 - _MAX_STRAY_FRACTION)
    return next(directions, None)


def project_pinhole(xyz: NDArray[np.float32], grid: NDArray | None, *, exact_only: bool = False) -> Projection | None:
    """Project points for a camera that looks along +z or -z, or return None if they do not lie in its view.

    Args:
        xyz: `(3, N)` coordinates.
        grid: For an organized cloud, the `(H, W)` mask of the pixels that the points belong to.
        exact_only: Return None unless the points still lie on the pixels of a pinhole image.
    """
    direction = find_view_direction(xyz)
    if direction is None:
        return None
    in_view = _mask_in_view(xyz, direction)
    to_cloud = np.diag([1.0, direction, direction, 1.0])
    x, y, z = xyz * to_cloud.diagonal()[:3, None]
    u, v = x / z, y / z
    in_view[in_view] = _mask_inliers(u[in_view]) & _mask_inliers(v[in_view])
    if not in_view.any():
        return None
    u, v, z = u[in_view], v[in_view], z[in_view]
    if grid is not None:
        rows, columns = (indices[in_view] for indices in grid.nonzero())
        if (x_fit := _fit_axis(u, columns)) and (y_fit := _fit_axis(v, rows)):
            depth = np.full(grid.shape, np.nan, np.float32)
            depth[rows, columns] = z
            return Projection(depth, _make_pinhole_sensor(x_fit, y_fit), to_cloud)
    x_step, y_step = estimate_spacing(u, v)
    if (x_fit := _fit_lattice(u, x_step)) and (y_fit := _fit_lattice(v, y_step)):
        projection = _rasterize_pinhole(u, v, z, x_fit, y_fit)
        if len(z) < MIN_POINT_COUNT or not _is_thinned(projection.depth):
            return projection._replace(to_cloud=to_cloud)
    if exact_only:
        return None
    profile = None
    if _can_densify(len(z), (x_step, y_step)):
        profile = estimate_spacing_profile(np.stack([u * z, v * z, z], 1), is_spherical=False)
        x_step = y_step = choose_pixel_angle(profile, float(np.ptp(u)) * float(np.ptp(v)), len(z))
    x_fit, y_fit = _AxisFit(1 / x_step, -u.min() / x_step), _AxisFit(1 / y_step, -v.min() / y_step)
    projection = _rasterize_pinhole(u, v, z, x_fit, y_fit)
    depth = densify_depth(projection.depth, profile, x_step) if profile else fill_holes(projection.depth, max_gap=4)
    return projection._replace(depth=depth, to_cloud=to_cloud)


def project_spherical(xyz: NDArray[np.float32]) -> Projection | None:
    """Project `(3, N)` points with z up for a level scanner, or return None if none has a direction."""
    ranges = np.sqrt(np.einsum("ij,ij->j", xyz, xyz))
    x, y, z = xyz
    azimuth, elevation = np.arctan2(-y, x), np.arctan2(-z, np.sqrt(x * x + y * y))
    valid = np.isfinite(ranges) & (ranges > 0) & _mask_inliers(elevation, min_margin=_MAX_BEAM_GAP)
    if not valid.any():
        return None
    if not valid.all():
        azimuth, elevation, ranges = azimuth[valid], elevation[valid], ranges[valid]
    center, sector = _find_sector(azimuth)
    azimuth -= center
    azimuth -= math.tau * np.rint(azimuth / math.tau)
    spacing = estimate_spacing(azimuth, elevation)
    projection = _rasterize_spherical(azimuth, elevation, ranges, sector=sector, spacing=spacing)
    is_merged = projection.hidden_fraction > _MAX_PARALLAX_FRACTION
    is_scattered = is_merged or _is_thinned(projection.depth) or not _has_beams(elevation, spacing)
    if is_scattered and _can_densify(len(ranges), spacing):
        profile = estimate_spacing_profile(xyz.T[valid], is_spherical=True)
        step = min(choose_pixel_angle(profile, sector * float(np.ptp(elevation)), len(ranges)), *spacing)
        dense = _rasterize_spherical(azimuth, elevation, ranges, sector=sector, spacing=(step, step))
        depth, sensor = densify_depth(dense.depth, profile, dense.sensor.pixel_angles[0]), dense.sensor
    else:
        sensor, (height, _) = projection.sensor, projection.depth.shape
        row_sines = sensor.ray_grid((height, 1))[:, 0, 1].double().numpy()
        max_gap = math.ceil(_MAX_BEAM_GAP / sensor.pixel_angles[1])
        depth = fill_holes(projection.depth, max_gap=max_gap, row_sines=row_sines)
    return Projection(depth, sensor, _make_level_pose(center), projection.hidden_fraction)


def _rasterize_spherical(
    azimuth: NDArray, elevation: NDArray, ranges: NDArray, *, sector: float, spacing: tuple[float, float]
) -> Projection:
    x_step, y_step = _round_steps(*spacing)
    width = round(math.tau / x_step) if sector == math.tau else 2 * math.ceil(sector / 2 / x_step) + 1
    top = math.floor(math.floor(elevation.min() / _SECTOR_ANGLE) * _SECTOR_ANGLE / y_step)
    bottom = math.ceil(math.ceil(elevation.max() / _SECTOR_ANGLE) * _SECTOR_ANGLE / y_step)
    x, y = azimuth / x_step + width // 2, elevation / y_step - top
    depth = rasterize_min(x, y, ranges, (bottom - top + 1, width))
    rows_per_beam = max(1, math.floor(spacing[1] / y_step + 0.25))
    sensor = SphericalSensor(x_step, y_step, cx=width // 2, cy=-top, rows_per_beam=rows_per_beam)
    return Projection(depth, sensor, np.eye(4), _compute_hidden_fraction(depth, x, y, ranges, x_step))


def _has_beams(elevation: NDArray, spacing: tuple[float, float]) -> bool:
    """Whether the rows are sparser than the columns or, with square pixels, each has one elevation."""
    if spacing[1] > 1.5 * spacing[0]:
        return True
    _, counts = np.unique(np.floor(subsample(elevation) * (8 / spacing[1])), return_counts=True)
    beam_count = math.ceil(np.ptp(elevation) / spacing[1]) + 1
    return bool(np.sort(counts)[-2 * beam_count :].sum() > 0.8 * counts.sum())


def _can_densify(point_count: int, spacing: tuple[float, float]) -> bool:
    return point_count >= MIN_POINT_COUNT and max(spacing) < _MAX_SCATTER_ASPECT * min(spacing)


def _mask_in_view(xyz: NDArray, direction: int) -> NDArray[np.bool_]:
    return xyz[2] * (direction * _MAX_CAMERA_SLOPE) > np.sqrt(np.square(xyz[0]) + np.square(xyz[1]))


def _mask_inliers(values: NDArray, *, min_margin: float = 0.0) -> NDArray[np.bool_]:
    """Mask the values that lie within a quarter of the extent of all but the most extreme ones."""
    sample = np.sort(subsample(values))
    if len(sample) < 200:
        return np.ones(len(values), bool)
    lower, upper = sample[len(sample) // 200], sample[-1 - len(sample) // 200]
    margin = max((upper - lower) / 4, min_margin)
    return (values >= lower - margin) & (values <= upper + margin)


def _rasterize_pinhole(u: NDArray, v: NDArray, z: NDArray, x_fit: _AxisFit, y_fit: _AxisFit) -> Projection:
    x, y = u * x_fit.focal_length + x_fit.center, v * y_fit.focal_length + y_fit.center
    depth = rasterize_min(x, y, z, (round(y.max()) + 1, round(x.max()) + 1))
    hidden_fraction = _compute_hidden_fraction(depth, x, y, z, 1 / x_fit.focal_length)
    return Projection(depth, _make_pinhole_sensor(x_fit, y_fit), np.eye(4), hidden_fraction)


def _is_thinned(depth: NDArray) -> bool:
    """Whether the holes of an image are isolated pixels, as after thinning, and not a sensor's patches."""
    valid = ~np.isnan(depth)
    return bool(np.count_nonzero(valid[:, :-1] & ~valid[:, 1:]) > _MAX_GAP_FRACTION * np.count_nonzero(valid))


def _make_pinhole_sensor(x_fit: _AxisFit, y_fit: _AxisFit) -> PinholeSensor:
    return PinholeSensor(fx=x_fit.focal_length, fy=y_fit.focal_length, cx=x_fit.center, cy=y_fit.center)


def _fit_axis(slopes: NDArray, pixels: NDArray) -> _AxisFit | None:
    """The line that takes slopes to their pixels, but for stray ones; rounded so that one camera's frames agree."""
    for _ in range(2):
        deviations = slopes - slopes.mean()
        focal_length = (deviations * pixels).sum() / (deviations * deviations).sum()
        center = pixels.mean() - focal_length * slopes.mean()
        inliers = np.abs(focal_length * slopes + center - pixels) < 0.5
        if not focal_length > 0.01 or inliers.mean() < 1 - _MAX_STRAY_FRACTION / 4:
            return None
        if inliers.all():
            return _AxisFit(round(focal_length, 2), round(center, 2))
        slopes, pixels = slopes[inliers], pixels[inliers]
    return None


def _fit_lattice(slopes: NDArray, step: float) -> _AxisFit | None:
    """The columns or rows that a depth image's points still lie on, if they do. The first one is pixel 0."""
    slopes = np.sort(slopes)
    is_clustered = slopes[2:] - slopes[:-2] < 0.1 * step  # a stray point between two columns would merge them
    clustered = slopes[1:-1][is_clustered] if is_clustered.mean() > 0.5 else slopes
    fit = _fit_axis(clustered, np.rint(np.diff(clustered, prepend=clustered[0]) / step).cumsum())
    return fit and fit._replace(center=round(fit.center - round(fit.focal_length * slopes[0] + fit.center), 2))


def _compute_hidden_fraction(depth: NDArray, x: NDArray, y: NDArray, values: NDArray, pixel_angle: float) -> float:
    """A second echo, which lies on exactly the ray of a visible point, does not count."""
    min_ratio = 1 + max(_HIDDEN_DEPTH, _HIDDEN_PIXELS * pixel_angle)

    def mask_hidden(x: NDArray, y: NDArray, values: NDArray) -> NDArray[np.bool_]:
        rows, columns = np.rint(y).astype(np.intp), np.rint(x).astype(np.intp)
        return values > depth[rows.clip(0, len(depth) - 1), columns % depth.shape[1]] * min_ratio

    if (estimate := mask_hidden(subsample(x), subsample(y), subsample(values)).mean()) < 0.1:
        return float(estimate)
    is_hidden = mask_hidden(x, y, values)
    directions = np.rint(y * 32).astype(np.int64) << 32 | np.rint((x + 1) * 32).astype(np.int64)
    return np.count_nonzero(~np.isin(directions[is_hidden], directions[~is_hidden])) / len(values)


def _find_sector(azimuth: NDArray) -> tuple[float, float]:
    """The center and the width of the sector that holds every point: the complement of the widest empty one."""
    # Bins are centered on round angles, at which scans are often cropped.
    counts = np.bincount((azimuth / _SECTOR_ANGLE + (_SECTOR_COUNT + 0.5)).astype(np.int16))
    occupied = np.unique(counts.nonzero()[0] % _SECTOR_COUNT)
    gaps = np.diff(occupied, append=occupied[0] + _SECTOR_COUNT)
    widest = gaps.argmax()
    if gaps[widest] <= _SECTOR_COUNT // 8:
        return 0.0, math.tau
    center = (occupied[widest] + (gaps[widest] + _SECTOR_COUNT) / 2) % _SECTOR_COUNT
    return float(center * _SECTOR_ANGLE), float((_SECTOR_COUNT - gaps[widest] + 1) * _SECTOR_ANGLE)


def _round_steps(x_step: float, y_step: float) -> tuple[float, float]:
    """Quantize the angular steps, so that one sensor's scans share them.

    A revolution has 4, 5, 6 or 7 times a power of two columns. The spacing of beams is less certain, so a pixel's
    height is its width times a power of two, more often the finer one.
    """
    column_count = max(math.tau / x_step, 64)
    unit = 2 ** (math.floor(math.log2(column_count)) - 2)
    x_step = math.tau / (round(column_count / unit) * unit)
    return x_step, x_step * min(2.0 ** math.floor(math.log2(y_step / x_step) + 0.4), _MAX_PIXEL_ASPECT)


def _make_level_pose(azimuth: float) -> NDArray[np.float64]:
    """The pose whose axes are right, down and forward in a z-up frame, at `azimuth` to the right of +x."""
    cos, sin = math.cos(azimuth), math.sin(azimuth)
    return np.array([[-sin, 0, cos, 0], [-cos, 0, -sin, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
