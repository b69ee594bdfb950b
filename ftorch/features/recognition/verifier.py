"""The verifier: a network that scores the evidence at a pattern's points, whatever their layout."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from ftorch.features.recognition.evidence import POINT_INPUT_COUNT, POSE_INPUT_COUNT, Evidence
from ftorch.features.recognition.patterns import CONTOUR_POINT_COUNT

SHIPPED_WEIGHTS = Path(__file__).with_name("verifier_weights.pth")
_WIDTH = 32
_CONTOUR_ANCHOR_COUNT, _INTERIOR_ANCHOR_COUNT = 24, 8
_REGION_SIGMA, _CONTEXT_SIGMA = 0.06, 0.2  # in diameters


class PatternVerifier(nn.Module):
    """Pools points into regions, and regions into one score, as in PointNet++ (Qi et al., NeurIPS 2017).

    The regions let it tell an occluded side, or a stretch without contrast, from agreement that is scattered by chance.
    `python -m benchmarks.locate_verifier` trains it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.point_layers = _make_layers(POINT_INPUT_COUNT)
        self.region_layers = _make_layers(3 * _WIDTH)
        self.pose_layers = nn.Sequential(_make_layers(3 * _WIDTH + POSE_INPUT_COUNT), nn.Linear(_WIDTH, 1))

    @classmethod
    def from_shipped_weights(cls) -> "PatternVerifier":
        """The trained verifier. Building it does not advance the random number generator."""
        with torch.device("meta"):
            verifier = cls()
        verifier.load_state_dict({name: value.clone() for name, value in _read_weights().items()}, assign=True)
        return verifier.requires_grad_(False)

    def forward(self, evidence: Evidence) -> Tensor:
        """The `(K,)` log-odds that each hypothesis is correct."""
        positions, points = evidence.positions, self.point_layers(evidence.point_inputs)
        interior_anchors = positions[:, CONTOUR_POINT_COUNT : CONTOUR_POINT_COUNT + _INTERIOR_ANCHOR_COUNT]
        anchors = torch.cat([positions[:, :_CONTOUR_ANCHOR_COUNT], interior_anchors], 1)
        regions = _pool_neighbors(points, positions, anchors, _REGION_SIGMA)
        context, mean = _pool_neighbors(regions, anchors, anchors, _CONTEXT_SIGMA), points.mean(1, keepdim=True)
        regions = self.region_layers(torch.cat([regions, context, mean.expand_as(regions)], 2))
        return self.pose_layers(torch.cat([mean[:, 0], regions.mean(1), regions.amax(1), evidence.pose_inputs], 1))[
            :, 0
        ]


def _make_layers(input_count: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_count, _WIDTH), nn.ReLU(True), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(True))


def _pool_neighbors(values: Tensor, positions: Tensor, anchors: Tensor, sigma: float) -> Tensor:
    """The Gaussian-weighted mean of `values` around each anchor."""
    logits = torch.baddbmm(
        positions.square().sum(2)[:, None], anchors, positions.mT, beta=-0.5 / sigma**2, alpha=sigma**-2
    )
    # The floor keeps the weights away from subnormal numbers, which are slow.
    return (logits - logits.amax(2, keepdim=True)).clamp_(min=-20).softmax(2) @ values


@cache
def _read_weights() -> dict[str, Tensor]:
    return torch.load(SHIPPED_WEIGHTS, map_location="cpu", weights_only=True)
