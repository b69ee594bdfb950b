"""Scattered samples on a grid: their spacing, their z-buffer, and the filling of holes."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ftorch.core.limits import LIMITS, check_limit

_STRIP_COUNT, _STRIP_SIZE, _PROBE_COUNT = 4, 4096, 64
_MIN_ANGLE = 2e-5  # radians: nearer than this are two echoes of one pulse
_DEFAULT_SPACING = 0.01
_MAX_PIXELS_PER_SAMPLE = 200
_SURFACE_MARGIN, _EDGE_MARGIN = 4, 1  # rows by which a gap may exceed the typical one, and still be filled
_MAX_LOG_RATIO, _MAX_GROUND_LOG_RATIO = 0.1, 0.6  # of log range over a gap in one surface
_MAX_ROW_SLOPE = 0.2  # the median slope to the next sample: near 0 along rows, and 0.4 among random samples


def subsample(values: NDArray) -> NDArray:
    """A few thousand rows, from which to estimate a statistic. The stride is odd; beam counts are even."""
    return values[:: len(values) // 4096 | 1]


def estimate_spacing(x: NDArray, y: NDArray) -> tuple[float, float]:
    """The typical distance from a sample to the next along x, and to the next along y where rows lie closest.

    >>> x, y = np.mgrid[:50, :20].reshape(2, -1)
    >>> np.round(estimate_spacing(x * 0.003, y * 0.02), 4).tolist()
    [0.003, 0.02]
    """
    area, sample_count = float(np.ptp(x)) * float(np.ptp(y)), len(x)
    x_offsets, y_offsets = _find_neighbor_offsets(*_sample_strips(x, y))
    x_step, y_step = _compute_quantile(x_offsets[0], 0.5), _compute_quantile(y_offsets[0], 0.3)
    if (
        _compute_quantile(x_offsets[1], 0.5) > _MAX_ROW_SLOPE * x_step
    ):  # scattered samples are spaced about twice their nearest gap
        x_step = y_step = 2 * math.sqrt(x_step * (y_step or x_step))
    x_step, y_step = x_step or y_step or _DEFAULT_SPACING, y_step or x_step or _DEFAULT_SPACING
    scale = max(1.0, compute_min_pixel_angle(area, sample_count) / math.sqrt(x_step * y_step))
    return x_step * scale, y_step * scale


def compute_min_pixel_angle(solid_angle: float, sample_count: int) -> float:
    """A bound that keeps an image within the limit, with room for rounding, and in proportion to its cloud."""
    return math.sqrt(solid_angle / min(_MAX_PIXELS_PER_SAMPLE * sample_count, LIMITS["pixels"] / 3))


def rasterize_min(x: NDArray, y: NDArray, values: NDArray, size: tuple[int, int]) -> NDArray[np.float32]:
    """An image of the minimum value that falls in each pixel, and NaN where none does. Columns wrap around."""
    height, width = size
    check_limit(height * width, "pixels", "the cloud's range image")
    columns, rows = np.rint(x).astype(np.int32), np.rint(y).astype(np.int32).clip(0, height - 1)
    columns[columns >= width] = 0
    image = np.full(height * width, np.inf, np.float32)
    np.minimum.at(image, rows * width + columns, values.astype(np.float32, copy=False))
    image[image == np.inf] = np.nan
    return image.reshape(size)


def fill_holes(image: NDArray[np.float32], *, max_gap: int, row_sines: NDArray | None = None) -> NDArray[np.float32]:
    """Fill the holes that resampling makes: single columns, and up to about `max_gap` rows between two beams.

    On a surface the fill is linear in inverse range, which suits a plane. At a depth edge it copies the nearer pixel.
    `row_sines`, the sine of each row's elevation, lets level ground count as a surface however oblique it is.
    """
    image = _fill_columns(image)
    above, below = _find_valid_rows(~np.isnan(image))
    typical_spans = _estimate_beam_spans(above, below).clip(max=max_gap).astype(above.dtype)
    bounded = (above >= 0) & (below < len(image)) & (above != below)
    is_narrow = below - above <= typical_spans[:, None] + _SURFACE_MARGIN
    holes = np.flatnonzero(bounded & is_narrow)
    rows, columns = np.divmod(holes, image.shape[1])
    top, bottom = above.take(holes), below.take(holes)
    first, second, fraction = image[top, columns], image[bottom, columns], (rows - top) / (bottom - top)
    is_surface = _is_same_surface(first / second, None if row_sines is None else row_sines[bottom] / row_sines[top])
    nearest, is_midway = np.where(fraction < 0.5, first, second), fraction == 0.5
    np.minimum(first, second, out=nearest, where=is_midway)
    nearest[bottom - top > typical_spans[rows] + _EDGE_MARGIN] = np.nan
    inverse_ranges = (1 - fraction) / first + fraction / second
    image[rows, columns] = np.where(is_surface, 1 / inverse_ranges, nearest)
    return image


def _sample_strips(x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
    """Every sample in a few vertical strips, in an order that does not depend on the given one."""
    if len(x) > _STRIP_SIZE and np.ptp(x):
        position = (x - x.min()) * (_STRIP_COUNT / np.ptp(x))
        distances: NDArray = abs(position % 1 - 0.5)
        inside = np.flatnonzero(distances < max(_STRIP_SIZE / len(x), 0.02) / 2)
        x, y = (x[inside], y[inside]) if len(inside) > _PROBE_COUNT else (x, y)
    order = np.lexsort((x, y))
    start = max(0, len(order) // 2 - 8 * _STRIP_SIZE)
    order = order[start : start + 16 * _STRIP_SIZE]
    return x[order], y[order]


def _find_neighbor_offsets(x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
    """For some of the samples, the offsets to the nearest one beside, and to the nearest one above or below."""
    x_offsets, y_offsets = [], []
    probes = np.linspace(0, len(x) - 1, min(_PROBE_COUNT, len(x))).astype(np.intp)
    for chunk in np.array_split(probes, math.ceil(len(probes) / 8)):  # few enough to stay in the cache
        dx, dy = np.abs(x[chunk, None] - x), np.abs(y[chunk, None] - y)
        x_offsets.append(_find_nearest_along_axis(dx, dy))
        y_offsets.append(_find_nearest_along_axis(dy, dx))
    return np.hstack(x_offsets), np.hstack(y_offsets)


def _find_nearest_along_axis(axial: NDArray, lateral: NDArray) -> NDArray:
    """The `(2, N)` offsets, axial and lateral, to each probe's nearest sample within 45 degrees of that axis."""
    distance = np.where(axial > lateral + _MIN_ANGLE, axial + lateral, np.inf)
    nearest = np.arange(len(axial)), distance.argmin(1)
    return np.stack([axial[nearest], lateral[nearest]])[:, np.isfinite(distance[nearest])]


