"""Dense range images of scattered samples, such as a voxel-thinned cloud or one merged from several views."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftorch.geometry.neighbors import sample_neighborhoods
from ftorch.geometry.rasters import compute_min_pixel_angle

_NEIGHBOR_COUNT, _DEPTH_BIN_COUNT = 12, 6
_MAX_UPSAMPLED_PIXELS = 500_000
_MIN_OCCLUDED_FRACTION = 0.02  # a single view stays below it: its few such samples are seen through real holes
# In sample spacings:
_MAX_HOLE_RADIUS = 1.3  # a larger hole is real; a random cloud leaves 0.5% of a surface farther from any sample
_OCCLUDER_RADIUS = 1.0
_MIN_OCCLUSION_DEPTH = 3.0
_SMOOTHING_RADIUS, _SMOOTHING_DEPTH = 0.5, 1.2


class SpacingProfile(NamedTuple):
    """The angle between neighboring samples as a function of depth: constant for a sensor, falling for voxels."""

    depths: NDArray[np.float64]
    angles: NDArray[np.float64]

    def get_angles(self, depths: NDArray) -> NDArray[np.float64]:
        return np.interp(depths, self.depths, self.angles)


def estimate_spacing_profile(points: NDArray, *, is_spherical: bool) -> SpacingProfile:
    """Measure the density of `(N, 3)` points on their own surfaces, so that hidden layers do not count."""
    neighborhoods = sample_neighborhoods(points, _NEIGHBOR_COUNT, tree_size=50_000)
    probes = neighborhoods[:, 0]
    depths = np.linalg.norm(probes, axis=1) if is_spherical else probes[:, 2]
    spacings = np.linalg.norm(neighborhoods[:, -1] - probes, axis=1) * math.sqrt(math.pi / (_NEIGHBOR_COUNT + 1))
    order = depths.argsort()
    bins = [order[:16], *np.array_split(order[16:], _DEPTH_BIN_COUNT)]  # the nearest surface may have few samples
    bin_depths = np.array([np.median(depths[rows]) for rows in bins])
    angles = np.array([np.median(spacings[rows] / depths[rows]) for rows in bins]).clip(min=1e-6)
    angles[0] = angles[0].clip(angles[1], angles[1] * bin_depths[1] / bin_depths[0])
    return SpacingProfile(bin_depths, angles)


def choose_pixel_angle(profile: SpacingProfile, solid_angle: float, point_count: int) -> float:
    """Half the sample spacing, so that outlines keep their position, unless that makes the image large."""
    spacing = float(np.median(profile.angles))
    fine_angle = min(spacing / 2, float(profile.angles.min()))
    angle = min(max(fine_angle, math.sqrt(solid_angle / _MAX_UPSAMPLED_PIXELS)), spacing)
    return max(angle, compute_min_pixel_angle(solid_angle, point_count))


def densify_depth(depth: NDArray[np.float32], profile: SpacingProfile, pixel_angle: float) -> NDArray[np.float32]:
    """Turn a z-buffer of scattered samples into the image of their visible surfaces.

    Samples that show through the gaps of a nearer surface are removed. Each pixel then takes its nearest sample, which
    puts a depth edge midway between two surfaces, and a bilateral filter smooths the steps within each surface.

    Args:
        depth: `(H, W)`, with NaN where no sample fell.
        profile: The spacing of the samples.
        pixel_angle: The width and height of a pixel, in radians.
    """
    import cv2
    from scipy.ndimage import distance_transform_edt

    is_empty, is_occluded = np.isnan(depth), _mask_occluded(depth, profile, pixel_angle)
    if np.count_nonzero(is_occluded) > _MIN_OCCLUDED_FRACTION * np.count_nonzero(~is_empty):
        is_empty |= is_occluded
    distances, (rows, columns) = distance_transform_edt(is_empty, return_indices=True)
    nearest = depth[rows, columns]
    spacings = profile.get_angles(nearest) / pixel_angle
    # A morphological closing: small holes are filled, but an outline grows only by half a spacing.
    is_covered = distances <= _MAX_HOLE_RADIUS * spacings
    if not is_covered.all():
        margins = cv2.distanceTransform(is_covered.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        is_covered = (margins > (_MAX_HOLE_RADIUS - 0.5) * spacings) | ~is_empty
    angle = float(profile.angles.min())
    sigma = _SMOOTHING_RADIUS * angle / pixel_angle
    log_depth = cv2.bilateralFilter(np.log(nearest), 2 * math.ceil(2 * sigma) + 1, _SMOOTHING_DEPTH * angle, sigma)
    return np.where(is_covered, np.exp(log_depth), np.float32("nan"))


def _mask_occluded(depth: NDArray[np.float32], profile: SpacingProfile, pixel_angle: float) -> NDArray[np.bool_]:
    """Mask the samples that lie behind the closing of nearer ones, at each scale of the nearer ones' spacing."""
    import cv2

    far = np.where(np.isnan(depth), np.float32("inf"), depth)
    angles = profile.get_angles(far)
    scales = np.rint(2 * np.log2((_OCCLUDER_RADIUS * angles / pixel_angle).clip(1, 32)))
    front = far
    for scale in np.unique(scales[np.isfinite(far)]):
        kernel = cv2.getStructuringElement(cv2.MORPH_RECT, (2 * round(2 ** (scale / 2)) + 1,) * 2)
        front = np.minimum(front, cv2.morphologyEx(np.where(scales >= scale, far, np.inf), cv2.MORPH_OPEN, kernel))
    return depth > front * (1 + _MIN_OCCLUSION_DEPTH * angles)
