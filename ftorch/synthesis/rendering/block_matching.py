"""How cameras that match blocks of pixels, such as the Kinect, smooth surfaces and distort outlines."""

import math

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ftorch.synthesis.rendering.random_fields import Image, sample_smooth_field

_STEP_HEIGHT = 20  # pixel footprints; a smaller depth step is matched as one surface
_WAVELENGTH = 5  # pixels between independent displacements of an outline


def distort_surfaces(
    depth: Image, pixel_angle: float, rng: Generator, *, blur: float, dilation: float, waviness: float
) -> Image:
    """Dilate the foreground, displace the outlines, and smooth an `(H, W)` image. The amounts are in pixels."""
    inverse = _invert_depth(depth)
    if round(dilation):
        dilated = cv2.dilate(inverse, _make_disk(dilation))
        # On a slanted plane, dilation would shift the depth instead.
        np.copyto(inverse, dilated, where=inverse < dilated * (1 - _STEP_HEIGHT / 2 * pixel_angle))
    if waviness:
        inverse = _displace_outlines(inverse, pixel_angle, waviness, rng)
    if blur:
        inverse = cv2.medianBlur(inverse, 5 if blur > 1 else 3)  # rounds corners, and erodes thin parts
        radius = math.ceil(2 * blur)
        is_smooth = ~_find_steps(inverse, pixel_angle, radius)
        np.copyto(inverse, cv2.GaussianBlur(inverse, (2 * radius + 1,) * 2, blur), where=is_smooth)
    return np.reciprocal(inverse, out=np.full_like(depth, np.nan), where=inverse > 0)


def find_edge_dropouts(depth: Image, pixel_angle: float, width: float, rng: Generator) -> NDArray[np.bool_]:
    """A ragged band of mean `width` pixels along large depth steps, where a block spans two surfaces."""
    steps = _find_steps(_invert_depth(depth), 2 * pixel_angle, 1)
    distances = cv2.distanceTransform((~steps).view(np.uint8), cv2.DIST_L2, 3)
    return distances + 0.5 < width / 2 * (1 + 0.7 * sample_smooth_field(rng, depth.shape, _WAVELENGTH))


def _invert_depth(depth: Image) -> NDArray:
    """In inverse depth, planes are linear, and a missing return is 0: the farthest value."""
    return np.fmax(1 / depth, 0).astype(np.float32, copy=False)


def _displace_outlines(inverse: Image, pixel_angle: float, deviation: float, rng: Generator) -> Image:
    rows, columns = np.ogrid[: inverse.shape[0], : inverse.shape[1]]
    x, y = (deviation * sample_smooth_field(rng, inverse.shape, _WAVELENGTH) + i.astype("f4") for i in (columns, rows))
    displaced = cv2.remap(inverse, x, y, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    return np.where(np.abs(displaced - inverse) > inverse * (_STEP_HEIGHT / 4 * pixel_angle), displaced, inverse)


def _find_steps(inverse: NDArray, pixel_angle: float, radius: int) -> NDArray[np.bool_]:
    """The pixels with a depth step or a missing return within `radius`."""
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    return cv2.erode(inverse, kernel) <= cv2.dilate(inverse, kernel) * (1 - _STEP_HEIGHT * pixel_angle)


def _make_disk(radius: float) -> NDArray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(radius) + 1,) * 2)
