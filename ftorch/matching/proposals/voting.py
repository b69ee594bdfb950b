"""Pose proposals by geometric hashing of oriented point pairs, which finds objects that show no depth edges."""

import math
from typing import cast

import torch
from torch import nn

from ftorch.matching.config import RangeDetectorConfig
from ftorch.matching.hypotheses import Hypotheses
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.matching.templates.pair_table import DISTANCE_STEP, PairTable
from ftorch.ops.detection.oriented_points import compute_oriented_points, smooth_depth
from ftorch.ops.detection.scene_pairs import PairSampling, sample_scene_pairs
from ftorch.ops.detection.vote_scoring import Votes, score_votes
from ftorch.ops.voting import vote_point_pairs

_MIN_PAIR_DISTANCE = 0.06  # in diameters


class VotingProposer(nn.Module):
    """Proposes the poses that each label's point pairs vote for, scored by a projective check of a few points."""

    def __init__(self, atlas: DepthMapAtlas, config: RangeDetectorConfig) -> None:
        super().__init__()
        self.atlas, self.config = atlas, config
        self.tables = nn.ModuleList(PairTable(atlas, label) for label in range(len(atlas.bank.names)))

    def forward(self, images: PreprocessedDepth, *, effort: float = 1.0) -> Hypotheses:
        config, smoothed, tables, slots = self.config, smooth_depth(images), cast(list[PairTable], self.tables), {}
        for diameter in dict.fromkeys([table.diameter for table in tables]):
            surface = compute_oriented_points(images, smoothed, diameter, config.normal_radius)
            sampling = PairSampling(
                reference_count=math.ceil(config.reference_count * effort),
                pair_count=config.pairs_per_reference,
                min_distance=_MIN_PAIR_DISTANCE * diameter,
                max_distance=config.max_pair_distance * diameter,
                distance_step=DISTANCE_STEP * diameter,
            )
            pairs = sample_scene_pairs(images, smoothed, surface, sampling)
            for label, table in enumerate(tables):
                if table.diameter == diameter:
                    peaks = vote_point_pairs(table.buckets, pairs.keys, pairs.angle_bins, config.peaks_per_reference)
                    votes = Votes(peaks, pairs.points, pairs.frames, table.points, table.frames)
                    slots[label] = score_votes(votes, images, smoothed, surface, self.atlas.models, label)
        poses, scores = (torch.stack([slots[label][part] for label in range(len(tables))], 1) for part in (0, 1))
        return Hypotheses(images, poses, scores)
