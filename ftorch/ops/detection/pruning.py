"""Selection of each label's best distinct poses.

Poses are compared by the RMS distance between corresponding surface points, up to the object's symmetries. That
distance is Euclidean in 12 dimensions (Bregier et al., "Defining the pose of any 3D rigid object and an associated
distance", IJCV 2018), so all pairs cost one matrix product.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_triton
from ftorch.ops.record_ops import register_record_op
from ftorch.ops.topk import stable_topk

_SHORTLIST_FACTOR = 4
_MAX_CROWDING_DISTANCE = 0.5  # between centroids, in object radii
_ALWAYS_KEPT_COUNT = 2
_ROW_CHUNK_SIZE = 512  # keeps memory linear in the number of poses


@dataclass(frozen=True, kw_only=True)
class PruningConfig:
    """One selection of the best distinct hypotheses of each label. Scores are those of the preceding step.

    Attributes:
        count: The number of hypotheses that are kept at `effort=1`.
        min_score: Lower hypotheses are dropped, except the best two, so that `min_score=0` returns a best guess.
        min_distance: In object radii. A hypothesis is a duplicate if the RMS distance of its surface from that of a
            better one is smaller.
        crowding_penalty: Subtracted from the score for each better hypothesis at the same position, so that one object
            cannot take every slot.
    """

    count: int
    min_score: float
    min_distance: float
    crowding_penalty: float


class PoseSlots(NamedTuple):
    """`(..., 4, 4)` poses and their scores, which are minus infinity in an empty slot."""

    poses: Tensor
    scores: Tensor


def allocate_slots(like: Tensor, *shape: int) -> PoseSlots:
    """Uninitialized slots with the dtype and the device of `like`."""
    return PoseSlots(like.new_empty(*shape, 4, 4), like.new_empty(shape))


def _allocate_pruned(slots: PoseSlots, moments: Tensor, radii: Tensor, config: PruningConfig) -> PoseSlots:
    return allocate_slots(slots.poses, *slots.scores.shape[:2], min(config.count, slots.scores.shape[2]))


@register_record_op(_allocate_pruned)
def prune_poses(slots: PoseSlots, moments: Tensor, radii: Tensor, config: PruningConfig) -> PoseSlots:
    """Keep `config.count` of `(B, L, K)` slots, best first, without duplicates or low scores.

    Args:
        slots: The poses of each image and label.
        moments: `(L, S, 4, 4)`. Times a pose, each gives a symmetric copy's scaled principal axes and its centroid.
        radii: `(L,)` in meters.
        config: The thresholds.
    """
    shortlist = stable_topk(slots.scores, _SHORTLIST_FACTOR * config.count)
    if should_use_triton(radii):
        from ftorch.kernels.detection import pruning as kernels

        pruned = _allocate_pruned(slots, moments, radii, config)
        kernels.prune_poses(
            slots, shortlist, moments, radii, config, pruned, _MAX_CROWDING_DISTANCE, _ALWAYS_KEPT_COUNT
        )
        return pruned
    poses, scores = _gather_slots(slots, shortlist)
    embeddings = _embed_poses(poses, moments) / radii[:, None, None, None]
    is_counted = torch.ones_like(scores, dtype=torch.bool)
    is_duplicate = _count_earlier_neighbors(embeddings.flatten(3), is_counted, config.min_distance) > 0
    neighbor_counts = _count_earlier_neighbors(embeddings[..., 3], ~is_duplicate, _MAX_CROWDING_DISTANCE)
    is_low = (scores < config.min_score) & (torch.arange(scores.shape[2], device=scores.device) >= _ALWAYS_KEPT_COUNT)
    scores = scores.masked_fill(is_duplicate | is_low, -torch.inf)
    best = stable_topk(scores - config.crowding_penalty * neighbor_counts, config.count)
    return _gather_slots(PoseSlots(poses, scores), best)


def _gather_slots(slots: PoseSlots, indices: Tensor) -> PoseSlots:
    return PoseSlots(slots.poses.take_along_dim(indices[..., None, None], 2), slots.scores.gather(2, indices))


def _embed_poses(poses: Tensor, moments: Tensor) -> Tensor:
    """`(B, L, K, 3, 4)`, of the symmetric copy whose axes are nearest to the sensor's."""
    alignments = poses[..., :3, :3].mT.flatten(3) @ moments[..., :3, :3].flatten(2).mT
    labels = torch.arange(poses.shape[1], device=poses.device)[:, None]
    return poses[..., :3, :] @ moments[labels, alignments.argmax(3)]


def _count_earlier_neighbors(points: Tensor, mask: Tensor, radius: float) -> Tensor:
    """For each of `(..., K, D)` points, the number of earlier ones within `radius` that are in the `(..., K)` mask."""
    points = points.double()  # the expanded square cancels badly for objects that are many radii away
    squared_norms, counts = points.square().sum(-1, keepdim=True), []
    for start in range(0, max(1, points.shape[-2]), _ROW_CHUNK_SIZE):
        end = start + _ROW_CHUNK_SIZE
        distances = (points[..., start:end, :] @ points[..., :end, :].mT).mul_(-2)
        distances.add_(squared_norms[..., start:end, :]).add_(squared_norms[..., :end, :].mT)
        counts.append(((distances < radius**2).tril_(start - 1) & mask[..., None, :end]).sum(-1))
    return torch.cat(counts, -1)
