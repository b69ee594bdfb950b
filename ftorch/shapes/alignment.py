"""Alignment: move hypotheses onto the image's edges."""

import torch
from torch import Tensor

from ftorch.core.constants import make_constant
from ftorch.ops.atlas import Contours
from ftorch.ops.contour_fit import SEARCH_RADIUS, FitOptions, fit_contours
from ftorch.shapes.config import ShapeSearchConfig
from ftorch.shapes.gradients import GradientPyramid
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.model import ShapeModel
from ftorch.shapes.samples import ContourSamples, Deformation, compute_viewpoint_modes


class Aligner:
    """Aligns a model's views with one batch of images.

    Args:
        model: The views.
        samples: Their samples.
        pyramid: The images' gradients.
        config: The tuned values.

    Attributes:
        evaluation_count: The placed outlines that were compared with each image so far.
    """

    def __init__(
        self, model: ShapeModel, samples: ContourSamples, pyramid: GradientPyramid, config: ShapeSearchConfig
    ) -> None:
        self.model, self.samples, self.pyramid, self.config = model, samples, pyramid, config
        self.evaluation_count = 0

    def fit_affine(self, hypotheses: Hypotheses, *, steps: tuple[float, ...], stride: int = 1) -> Hypotheses:
        """Refine each hypothesis's affine transform.

        Args:
            hypotheses: `(B, L, N)`.
            steps: The spacing of the search along the normals in each iteration, in sizes.
            stride: Use every `stride`-th sample.
        """
        contours = self.samples.select_edge_samples(hypotheses.views, stride=stride)
        return self._fit(hypotheses, contours, steps=steps, modes=None)[0]

    def fit_deformation(self, hypotheses: Hypotheses, *, steps: tuple[float, ...]) -> tuple[Hypotheses, Deformation]:
        """Refine each transform together with the viewpoint, and with the modes that move a landmark by a pixel."""
        samples, contours = self.samples, self.samples.select_edge_samples(hypotheses.views)
        is_relevant = self.model.reach[:, None, : self.config.mode_count] * hypotheses.sizes[..., None] >= 1
        viewpoint_modes = compute_viewpoint_modes(contours.points, samples.depths[hypotheses.views])
        modes = torch.cat([viewpoint_modes, samples.modes[:, None] * is_relevant[..., None, None, :]], -1)
        hypotheses, weights = self._fit(hypotheses, contours, steps=steps, modes=modes)
        return hypotheses, Deformation(viewpoint=weights[..., :3], mode_weights=weights[..., 3:])

    def _fit(
        self, hypotheses: Hypotheses, contours: Contours, *, steps: tuple[float, ...], modes: Tensor | None
    ) -> tuple[Hypotheses, Tensor]:
        config, device = self.config, hypotheses.views.device
        stiffness: tuple[float, ...] = (config.similarity_stiffness,) * 4 + (config.stretch_stiffness,) * 2
        stiffness += (config.tilt_stiffness,) * 2 + (config.perspective_stiffness,)
        options = FitOptions(
            steps=make_constant(tuple(steps), device),
            min_step=config.min_step,
            stiffness=make_constant(stiffness + (config.mode_stiffness,) * config.mode_count, device),
            reweighting_rounds=config.reweighting_rounds,
            reweighting_sigma=config.reweighting_sigma,
            kernel=self.pyramid.make_kernel(config.alignment_sigma),
        )
        transforms, weights = fit_contours(
            self.pyramid.sharpened, contours, hypotheses.transforms, modes=modes, options=options
        )
        self.evaluation_count += len(steps) * (2 * SEARCH_RADIUS + 1) * hypotheses.scores[0].numel()
        return hypotheses._replace(transforms=transforms), weights
