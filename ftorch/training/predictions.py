"""The networks' differentiable outputs on a batch, each beside its training target."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ftorch.core.precision import disable_mixed_precision
from ftorch.matching.cooccurrence import MATCH_COUNT, PaperMatcher, PaperNetworks
from ftorch.matching.detector import RangeDetector
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.pose.verifier import VerifiedPoses
from ftorch.matching.proposals.candidates import ExactIndex, select_windows
from ftorch.matching.proposals.indexer import Indexer
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.proposals.pyramid import Pyramid
from ftorch.matching.templates.filters import TemplateFilters
from ftorch.ops.topk import stable_topk
from ftorch.training.targets import (
    Targets,
    assign_hypotheses,
    assign_windows,
    build_pseudo_labels,
    find_better_rows,
    find_labeled_rows,
)


@dataclass(frozen=True, kw_only=True)
class IndexerPredictions:
    """One indexer's output for the `L` labels of its group, at `W` windows and `N` true objects.

    Attributes:
        window_scores: `(W, L)` predicted, at the clutter that the indexer selects and at every window on an object.
        is_positive: `(W, N)` bool, whether a window is centered on an object.
        is_clutter: `(W,)` bool, whether a window is far from every object.
        labels: `(N,)` each object's index among the group's labels.
        template_scores: `(L, N, views)` predicted, at each object's best window.
        exact_scores: `(L, N, views)` the correlations that those predict.
        is_recalled: bool, for each required object, whether the indexer selected a window on it.
        batch_size: The number of images.
    """

    window_scores: Tensor
    is_positive: Tensor
    is_clutter: Tensor
    labels: Tensor
    template_scores: Tensor
    exact_scores: Tensor
    is_recalled: Tensor
    batch_size: int


@dataclass(frozen=True, kw_only=True)
class PosePredictions(ScoredPoses):
    """Hypotheses whose `scores` are a classifier's log-odds.

    Attributes:
        targets: `(N,)` the target probability that each is right.
        weights: `(N,)` 0 where that is unknown, and otherwise 1.
        better_rows: `(N,)` the row of a right and clearly better pose at the same position, or the row itself.
    """

    targets: Tensor
    weights: Tensor
    better_rows: Tensor


@dataclass(frozen=True, kw_only=True)
class PaperPredictions:
    """The paper's networks at all `W` windows of the images of one scale.

    Attributes:
        template_scores: `(W, T)` predicted.
        exact_scores: `(W, T)` the co-occurrence scores that those predict.
        best_windows: The rows of each image's 25 best windows, by exact score.
    """

    template_scores: Tensor
    exact_scores: Tensor
    best_windows: Tensor


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """The result of `IndexerModule.forward`. Predicted scores carry gradients; poses and targets do not.

    Attributes:
        images: The preprocessed input.
        indexers: One entry for each group of objects or, with the paper's method, for each scale of images.
        scorer: The evidence scorer on the coarsely refined hypotheses. None with the paper's method, as are the next.
        verifier: The verifier on the finely refined ones.
        first_pass: The hypotheses that survive suppression.
    """

    images: PreprocessedDepth
    indexers: list[IndexerPredictions] | list[PaperPredictions]
    scorer: PosePredictions | None = None
    verifier: PosePredictions | None = None
    first_pass: VerifiedPoses | None = None


def compute_predictions(detector: RangeDetector, images: PreprocessedDepth, targets: Targets | None) -> Predictions:
    """Run the detector's first pass. Without `targets`, the results of exhaustive matching are pseudo-labels."""
    templates = detector.proposer.templates
    with disable_mixed_precision(images.depth.device):
        with torch.no_grad():
            proposals = detector.proposer(images, exhaustive=targets is None, effort=detector.effort)
            pyramids = templates.build_pyramids(images)[1]
        coarse = detector.refiner.refine_and_score(proposals, detector.config.coarse_icp)
        with torch.no_grad():
            refined = detector.refiner.refine_best(coarse, effort=detector.effort)
        verified = detector.verifier(refined)
        first_pass = detector.suppressor(replace(verified, scores=verified.scores.detach()))
        targets = build_pseudo_labels(first_pass) if targets is None else targets
        scorer, verifier = (_label_poses(rows, images, targets, detector) for rows in (coarse.to_rows()[0], verified))
    indexers = [
        _run_indexer(indexer, filters, pyramid, targets, templates.compute_window_counts(pyramid.window_counts, 1))
        for pyramid, (filters, indexer) in zip(pyramids, templates.iterate_groups(), strict=True)
    ]
    return Predictions(images=images, indexers=indexers, scorer=scorer, verifier=verifier, first_pass=first_pass)


