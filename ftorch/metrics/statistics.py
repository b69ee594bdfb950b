"""Matching of one image's detections to its true objects, and the scores that follow from the matches."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftorch.io.samples import MIN_VISIBLE_FRACTION
from ftorch.metrics.base import compute_mean
from ftorch.metrics.criteria import Criterion
from ftorch.metrics.objects import Objects, parse_prediction, parse_target
from ftorch.ops.groups import compute_group_ranks

_PAPER_MATCH_COUNT = 25


class MatchStatistics(NamedTuple):
    """What images contribute to the scores. Each field is 1-D, so that those of many images can be concatenated.

    Attributes:
        recalled: For each object that is not ignored, whether it was detected.
        scores: The score of each detection that is not ignored.
        true_positives: For each of these, whether it was matched to an object.
        top1_correct: For each image with an object, whether its best detection was matched.
        top25_correct: For each of an image's best 25 detections, whether it is correct, even as a duplicate.
        translation_errors: For each detected object, in meters.
        rotation_errors: For each detected object, in radians.
        checks: For each detected object, the results of `Criterion.checks`, interleaved.
    """

    recalled: Tensor
    scores: Tensor
    true_positives: Tensor
    top1_correct: Tensor
    top25_correct: Tensor
    translation_errors: Tensor
    rotation_errors: Tensor
    checks: Tensor


def average_precision(scores: Tensor, hits: Tensor, targets: int) -> Tensor:
    """Compute the area under the precision-recall curve, interpolated at every point (Everingham et al., IJCV 2015).

    Args:
        scores: `(N,)` the detections' scores. On a tie, false positives come first.
        hits: `(N,)` whether each is a true positive.
        targets: The number of true objects.

    >>> average_precision(torch.tensor([0.9, 0.8, 0.7]), torch.tensor([True, False, True]), targets=2)
    tensor(0.8333, dtype=torch.float64)
    """
    hits, order = hits.double().sort(stable=True)
    hits = hits[scores[order].argsort(descending=True, stable=True)]
    precision = hits.cumsum(0) / torch.arange(1, len(hits) + 1, device=hits.device)
    return (interpolate_precision(precision) * hits).sum() / max(targets, 1)


def interpolate_precision(precision: Tensor) -> Tensor:
    """Replace each precision by the maximum at that recall or any higher one."""
    return precision.flip(0).cummax(0).values.flip(0)


def match_greedily(errors: Tensor, thresholds: Tensor) -> Tensor:
    """Give each detection in turn the free object of least error, if that error is below the threshold.

    Args:
        errors: `(..., D, T)` between detections, best first, and objects. Ties go to the lowest index.
        thresholds: `(...)`, broadcast with the leading dimensions of `errors`.

    Returns:
        `(..., D, T)` bool, with at most one match in each row and column.

    >>> match_greedily(torch.tensor([[0.2, 0.1], [0.9, 0.0]]), torch.tensor(0.5)).int().tolist()
    [[0, 1], [0, 0]]
    """
    errors = errors.where(errors < thresholds[..., None, None], math.inf)
    matches = torch.zeros_like(errors, dtype=torch.bool)
    for row in errors.isfinite().movedim(-2, 0).flatten(1).any(1).nonzero()[:, 0].tolist():
        min_errors, columns = errors[..., row, :].masked_fill(matches.any(-2), math.inf).min(-1, keepdim=True)
        matches[..., row, :].scatter_(-1, columns, min_errors.isfinite())
    return matches


def collect_statistics(
    prediction: Mapping[str, Tensor], target: Mapping[str, Any], criterion: Criterion
) -> MatchStatistics:
    """Match each object of one image to the best detection that is correct for it, on the CPU in float64."""
    (detections, scores), (truth, visible) = parse_prediction(prediction), parse_target(target)
    ignore = torch.as_tensor(target.get("ignore", visible < MIN_VISIBLE_FRACTION)).cpu().bool()
    is_correct, is_excused = criterion.judge(detections, truth, ignore)
    is_correct = is_correct & ~ignore
    matches = match_greedily((~is_correct).float(), torch.tensor(0.5))
    true_positives = matches.any(1)
    is_counted = true_positives | ~is_excused
    if criterion.best_only:
        target_counts = (detections.match_labels(truth) & ~ignore).sum(1)
        groups = detections.classes.where(torch.isin(detections.classes, truth.labels), detections.labels)
        matches &= (compute_group_ranks(groups.where(is_counted, -1), scores) < target_counts)[:, None]
    rows, columns = matches.nonzero().T
    detections, truth = detections.select_rows(rows), truth.select_rows(columns)
    checks = list(criterion.checks(detections, truth).values())
    return MatchStatistics(
        recalled=matches.any(0)[~ignore],
        scores=scores[is_counted],
        true_positives=true_positives[is_counted],
        top1_correct=true_positives[is_counted][:1].any()[None][: int((~ignore).any())],
        top25_correct=is_correct.any(1)[:_PAPER_MATCH_COUNT][is_counted[:_PAPER_MATCH_COUNT]],
        translation_errors=(detections.centers - truth.centers).norm(dim=1),
        rotation_errors=criterion.rotation_errors(detections, truth),
        checks=torch.stack(checks, 1).flatten() if checks else torch.zeros(0),
    )


def summarize_statistics(statistics: MatchStatistics, criterion: Criterion | None) -> dict[str, Tensor]:
    """The scores by name, as `Evaluation.compute` lists them."""
    no_labels = torch.zeros(0, dtype=torch.long)
    no_objects = Objects(no_labels, torch.zeros(0, 4, 4), no_labels)
    check_names = list(criterion.checks(no_objects, no_objects)) if criterion else []
    return {
        "targets": torch.tensor(len(statistics.recalled), device=statistics.recalled.device),
        "correct": statistics.recalled.sum().long(),
        "recall": compute_mean(statistics.recalled),
        "top1": compute_mean(statistics.top1_correct),
        "ap": average_precision(statistics.scores, statistics.true_positives, len(statistics.recalled)),
        **{name: compute_mean(statistics.checks[index :: len(check_names)]) for index, name in enumerate(check_names)},
        "translation_error": _compute_median(statistics.translation_errors),
        "rotation_error_deg": _compute_median(statistics.rotation_errors).rad2deg(),
        "best25_correct": compute_mean(statistics.top25_correct),
    }


def _compute_median(values: Tensor) -> Tensor:
    return values.nanquantile(0.5) if len(values) else values.new_tensor(math.nan)
