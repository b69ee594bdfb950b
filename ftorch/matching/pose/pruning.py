"""Selection of each label's best distinct hypotheses."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ftorch.core.precision import FixedDtypeModule
from ftorch.matching.config import PruningConfig
from ftorch.matching.hypotheses import Hypotheses
from ftorch.matching.templates.bank import TemplateBank
from ftorch.ops.detection.pruning import PoseSlots, prune_poses


class HypothesisPruner(FixedDtypeModule):
    """`prune_poses` for a bank's objects."""

    moments: Tensor
    radii: Tensor

    def __init__(self, bank: TemplateBank) -> None:
        super().__init__()
        points, moments = bank.points.cpu(), torch.eye(4).repeat(len(bank.names), 1, 1)
        centered = points - points.mean(1, keepdim=True)
        variances, axes = torch.linalg.eigh(centered.mT @ centered / points.shape[1])
        moments[:, :3, :3], moments[:, :3, 3] = axes * variances.clamp(min=0).sqrt()[:, None] @ axes.mT, points.mean(1)
        self.register_buffer("moments", bank.symmetries @ moments.to(bank.device)[:, None], persistent=False)
        self.register_buffer("radii", bank.radii, persistent=False)

    def forward(self, hypotheses: Hypotheses, config: PruningConfig, *, effort: float = 1.0) -> Hypotheses:
        """Keep `config.count * effort` slots, best first, without duplicates or low scores."""
        slots, config = (
            PoseSlots(hypotheses.poses, hypotheses.scores),
            replace(config, count=math.ceil(config.count * effort)),
        )
        poses, scores = prune_poses(slots, self.moments, self.radii, config)
        return replace(hypotheses, poses=poses, scores=scores)
