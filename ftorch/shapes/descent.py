"""The paper's search over views: change one modal weight at a time, and snap to the nearest view."""

import math

import torch
from torch import Tensor

from ftorch.shapes.alignment import Aligner
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.model import ShapeModel
from ftorch.shapes.scoring import Scorer

_MAX_ROUNDS = 4
_MAX_MODE_COUNT = 16  # later modes mostly slide landmarks along the outline
_STEP_CELLS = 0.4


def descend_modes(
    hypotheses: Hypotheses, model: ShapeModel, *, aligner: Aligner, scorer: Scorer, beam_width: int
) -> Hypotheses:
    """At each of three resolutions, step along each relevant mode until no step helps; then drop the worse half.

    Args:
        hypotheses: `(B, L, N)` from the coarse level.
        model: The views, with the paper's landmark anchor.
        aligner, scorer: For the same images.
        beam_width: The hypotheses of each label to return.
    """

    def align_and_score(candidates: Hypotheses, resolution: int) -> Hypotheses:
        aligned = aligner.fit_affine(candidates, steps=(_STEP_CELLS / resolution,), stride=2)
        return scorer.score_hypotheses(aligned, stride=2)

    for resolution in (factor * aligner.config.cells_per_size for factor in (1, 2, 4)):
        is_relevant = model.relevant_modes(resolution)[:, :_MAX_MODE_COUNT]
        hypotheses = align_and_score(hypotheses, resolution)
        for _ in range(_MAX_ROUNDS):
            previous_views = hypotheses.views
            for mode in is_relevant.any(0).nonzero()[:, 0].tolist():
                views = _step_along_mode(
                    hypotheses.views, model, label_views=aligner.samples.label_views, mode=mode, resolution=resolution
                )
                views = views.where(is_relevant[:, mode, None, None], hypotheses.views[..., None])
                moved = align_and_score(hypotheses.expand_views(views), resolution).select_group_maxima(2)
                hypotheses = hypotheses.select_better(moved.discard(moved.views == hypotheses.views))
            if torch.equal(hypotheses.views, previous_views):
                break
        hypotheses = hypotheses.select_top(max(beam_width, hypotheses.views.shape[2] // 2))
    return hypotheses.select_top(beam_width)


def _step_along_mode(views: Tensor, model: ShapeModel, *, label_views: Tensor, mode: int, resolution: int) -> Tensor:
    """The `(B, L, N, 2)` nearest views whose weight in `mode` is lower, and higher, by a landmark motion of a cell."""
    step = 1 / (resolution * model.modes[:, mode].norm(dim=-1).amax(-1))[:, None, None]
    weights, label_weights = model.weights[views], model.weights[label_views]
    distances, changes = torch.cdist(weights, label_weights), label_weights[:, None, :, mode] - weights[..., mode, None]
    distances, nearest = torch.stack([distances.where(sign * changes >= step, math.inf) for sign in (-1, 1)], 3).min(4)
    return label_views[None, :, None].take_along_dim(nearest, 3).where(distances < math.inf, views[..., None])
