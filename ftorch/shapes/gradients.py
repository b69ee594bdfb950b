"""Preprocessing: from images to gradients whose length is the confidence in their direction."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.constants import make_constant
from ftorch.ops.atlas import AgreementKernel, Atlas
from ftorch.ops.filters import box_sum
from ftorch.ops.levels import Levels, Shapes, average_levels, differentiate_levels, make_layouts
from ftorch.shapes.config import POLARITY_SIGNS, Energy, ShapeSearchConfig

_UNIT_STEP_GRADIENT = 0.77  # the central difference across a blurred step of 1
_LIKELIHOOD_NOISE_FLOOR = 0.01  # for the value energy, whose image is a likelihood from 0 to 1
_SLOPE_STRIDE = 4  # pixels between the samples of the median slope
_NOISE_GRID_SIDE = 48  # samples along each side of a level, for the medians of its noise floor
_INTENSITY_UNIT = 2.0  # of the verifier's input, in square roots of the noise floor


def convert_to_gray(images: Tensor, *, energy: Energy, config: ShapeSearchConfig) -> Tensor:
    """Average the channels, fill the holes, and apply the energy's polarity.

    Args:
        images: `(B, C, H, W)` in any units. A pixel with a non-finite channel is a hole.
        energy: If it is signed, objects are darker than their surroundings in the result.
        config: The tuned values.

    Returns:
        `(B, 1, H, W)` finite float32.
    """
    gray = images.detach().to(torch.promote_types(images.dtype, torch.float32)).mean(1, keepdim=True)
    gray = gray.nan_to_num(math.nan, math.nan, math.nan)
    if energy.kind == "direction":
        gray = _subtract_dominant_slope(gray, max_dispersion=config.max_slope_dispersion)
    gray = _fill_holes(gray)
    if energy.kind == "value":
        return -_compute_likelihood(gray, energy).float()
    # Without its offset, an image of large ranges keeps its detail in float32.
    return (gray - gray.amin((2, 3), keepdim=True)).float() * POLARITY_SIGNS[energy.polarity]


class Gradients(NamedTuple):
    """The derivatives of an image at several sizes, and their scale. `N` counts the pixels of all levels.

    Attributes:
        blurred: `(B, 1, N)` the smoothed image.
        derivatives: `(B, 2, N)` its central differences in x and y.
        squared_norms: Of the differences, before the gradient energy weights them by their likelihood.
        noise_floor: `(B, 1, N)` the squared norm at which a direction has half of its full weight.
    """

    blurred: Tensor
    derivatives: Tensor
    squared_norms: Levels
    noise_floor: Tensor

    def normalize(self, *, contrast_window: int = 0) -> Tensor:
        """`(B, 2, N)` gradients whose norm approaches 1 above the noise floor.

        The gradient energy in a `contrast_window` adds to the noise floor, so that the norm peaks on edges.
        """
        denominators = self.squared_norms.values + self.noise_floor
        if contrast_window:
            denominators.add_(average_levels(self.squared_norms, contrast_window).values, alpha=0.5)
        return self.derivatives * denominators.rsqrt_()


def compute_gradients(
    gray: Tensor, shapes: Shapes, *, sigma: float, energy: Energy, config: ShapeSearchConfig
) -> Gradients:
    """Resize `(B, 1, H, W)` images to each of `shapes`, blur them by `sigma`, and differentiate them."""
    levels = Levels.from_images([_resize_images(gray, shape) for shape in shapes])
    derivatives, blurred = differentiate_levels(levels, sigma).values.split(2, 1)
    dx, dy = derivatives.split(1, 1)
    squared_norms = (dx * dx).addcmul_(dy, dy)
    if energy.kind == "value":
        noise_floor = torch.full_like(blurred, _LIKELIHOOD_NOISE_FLOOR)
    else:
        noise_floor = _estimate_noise_floor(levels, blurred, squared_norms, config)
    if energy.kind == "gradient":
        derivatives = derivatives * _compute_likelihood(squared_norms.sqrt() / _UNIT_STEP_GRADIENT, energy).sqrt()
    return Gradients(blurred, derivatives, Levels(squared_norms, shapes), noise_floor)


class GradientPyramid:
    """A batch's gradients at every octave, stacked in atlases so that one call samples outlines of all sizes.

    Args:
        gray: `(B, 1, H, W)`.
        max_size: The size of the largest outline, in pixels.
        energy: What counts as agreement.
        config: The tuned values.

    Attributes:
        gradients, sharpened: As `Gradients.normalize` returns them.
        intensities: The x and y derivatives and the smoothed image, in units of the noise floor, and a channel of ones.
    """

    def __init__(self, gray: Tensor, *, max_size: float, energy: Energy, config: ShapeSearchConfig) -> None:
        self.signed, self.config, (height, width) = energy.signed, config, gray.shape[2:]
        octave_count = max(1, math.ceil(math.log2(max_size / config.max_octave_size)) + 1)
        shapes = tuple((math.ceil(height / 2**octave), math.ceil(width / 2**octave)) for octave in range(octave_count))
        gradients = compute_gradients(gray, shapes, sigma=config.blur_sigma, energy=energy, config=config)
        gain = gradients.noise_floor.rsqrt().div_(_INTENSITY_UNIT)
        channels = [gradients.normalize(), gradients.normalize(contrast_window=config.contrast_window)]
        channels += [gradients.derivatives * gain, gradients.blurred * gain, torch.ones_like(gain)]
        octaves, layouts, top = [], [], 0
        for image, (rows, columns) in zip(Levels(torch.cat(channels, 1), shapes).split(), shapes, strict=True):
            octaves.append(F.pad(image, (0, width - columns, 0, 2)))
            layouts.append((columns / width, rows / height, columns, rows, 0, top))
            top += rows + 2
        self.gradients, self.sharpened, self.intensities = (
            Atlas(images.contiguous(), make_constant(tuple(layouts), gray.device), config.max_octave_size)
            for images in torch.cat(octaves, 2).split([2, 2, 4], 1)
        )

    def make_kernel(self, sigma: float) -> AgreementKernel:
        """The agreement with directions of deviation `sigma`, under this pyramid's energy."""
        return AgreementKernel(sigma=sigma, hidden=self.config.occlusion_probability, signed=self.signed)


