"""A Gaussian blur in one pass. The windows are small and stay in the cache, so a second launch would cost more."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.pixels import locate_pixels

_BLOCK = 512


def blur_planes(values: Tensor, weights: Tensor | None, sigma: float) -> Tensor:
    """Blur `(B, C, H, W)` values. With `(B, 1, H, W)` weights, return weighted means, then the blurred weights."""
    (batch_size, channel_count, height, width), radius = values.shape, round(3 * sigma)
    blurred = values.new_empty(batch_size, channel_count + (weights is not None), height, width)
    total = sum(math.exp(-0.5 * (shift / sigma) ** 2) for shift in range(-radius, radius + 1))
    with torch.cuda.device_of(values):
        _blur_planes[(batch_size * channel_count * triton.cdiv(height * width, _BLOCK),)](
            values.contiguous(), None if weights is None else weights.contiguous(), blurred, channel_count, height,
            width, -0.5 / sigma**2, total**-2, RADIUS=radius, BLOCK=_BLOCK,
        )  # fmt: skip
    return blurred


@triton.jit(do_not_specialize=["channel_count", "height", "width"])
def _blur_planes(
    values: tl.tensor, weights: tl.tensor, blurred: tl.tensor, channel_count: tl.tensor, height: tl.tensor,
    width: tl.tensor, exponent: tl.tensor, factor: tl.tensor, RADIUS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pixel_count = height * width
    plane, pixel = locate_pixels(pixel_count, BLOCK)
    image, y, x = plane // channel_count, pixel // width, pixel % width
    values += plane * pixel_count + pixel
    total, coverage = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for dy in range(-RADIUS, RADIUS + 1):
        is_row_inside = (y + dy >= 0) & (y + dy < height) & (pixel < pixel_count)
        for dx in tl.static_range(-RADIUS, RADIUS + 1):
            is_inside = is_row_inside & (x >= -dx) & (x < width - dx)
            weight = tl.exp(exponent * (dy * dy + dx * dx)) * factor
            if weights is not None:
                weight *= tl.load(weights + (image * pixel_count + dy * width + dx) + pixel, is_inside, 0.0)
                coverage += weight
            total += weight * tl.load(values + (dy * width + dx), is_inside, 0.0)
    if weights is not None:
        total /= tl.maximum(coverage, 1e-12)
        is_stored = pixel < tl.where(plane % channel_count == 0, pixel_count, 0)
        tl.store(blurred + (plane + image + channel_count) * pixel_count + pixel, coverage, is_stored)
        plane += image
    tl.store(blurred + plane * pixel_count + pixel, total, pixel < pixel_count)
