"""A cheap score of roughly refined poses, from statistics of their residuals, which selects those to keep."""

import torch
from torch import Tensor, nn

from ftorch.core.precision import FixedDtypeModule
from ftorch.ops.detection.evidence import FEATURE_COUNT, INITIAL_WEIGHTS

_BIAS = (-10.0, -7.2)
_HIDDEN_UNIT_COUNT = 32


class EvidenceScorer(FixedDtypeModule):
    """Turns features into the log-odds that a pose is right: a linear model, and an MLP whose output starts at zero."""

    def __init__(self, *, vehicles: bool) -> None:
        super().__init__()
        weights = torch.tensor(INITIAL_WEIGHTS)[:, int(vehicles)].clone()
        hidden = torch.randn(_HIDDEN_UNIT_COUNT, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
        self.weights, self.bias = nn.Parameter(weights), nn.Parameter(torch.tensor(_BIAS[vehicles]))
        self.hidden, self.hidden_bias = nn.Parameter(hidden), nn.Parameter(-0.3 * hidden.sum(1))
        self.output = nn.Parameter(torch.zeros(_HIDDEN_UNIT_COUNT))

    def forward(self, features: Tensor) -> Tensor:
        """`(N,)` log-odds from the `(N, FEATURE_COUNT)` result of `compute_evidence`."""
        correction = nn.functional.linear(features, self.hidden, self.hidden_bias).tanh() @ self.output
        return features @ self.weights + correction + self.bias
