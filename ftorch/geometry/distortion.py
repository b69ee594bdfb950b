"""OpenCV's lens distortion model, on normalized image coordinates `(x / z, y / z)`.

Brown, "Decentering distortion of lenses", 1966, with OpenCV's rational and thin-prism terms. The polynomial is valid
only out to the radius at which it stops increasing: beyond that it would fold points from outside the field of view
into the image. There it is continued linearly, so that the mapping is invertible everywhere.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

COEFFICIENT_NAMES = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4")

_MAX_RADIUS = 6.0  # 80 degrees off the axis
_MIN_SLOPE = 0.05  # of the distorted radius, below which the inverse is ill-conditioned
_TABLE_SIZE = 1024


def normalize_coefficients(coefficients: ArrayLike | None) -> tuple[float, ...]:
    """Validate OpenCV's distortion vector, and return it with 0, 5, 8 or 12 values, whichever is the shortest.

    >>> normalize_coefficients([-0.3, 0.1, 0, 0]), normalize_coefficients([0, 0, 0, 0, 0])
    ((-0.3, 0.1, 0.0, 0.0, 0.0), ())
    """
    values = np.ravel(np.asarray(() if coefficients is None else coefficients, np.float64)).tolist()
    if len(values) not in (0, 4, 5, 8, 12, 14) or not all(map(math.isfinite, values)):
        raise ValueError(f"distortion must be (k1, k2, p1, p2[, k3[, k4, k5, k6[, s1, s2, s3, s4]]]), not {values}")
    if any(values[12:]):
        raise ValueError(f"distortion with a tilted sensor is not supported: tau_x and tau_y are {values[12:]}")
    length = next(length for length in (0, 5, 8, 12) if not any(values[length:]))
    return (*values, 0.0)[:length]


def distort_points(x: Tensor, y: Tensor, coefficients: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Apply the distortion to normalized coordinates of one shape.

    >>> distort_points(torch.tensor(0.5), torch.tensor(0.0), (-0.2, 0, 0, 0, 0))
    (tensor(0.4750), tensor(0.))
    """
    scale = (torch.hypot(x, y) / _find_valid_radius(coefficients)).clamp(min=1)
    x, y = x / scale, y / scale
    squared_radius = x * x + y * y
    factor = _compute_radial_factor(squared_radius, coefficients)
    p1, p2 = coefficients[2:4]
    if p1 or p2:
        factor = factor + 2 * p1 * y + 2 * p2 * x
    x, y = x * factor + p2 * squared_radius, y * factor + p1 * squared_radius
    if coefficients[8:]:
        s1, s2, s3, s4 = coefficients[8:]
        x, y = x + (s1 + s2 * squared_radius) * squared_radius, y + (s3 + s4 * squared_radius) * squared_radius
    return x * scale, y * scale


def undistort_points(x: Tensor, y: Tensor, coefficients: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Invert `distort_points`, with a fixed number of operators and no host synchronization.

    A table inverts the radial term. Quasi-Newton steps with that term's Jacobian then remove the residual.

    >>> undistort_points(torch.tensor(0.475), torch.tensor(0.0), (-0.2, 0, 0, 0, 0))
    (tensor(0.5000), tensor(0.))
    """
    valid_radius = _find_valid_radius(coefficients)
    step = valid_radius / _TABLE_SIZE
    radii = torch.arange(_TABLE_SIZE + 2, dtype=x.dtype, device=x.device) * step  # the last segment is the continuation
    table = radii * _compute_radial_factor(radii.clamp(max=valid_radius).square(), coefficients)
    distorted_radius = torch.hypot(x, y).clamp(min=1e-12)
    index = (torch.bucketize(distorted_radius.contiguous(), table) - 1).clamp(0, _TABLE_SIZE)
    radial_gain = (step / table.diff()).take(index)
    radius = index.to(x.dtype) * step + (distorted_radius - table.take(index)) * radial_gain
    tangential_gain = radius / distorted_radius
    direction_x, direction_y = x / distorted_radius, y / distorted_radius
    estimate_x, estimate_y = x * tangential_gain, y * tangential_gain
    for _ in range(7 if any(coefficients[2:4] + coefficients[8:]) else 1):
        actual_x, actual_y = distort_points(estimate_x, estimate_y, coefficients)
        residual_x, residual_y = x - actual_x, y - actual_y
        radial_step = (residual_x * direction_x + residual_y * direction_y) * (radial_gain - tangential_gain)
        estimate_x = estimate_x + residual_x * tangential_gain + radial_step * direction_x
        estimate_y = estimate_y + residual_y * tangential_gain + radial_step * direction_y
    return estimate_x, estimate_y


def _compute_radial_factor[Values: (Tensor, float)](squared_radius: Values, coefficients: tuple[float, ...]) -> Values:
    k1, k2, _, _, k3 = coefficients[:5]
    factor = 1 + squared_radius * (k1 + squared_radius * (k2 + squared_radius * k3))
    if not coefficients[5:]:
        return factor
    k4, k5, k6 = coefficients[5:8]
    return factor / (1 + squared_radius * (k4 + squared_radius * (k5 + squared_radius * k6)))


@lru_cache(maxsize=64)
def _find_valid_radius(coefficients: tuple[float, ...]) -> float:
    """The largest undistorted radius up to which the distorted radius increases, and stays below `_MAX_RADIUS`."""
    step, previous = _MAX_RADIUS / 3000, 0.0
    for index in range(1, 3001):
        distorted = index * step * _compute_radial_factor((index * step) ** 2, coefficients)
        if not previous + _MIN_SLOPE * step < distorted < _MAX_RADIUS:
            return max(index - 1, 1) * step
        previous = distorted
    return _MAX_RADIUS