def compute_paper_predictions(matcher: PaperMatcher, networks: PaperNetworks, images: PreprocessedDepth) -> Predictions:
    """Predict, and compute exactly, every template's score in every window."""
    scales = []
    for scaled in matcher.rescale_images(images):
        planes, origins = matcher.encode_windows(scaled.ranges)
        if origins.numel():
            exact_scores = matcher.score_templates(planes, origins.flatten())
            best = stable_topk(exact_scores.amax(1).view(len(origins), -1), MATCH_COUNT)
            first_rows = torch.arange(len(best), device=best.device)[:, None] * origins[0].numel()
            scales.append(
                PaperPredictions(
                    template_scores=networks(planes, origins.flatten()).float(),
                    exact_scores=exact_scores,
                    best_windows=(best + first_rows).flatten(),
                )
            )
    return Predictions(images=images, indexers=scales)


def _label_poses(
    rows: ScoredPoses, images: PreprocessedDepth, targets: Targets, detector: RangeDetector
) -> PosePredictions:
    rows, bank = rows[rows.scores > -torch.inf], detector.bank
    probabilities, weights = assign_hypotheses(rows, targets, bank)
    weights = weights * find_labeled_rows(rows, targets, bank, images.sensor)
    positions = torch.cat([rows.poses[:, :3, 3] / bank.radii.mean(), rows.batch[:, None]], 1)
    return PosePredictions(
        batch=rows.batch,
        batch_size=rows.batch_size,
        labels=rows.labels,
        poses=rows.poses,
        scores=rows.scores,
        targets=probabilities,
        weights=weights,
        better_rows=find_better_rows(probabilities, positions),
    )


def _run_indexer(
    indexer: Indexer, filters: TemplateFilters, pyramid: Pyramid, targets: Targets, window_counts: Tensor
) -> IndexerPredictions:
    planes = pyramid.planes
    with torch.no_grad(), disable_mixed_precision(planes.device):
        scores, slot_count = indexer.window_scores(planes, pyramid.origins), int(window_counts.max())
        selected, is_valid = (part.flatten(1) for part in select_windows(pyramid, scores, window_counts, slot_count))
        is_positive, is_near = assign_windows(pyramid, targets, filters)
        has_label = filters.labels[:, None] == targets.objects.labels
        is_required = targets.is_required & has_label.any(0)
        is_recalled = (is_positive[selected] & is_valid[..., None] & has_label[:, None]).any(1).any(0)[is_required]
        is_required &= is_positive.any(0)
        is_positive, labels = is_positive[:, is_required], has_label[:, is_required].int().argmax(0)
        is_clutter = ~is_near.any(1) & targets.is_fully_labeled[pyramid.get_images(pyramid.origins)]
        negatives = selected[is_valid].unique()
        windows = torch.cat([negatives[is_clutter[negatives]], is_positive.any(1).nonzero()[:, 0]])
    window_scores = indexer.window_scores(planes, pyramid.origins[windows]).float()
    positive_scores = window_scores.detach()[:, labels].where(is_positive[windows], -torch.inf)
    origins = pyramid.origins[windows[stable_topk(positive_scores.T, 1).flatten()]].expand(len(filters.labels), -1)
    return IndexerPredictions(
        window_scores=window_scores,
        is_positive=is_positive[windows],
        is_clutter=is_clutter[windows],
        labels=labels,
        template_scores=indexer.template_scores(planes, origins).float(),
        exact_scores=ExactIndex(filters).template_scores(planes, origins),
        is_recalled=is_recalled,
        batch_size=targets.objects.batch_size,
    )