def _compute_quantile(gaps: NDArray, fraction: float) -> float:
    return float(np.sort(gaps)[int(fraction * len(gaps))]) if len(gaps) else 0.0


def _fill_columns(image: NDArray[np.float32]) -> NDArray[np.float32]:
    wrapped = np.pad(image, [(0, 0), (1, 1)], mode="wrap")
    filled = np.minimum(wrapped[:, :-2], wrapped[:, 2:])
    np.copyto(filled, image, where=~np.isnan(image))
    return filled


def _find_valid_rows(valid: NDArray[np.bool_]) -> tuple[NDArray, NDArray]:
    """For each pixel, the nearest valid row at or above it (or -1), and at or below it (or the height)."""
    height = len(valid)
    rows = np.arange(height, dtype=np.int16 if height < 2**14 else np.int32)[:, None]
    above, below = valid * (rows + 1) - 1, height - valid * (height - rows)
    for row in range(1, height):  # several times faster than `accumulate`, which iterates over each column
        np.maximum(above[row], above[row - 1], out=above[row])
        np.minimum(below[-row - 1], below[-row], out=below[-row - 1])
    return above, below


def _estimate_beam_spans(above: NDArray, below: NDArray) -> NDArray:
    """For each row, how many rows apart the beams around it lie: the lower quartile over its columns."""
    height, stride = len(above), max(1, above.shape[1] // 128)
    above, below = above[:, ::stride], below[:, ::stride]
    bounded = (above >= 0) & (below < height)
    spans = np.sort(np.where(bounded, below - above, height), axis=1)
    typical_spans = spans[np.arange(height), bounded.sum(1) // 4].clip(min=1)
    # A beam that straddles two rows leaves holes in both, which span the gap on one side of it.
    padded = np.pad(np.where(bounded.any(1), typical_spans, 1), 1, mode="edge")
    return sliding_window_view(padded, 3).max(1)


def _is_same_surface(ratio: NDArray, ground_ratio: NDArray | None) -> NDArray[np.bool_]:
    """Whether two ranges are nearly equal, or differ about as they would on level ground."""
    log_ratio = np.log(ratio)
    ground_log_ratio = np.nan if ground_ratio is None else np.log(ground_ratio)
    is_like_ground = abs(log_ratio / ground_log_ratio - 1) < 0.35
    is_like_ground &= abs(ground_log_ratio) < _MAX_GROUND_LOG_RATIO
    return is_like_ground | (abs(log_ratio) < _MAX_LOG_RATIO)
