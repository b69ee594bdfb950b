"""The feature transform: an image as an ordered list of local features, a smooth background and a residual."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self, Unpack

import torch
from torch import Tensor

from ftorch.features.config import DEFAULT_CONFIG, FeatureConfig
from ftorch.features.detectors import Options, detect_features
from ftorch.features.pipeline import MAX_SCALE
from ftorch.features.preprocessing import split_holes
from ftorch.features.results import Features
from ftorch.ops.compositing import render_features
from ftorch.ops.feature_table import KINDS
from ftorch.ops.groups import argsort_by_group, compute_group_ranks
from ftorch.ops.point_suppression import suppress_points
from ftorch.ops.smoothing import blur_weighted


@dataclass(frozen=True)
class Decomposition:
    """The feature transform of a batch, such that `reconstruct() + residual` equals the images.

    Attributes:
        features: In compositing order: by image, then finest scale, highest order and highest score.
        background: `(B, C, H, W)` the smooth image that is visible between the features.
        residual: `(B, C, H, W)` what neither explains. NaN in the images stays NaN here.
        config: The configuration with which the features are rendered.
    """

    features: Features
    background: Tensor
    residual: Tensor
    config: FeatureConfig = field(default=DEFAULT_CONFIG, repr=False)

    def __len__(self) -> int:
        return len(self.features)

    def reconstruct(self, count: int | None = None) -> Tensor:
        """The `(B, C, H, W)` composite of the background and each image's first `count` features, or all of them."""
        features = self.features
        if count is not None:
            features = features[compute_group_ranks(features.batch, torch.zeros_like(features.scores)) < count]
        colors, transmittance = _composite_features(features, self.background.shape[2:], self.config)
        return torch.addcmul(colors, transmittance, self.background).contiguous()

    def to(self, device: torch.device | str) -> Self:
        """The same decomposition on another device."""
        background, residual = self.background.to(device), self.residual.to(device)
        return replace(self, features=self.features.to(device), background=background, residual=residual)


def feature_transform(
    images: Tensor, mask: Tensor | None = None, *, kinds: Collection[str] = KINDS, **options: Unpack[Options]
) -> Decomposition:
    """Decompose images into X junctions, three-way junctions, blobs, end-stops, corners, bars and edges, in that order.

    The method follows Geiger, Hummel, Baldwin, Liu and Parida, "The feature transform for ATR image decomposition".
    Unlike the paper, it fits every feature to the original image and composites the results, because subtracting a
    feature would leave false junctions on the boundary of its window.

    Args:
        images: `(B, C, H, W)`. NaN and infinite values are holes.
        mask: `(B, 1, H, W)`, false or 0 at further holes.
        kinds: The kinds of feature to use.
        options: As in `detect_features`.

    >>> image = torch.zeros(1, 1, 40, 40)
    >>> image[..., 20:, 20:] = 1
    >>> result = feature_transform(image)
    >>> result.features.names[:2], torch.allclose(result.reconstruct() + result.residual, image, atol=1e-6)
    (['corner', 'edge'], True)
    """
    features = detect_features(images, mask, kinds=kinds, **options)
    return decompose(images, features, mask, config=options.get("config", DEFAULT_CONFIG))


def decompose(
    images: Tensor, features: Features, mask: Tensor | None = None, *, config: FeatureConfig = DEFAULT_CONFIG
) -> Decomposition:
    """The feature transform, from features that have already been detected.

    Args:
        images: `(B, C, H, W)`.
        features: What a detector returned for `images`.
        mask: `(B, 1, H, W)`, false or 0 at holes.
        config: The tuned values.

    >>> image = (torch.arange(40) >= 20).expand(1, 1, 40, 40).float()
    >>> round(decompose(image, detect_features(image)).residual.abs().mean().item(), 2)
    0.0
    """
    images, valid = split_holes(images.detach(), mask)
    if (features.batch_size, features.levels.shape[2]) != images.shape[:2]:
        raise ValueError(f"features were not detected in images of shape {tuple(images.shape)}")
    order = _argsort_by_priority(features)
    features = features[
        order[suppress_points(features.batch[order], features.xy[order], config.decomposition_nms_radius)]
    ]
    colors, transmittance = _composite_features(features, images.shape[2:], config)
    # Covered pixels keep a small weight, so that the background is defined beneath the features too.
    background = blur_weighted(images.where(valid, 0), (transmittance + 1e-3) * valid, config.background_sigma)
    residual = images - colors.addcmul_(transmittance, background)
    return Decomposition(features=features, background=background, residual=residual, config=config)


def _composite_features(features: Features, size: torch.Size, config: FeatureConfig) -> tuple[Tensor, Tensor]:
    return render_features(
        features, size, opaque_radius=config.opaque_radius, transparent_radius=config.transparent_radius
    )


def _argsort_by_priority(features: Features) -> Tensor:
    orders = features.kinds.masked_fill(features.is_kind("Y", "arrow"), KINDS.index("T"))
    groups = (features.batch * (MAX_SCALE + 1) + features.scales) * len(KINDS) + orders
    return argsort_by_group(groups, features.scores)