def _resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resample `(B, C, H, W)` images to `(height, width)` without aliasing."""
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


def _compute_likelihood(values: Tensor, energy: Energy) -> Tensor:
    return ((values - energy.expected) / energy.deviation).square().mul(-0.5).clamp(min=-40).exp()


def _estimate_noise_floor(levels: Levels, blurred: Tensor, squared_norms: Tensor, config: ShapeSearchConfig) -> Tensor:
    grid = _make_sample_grid(levels.shapes, blurred.device)
    noise_variance = (levels.values[..., grid] - blurred[..., grid]).square()
    estimates = torch.cat([config.texture_factor * squared_norms[..., grid], config.noise_factor * noise_variance], 1)
    minimum = (config.min_relative_gradient**2 * squared_norms.amax(2, keepdim=True)).clamp(min=1e-30)
    return levels.broadcast(estimates.median(3).values.amax(1, keepdim=True).maximum(minimum))


@lru_cache(maxsize=16)
def _make_sample_grid(shapes: Shapes, device: torch.device) -> Tensor:
    """`(L, S)` the indices of a regular grid of pixels in each level."""
    with torch.inference_mode(False):
        starts, heights, widths = make_layouts(shapes, device).T[..., None, None]
        fractions = (torch.arange(_NOISE_GRID_SIDE, device=device) + 0.5) / _NOISE_GRID_SIDE
        return (starts + (fractions[:, None] * heights).long() * widths + (fractions * widths).long()).flatten(1)


def _subtract_dominant_slope(gray: Tensor, *, max_dispersion: float) -> Tensor:
    """Subtract a slope that most of an image has, such as the ground's in a range image, which would mask its edges.

    A plane is linear in inverse range, so that is used where it makes the slope more uniform.
    """
    if min(gray.shape[2:]) <= _SLOPE_STRIDE:
        return gray
    y, x = (torch.arange(side, device=gray.device) for side in gray.shape[2:])
    candidates = torch.cat([gray, (-1 / gray).where(gray > 0, math.nan)], 1)
    subsampled = candidates[..., ::_SLOPE_STRIDE, ::_SLOPE_STRIDE]
    slopes = torch.stack([subsampled.diff(dim=3)[..., 1:, :], subsampled.diff(dim=2)[..., 1:]], 2).flatten(3)
    median_slopes = slopes.nanmedian(3, keepdim=True).values
    deviations = (slopes - median_slopes).abs().sum(2, keepdim=True).nanmedian(3, True).values
    dispersions = (deviations / median_slopes.norm(1, 2, keepdim=True)).nan_to_num(math.inf)
    slope_x, slope_y = (median_slopes / _SLOPE_STRIDE).split(1, 2)
    direct, inverse = (candidates - slope_x * x - slope_y * y[:, None]).split(1, 1)
    min_dispersion, best = dispersions.min(1, keepdim=True)
    return direct.where(best == 0, inverse).where(min_dispersion < max_dispersion, gray)


def _fill_holes(gray: Tensor) -> Tensor:
    """Give an isolated hole the mean of its neighbors. A larger hole lies beyond every value, as the sky does."""
    valid = gray.isfinite()
    low, high = gray.where(valid, math.inf).amin((2, 3), True), gray.where(valid, -math.inf).amax((2, 3), True)
    background = (high + (high - low).where(high > low, 1)).nan_to_num(0, 0, 0)
    padded = F.pad(torch.cat([gray.where(valid, 0), valid.to(gray)], 1), (1, 1, 1, 1), mode="replicate")
    sums, valid_counts = box_sum(padded, (3, 3), padding="valid").split(1, 1)
    return gray.where(valid, (sums / valid_counts).where(valid_counts >= 5, background))
