"""Stage 5: one pose for each object, by greedy non-maximum suppression of the pixels that poses explain."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ftorch.matching.config import RangeDetectorConfig
from ftorch.matching.pose.verifier import VerifiedPoses
from ftorch.matching.templates.bank import TemplateBank
from ftorch.ops.detection.suppression import suppress_poses
from ftorch.ops.groups import argsort_by_group


class Suppressor(nn.Module):
    """Drops a pose if a better one, of any label, explains many of its inliers or occupies its position."""

    def __init__(self, bank: TemplateBank, config: RangeDetectorConfig) -> None:
        super().__init__()
        self.bank, self.config = bank, config

    def forward[Poses: VerifiedPoses](self, poses: Poses) -> Poses:
        """The remaining rows, by image and best first. Padded poses keep every row, and only their scores change."""
        order = argsort_by_group(poses.batch, self.compute_priorities(poses.scores, poses.inlier_areas))
        scores = suppress_poses(poses, order, self.bank.radii, self.bank.extents, self.config.max_overlap)
        if poses.is_padded:
            return replace(poses, scores=scores)
        order = argsort_by_group(poses.batch, scores)
        return poses[order[scores[order] > -torch.inf]]

    def compute_priorities(self, log_odds: Tensor, inlier_areas: Tensor) -> Tensor:
        """The order among conflicting poses."""
        return log_odds.add(inlier_areas.log(), alpha=self.config.area_weight)
