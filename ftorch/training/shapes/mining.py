"""The shape verifier's examples: the hypotheses that the search makes in synthetic scenes, with their targets."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.ops.affine import apply_affine
from ftorch.shapes import ShapeModel, ShapeSearch, ShapeSearchConfig
from ftorch.shapes.contours import fill_contours
from ftorch.shapes.gradients import GradientPyramid
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.samples import Deformation
from ftorch.shapes.verifier import ShapeVerifier, extract_features
from ftorch.synthesis import render_templates
from ftorch.training.shapes.scenes import ShapeScene, generate_scenes, make_training_mesh

TRUE_MATCH_IOU = 0.7
"""The mask IoU from which a match counts as true. Targets rise from 0 to 1 over 0.1 on either side of it."""

_MASK_ROWS = 96  # the resolution of the IoU
# A narrower search than the default gives more scenes in the same time, and hypotheses of the same kind.
_MINING_CONFIG = ShapeSearchConfig(peak_count_range=(288, 288))


class Examples(NamedTuple):
    """`N` hypotheses: their float16 features, their targets from 0 to 1, and the inverse of their sampling rate."""

    outline: Tensor
    inner: Tensor
    surface: Tensor
    summary: Tensor
    targets: Tensor
    weights: Tensor


def mine_examples(index: int, *, scene_count: int, seed: int) -> Examples:
    """Search scenes of one mesh, and label the hypotheses that reach the verifier."""
    mesh, rng = make_training_mesh(index, seed=seed), np.random.default_rng([seed, index])
    model = ShapeModel.from_bank(render_templates([mesh], views="table"))
    searches = {inner: _RecordingSearch(model, inner=inner) for inner in (True, False)}
    examples = []
    for _, scene in zip(range(scene_count), generate_scenes(mesh, rng, seed=seed), strict=False):
        search = searches[bool(rng.random() > (0.6 if scene.modality == "flat" else 0.1))]
        examples += search.record_examples(scene, rng)
    return concatenate_examples(examples)


def compute_mask_ious(contours: Tensor, masks: Tensor) -> Tensor:
    """The `(N,)` highest IoU of `(N, K, 2)` contours with any of `(M, H, W)` masks, inside the image."""
    stride = max(1, masks.shape[1] // _MASK_ROWS)
    masks = masks[:, ::stride, ::stride]
    filled = fill_contours(contours / stride, (masks.shape[1], masks.shape[2])).flatten(1).float()
    masks = masks.flatten(1).float()
    intersections = filled @ masks.T
    ious = intersections / (filled.sum(1, keepdim=True) + masks.sum(1) - intersections).clamp(min=1)
    return F.pad(ious, (0, 1)).amax(1)


class _RecordingSearch(ShapeSearch):
    """Records what would reach the verifier, and prunes by the score of `Scorer` in its place."""

    def __init__(self, model: ShapeModel, *, inner: bool) -> None:
        super().__init__(model, inner=inner, top=5, config=_MINING_CONFIG, verifier=ShapeVerifier())
        self.calls: list[tuple[Hypotheses, GradientPyramid, Deformation | None]] = []

    def verify_hypotheses(
        self,
        hypotheses: Hypotheses,
        *,
        pyramid: GradientPyramid,
        deformation: Deformation | None = None,
        prior_log_odds: Tensor | None = None,
    ) -> Hypotheses:
        self.calls.append((hypotheses, pyramid, deformation))
        return hypotheses

    def record_examples(self, scene: ShapeScene, rng: np.random.Generator) -> list[Examples]:
        self.size, self.calls = scene.size_range, []
        self(scene.image)
        examples = []
        for hypotheses, pyramid, deformation in self.calls:
            views = hypotheses.views
            outlines = (
                self.model.landmarks[views] if deformation is None else deformation.move_landmarks(self.model, views)
            )
            ious = compute_mask_ious(apply_affine(hypotheses.transforms, outlines[..., ::2, :])[0, 0], scene.masks)
            targets, scores = (0.5 + (ious - TRUE_MATCH_IOU) / 0.2).clamp(0, 1), hypotheses.scores[0, 0]
            # Most hypotheses are easy negatives, so those are subsampled by their score.
            rates = torch.where((targets > 0) | (deformation is not None), 1, (scores / 1.2).clamp(0.35, 1) ** 2)
            is_kept = scores.isfinite() & (torch.from_numpy(rng.random(len(rates))) < rates)
            rows = is_kept.nonzero()[:, 0]
            if len(rows):
                if deformation is not None:
                    deformation = Deformation(*(column[:, :, rows] for column in deformation))
                features = extract_features(hypotheses.gather(rows[None, None]), self.samples, pyramid, deformation)
                columns = {name: column[0, 0].half().contiguous() for name, column in features._asdict().items()}
                examples.append(Examples(**columns, targets=targets[rows], weights=1 / rates[rows]))
        return examples


def concatenate_examples(parts: list[Examples]) -> Examples:
    return Examples(*(torch.cat(column) for column in zip(*parts, strict=True)))
