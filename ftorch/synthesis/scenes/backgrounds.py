"""Real frames as backgrounds: selecting them, and fitting their support plane."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ftorch.geometry.sensors import Sensor, mark_missing
from ftorch.io.samples import RangeSample
from ftorch.synthesis.rendering.random_fields import Image
from ftorch.synthesis.rendering.viewport import Matrices

MAX_FRAMES = 64
PLANE_TOLERANCE = 2.5  # pixel footprints

_SAMPLE_COUNT, _HYPOTHESIS_COUNT = 1500, 400
_MIN_INLIER_FRACTION, _MIN_INLIER_COUNT = 0.05, 50
_MAX_PLANE_COUNT = 4
_MAX_DOWNWARD_NORMAL = 0.35  # a normal that points farther down the image is a wall's or a ceiling's


class Background(NamedTuple):
    """A real frame with its support plane.

    Attributes:
        depth: `(H, W)` in meters, with NaN for no return.
        to_sensor: `(4, 4)` to the sensor frame from a world frame whose plane z = 0 is the support plane.
        on_plane: `(H, W)` the pixels within `PLANE_TOLERANCE` of that plane.
    """

    depth: Image
    to_sensor: Matrices
    on_plane: NDArray[np.bool_]


def load_backgrounds(samples: Sequence[RangeSample]) -> tuple[Sensor, list[Background]]:
    """The most common sensor of up to `MAX_FRAMES` evenly spaced samples, and its frames that show a support plane."""
    if not len(samples):
        raise ValueError("samples must contain at least one range image")
    indices = np.linspace(0, len(samples) - 1, min(len(samples), MAX_FRAMES)).round().astype(int)
    selected = [samples[index] for index in indices.tolist()]
    layout = Counter((sample.sensor, sample.depth.shape) for sample in selected).most_common(1)[0][0]
    fitted = [_fit_support_plane(sample) for sample in selected if (sample.sensor, sample.depth.shape) == layout]
    backgrounds = [background for background in fitted if background]
    if not backgrounds:
        raise ValueError(
            f"{selected[0].path}: no frame shows a table or ground plane that covers {_MIN_INLIER_FRACTION:.0%} of "
            "its returns; use a scene preset instead"
        )
    return layout[0], backgrounds


def _fit_support_plane(sample: RangeSample) -> Background | None:
    """The largest plane that is not a wall. Central pixels weigh more, so that a table beats the floor around it."""
    depth = mark_missing(sample.depth[0].detach().cpu().float())
    image, cloud = depth.numpy(), sample.sensor.unproject(depth).numpy()
    valid, rng = np.flatnonzero(image > 0), np.random.default_rng(0)
    tolerances = PLANE_TOLERANCE * sample.sensor.pixel_angles[0] * image
    pixels = rng.choice(valid, min(_SAMPLE_COUNT, len(valid)), replace=False)
    min_inlier_count = max(_MIN_INLIER_FRACTION * len(pixels), _MIN_INLIER_COUNT)
    for _ in range(_MAX_PLANE_COUNT):
        if len(pixels) < min_inlier_count:
            break
        points, limits = cloud.reshape(-1, 3)[pixels].astype(np.float64), tolerances.flat[pixels]
        offsets_from_center = np.transpose(np.unravel_index(pixels, image.shape)) / image.shape - 0.5
        inliers = _find_plane_inliers(points, limits, np.exp(-8 * np.square(offsets_from_center).sum(1)), rng)
        if inliers.sum() < min_inlier_count:
            break
        to_sensor = _fit_plane(points[inliers])
        if to_sensor[1, 2] < _MAX_DOWNWARD_NORMAL:
            return Background(image, to_sensor, np.abs(_compute_heights(to_sensor, cloud)) < tolerances)
        pixels = pixels[~inliers]
    return None


def _find_plane_inliers(points: Matrices, tolerances: NDArray, weights: NDArray, rng: Generator) -> NDArray[np.bool_]:
    """RANSAC (Fischler and Bolles, 1981) on `(N, 3)` weighted points, followed by least-squares refits."""
    first, second, third = points[rng.choice(len(points), (3, _HYPOTHESIS_COUNT), p=weights / weights.sum())]
    normals = np.cross(second - first, third - first)
    residuals = np.abs(normals @ points.T - (normals * first).sum(1, keepdims=True))
    inlier_sets = residuals < np.linalg.norm(normals, axis=1, keepdims=True) * tolerances
    inliers = inlier_sets[(inlier_sets @ weights).argmax()]
    for _ in range(2):
        if inliers.sum() >= 3:
            inliers = np.abs(_compute_heights(_fit_plane(points[inliers]), points)) < tolerances
    return inliers


def _fit_plane(points: Matrices) -> Matrices:
    """The `(4, 4)` pose of the least-squares plane, whose z axis points toward the sensor."""
    origin, (normal, _, tangent) = points.mean(0), np.linalg.eigh(np.cov(points.T))[1].T
    normal = normal if normal @ origin < 0 else -normal
    return np.vstack([np.column_stack([tangent, np.cross(normal, tangent), normal, origin]), [0, 0, 0, 1]])


def _compute_heights(plane: Matrices, points: NDArray) -> NDArray:
    return points @ plane[:3, 2] - plane[:3, 3] @ plane[:3, 2]
