"""Dense maps of one image, and their samples at transformed pattern points."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ftorch.features.preprocessing import NormalizedImages
from ftorch.features.recognition.config import MatcherConfig
from ftorch.ops.bilinear import sample_bilinear
from ftorch.ops.feature_proposals import compute_peak_offsets
from ftorch.ops.smoothing import compute_gradients


class Edgels(NamedTuple):
    """Edge elements: `(N, 2)` points and unit normals, and the gradient's `(N,)` magnitude."""

    points: Tensor
    normals: Tensor
    magnitudes: Tensor


@dataclass(frozen=True, kw_only=True)
class ImageMaps:
    """One image at one pyramid level.

    Attributes:
        levels: `(1, H, W)` in standard deviations of the noise, and NaN in holes.
        gradients: `(2, H, W)` of `levels`.
        directions: `(2, H, W)` the gradients, with the confidence in their direction as their squared length.
    """

    levels: Tensor
    gradients: Tensor
    directions: Tensor

    @classmethod
    def from_images(cls, images: NormalizedImages, config: MatcherConfig) -> list[Self]:
        """The maps of each image of a gray batch."""
        gradients = torch.cat(compute_gradients(images.values, images.valid, config.gradient_sigma), 1)
        directions = gradients * (gradients.square().sum(1, keepdim=True) + config.gradient_noise**2).rsqrt()
        levels = images.values.where(images.valid > 0, torch.nan)
        return [cls(levels=levels[i], gradients=gradients[i], directions=directions[i]) for i in range(len(levels))]


def detect_edgels(gradients: Tensor, is_candidate: Tensor) -> Edgels:
    """The sub-pixel maxima of `(2, H, W)` gradients along their direction (Canny, 1986), among `(H, W)` candidates."""
    pixels = is_candidate.nonzero().flip(1)
    vectors = gradients[:, pixels[:, 1], pixels[:, 0]]
    magnitudes = vectors[0].hypot(vectors[1])
    normals = (vectors / magnitudes).T
    neighbors = sample_bilinear(gradients, torch.stack([pixels - normals, pixels + normals]))
    previous, following = neighbors[0].hypot(neighbors[1])
    points = pixels + compute_peak_offsets(previous, magnitudes, following)[:, None] * normals
    rows = ((magnitudes >= previous) & (magnitudes > following)).nonzero()[:, 0]
    return Edgels(points[rows], normals[rows], magnitudes[rows])
