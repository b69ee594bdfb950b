"""Stage 3: coarse-to-fine ICP, with fewer hypotheses and more rays at each step."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ftorch.core.precision import FixedDtypeModule
from ftorch.matching.config import IcpStage, RangeDetectorConfig
from ftorch.matching.hypotheses import Hypotheses, ScoredPoses
from ftorch.matching.pose.evidence import EvidenceScorer
from ftorch.matching.pose.pruning import HypothesisPruner
from ftorch.matching.pose.symmetry_hypotheses import list_near_symmetries
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.ops.detection.evidence import Evidence, sample_evidence
from ftorch.ops.detection.residuals import sample_icp_targets
from ftorch.ops.icp import refine_poses
from ftorch.ops.render import find_nearest_maps


class Refiner(FixedDtypeModule):
    """Refines proposals, tries the nearly symmetric poses of the best, and keeps the few that are worth verifying."""

    near_symmetries: Tensor
    is_near_symmetry: Tensor

    def __init__(self, atlas: DepthMapAtlas, config: RangeDetectorConfig) -> None:
        super().__init__()
        self.atlas, self.config, self.pruner = atlas, config, HypothesisPruner(atlas.bank)
        self.scorer = EvidenceScorer(vehicles=atlas.bank.grounded)
        transforms, is_valid = list_near_symmetries(atlas)
        self.register_buffer("near_symmetries", transforms, persistent=False)
        self.register_buffer("is_near_symmetry", is_valid, persistent=False)

    def forward(self, hypotheses: Hypotheses, *, effort: float = 1.0) -> Hypotheses:
        """The refined hypotheses, scored in log-odds by the evidence scorer."""
        return self.refine_best(self.refine_and_score(hypotheses, self.config.coarse_icp), effort=effort)

    def refine_best(self, hypotheses: Hypotheses, *, effort: float = 1.0) -> Hypotheses:
        """Everything after the first `refine_and_score`."""
        config, hypotheses = self.config, self.pruner(hypotheses, self.config.coarse_pruning, effort=effort)
        alternatives = self.apply_near_symmetries(hypotheses, math.ceil(config.ambiguous_count * effort))
        hypotheses = Hypotheses.cat([hypotheses, self.refine_and_score(alternatives, config.ambiguity_icp)])
        hypotheses = self.pruner(hypotheses, config.ambiguity_pruning, effort=effort)
        rows, slots = hypotheses.to_rows()
        hypotheses = hypotheses.update(self.refine_rows(hypotheses.images, rows, config.fine_icp), slots)
        return self.pruner(hypotheses, config.fine_pruning, effort=effort)

    def refine_and_score(self, hypotheses: Hypotheses, stage: IcpStage) -> Hypotheses:
        """Run ICP, and replace the scores by log-odds. Hypotheses that end outside the search mask are dropped."""
        rows, slots = hypotheses.to_rows()
        rows = self.refine_rows(hypotheses.images, rows, stage)
        features, search_fractions = self.compute_features(hypotheses.images, rows)
        is_kept = (search_fractions >= self.config.min_search_fraction) & (rows.scores > -torch.inf)
        scores = self.scorer(features).where(is_kept, -torch.inf)
        return hypotheses.update(replace(rows, scores=scores), slots)

    def refine_given_poses(self, images: PreprocessedDepth, rows: ScoredPoses, *, multistart: bool) -> ScoredPoses:
        """Refine each row, with no pruning. With `multistart`, the best of 15 translated copies of it goes on."""
        config = self.config
        if multistart:
            axes = torch.eye(3, device=rows.poses.device)
            corners = torch.cartesian_prod(*[axes.new_tensor([-1, 1]) / math.sqrt(3)] * 3)
            offsets = torch.cat([0 * axes[:1], axes, -axes, corners]) * config.multistart_radius
            starts = rows[torch.arange(len(rows), device=axes.device).repeat_interleave(len(offsets))]
            starts.poses[:, :3, 3] += offsets.repeat(len(rows), 1) * self.atlas.bank.radii[starts.labels, None]
            starts = self.refine_rows(images, self.refine_rows(images, starts, config.coarse_icp), config.ambiguity_icp)
            scores = self.scorer(self.compute_features(images, starts)[0]).view(len(rows), len(offsets))
            scores[:, 0] += config.given_pose_bonus
            rows = starts[scores.argmax(1) + len(offsets) * torch.arange(len(rows), device=axes.device)]
        return self.refine_rows(images, self.refine_rows(images, rows, config.coarse_icp), config.fine_icp)

    def refine_rows(self, images: PreprocessedDepth, rows: ScoredPoses, stage: IcpStage) -> ScoredPoses:
        """Fit each pose to the rays that it covers at the start."""
        poses = refine_poses(
            self.atlas.maps,
            rows.poses,
            rows.labels,
            sample_icp_targets(images, self.atlas.models, rows, stage.ray_count),
            tolerance_scales=stage.tolerance_scales,
            ground_weight=self.config.ground_weight * self.atlas.bank.grounded,
        )
        return replace(rows, poses=poses)

    def compute_features(self, images: PreprocessedDepth, rows: ScoredPoses) -> Evidence:
        """The evidence scorer's input."""
        return sample_evidence(images, self.atlas.models, rows, self.config.scored_ray_count)

    def apply_near_symmetries(self, hypotheses: Hypotheses, count: int) -> Hypotheses:
        """The nearly symmetric poses of the hypotheses in the first `count` slots."""
        poses, scores = hypotheses.poses[:, :, :count], hypotheses.scores[:, :, :count]
        labels = torch.arange(scores.shape[1], device=scores.device)[:, None].expand_as(scores)
        maps = find_nearest_maps(self.atlas.maps, poses.flatten(0, 2), labels.flatten()).view_as(scores)
        poses = poses[:, :, :, None] @ self.near_symmetries[maps]
        scores = scores[..., None].where(self.is_near_symmetry[maps], -torch.inf)
        return replace(hypotheses, poses=poses.flatten(2, 3), scores=scores.flatten(2))
