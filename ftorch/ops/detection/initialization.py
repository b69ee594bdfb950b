"""From template matches to poses: estimate each candidate's range, and score it by a projective check."""

from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.geometry.poses import make_poses
from ftorch.ops.backend import should_use_triton
from ftorch.ops.detection.objects import ObjectModels
from ftorch.ops.detection.pruning import PoseSlots, allocate_slots
from ftorch.ops.detection.pyramid import PyramidLayout
from ftorch.ops.detection.spherical_image import SphericalImage, make_ray_frames
from ftorch.ops.record_ops import register_record_op


class _Constants(NamedTuple):
    sample_count: int = 72
    range_sample_count: int = 18
    tolerance: float = 1.5  # in template pixels
    behind_penalty: float = 0.3  # for each sample behind a cluster of depth offsets, which an occluder cannot explain
    # The weights of the score's terms, relative to the inlier fraction.
    free_space_weight: float = -0.5
    missing_weight: float = -0.2
    out_of_view_weight: float = 0.6
    ring_weight: float = 0.5
    ground_weight: float = 0.4
    correlation_weight: float = 0.7


_CONSTANTS = _Constants()


class Candidates(NamedTuple):
    """The `T` best templates in each of `N` windows, for each of a group's `G` labels and each of `B` images.

    Attributes:
        rows: `(G, B, N)` the row of each window's center in its `PyramidLayout`.
        columns: `(G, B, N)` the column of its center.
        is_valid: `(G, B, N)` bool, false for padding.
        views: `(G, B, N, T)` each template's index among those of its label.
        scores: `(G, B, N, T)` the exact correlation scores.
    """

    rows: Tensor
    columns: Tensor
    is_valid: Tensor
    views: Tensor
    scores: Tensor


class _Windows(NamedTuple):
    """The image of each of `N` candidates, and the direction of its window's center."""

    batch: Tensor
    azimuths: Tensor
    elevations: Tensor


def _allocate_poses(candidates: Candidates, *_: object) -> PoseSlots:
    return allocate_slots(candidates.scores, *candidates.scores.flatten(2).shape)


