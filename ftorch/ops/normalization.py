"""Images with their median removed, in units of their own noise."""

from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_float32_kernel

_NOISE_SAMPLE_ROWS = 256  # enough rows to estimate the noise of any image
_MEDIAN_RESPONSE = 6 * 0.6745  # of Immerkær's filter to white noise of unit deviation
_ROUNDING_ULPS = 4  # the unit is at least this many rounding errors of the median


class Normalization(NamedTuple):
    """The fields of `ftorch.features.preprocessing.NormalizedImages`."""

    values: Tensor
    valid: Tensor
    offset: Tensor
    unit: Tensor
    clutter_fraction: Tensor


def normalize_by_noise(
    images: Tensor, mask: Tensor | None, *, noise: float | None, contrast_floor: float
) -> Normalization:
    """Subtract each channel's median, and divide by the noise of each image.

    Args:
        images: `(B, C, H, W)` floats. A pixel is a hole if any channel is NaN or infinite.
        mask: `(B or 1, 1, H, W)` bool, false at further holes.
        noise: The standard deviation of the noise. If None, it is estimated by Immerkær's (1996) 3 x 3 filter.
        contrast_floor: The fraction of the mean absolute deviation that is added to the noise, in quadrature.
    """
    noise = 0.0 if noise is None and min(images.shape[2:]) < 3 else noise
    stride, epsilon = -(-images.shape[2] // _NOISE_SAMPLE_ROWS), _ROUNDING_ULPS * torch.finfo(images.dtype).eps
    if should_use_float32_kernel(images):
        from ftorch.kernels import normalization

        return Normalization(
            *normalization.normalize_by_noise(
                images, mask, noise, contrast_floor, stride=stride, epsilon=epsilon, median_response=_MEDIAN_RESPONSE
            )
        )
    valid = find_valid_pixels(images, mask)
    centered = images.where(valid, torch.nan)
    offset = centered.flatten(2).nanmedian(2).values.nan_to_num()
    centered -= offset[..., None, None]
    mean_deviation = centered.abs().nanmean((1, 2, 3)).nan_to_num()
    noise_sigma = _estimate_noise(centered, stride) if noise is None else torch.full_like(mean_deviation, noise)
    total_sigma = noise_sigma.hypot((contrast_floor * mean_deviation).maximum(epsilon * offset.abs().amax(1)))
    total_sigma = total_sigma.masked_fill(total_sigma == 0, 1)
    unit = total_sigma * images.shape[1] ** 0.5
    values = centered.div_(unit.view(-1, 1, 1, 1)).nan_to_num_()
    return Normalization(values, valid.to(values), offset, unit, (1 - (noise_sigma / total_sigma) ** 2).relu())


def find_valid_pixels(images: Tensor, mask: Tensor | None) -> Tensor:
    """The `(B, 1, H, W)` mask of the pixels that are finite in every channel, and true in `mask`."""
    valid = images.isfinite().all(1, keepdim=True)
    return valid if mask is None else valid & mask


def _estimate_noise(images: Tensor, stride: int) -> Tensor:
    responses = (images[:, :, :-2:stride] - 2 * images[:, :, 1:-1:stride] + images[:, :, 2::stride]).diff(n=2).abs()
    return responses.flatten(1).nanmedian(1).values.nan_to_num() / _MEDIAN_RESPONSE
