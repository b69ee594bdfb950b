"""The learned verifier: the log-odds that a hypothesis is a true match, for any object."""

from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from ftorch.core.files import PathLike, load_model, save_model
from ftorch.core.precision import FixedDtypeModule
from ftorch.ops.contour_features import (
    INNER_CHANNELS,
    OUTLINE_CHANNELS,
    STATISTIC_COUNT,
    SURFACE_CHANNELS,
    ContourFeatures,
    extract_contour_features,
)
from ftorch.shapes.gradients import GradientPyramid
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.samples import ContourSamples, Deformation

DEFAULT_WEIGHTS = Path(__file__).with_name("verifier.pt")

_OUTLINE_WIDTH, _INNER_WIDTH, _SURFACE_WIDTH, _HEAD_WIDTH = 24, 12, 16, 64
_SAMPLES_PER_ARC = 4
_SUMMARY_CHANNELS = STATISTIC_COUNT + 4


class ShapeVerifier(FixedDtypeModule):
    """Maps the result of `extract_features` to log-odds. `ShapeVerifier.load()` has the weights that ftorch ships.

    Each sample is embedded alone and the embeddings are pooled, as in Qi et al., "PointNet", CVPR 2017. The outline's
    are first pooled over arcs, and each arc sees its neighbors, so that the network can tell one continuous edge from
    a chain of unrelated ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outline = nn.Sequential(nn.Linear(OUTLINE_CHANNELS, _OUTLINE_WIDTH), nn.ReLU(inplace=True))
        self.arcs = _make_mlp(3 * _OUTLINE_WIDTH, 2 * _OUTLINE_WIDTH, _OUTLINE_WIDTH)
        self.inner = _make_mlp(INNER_CHANNELS, _INNER_WIDTH, _INNER_WIDTH)
        self.surface = _make_mlp(SURFACE_CHANNELS, _SURFACE_WIDTH, _SURFACE_WIDTH)
        pooled_width = 2 * _OUTLINE_WIDTH + _INNER_WIDTH + _SURFACE_WIDTH + _SUMMARY_CHANNELS
        self.head = nn.Sequential(_make_mlp(pooled_width, _HEAD_WIDTH, _HEAD_WIDTH), nn.Linear(_HEAD_WIDTH, 1))

    def forward(self, features: ContourFeatures) -> Tensor:
        """The `(...)` log-odds of `(...)` hypotheses, at the density of objects in the training scenes."""
        arcs = self.outline(features.outline).unflatten(-2, (-1, _SAMPLES_PER_ARC)).mean(-2)
        previous, following = arcs.roll(1, -2), arcs.roll(-1, -2)
        # The sum and the absolute difference do not depend on the direction of travel, so neither does the result.
        context = self.arcs(torch.cat([arcs, previous + following, (previous - following).abs()], -1))
        pooled = [arcs, context, self.inner(features.inner), self.surface(features.surface)]
        return self.head(torch.cat([*(embeddings.mean(-2) for embeddings in pooled), features.summary], -1))[..., 0]

    @classmethod
    def load(cls, path: PathLike = DEFAULT_WEIGHTS) -> Self:
        """Read the weights that `save` wrote, onto the CPU."""
        with torch.device("meta"):  # initialization would consume the caller's random numbers
            verifier = cls()
        try:
            verifier.load_state_dict(load_model(path)["shape_verifier"], assign=True)
        except (KeyError, RuntimeError, TypeError) as error:
            raise ValueError(f"{path}: holds no shape verifier for this release of ftorch") from error
        return verifier.requires_grad_(False)

    def save(self, path: PathLike) -> None:
        """Write the weights."""
        save_model(path, shape_verifier={name: tensor.cpu() for name, tensor in self.state_dict().items()})


def extract_features(
    hypotheses: Hypotheses, samples: ContourSamples, pyramid: GradientPyramid, deformation: Deformation | None = None
) -> ContourFeatures:
    """Sample the images at hypotheses, and add each one's score, edge count and deformation to its summary.

    Args:
        hypotheses: `(B, L, N)`, with the scores of `Scorer`.
        samples: The views' samples.
        pyramid: The images' gradients.
        deformation: The hypotheses' deformation, if it was fitted.
    """
    views, scores = hypotheses.views, hypotheses.scores[..., None].clamp(-1, 5)
    features = extract_contour_features(
        pyramid.intensities,
        samples.select_edge_samples(views, deformation=deformation),
        samples.select_surface_samples(views, deformation=deformation),
        hypotheses.transforms,
        surface_normals=samples.surface_normals[views],
        signed=pyramid.signed,
    )
    summary = [features.summary, scores, (samples.edge_counts[views, None] / 8).log()]
    if deformation is None:
        summary += [torch.zeros_like(scores)] * 2
    else:
        summary += [torch.ones_like(scores), 5 * deformation.mode_weights.norm(dim=-1, keepdim=True)]
    return features._replace(summary=torch.cat(summary, -1))


def _make_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, hidden_width),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_width, output_width),
        nn.ReLU(inplace=True),
    )
