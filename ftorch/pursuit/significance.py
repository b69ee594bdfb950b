"""The stopping rule: a test of whether a match is better than the best chance match of the search."""

import math

import torch
from torch import Tensor

from ftorch.ops.likelihood_ratio import score_likelihood_ratios
from ftorch.pursuit.config import PursuitConfig
from ftorch.pursuit.costs import GAIN, OFFSET

_RANK_PENALTY = 2.0**20  # exceeds the cost of any significant match


class SignificanceTest:
    """Scores matches by their log-likelihood ratio over a threshold. A score of 1 or more is significant.

    The threshold is a Bonferroni correction for the `placement_count` pairs of position and template.
    """

    def __init__(self, placement_count: int, config: PursuitConfig, device: torch.device) -> None:
        clutter = config.clutter_weight * math.log(max(1, placement_count / config.clutter_placement_count))
        self.threshold = math.log(placement_count / config.false_alarm_rate) + clutter
        self.model, self.subpixel_shift = config.likelihood_model, config.subpixel_shift
        self._rank_penalty = torch.full((1, 1), _RANK_PENALTY, dtype=torch.float64, device=device)

    def score_matches(self, patches: Tensor, fitted: Tensor, *, subpixel: bool) -> tuple[Tensor, Tensor]:
        """`(N,)` scores and `(N, h, w)` log ratios; with `subpixel`, at the best of nine subpixel shifts."""
        shift = self.subpixel_shift if subpixel else 0.0
        return score_likelihood_ratios(patches, fitted, self.model, threshold=self.threshold, subpixel_shift=shift)

    def rerank_costs(self, costs: Tensor, scores: Tensor) -> Tensor:
        """`(B, K)` float64 sort keys: significant matches first, and each kind by cost.

        With half of a template occluded, chance matches often cost less than it does, but they are not significant.
        """
        return costs.addcmul(scores < 1, self._rank_penalty)


def apply_fits(templates: Tensor, fits: Tensor) -> Tensor:
    """`gain * template + offset`, for `(N, h, w)` templates and `(N, 3)` fits."""
    return fits[:, OFFSET, None, None].addcmul(templates, fits[:, GAIN, None, None])
