"""KITTI's average precision of 3D boxes (Geiger et al., CVPR 2012), at 40 recalls (Simonelli et al., ICCV 2019)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ftorch.core.checks import check_choice, check_shape
from ftorch.io.writers.kitti import compute_box_corners
from ftorch.metrics.base import ColumnMetric, check_image_counts
from ftorch.metrics.statistics import interpolate_precision, match_greedily

COLUMN_NAMES = ("box_scores", "outcomes_3d", "outcomes_bev", "box_counts")

# The height in pixels that a 2D box must exceed, and the maximum occlusion level and truncation.
_DIFFICULTIES = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
_IOU_THRESHOLDS = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
_SIMILAR_CLASSES = {"Car": "Van", "Pedestrian": "Person_sitting"}
_RECALL_COUNT = 40


class KittiAveragePrecision(ColumnMetric):
    """KITTI's `ap40_3d`, and `ap40_bev` in the bird's-eye view.

    Precision is sampled as in the official evaluator, so a perfect detector reaches 1 only with more than 40 objects.

    Args:
        class_name: `"Car"`, `"Pedestrian"` or `"Cyclist"`.
        difficulty: `"easy"`, `"moderate"` or `"hard"`. Harder objects, and vans among cars, are ignored.
        iou_threshold: The overlap that a true positive must exceed. By default 0.7 for cars, and otherwise 0.5.
        **options: Those of `torchmetrics.Metric`.

    >>> fields = torch.tensor([[0, 0, 0, 500, 150, 600, 200, 1.5, 1.6, 4, 0, 1.7, 20, 0]])
    >>> exact = {"names": ["Car"], "fields": fields, "scores": torch.tensor([0.9])}
    >>> metric = KittiAveragePrecision()
    >>> metric.update([exact] * 50, [exact] * 50)
    >>> metric.compute()["ap40_3d"].item()
    1.0
    """

    higher_is_better = True

    def __init__(
        self,
        class_name: str = "Car",
        *,
        difficulty: str = "moderate",
        iou_threshold: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(COLUMN_NAMES, **options)
        check_choice(class_name, "class_name", _IOU_THRESHOLDS)
        check_choice(difficulty, "difficulty", _DIFFICULTIES)
        self.class_name, self.difficulty, self.iou_threshold = class_name, difficulty, iou_threshold

    def update(self, predictions: Sequence[Mapping[str, Any]], targets: Sequence[Mapping[str, Any]]) -> None:
        """Add a batch.

        Args:
            predictions: For each scan, the lines of a result file: N `names`, `(N, 14)` `fields` and `(N,)` `scores`.
            targets: For each scan, the `names` and `fields` of its label file.
        """
        check_image_counts(predictions, targets)
        options: dict[str, Any] = {
            "class_name": self.class_name,
            "difficulty": self.difficulty,
            "iou_threshold": self.iou_threshold,
        }
        for prediction, target in zip(predictions, targets, strict=True):
            self._append_columns(match_boxes(prediction, target, **options))

    def compute(self) -> dict[str, Tensor]:
        return summarize_boxes(self._get_columns(COLUMN_NAMES))


def match_boxes(
    prediction: Mapping[str, Any],
    target: Mapping[str, Any],
    *,
    class_name: str = "Car",
    difficulty: str = "moderate",
    iou_threshold: float | None = None,
) -> dict[str, Tensor]:
    """One scan's columns. An outcome is 1 for a true positive, 0 for a false one, and NaN for an ignored detection."""
    min_height, max_occlusion, max_truncation = _DIFFICULTIES[difficulty]
    boxes, true_boxes = _parse_fields(prediction, "prediction"), _parse_fields(target, "target")
    check_shape(prediction["scores"], "a prediction's scores", str(len(boxes)))
    is_counted = _match_names(prediction, class_name) & (boxes[:, 6] - boxes[:, 4] >= min_height)
    scores, order = prediction["scores"].detach().cpu()[is_counted].sort(descending=True, stable=True)
    truncation, occlusion, heights = true_boxes[:, 0], true_boxes[:, 1], true_boxes[:, 6] - true_boxes[:, 4]
    is_target = _match_names(target, class_name)
    is_target &= (heights > min_height) & (occlusion <= max_occlusion) & (truncation <= max_truncation)
    is_relevant = _match_names(target, class_name, _SIMILAR_CLASSES.get(class_name, class_name))
    overlaps = compute_box_ious(boxes[is_counted][order], true_boxes[is_relevant])
    threshold = _IOU_THRESHOLDS[class_name] if iou_threshold is None else iou_threshold
    matches = match_greedily(-overlaps, overlaps.new_tensor(-threshold))
    outcomes = matches.any(-1).double().masked_fill((matches & ~is_target[is_relevant]).any(-1), math.nan)
    return {
        "box_scores": scores,
        "outcomes_3d": outcomes[0],
        "outcomes_bev": outcomes[1],
        "box_counts": is_target.sum()[None],
    }


