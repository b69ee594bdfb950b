"""Normalization: images with their median removed, in units of their own noise, and with their holes marked."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.checks import check_images
from ftorch.features.config import FeatureConfig
from ftorch.ops.normalization import find_valid_pixels, normalize_by_noise

MAX_CHANNELS = 16


@dataclass(frozen=True, kw_only=True)
class NormalizedImages:
    """A batch at one scale.

    Attributes:
        values: `(B, C, h, w)`: `(image - offset) / unit`, and 0 in holes.
        valid: `(B, 1, h, w)` the fraction of each pixel that holds data.
        offset: `(B, C)` the median of each channel.
        unit: `(B,)` such that the noise variance, summed over the channels, is at most 1.
        clutter_fraction: `(B,)` the part of that variance that is faint structure, which downsampling does not reduce.
        scale: The side of a pixel, in pixels of the original image.
    """

    values: Tensor
    valid: Tensor
    offset: Tensor
    unit: Tensor
    clutter_fraction: Tensor
    scale: int = 1

    def downsample(self, scale: int) -> Self:
        """Average blocks of `scale` x `scale` pixels, and normalize by the reduced noise."""
        if scale == 1:
            return self
        padding = (0, -self.values.shape[3] % scale, 0, -self.values.shape[2] % scale)
        means, valid = (F.avg_pool2d(F.pad(plane, padding), scale) for plane in (self.values, self.valid))
        noise = (self.clutter_fraction + (1 - self.clutter_fraction) / scale**2).sqrt()
        values = means / (valid.clamp(min=scale**-2) * noise.view(-1, 1, 1, 1))
        return replace(self, values=values, valid=valid, unit=self.unit * noise, scale=scale)

    def from_image_coordinates(self, xy: Tensor) -> Tensor:
        """Convert points from the original image to this scale."""
        return (xy + 0.5) / self.scale - 0.5


def convert_inputs(images: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Check the inputs. Return the images as floats of at least 32 bits, and the mask as bool."""
    check_images(images)
    if 0 in images.shape[1:]:
        raise ValueError(f"images must have at least one channel and one pixel, not shape {tuple(images.shape)}")
    if images.shape[1] > MAX_CHANNELS:
        raise ValueError(f"images must be (B, C, H, W) with at most {MAX_CHANNELS} channels, not {tuple(images.shape)}")
    images = images.to(torch.float64 if images.dtype == torch.float64 else torch.float32)
    if mask is None:
        return images, None
    check_images(mask, "mask", channels=1)
    if mask.shape[2:] != images.shape[2:] or len(mask) not in (1, len(images)):
        expected = (len(images), 1, *images.shape[2:])
        raise ValueError(f"mask must have shape {expected} to match the images, not {tuple(mask.shape)}")
    return images, mask.to(images.device, torch.bool)


def split_holes(images: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The converted images, and the `(B, 1, H, W)` pixels that are finite and not masked out."""
    images, mask = convert_inputs(images, mask)
    return images, find_valid_pixels(images, mask)


def normalize_images(
    images: Tensor, mask: Tensor | None, *, noise: float | None, config: FeatureConfig
) -> NormalizedImages:
    """Subtract each image's median and divide by its noise, which is estimated unless `noise` gives it."""
    if noise is not None and not 0 <= noise < torch.inf:
        raise ValueError(f"noise must be a finite standard deviation of 0 or more, not {noise}")
    images, mask = convert_inputs(images.detach(), mask)
    return NormalizedImages(
        **normalize_by_noise(images, mask, noise=noise, contrast_floor=config.contrast_floor)._asdict()
    )
