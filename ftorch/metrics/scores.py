"""Metrics of detections with poses. They share their statistics, and differ in the score that they return."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ftorch.metrics.base import ColumnMetric, check_image_counts
from ftorch.metrics.criteria import Criterion, SurfaceDistance
from ftorch.metrics.statistics import MatchStatistics, collect_statistics, summarize_statistics


class PoseMetric(ColumnMetric):
    """The base of the metrics that take predictions and targets in torchvision's layout.

    Args:
        criterion: When a detection is correct. Each label's surface points, `(L, P, 3)` in its mesh file's coordinates
            in meters, stand for `SurfaceDistance.from_points(points)`: ADD under 0.1 diameter.
        **options: Those of `torchmetrics.Metric`.
    """

    higher_is_better: bool | None = True

    def __init__(self, criterion: Criterion | Tensor | Sequence[Tensor], **options: Any) -> None:
        super().__init__(MatchStatistics._fields, **options)
        self.criterion = criterion if isinstance(criterion, Criterion) else SurfaceDistance.from_points(criterion)

    def update(self, predictions: Sequence[dict[str, Tensor]], targets: Sequence[dict[str, Any]]) -> None:
        """Add a batch.

        Args:
            predictions: For each image, `labels` `(N,)`, `scores` `(N,)` and `poses` `(N, 4, 4)`.
            targets: For each image, `labels` and `poses`, in the same frame. An object is ignored where `ignore` is
                true or, without that key, where `visible` < 0.5.
        """
        check_image_counts(predictions, targets)
        for prediction, target in zip(predictions, targets, strict=True):
            self._append_columns(collect_statistics(prediction, target, self.criterion)._asdict())

    def _compute_scores(self) -> dict[str, Tensor]:
        return summarize_statistics(MatchStatistics(**self._get_columns(MatchStatistics._fields)), self.criterion)


class PoseRecall(PoseMetric):
    """The fraction of objects that were detected.

    >>> import torch
    >>> metric = PoseRecall(torch.eye(3)[None])  # one label, with three surface points
    >>> exact = {"labels": torch.tensor([0]), "scores": torch.tensor([0.9]), "poses": torch.eye(4)[None]}
    >>> rotated = exact | {"poses": torch.tensor([-1.0, -1, 1, 1]).diag()[None]}
    >>> metric.update([exact, rotated], [exact, exact])
    >>> metric.compute().item()
    0.5
    """

    def compute(self) -> Tensor:
        return self._compute_scores()["recall"]


class PoseAveragePrecision(PoseMetric):
    """The `average_precision` of all detections ranked together. A duplicate is a false positive."""

    def compute(self) -> Tensor:
        return self._compute_scores()["ap"]


class PoseTop1(PoseMetric):
    """The fraction of images with an object in which the best detection is correct."""

    def compute(self) -> Tensor:
        return self._compute_scores()["top1"]


class PoseError(PoseMetric):
    """The median `translation_error` in meters and `rotation_error_deg` of the detected objects; NaN without any."""

    higher_is_better = False

    def compute(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._compute_scores().items() if "_error" in name}


class PoseScores(PoseMetric):
    """All of the scores at once, with the keys that `Evaluation` gives."""

    higher_is_better = None

    def compute(self) -> dict[str, Tensor]:
        return self._compute_scores()
