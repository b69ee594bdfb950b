"""The oriented point pairs of range images."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.geometry.poses import make_normal_frames
from ftorch.ops.backend import should_use_triton
from ftorch.ops.detection.images import DepthImages
from ftorch.ops.detection.oriented_points import OrientedPoints, SmoothedDepth, gather_cells, get_cell_stride
from ftorch.ops.record_ops import register_record_op
from ftorch.ops.voting import ANGLE_BIN_COUNT, DISTANCE_BIN_COUNT, FEATURE_ANGLE_BIN_COUNT, hash_point_pairs


class PairSampling(NamedTuple):
    """Which pairs to take. Lengths are in meters.

    Attributes:
        reference_count: `R`, in each image.
        pair_count: `P`, for each reference point.
        min_distance: From a reference point to its partners, across the line of sight.
        max_distance: The same.
        distance_step: As for `hash_point_pairs`.
    """

    reference_count: int
    pair_count: int
    min_distance: float
    max_distance: float
    distance_step: float


class ScenePairs(NamedTuple):
    """`(B, R, 3)` reference points, their `(B, R, 3, 3)` frames, and their pairs' `(B * R, P)` keys and angle bins."""

    points: Tensor
    frames: Tensor
    keys: Tensor
    angle_bins: Tensor


def _allocate_pairs(
    images: DepthImages, smoothed: SmoothedDepth, surface: OrientedPoints, sampling: PairSampling
) -> ScenePairs:
    depth, shape = images.depth, (len(images.depth), sampling.reference_count)
    keys = depth.new_empty(shape[0] * shape[1], sampling.pair_count, dtype=torch.int32)
    angle_bins = torch.empty_like(keys, dtype=torch.int16)
    return ScenePairs(depth.new_empty(*shape, 3), depth.new_empty(*shape, 3, 3), keys, angle_bins)


@register_record_op(_allocate_pairs)
def sample_scene_pairs(
    images: DepthImages, smoothed: SmoothedDepth, surface: OrientedPoints, sampling: PairSampling
) -> ScenePairs:
    """Pair each reference point with the cells of a fixed spiral around it, and hash the pairs.

    The reference points are uniform in the image, not on the surface, on which the far background would take most.
    """
    (_, height, width), device, stride = smoothed.depth.shape, smoothed.depth.device, get_cell_stride(images)
    cumulative_counts = (surface.points[:, 2] == surface.points[:, 2]).cumsum(1, dtype=torch.int32)
    if should_use_triton(images.depth):
        from ftorch.kernels.detection import scene_pairs as kernels

        pairs = _allocate_pairs(images, smoothed, surface, sampling)
        bin_counts = DISTANCE_BIN_COUNT, FEATURE_ANGLE_BIN_COUNT, ANGLE_BIN_COUNT
        kernels.sample_scene_pairs(images, smoothed, surface, sampling, cumulative_counts, stride, pairs, *bin_counts)
        return pairs
    strata = torch.arange(sampling.reference_count, device=device)
    ranks = (strata * 65536 + strata * 40503 % 65536) * cumulative_counts[:, -1:] // (len(strata) * 65536)
    references = torch.searchsorted(cumulative_counts, ranks.int(), right=True).clamp_(max=height * width - 1)

    steps = torch.arange(sampling.pair_count, device=device)
    radii = sampling.min_distance + (sampling.max_distance - sampling.min_distance) / len(steps) * steps
    angles = steps * (math.pi * (3 - math.sqrt(5)))
    scales = (1 / stride / smoothed.depth.flatten(1).gather(1, references)).nan_to_num_()[..., None]
    x_angle, y_angle = images.sensor.pixel_angles
    x = (scales * (radii * angles.cos() / x_angle)).round_().long().add_(references[..., None] % width)
    y = (scales * (radii * angles.sin() / y_angle)).round_().long().add_(references[..., None] // width)
    x = x % width if images.sensor.wraps(images.size[1]) else x.clamp_(0, width - 1)
    partners = y.clamp_(0, height - 1).mul_(width).add_(x)

    points, normals = (gather_cells(field, references[..., None]) for field in (surface.points, surface.voting_normals))
    frames = make_normal_frames(normals[..., 0].nan_to_num())
    keys, angle_bins = hash_point_pairs(
        (frames @ gather_cells(surface.points, partners).sub_(points)).flatten(0, 1),
        (frames @ gather_cells(surface.voting_normals, partners)).flatten(0, 1),
        sampling.distance_step,
    )
    return ScenePairs(points[..., 0].nan_to_num(sampling.max_distance), frames, keys, angle_bins)
