"""Keypoints for hashing: every wedge of a junction, every end-stop and every blob."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ftorch.core.records import Records
from ftorch.features.detectors import detect_features
from ftorch.features.recognition.config import MatcherConfig
from ftorch.ops.groups import compute_group_ranks


@dataclass(frozen=True, kw_only=True)
class Keypoints(Records):
    """Oriented regions with a vertex.

    A junction is split into its wedges because the background changes its kind: where a background edge meets a
    pattern's corner, the corner becomes a T or an arrow, but the wedge inside the pattern stays the same.

    Attributes:
        xy: `(N, 2)`.
        directions: `(N,)` the bisector of a wedge, or the direction into an end-stop's bar; NaN for a blob.
        widths: `(N,)` a wedge's angle. An end-stop is a wedge of width 0; NaN for a blob.
        sizes: `(N,)` a blob's radius, or the width of an end-stop's bar; NaN for a wedge.
        levels: `(N, C)` of the wedge, the bar or the disc.
        contrasts: `(N,)` the range of the feature's levels.
        ray_counts: `(N,)` the number of rays of the junction; 2 for the others.
        scores: `(N,)` those of the features.
    """

    xy: Tensor
    directions: Tensor
    widths: Tensor
    sizes: Tensor
    levels: Tensor
    contrasts: Tensor
    ray_counts: Tensor
    scores: Tensor


def detect_keypoints(images: Tensor, mask: Tensor | None, *, config: MatcherConfig) -> Keypoints:
    """The keypoints of `(B, C, H, W)` images that are in units of their noise, by image and best first."""
    features = detect_features(
        images,
        mask,
        kinds=("junction", "endstop", "blob"),
        threshold=config.keypoint_threshold,
        noise=1.0,
        config=config.features,
    )
    ray_counts = features.angles.isfinite().sum(1, keepdim=True)
    slots = torch.arange(4, device=ray_counts.device)
    next_angles = features.angles.gather(1, (slots + 1) % ray_counts.clamp(min=1))
    widths = (next_angles - features.angles) % math.tau
    directions = features.angles + torch.where(ray_counts == 1, math.pi, widths / 2)
    first_channel = features.levels[..., 0]
    contrasts = first_channel.nan_to_num(-math.inf).amax(1) - first_channel.nan_to_num(math.inf).amin(1)
    rows, slot = (slots < ray_counts.clamp(min=1)).nonzero().unbind(1)
    return Keypoints(
        batch=features.batch[rows],
        batch_size=features.batch_size,
        xy=features.xy[rows],
        directions=directions[rows, slot],
        widths=widths[rows, slot],
        sizes=features.radii.fmax(features.widths)[rows],
        levels=features.levels[rows, slot],
        contrasts=contrasts[rows],
        ray_counts=ray_counts[rows, 0].clamp(min=2),
        scores=features.scores[rows],
    )


def thin_keypoints(keypoints: Keypoints, config: MatcherConfig) -> Keypoints:
    """The best keypoints in each tile of each image, sorted by y."""
    column, row = (keypoints.xy / config.tile_size).floor().long().unbind(1)
    ranks = compute_group_ranks((keypoints.batch * 2**20 + row) * 2**20 + column, keypoints.scores)
    order = keypoints.xy[:, 1].argsort(stable=True)
    return keypoints[order[ranks[order] < config.keypoints_per_tile]]
