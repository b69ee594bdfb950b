"""The circular, weighted window in which every model is fitted."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ftorch.core.records import Records
from ftorch.ops.backend import should_use_float32_kernel

PIXEL_COUNT = 256  # the kernel needs a power of two
RADIUS = 9.2  # of the disc that holds them


@dataclass(frozen=True, kw_only=True)
class Windows(Records):
    """K windows of P pixels. In rows whose `batch` is -1, the other columns are undefined.

    Attributes:
        origin: `(K, 2)` the pixel at the origin of the window's coordinates.
        center: `(K, 2)` the peak of the weights, within half a pixel of the origin.
        values: `(K, C, P)`, minus their mean.
        weights: `(K, P)`, at most 1, and 0 in holes and outside the image.
        mean: `(K, C)`.
        valid_fraction: `(K,)` the fraction of the weight that is neither in a hole nor outside the image.
    """

    origin: Tensor
    center: Tensor
    values: Tensor
    weights: Tensor
    mean: Tensor
    valid_fraction: Tensor

    @property
    def pixels(self) -> Tensor:
        """`(3, P)` columns of `x, y, 1`."""
        return get_window_pixels(self.values.device, self.values.dtype)


@cache
@torch.inference_mode(False)
def get_window_pixels(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The `(3, P)` columns of `x, y, 1` for the pixels nearest the origin."""
    axis = torch.arange(-12, 13, device="cpu")
    grid = torch.cartesian_prod(axis, axis).flip(1)
    nearest = grid.square().sum(1).argsort(stable=True)[:PIXEL_COUNT].sort().values
    return torch.cat([grid[nearest].T, torch.ones_like(nearest)[None]]).to(device, dtype).contiguous()


def compute_flat_indices(batch: Tensor, xy: Tensor, size: torch.Size) -> tuple[Tensor, Tensor]:
    """The indices of `(K, 2, P)` integer points into a flattened `(B, H, W)`, and the mask of those inside it."""
    x, y = xy.long().unbind(1)
    column, row = x.clamp(0, size[1] - 1), y.clamp(0, size[0] - 1)
    return (batch[:, None] * size[0] + row) * size[1] + column, (x == column) & (y == row)


def extract_windows(
    images: Tensor,
    valid: Tensor,
    batch: Tensor,
    xy: Tensor,
    *,
    clutter_fraction: Tensor,
    taper_exponents: tuple[float, float],
) -> Windows:
    """The windows around `(K, 2)` points.

    Args:
        images: `(B, C, H, W)`.
        valid: `(B, 1, H, W)` the weight of each pixel.
        batch: `(K,)` the image of each point.
        xy: `(K, 2)`.
        clutter_fraction: `(B,)` from 0 for a noisy image to 1 for a clean one.
        taper_exponents: Those of the weights in a noisy and in a clean image.
    """
    (batch_size, channel_count, height, width), pixels = images.shape, get_window_pixels(xy.device, xy.dtype)[:2]
    if should_use_float32_kernel(xy):
        from ftorch.kernels import feature_windows

        columns = feature_windows.extract_windows(
            images, valid, clutter_fraction, batch, xy, pixels, taper_exponents=taper_exponents, radius=RADIUS
        )
        return Windows(batch=batch, batch_size=batch_size, **columns)
    origin, (noisy_exponent, clean_exponent) = xy.round(), taper_exponents
    center = xy - origin
    indices, is_inside = compute_flat_indices(batch, origin[..., None] + pixels, images.shape[2:])
    exponents = noisy_exponent + (clean_exponent - noisy_exponent) * clutter_fraction[batch, None].sqrt()
    taper = (1 - (pixels - center[..., None]).square().sum(1) / RADIUS**2).relu() ** exponents
    weights = taper * valid.take(indices) * is_inside
    plane_offsets = batch[:, None] * (channel_count - 1) + torch.arange(channel_count, device=xy.device)
    values = images.take(indices[:, None] + plane_offsets[..., None] * (height * width))
    total_weight = weights.sum(1)
    mean = (values * weights[:, None]).sum(2) / total_weight[:, None].clamp(min=1e-6)
    return Windows(
        batch=batch,
        batch_size=batch_size,
        origin=origin,
        center=center,
        values=values - mean[..., None],
        weights=weights,
        mean=mean,
        valid_fraction=total_weight / taper.sum(1),
    )