def summarize_boxes(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Compute the scores from the concatenated results of `match_boxes`. They are NaN without a target."""
    scores, target_count = columns["box_scores"], int(columns["box_counts"].sum())
    return {f"ap40_{view}": _compute_ap40(scores, columns[f"outcomes_{view}"], target_count) for view in ("3d", "bev")}


def compute_box_ious(first: Tensor, second: Tensor) -> Tensor:
    """The `(2, N, M)` IoU in 3D and in the bird's-eye view, between `(N, 14)` and `(M, 14)` label fields."""
    areas = _compute_intersection_areas(first, second)
    bottoms = first[:, None, 11].minimum(second[:, 11])  # y points down
    tops = (first[:, None, 11] - first[:, None, 7]).maximum(second[:, 11] - second[:, 7])
    intersections = torch.stack([areas * (bottoms - tops).clamp(min=0), areas])
    sizes, other_sizes = (torch.stack([fields[:, 7:10].prod(1), fields[:, 8:10].prod(1)]) for fields in (first, second))
    return intersections / (sizes[:, :, None] + other_sizes[:, None] - intersections)


def _compute_intersection_areas(first: Tensor, second: Tensor) -> Tensor:
    """The `(N, M)` areas that the footprints share. OpenCV's polygon intersection fails where edges coincide.

    In the frame of one rectangle, clamping the other's outline to it leaves a curve around their intersection.
    """
    x, z = (compute_box_corners(first)[:, None, :4, ::2] - second[:, None, 10:13:2]).unbind(-1)
    cos, sin, half_sizes = second[:, 13:].cos(), second[:, 13:].sin(), second[:, None, [9, 8]] / 2
    corners = torch.stack([x * cos - z * sin, x * sin + z * cos], -1)  # (N, M, 4, 2)
    edges = corners.roll(-1, 2) - corners
    # The clamped outline is straight between the points where an edge crosses the line of a side.
    crossings = [(sign * half_sizes - corners) / edges for sign in (-1, 1)]
    steps = torch.cat([torch.zeros_like(x)[..., None], *crossings], -1).nan_to_num(0).clamp(0, 1).sort().values
    points = (corners[..., None, :] + steps[..., None] * edges[..., None, :]).flatten(2, 3)
    x, z = points.clamp(-half_sizes, half_sizes).unbind(-1)
    return (x * z.roll(-1, 2) - z * x.roll(-1, 2)).sum(2).abs() / 2


def _compute_ap40(scores: Tensor, outcomes: Tensor, target_count: int) -> Tensor:
    if not target_count:
        return scores.new_tensor(math.nan, dtype=torch.float64)
    true_scores = scores[outcomes == 1].sort(descending=True).values.tolist()
    # Each sampled recall takes the next true positive, unless the one after it has a closer recall.
    thresholds: list[float] = []
    for rank, score in enumerate(true_scores, 1):
        if rank == len(true_scores) or (rank + 0.5) / target_count >= len(thresholds) / _RECALL_COUNT:
            thresholds.append(score)
    is_above = scores >= scores.new_tensor(thresholds)[:, None]
    precision = outcomes.double().where(is_above, math.nan).nanmean(1)
    return interpolate_precision(precision)[1 : _RECALL_COUNT + 1].sum() / _RECALL_COUNT


def _parse_fields(labels: Mapping[str, Any], name: str) -> Tensor:
    check_shape(labels["fields"], f"a {name}'s fields", f"{len(labels['names'])} 14")
    return labels["fields"].detach().cpu().double()


def _match_names(labels: Mapping[str, Any], *names: str) -> Tensor:
    return torch.tensor([name.capitalize() in names for name in labels["names"]], dtype=torch.bool)
