"""From the peaks of a point pair vote to poses, scored by a projective check of a few points."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.geometry.pixels import find_pixels
from ftorch.geometry.poses import make_poses
from ftorch.ops.detection.images import DepthImages, can_project_in_kernels
from ftorch.ops.detection.objects import ObjectModels
from ftorch.ops.detection.oriented_points import OrientedPoints, SmoothedDepth, gather_cells, get_cell_stride
from ftorch.ops.detection.pruning import PoseSlots, allocate_slots
from ftorch.ops.record_ops import register_record_op
from ftorch.ops.render import find_nearest_maps
from ftorch.ops.voting import ANGLE_BIN_COUNT


class _Constants(NamedTuple):
    min_vote_count: int = 2
    sample_count: int = 36
    depth_tolerance: float = 0.12  # in object radii; a vote's pose is off by up to half a voxel and half an angle bin
    min_view_cosine: float = 0.94  # to the nearest direction of the bank's views
    free_space_weight: float = 0.7  # relative to the inlier fraction
    ring_weight: float = 0.2
    bin_angle: float = math.tau / ANGLE_BIN_COUNT


_CONSTANTS = _Constants()


class Votes(NamedTuple):
    """The `K` peaks of each of an image's `R` reference points.

    Attributes:
        peaks: `(3, B * R, K)` from `vote_point_pairs`.
        scene_points: `(B, R, 3)` the reference points.
        scene_frames: `(B, R, 3, 3)` their tangents and normals, as rows.
        model_points: `(M, 3)` the points that the peaks refer to, in the object frame.
        model_frames: `(M, 3, 3)` their tangents and normals.
    """

    peaks: Tensor
    scene_points: Tensor
    scene_frames: Tensor
    model_points: Tensor
    model_frames: Tensor


def _allocate_poses(votes: Votes, *_: object) -> PoseSlots:
    batch_size, reference_count, _coordinate_count = votes.scene_points.shape
    return allocate_slots(votes.scene_points, batch_size, reference_count * votes.peaks.shape[2])


@register_record_op(_allocate_poses)
def score_votes(
    votes: Votes,
    images: DepthImages,
    smoothed: SmoothedDepth,
    surface: OrientedPoints,
    models: ObjectModels,
    label: int,
) -> PoseSlots:
    """The `(B, R * K)` poses of one label, each of which maps an oriented model point onto a reference point.

    A score is the fraction of the surface that agrees in depth and normal, less the fraction in free space.
    """
    stride, size = get_cell_stride(images), (smoothed.depth.shape[1], smoothed.depth.shape[2])
    if can_project_in_kernels(images.depth, images.sensor):
        from ftorch.kernels.detection import vote_scoring as kernels

        slots = _allocate_poses(votes)
        kernels.score_votes(votes, images, smoothed, surface, models, label, stride, slots, _CONSTANTS)
        return slots
    poses, vote_counts = _make_poses(votes)
    rotations, translations = poses[..., :3, :3], poses[..., :3, 3:]
    maps = find_nearest_maps(models.maps, poses.flatten(0, 1), vote_counts.new_full((1,), label)).view_as(vote_counts)
    points = _rotate_samples(rotations, models.samples, maps).add_(translations)
    x, y, expected = images.sensor.project(points.mT)
    x = images.sensor.wrap_columns(x, images.size[1])
    cells, in_view = find_pixels(images.sensor, x / stride, y / stride, expected, size)
    measured, searched, is_support = (
        field.gather(1, cells.flatten(1)).view_as(cells)
        for field in (smoothed.depth.flatten(1), surface.points[:, 2], surface.is_support)
    )
    errors = (measured - expected).div_(_CONSTANTS.depth_tolerance * models.maps.radii[label])
    normals = _rotate_samples(rotations, models.normals, maps)
    cosines = normals.mul_(gather_cells(surface.normals, cells)).sum(2)
    inliers = (1 - errors.square()).clamp_(min=0).mul_(cosines.mul_(2).sub_(1).clamp_(min=0))
    inliers = inliers.add_(searched * 0).nan_to_num_().mul_(in_view).mean(2) * 1.5  # ring samples have no normal
    is_free = errors.nan_to_num_(0, 1.5).sub_(1).clamp_(0, 1).maximum(is_support).mul_(in_view)
    free_fractions = is_free.unflatten(2, (-1, 3)).mean(2)
    scores = inliers * (1 + _CONSTANTS.ring_weight * free_fractions[..., 2])
    scores -= _CONSTANTS.free_space_weight * free_fractions[..., :2].mean(2)
    view_products = ((rotations * translations).sum(2) * models.maps.rotations[maps, 2]).sum(2)
    is_valid = view_products > _CONSTANTS.min_view_cosine * translations.norm(dim=(2, 3))
    return PoseSlots(poses, scores.where(is_valid & (vote_counts >= _CONSTANTS.min_vote_count), -torch.inf))


def _rotate_samples(rotations: Tensor, samples: Tensor, maps: Tensor) -> Tensor:
    """`(B, K, 3, P)` from the first samples of `(B, K)` maps. On a CPU, so many small matrix products are slower."""
    x, y, z = (
        samples[..., : _CONSTANTS.sample_count].index_select(0, maps.flatten()).unflatten(0, maps.shape).split(1, 2)
    )
    return (rotations[..., :1] * x).addcmul_(rotations[..., 1:2], y).addcmul_(rotations[..., 2:], z)


def _make_poses(votes: Votes) -> tuple[Tensor, Tensor]:
    """The `(B, R * K, 4, 4)` poses and their vote counts."""
    vote_counts, model_points, angle_bins = votes.peaks.unflatten(1, votes.scene_points.shape[:2])
    angles = angle_bins[..., None] * _CONSTANTS.bin_angle
    cos, sin, (u, v, normals) = angles.cos(), angles.sin(), votes.model_frames[model_points].unbind(-2)
    rotations = votes.scene_frames.mT[:, :, None] @ torch.stack([cos * u - sin * v, sin * u + cos * v, normals], -2)
    translations = votes.scene_points[:, :, None] - (rotations * votes.model_points[model_points][..., None, :]).sum(-1)
    return make_poses(rotations, translations).flatten(1, 2), vote_counts.flatten(1)
