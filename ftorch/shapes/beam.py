"""The beam search over views: keep the best hypotheses, and move each to the best of its neighboring views."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.ops.affine import apply_affine
from ftorch.ops.box_suppression import suppress_boxes
from ftorch.shapes.alignment import Aligner
from ftorch.shapes.contours import compute_boxes
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.model import ShapeModel
from ftorch.shapes.scoring import Scorer

_DUPLICATE_FACTOR = 4  # hypotheses that are compared for each one that is kept


def search_neighboring_views(
    hypotheses: Hypotheses,
    *,
    aligner: Aligner,
    scorer: Scorer,
    verify: Callable[[Hypotheses], Hypotheses],
    beam_width: int,
) -> tuple[Hypotheses, Tensor]:
    """Run two rounds of pruning and of moves to neighboring views.

    Args:
        hypotheses: `(B, L, N)`, aligned and scored.
        aligner, scorer: For the same images.
        verify: Gives scored hypotheses the scores by which they are pruned.
        beam_width: The hypotheses of each label to keep in the first round. The second keeps half as many.

    Returns:
        The hypotheses, and the highest score that did not fit in the beam.
    """
    config, model, pruned_scores = aligner.config, aligner.model, []
    hypotheses = hypotheses.select_top(2 * _DUPLICATE_FACTOR * beam_width)
    hypotheses = _discard_duplicates(hypotheses, model, max_iou=config.proposal_iou)
    for width in (beam_width, beam_width // 2):
        hypotheses = verify(hypotheses.select_top(_DUPLICATE_FACTOR * width))
        hypotheses = _discard_duplicates(hypotheses, model, max_iou=config.beam_iou).select_top(width + 1)
        pruned_scores.append(hypotheses.scores[..., width:])
        hypotheses = Hypotheses(*(column[:, :, :width] for column in hypotheses))
        neighbors = aligner.samples.neighbors[hypotheses.views]
        aligned = aligner.fit_affine(hypotheses.expand_views(neighbors), steps=config.neighbor_steps)
        hypotheses = scorer.score_hypotheses(aligned).select_group_maxima(neighbors.shape[3])
    return hypotheses, F.pad(torch.cat(pruned_scores, 2), (0, 1), value=-math.inf).amax()


def _discard_duplicates(hypotheses: Hypotheses, model: ShapeModel, *, max_iou: float) -> Hypotheses:
    boxes = compute_boxes(apply_affine(hypotheses.transforms, model.landmarks[:, ::4][hypotheses.views]))
    return hypotheses.discard(~suppress_boxes(boxes, hypotheses.scores, max_iou=max_iou))
