"""Rendering of features by front-to-back alpha compositing of their fitted models."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.core.precision import disable_mixed_precision
from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.feature_table import KINDS, MODEL_BY_KIND, FeatureTable
from ftorch.ops.feature_windows import compute_flat_indices
from ftorch.ops.regions import LOGISTIC_SCALE, MAX_LOGIT, MODELS

_CHUNK_SIZE = {"cpu": 2**20, "cuda": 2**24}  # fragments


class _Fragments(NamedTuple):
    """One row for each pixel that each feature covers."""

    pixel: Tensor
    feature: Tensor
    opacity: Tensor
    color: Tensor


def render_features(
    features: FeatureTable, size: torch.Size, *, opaque_radius: float, transparent_radius: float
) -> tuple[Tensor, Tensor]:
    """Composite features, the first in front, into images of `size`.

    Opacity falls from 1 to 0 between `opaque_radius` and `transparent_radius`, in pixels of each feature's scale.

    Returns:
        The `(B, C, H, W)` premultiplied colors, and the `(B, 1, H, W)` transmittance that is left for a background.
    """
    batch_size, channel_count = features.batch_size, features.levels.shape[2]
    if should_use_float32_kernel(features.xy):
        from ftorch.kernels import compositing

        colors, transmittance = (features.xy.new_empty(batch_size, count, *size) for count in (channel_count, 1))
        compositing.render_features(
            features.columns(),
            _get_model_indices(colors.device),
            colors,
            transmittance,
            opaque_radius=opaque_radius,
            transparent_radius=transparent_radius,
            LOGISTIC_SCALE=LOGISTIC_SCALE,
            MAX_LOGIT=MAX_LOGIT,
        )
        return colors, transmittance
    colors = features.xy.new_zeros(batch_size * size.numel(), channel_count)
    transmittance = features.xy.new_ones(len(colors))
    fragment_counts = (2 * transparent_radius * features.scales.double()).square()
    chunk_indices = fragment_counts.cumsum(0) // _CHUNK_SIZE["cpu" if colors.is_cpu else "cuda"]
    chunk_lengths = chunk_indices.unique_consecutive(return_counts=True)[1].tolist()
    with disable_mixed_precision(colors.device):
        for rows in torch.arange(len(features), device=colors.device).split(chunk_lengths) if chunk_lengths else ():
            columns = zip(*_rasterize_features(features[rows], size, opaque_radius, transparent_radius), strict=True)
            _composite_fragments(_Fragments._make(map(torch.cat, columns)), colors, transmittance)
    return colors.view(batch_size, *size, channel_count).permute(0, 3, 1, 2), transmittance.view(batch_size, 1, *size)


@cache
def _get_model_indices(device: torch.device) -> Tensor:
    return torch.tensor([list(MODELS).index(MODEL_BY_KIND[kind]) for kind in KINDS], device=device)


def _composite_fragments(fragments: _Fragments, colors: Tensor, transmittance: Tensor) -> None:
    """Update `colors` and `transmittance` in place. Each pixel's running product is a cumulative sum of logarithms."""
    order = (fragments.pixel * (fragments.feature.max() + 1) + fragments.feature).argsort()
    pixel, _, opacity, color = (column[order] for column in fragments)
    log_transparency = (1 - opacity.double()).clamp(min=1e-12).log()
    log_transmittance = log_transparency.cumsum(0) - log_transparency
    log_transmittance = log_transmittance - log_transmittance[torch.searchsorted(pixel, pixel)]
    alpha = opacity * log_transmittance.exp().to(opacity) * transmittance[pixel]
    colors.index_put_((pixel,), alpha[:, None] * color, accumulate=True)
    transmittance.index_put_((pixel,), -alpha, accumulate=True).clamp_(min=0)


def _rasterize_features(
    features: FeatureTable, size: torch.Size, opaque_radius: float, transparent_radius: float
) -> Iterator[_Fragments]:
    """The fragments of each group of features that share a scale and a kind."""
    keys = features.scales * len(KINDS) + features.kinds
    for key in keys.unique().tolist():
        (scale, kind), rows = divmod(key, len(KINDS)), (keys == key).nonzero()[:, 0]
        group, radius = features[rows], transparent_radius * scale
        axis = torch.arange(-math.ceil(radius), math.ceil(radius) + 1, device=rows.device).to(group.xy)
        grid = torch.cartesian_prod(axis, axis).T
        grid, origin = grid[:, grid.norm(dim=0) < radius + 0.71], group.xy.round()  # half a pixel's diagonal more
        pixel, is_inside = compute_flat_indices(group.batch, origin[..., None] + grid, size)
        offsets = grid - (group.xy - origin)[..., None]
        distance = offsets.square().sum(1).sqrt() / scale
        phase = ((distance - opaque_radius) / (transparent_radius - opaque_radius)).clamp(0, 1)
        opacity = (0.5 + 0.5 * (math.pi * phase).cos()) * is_inside
        color = _evaluate_levels(group, MODEL_BY_KIND[KINDS[kind]], origin, grid) + offsets.mT @ group.ramps
        yield _Fragments(pixel.flatten(), rows.repeat_interleave(grid.shape[1]), opacity.flatten(), color.flatten(0, 1))


def _evaluate_levels(features: FeatureTable, model_name: str, origin: Tensor, grid: Tensor) -> Tensor:
    """The `(K, P, C)` levels of features of one model, at `(2, P)` integer offsets from `origin`."""
    model, sizes = MODELS[model_name], features.radii if model_name == "blob" else features.widths
    columns = features.xy - origin, features.blurs[:, None], features.angles[:, : model.angle_count]
    geometry = torch.cat([*columns, *[sizes[:, None]] * model.has_size], 1)
    memberships, _ = model.evaluate(geometry, torch.cat([grid, torch.ones_like(grid[:1])]))
    return memberships.mT @ features.levels[:, : model.region_count]
