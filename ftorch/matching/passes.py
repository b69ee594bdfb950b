"""The search of a batch in passes. A crowded image gets further ones, each on the pixels that are still unexplained."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ftorch.matching.pose.verifier import VerifiedPoses
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.ops.detection.suppression import exclude_inliers
from ftorch.ops.groups import argsort_by_group

if TYPE_CHECKING:
    from ftorch.matching.detector import RangeDetector


class BufferOverflowError(Exception):
    """The buffers of a `StaticPlan` were too small."""


class Pass(NamedTuple):
    """One run of the stages.

    Attributes:
        images: Those that were searched.
        poses: The suppressor's result.
        overflow: `(B,)` bool, whether the buffers of a `StaticPlan` were too small for an image; or `None`.
    """

    images: PreprocessedDepth
    poses: VerifiedPoses
    overflow: Tensor | None


class Search(NamedTuple):
    """The state after a pass.

    Attributes:
        latest: That pass.
        poses: Those of all passes that remain after suppression.
        counts: `(B, L)` the number of confident ones.
        is_growing: `(B,)` bool, whether an image needs another pass.
        overflow: `(B,)` bool, in any pass.
    """

    latest: Pass
    poses: VerifiedPoses
    counts: Tensor
    is_growing: Tensor
    overflow: Tensor


# Runs a pass on the same images with another `(B, H, W)` search mask.
PassFunction = Callable[[Tensor], Pass]


def start_search(detector: "RangeDetector", first: Pass) -> Search:
    """The state after the first pass."""
    counts = _count_confident(detector, first.poses)
    is_crowded = counts.amax(1) >= detector.config.crowded_count
    overflow = torch.zeros_like(is_crowded) if first.overflow is None else first.overflow.clone()
    return Search(first, first.poses, counts, is_crowded, overflow)


def continue_search(detector: "RangeDetector", search: Search, run_pass: PassFunction) -> Search:
    """Search the growing images again, without the pixels of their confident poses."""
    images, poses, _ = search.latest
    mask = images.search_mask & search.is_growing[:, None, None]
    mask = exclude_inliers(mask, images.sensor, poses, _is_confident(detector, poses))
    poses = search.poses.clone()  # a CUDA graph overwrites its outputs
    latest = run_pass(mask)
    poses = detector.suppressor(VerifiedPoses.cat([poses, latest.poses]))
    counts = _count_confident(detector, poses)
    is_growing = search.is_growing & (counts > search.counts).any(1)
    overflow = search.overflow if latest.overflow is None else search.overflow | latest.overflow
    return Search(latest, poses, counts, is_growing, overflow)


def finish_search(detector: "RangeDetector", first: Pass, run_pass: PassFunction, min_score: float) -> VerifiedPoses:
    """Run as many passes as the images need, with one host synchronization for each.

    Returns:
        The poses whose probability is at least `min_score`, by image and best first.

    Raises:
        BufferOverflowError: The images need a `StaticPlan` with a larger capacity.
    """
    search, pass_count = start_search(detector, first), 1
    while True:
        is_kept = select_poses(search.poses, min_score)
        flags = search.overflow, search.is_growing, is_kept
        overflow_count, growing_count, kept_count = torch.stack([flag.sum() for flag in flags]).tolist()
        if overflow_count:
            raise BufferOverflowError
        if not growing_count or pass_count >= detector.config.max_pass_count:
            break
        search, pass_count = continue_search(detector, search, run_pass), pass_count + 1
    poses = search.poses
    order = argsort_by_group(poses.batch.masked_fill(~is_kept, poses.batch_size), poses.scores)
    return replace(poses[order[:kept_count]], is_padded=False)


def select_poses(poses: VerifiedPoses, min_score: float) -> Tensor:
    """The `(N,)` mask of the rows that are no padding, and whose probability is at least `min_score`."""
    return poses.scores.sigmoid() >= min_score if min_score > 0 else poses.scores > -torch.inf


def _is_confident(detector: "RangeDetector", poses: VerifiedPoses) -> Tensor:
    return poses.scores.sigmoid() > detector.config.confident_score


def _count_confident(detector: "RangeDetector", poses: VerifiedPoses) -> Tensor:
    label_count = len(detector.names)
    counts = poses.batch.new_zeros(poses.batch_size * label_count)
    groups = poses.labels.add(poses.batch, alpha=label_count)
    return counts.scatter_add_(0, groups, _is_confident(detector, poses).long()).view(-1, label_count)
