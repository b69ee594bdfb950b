"""Scoring: how far a hypothesis's agreement with the image exceeds chance."""

import math
from itertools import product

from torch import Tensor

from ftorch.core.constants import make_constant
from ftorch.ops.affine import transform_normals
from ftorch.ops.contour_features import OUTLINE_SAMPLE_COUNT
from ftorch.ops.contour_score import ScoreOptions, Shifts, score_contours
from ftorch.shapes.config import ShapeSearchConfig
from ftorch.shapes.gradients import GradientPyramid
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.samples import ContourSamples, Deformation

_TOLERANCE = 0.01  # sizes: a sample takes the best agreement this far along its normal
_PAPER_SIGMA = 0.35  # radians


class Scorer:
    """Scores a model's views in one batch of images.

    Args:
        samples: The views' samples.
        pyramid: The images' gradients.
        config: The tuned values.

    Attributes:
        evaluation_count: The hypotheses that were scored in each image so far.
    """

    def __init__(self, samples: ContourSamples, pyramid: GradientPyramid, config: ShapeSearchConfig) -> None:
        self.samples, self.pyramid, self.config, self.evaluation_count = samples, pyramid, config, 0
        distance, device = config.surround_distance / math.sqrt(2), samples.points.device
        diagonals = tuple(product((-distance, distance), repeat=2))
        self._shifts = Shifts(
            offsets=make_constant(((0, 0), *diagonals), device),
            weights=make_constant((1,) + (-config.surround_weight / len(diagonals),) * len(diagonals), device),
        )

    def score_hypotheses(
        self, hypotheses: Hypotheses, *, stride: int = 1, deformation: Deformation | None = None
    ) -> Hypotheses:
        """Compare the agreement along and inside each outline with that of the same outline, shifted.

        Args:
            hypotheses: `(B, L, N)`.
            stride: Use every `stride`-th sample.
            deformation: Their deformation, if it was fitted.

        Returns:
            The hypotheses with their new scores.
        """
        config, samples, views = self.config, self.samples, hypotheses.views
        options = ScoreOptions(
            shifts=self._shifts,
            tolerance=_TOLERANCE,
            min_tolerance=config.min_step,
            kernel=self.pyramid.make_kernel(config.score_sigma),
            outline_count=OUTLINE_SAMPLE_COUNT // stride,
            baseline_agreement=config.baseline_agreement,
            outline_only_penalty=config.outline_only_penalty,
            shading_weight=config.shading_weight,
            shading_baseline=config.shading_baseline,
            stretch_penalty=config.stretch_penalty,
            support_exponent=config.support_exponent,
        )
        scores = score_contours(
            self.pyramid.gradients,
            samples.select_edge_samples(views, stride=stride, deformation=deformation),
            samples.select_surface_samples(views, deformation=deformation),
            hypotheses.transforms,
            edge_counts=samples.edge_counts[views],
            options=options,
        )
        self.evaluation_count += scores[0].numel()
        return hypotheses.replace_scores(scores)

    def compute_energies(self, hypotheses: Hypotheses, contours: Tensor) -> Tensor:
        """The paper's `(B, L, N)` mean direction energy of the hypotheses' `(B, L, N, K, 2)` contours, in pixels."""
        normals = self.samples.normals[hypotheses.views][..., :OUTLINE_SAMPLE_COUNT, :]
        normals, points = transform_normals(hypotheses.transforms, normals), contours[..., None, ::2, :]
        kernel = self.pyramid.make_kernel(_PAPER_SIGMA)
        agreement = self.pyramid.gradients.compute_agreement(points, normals, hypotheses.sizes, kernel)
        return (agreement.mean((-1, -2)) - 1) * math.log(self.config.occlusion_probability)