@register_record_op(_allocate_poses)
def initialize_poses(
    candidates: Candidates,
    layout: PyramidLayout,
    image: SphericalImage,
    models: ObjectModels,
    labels: Tensor,
    view_rotations: Tensor,
) -> PoseSlots:
    """Put each candidate at the range that most of its surface implies, and score how well the image then agrees.

    Args:
        candidates: The matches of one group of objects.
        layout: That group's pyramid.
        image: The ranges that it was built from.
        models: The objects.
        labels: `(G,)` the group's labels.
        view_rotations: `(V, 3, 3)` of a label's templates, by direction and then by roll.

    Returns:
        `(G, B, N * T)` slots.
    """
    slots = _allocate_poses(candidates)
    if should_use_triton(image.ranges):
        from ftorch.kernels.detection import initialization as kernels

        kernels.initialize_poses(candidates, layout, image, models, labels, view_rotations, slots, _CONSTANTS)
        return slots
    slots.poses.copy_(make_poses(view_rotations[0], torch.ones_like(view_rotations[0, 0])))
    slots.scores.fill_(-torch.inf)
    is_valid = candidates.is_valid[..., None].expand_as(candidates.views)
    indices = group, batch, window, _ = is_valid.nonzero().unbind(1)
    rows, labels, views = candidates.rows[group, batch, window], labels[group], candidates.views[indices]
    first_azimuths, cell_angles, elevations, ranges = layout.centers[rows].T
    windows = _Windows(batch, first_azimuths + candidates.columns[group, batch, window] * cell_angles, elevations)
    direction_count, rotations = len(models.areas) // len(models.extents), view_rotations[views]
    maps = labels * direction_count + views // (len(view_rotations) // direction_count)
    points = (rotations @ models.samples[..., : _CONSTANTS.sample_count][maps]).permute(1, 2, 0).contiguous()
    points = points.unflatten(1, (-1, 3))  # two on the surface, one outside
    tolerance, (near, far) = _CONSTANTS.tolerance * layout.window.pixel_size, layout.gates[rows].T

    surface_points = points[:, : _CONSTANTS.range_sample_count // 3, :2].flatten(1, 2)
    measured, offsets = _measure_offsets(image, windows, surface_points, ranges)
    offsets = offsets.where((measured > near) & (measured < far), torch.nan)
    ranges = ranges + _estimate_mode(offsets / tolerance) * tolerance

    measured, offsets = _measure_offsets(image, windows, points, ranges)
    errors = offsets[:, :2].nan_to_num(-1e9, -1e9) / tolerance
    terms = (1 - errors.square()).clamp_(min=0).add_((errors - 1).clamp_(0, 1), alpha=_CONSTANTS.free_space_weight)
    terms.add_(measured[:, :2] == torch.inf, alpha=_CONSTANTS.missing_weight)
    terms.add_(measured[:, :2].isnan(), alpha=_CONSTANTS.out_of_view_weight)
    scores = terms.mean((0, 1)) + _CONSTANTS.correlation_weight * candidates.scores[indices]
    ring_errors = (offsets[:, 2] / tolerance).nan_to_num_(0.5)
    is_beneath = torch.zeros_like(ring_errors)
    if models.grounded:
        up, ring = rotations[..., 2].T, points[:, :, 2]
        heights = (ring * up[:, None]).sum(0) + models.extents[labels, 2] / 2
        ground_errors = (heights + offsets[:, 2] * (up[2] + up[1] * ring[1] / ranges)).div_(tolerance)
        is_beneath, on_ground = (heights < 0).float(), (1 - ground_errors.nan_to_num_(9, 9, 9).square_()).clamp_(min=0)
        scores += _CONSTANTS.ground_weight * _average_region(on_ground, is_beneath)
    scores += _CONSTANTS.ring_weight * _average_region(ring_errors.clamp_(0, 1), 1 - is_beneath)

    frames = make_ray_frames(windows.azimuths, windows.elevations)
    slots.poses.view(*is_valid.shape, 4, 4)[indices] = make_poses(frames @ rotations, frames[..., 2] * ranges[:, None])
    slots.scores.view(is_valid.shape)[indices] = scores
    return slots


def _measure_offsets(image: SphericalImage, windows: _Windows, points: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The ranges measured toward `(3, ..., N)` points of views at `ranges`, and how far beyond the points they are."""
    x, y, z = points[0], points[1], points[2] + ranges
    columns = image.find_columns((x / z).div_(windows.elevations.cos()).add_(windows.azimuths).nan_to_num_())
    rows = image.find_rows(windows.batch, (y / z).add_(windows.elevations).nan_to_num_())
    measured = image.read_ranges(rows.add_(columns))
    return measured, measured - z.square_().addcmul_(x, x).addcmul_(y, y).sqrt_()


def _estimate_mode(offsets: Tensor) -> Tensor:
    """The mean of the largest cluster of `(P, N)` offsets. Unlike a median, it tolerates a majority of occluders."""
    differences = (offsets - offsets[:, None]).nan_to_num_(-9)
    weights = (1 - differences.square()).clamp_(min=0)
    votes = weights.sum(1).sub_((differences - 1).clamp_(0, 1).sum(1), alpha=_CONSTANTS.behind_penalty)
    best = votes.masked_fill_(offsets.isnan(), -99).max(0, keepdim=True).indices
    members = weights.gather(0, best[None].expand(1, *offsets.shape))[0]
    return (members * offsets.nan_to_num()).sum(0) / members.sum(0).clamp(min=1e-6)


def _average_region(values: Tensor, region: Tensor) -> Tensor:
    return (values * region).sum(0) / (region.sum(0) + 1)
