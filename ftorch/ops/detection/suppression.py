"""The pixels that poses explain: suppression of the poses that share them, and their exclusion from a search."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ftorch.geometry.sensors import Sensor
from ftorch.ops.backend import should_use_triton
from ftorch.ops.detection.crops import CROP_SIZE
from ftorch.ops.detection.images import can_project_in_kernels
from ftorch.ops.detection.objects import ScoredPoses
from ftorch.ops.nms import apply_nms
from ftorch.ops.record_ops import register_record_op

_ROW_CHUNK_SIZE = 512
_PAIR_CHUNK_SIZE = 1 << 15
_MIN_SEPARATION = 1 / 8  # between two origins, as a fraction of the thinner object's thickness
_EXCLUSION_STRIDE = 2  # in pixels


@dataclass(frozen=True, kw_only=True)
class PosesWithInliers(ScoredPoses):
    """Poses with the rays that end on them.

    Attributes:
        inlier_masks: `(N, CROP_SIZE**2)` bool, in the pose's crop.
        inlier_directions: `(N, 3, 48)` evenly sampled rays among them.
        homographies: `(N, 3, 3)` from rays to the crop.
    """

    inlier_masks: Tensor
    inlier_directions: Tensor
    homographies: Tensor


@register_record_op(lambda rows, *_: torch.empty_like(rows.scores))
def suppress_poses(rows: PosesWithInliers, order: Tensor, radii: Tensor, extents: Tensor, max_overlap: float) -> Tensor:
    """Greedily suppress each pose whose inliers or whose position a kept pose of its image shares.

    Args:
        rows: Those with a score of minus infinity take no part.
        order: `(N,)` the rows by image, and then by descending priority.
        radii: `(L,)` of the objects.
        extents: `(L, 3)` of their bounding boxes.
        max_overlap: The fraction of a pose's inliers that an earlier pose may explain too.

    Returns:
        The `(N,)` scores, with minus infinity for the suppressed poses.
    """
    if should_use_triton(rows.scores):
        from ftorch.kernels.detection import suppression as kernels

        return kernels.suppress_poses(rows, order, radii, extents, max_overlap, _MIN_SEPARATION, CROP_SIZE)
    order = order[rows.scores[order] > -torch.inf]
    ordered, scores = rows[order], torch.full_like(rows.scores, -torch.inf)
    earlier, later = _list_nearby_pairs(ordered, radii[ordered.labels])
    centers, thicknesses = ordered.poses[:, :3, 3], extents.amin(1)[ordered.labels]
    min_distances = thicknesses[earlier].minimum(thicknesses[later]) * _MIN_SEPARATION
    chunks = zip(earlier.split(_PAIR_CHUNK_SIZE), later.split(_PAIR_CHUNK_SIZE), strict=True)
    overlaps = [_is_explained(ordered, first, ordered.inlier_directions[second]).sum(1) for first, second in chunks]
    is_conflict = torch.cat(overlaps) > max_overlap * rows.inlier_directions.shape[2]
    is_conflict |= (centers[earlier] - centers[later]).norm(dim=1) < min_distances
    kept = order[apply_nms(len(order), earlier[is_conflict], later[is_conflict])]
    return scores.index_put_((kept,), rows.scores[kept])


@register_record_op(lambda search_mask, *_: search_mask.new_empty(search_mask.shape))
def exclude_inliers(search_mask: Tensor, sensor: Sensor, rows: PosesWithInliers, is_excluded: Tensor) -> Tensor:
    """A `(B, H, W)` mask without the inliers of the `(N,)` excluded rows."""
    if can_project_in_kernels(search_mask, sensor):
        from ftorch.kernels.detection import suppression as kernels

        return kernels.exclude_inliers(search_mask, sensor, rows, is_excluded, _EXCLUSION_STRIDE, CROP_SIZE)
    batch_size, height, width = search_mask.shape
    y, x = (torch.arange(0, length, _EXCLUSION_STRIDE, device=search_mask.device) + 0.5 for length in (height, width))
    rays = sensor.rays(x, y[:, None]).flatten(0, 1).T.contiguous()
    is_explained = search_mask.new_zeros(batch_size, len(y), len(x))
    for row in is_excluded.nonzero():
        is_explained[rows.batch[row]] |= _is_explained(rows, row, rays).view(len(y), len(x))
    for dim in (1, 2):
        is_explained = is_explained.repeat_interleave(_EXCLUSION_STRIDE, dim)
    return search_mask & ~is_explained[:, :height, :width]


def _list_nearby_pairs(rows: ScoredPoses, radii: Tensor) -> tuple[Tensor, Tensor]:
    """The rows `(earlier, later)` of one image whose bounding spheres intersect."""
    centers, indices, pairs = rows.poses[:, :3, 3], torch.arange(len(rows), device=radii.device), []
    for later in indices.split(_ROW_CHUNK_SIZE):
        distances = sum((axis[later, None] - axis).square_() for axis in centers.T)
        is_near = (distances < (radii[later, None] + radii).square_()) & (rows.batch[later, None] == rows.batch)
        positions, earlier = (is_near & (indices < later[:, None])).nonzero().T
        pairs.append(torch.stack([earlier, later[positions]]))
    earlier, later = torch.cat(pairs, 1)
    return earlier, later


def _is_explained(rows: PosesWithInliers, indices: Tensor, directions: Tensor) -> Tensor:
    """`(M, P)`: whether each of `(M, 3, P)` rays crosses an inlier cell of its row's crop, given `(M,)` indices."""
    points = rows.homographies[indices] @ directions
    xy = (points[:, :2] / points[:, 2:]).nan_to_num_(2).add_(1).mul_(CROP_SIZE / 2).floor_()
    cells = xy.clamp(0, CROP_SIZE - 1)
    flat_cells = cells[:, 0].add(cells[:, 1], alpha=CROP_SIZE).long().add_(indices[:, None] * CROP_SIZE**2)
    return rows.inlier_masks.take(flat_cells) & (cells == xy).all(1) & (points[:, 2] > 0)
