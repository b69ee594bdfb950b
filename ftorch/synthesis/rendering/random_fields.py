"""Random fields over an image. They are crops of cached textures, because sampling is slower than rendering."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Image = NDArray[np.floating]

# Correlation lengths in pixels, as (rows, columns).
WHITE, FINE, STREAKS, BLOTCHES = (0.0, 0.0), (1.5, 1.5), (0.7, 2.5), (6.0, 7.0)

_MAX_OFFSET = 384


def sample_normal_field(
    rng: Generator, size: tuple[int, ...], correlation_length: tuple[float, float] = WHITE
) -> Image:
    """Read-only `(H, W)` standard normal values, correlated over `correlation_length`."""
    return _crop_randomly(rng, _make_normal_texture(size, correlation_length), size)


def sample_uniform_field(
    rng: Generator, size: tuple[int, ...], correlation_length: tuple[float, float] = WHITE
) -> Image:
    """Read-only `(H, W)` values uniform in [0, 1), correlated over `correlation_length`."""
    return _crop_randomly(rng, _make_uniform_texture(size, correlation_length), size)


def sample_smooth_field(rng: Generator, size: tuple[int, ...], spacing: float) -> Image:
    """`(H, W)` values of about unit variance, interpolated between independent ones `spacing` pixels apart."""
    coarse = rng.standard_normal([int(side / spacing) + 2 for side in size], np.float32)
    return cv2.resize(1.15 * coarse, size[::-1], interpolation=cv2.INTER_CUBIC).view(np.float32)


def _crop_randomly(rng: Generator, texture: Image, size: tuple[int, ...]) -> Image:
    top, left = divmod(int(rng.integers(_MAX_OFFSET**2)), _MAX_OFFSET)
    field = texture[top : top + size[0], left : left + size[1]]
    field.flags.writeable = False
    return field


@lru_cache(16)
def _make_normal_texture(size: tuple[int, int], correlation_length: tuple[float, float]) -> Image:
    from scipy.ndimage import gaussian_filter

    white = np.random.default_rng(0).standard_normal((size[0] + _MAX_OFFSET, size[1] + _MAX_OFFSET), np.float32)
    smooth = gaussian_filter(white, correlation_length, mode="wrap", truncate=2.5)
    return smooth / smooth.std()


@lru_cache(16)
def _make_uniform_texture(size: tuple[int, int], correlation_length: tuple[float, float]) -> Image:
    from scipy.special import ndtr

    return ndtr(_make_normal_texture(size, correlation_length)) * np.float32(1 - 1e-6)
