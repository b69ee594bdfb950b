"""Object poses that may be in an image: padded between the stages, and as flat rows inside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.ops.detection.objects import ScoredPoses
from ftorch.ops.groups import compute_group_ranks


@dataclass(frozen=True)
class Hypotheses:
    """`K` slots for each of `B` images and `L` labels, so that no shape depends on the images' content.

    Attributes:
        images: The images that the hypotheses are about.
        poses: `(B, L, K, 4, 4)` from the object frame to the sensor's. Those of empty slots are finite.
        scores: `(B, L, K)` higher for better, and minus infinity in an empty slot.
        overflow: `(B,)` bool, whether the buffers of a `StaticPlan` were too small to propose them.
    """

    images: PreprocessedDepth
    poses: Tensor
    scores: Tensor
    overflow: Tensor | None = None

    @classmethod
    def from_rows(cls, images: PreprocessedDepth, rows: ScoredPoses, *, label_count: int, slot_count: int) -> Self:
        """The best `slot_count` rows of each image and label."""
        groups = rows.batch * label_count + rows.labels
        slots = groups * (slot_count + 1) + compute_group_ranks(groups, rows.scores).clamp(max=slot_count)
        shape = torch.Size((rows.batch_size, label_count, slot_count + 1))  # the last slot collects the other rows
        poses = torch.eye(4, device=slots.device).repeat(shape.numel(), 1, 1)
        poses[:, 2, 3] = 1
        scores = rows.scores.new_full((shape.numel(),), -torch.inf)
        poses[slots], scores[slots] = rows.poses, rows.scores
        return cls(images, poses.view(*shape, 4, 4)[:, :, :-1], scores.view(shape)[:, :, :-1])

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """The slots of several sets of hypotheses about the same images, with the `overflow` of the first."""
        poses, scores = torch.cat([part.poses for part in parts], 2), torch.cat([part.scores for part in parts], 2)
        return replace(parts[0], poses=poses, scores=scores)

    def to_rows(self) -> tuple[ScoredPoses, Tensor | None]:
        """The rows, and the `(N,)` flat indices of their slots. With a `StaticPlan`, every slot has a row: `None`."""
        (batch_size, label_count, slot_count), scores = self.scores.shape, self.scores.flatten()
        slots = None if self.images.plan else (scores > -torch.inf).nonzero()[:, 0]
        groups = (torch.arange(len(scores), device=scores.device) if slots is None else slots) // slot_count
        rows = ScoredPoses(
            batch=groups // label_count,
            batch_size=batch_size,
            labels=groups % label_count,
            poses=self.poses.flatten(0, 2) if slots is None else self.poses.flatten(0, 2)[slots],
            scores=scores if slots is None else scores[slots],
        )
        return rows, slots

    def update(self, rows: ScoredPoses, slots: Tensor | None) -> Self:
        """The hypotheses with the poses and scores of `rows`, which came from `to_rows`."""
        poses, scores = rows.poses, rows.scores
        if slots is not None:
            poses = self.poses.flatten(0, 2).index_put((slots,), poses)
            scores = self.scores.flatten().index_put((slots,), scores)
        return replace(self, poses=poses.view_as(self.poses), scores=scores.view_as(self.scores))
