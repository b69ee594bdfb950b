"""The metrics of one pass over validation or test data, which are the same for any number of processes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DistributedSampler, Subset

from ftorch.io import KittiDataset, RangeBatch, RangeDataset
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.proposals.candidates import INDEXED_TEMPLATE_COUNT
from ftorch.matching.results import make_detections
from ftorch.matching.templates.bank import TemplateBank
from ftorch.metrics import Evaluation, average_precision
from ftorch.ops.topk import stable_topk
from ftorch.training.batches import iterate_images
from ftorch.training.calibration import fit_calibration
from ftorch.training.predictions import PaperPredictions, Predictions
from ftorch.training.targets import build_targets, check_truth_names, find_labeled_rows

_MATCH_COLUMNS = "recalled", "scores", "true_positives", "top1_correct"


class ValidationMetrics:
    """Collects one data loader's results image by image, so that no metric depends on how they were batched.

    An image is scored by the criterion of the `RangeDataset` that lists its path, inside any `Subset` or
    `ConcatDataset`. Other images, such as synthetic ones, are scored by ADD.

    Args:
        loader: The data loader.
        bank: The objects.
        min_score: The threshold of `precision` and `threshold_recall`, on the scale of the detections' scores.
    """

    def __init__(self, loader: Any, bank: TemplateBank, *, min_score: float) -> None:
        self.bank, self.min_score, self.truth_names = bank, min_score, set[str]()
        self._columns, self._evaluations = defaultdict[str, list[Tensor]](list), dict[Any, Evaluation]()
        self._sources = {path: part for part in _list_sources(getattr(loader, "dataset", None)) for path in part.paths}
        self._remaining_count = math.inf
        if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler):
            self._remaining_count = len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))

    def select_images(self, batch: Any) -> Iterator[RangeBatch]:
        """Yield each image as a batch of one, except the repeats with which DDP pads a process's subset."""
        for image in iterate_images(batch):
            if self._remaining_count > 0:
                self._remaining_count -= 1
                yield image

    def update(self, image: RangeBatch, predictions: Predictions, loss: Tensor, rows: ScoredPoses) -> None:
        """Add one image, with its detections `rows` at any score."""
        self._append_columns(loss=loss[None])
        for output in predictions.indexers:
            if isinstance(output, PaperPredictions):
                indices: Any = output.best_windows
                squared_errors = (output.template_scores - output.exact_scores).square().mean(1)
            else:
                indices = output.labels, torch.arange(len(output.labels), device=loss.device)
                squared_errors = (output.template_scores - output.exact_scores)[indices].square().mean(1)
                self._append_columns(window_recall=output.is_recalled)
            is_indexed = is_best_indexed(output.template_scores[indices], output.exact_scores[indices])
            self._append_columns(recall_at_25=is_indexed, squared_error=squared_errors)
        if image.targets[0] is not None:
            self._match_detections(image, rows)

    def synchronize(self) -> None:
        """Join the results of all processes. Each must call this once, before `compute`."""
        own = {name: torch.cat(parts) for name, parts in self._columns.items()}
        results = gather_objects((own, self.truth_names))
        self._columns.clear()
        for columns, truth_names in results:
            self._append_columns(**columns)
            self.truth_names |= truth_names

    def check_labels(self) -> None:
        """Raise if the ground truth has objects, but names none of the bank's."""
        check_truth_names(self.truth_names, self.bank)

    def compute(self) -> dict[str, float]:
        """The metrics that have any sample, by name."""
        columns = {name: torch.cat(parts) for name, parts in self._columns.items()}
        sources = {"rms_error": "squared_error", "top1": "top1_correct", "recall": "recalled"}
        sources |= {name: name for name in ("loss", "window_recall", "recall_at_25")}
        metrics = {name: float(columns[key].mean()) for name, key in sources.items() if len(columns.get(key, ()))}
        if "rms_error" in metrics:
            metrics["rms_error"] **= 0.5
        if object_count := len(columns.get("recalled", ())):
            reported = columns["true_positives"][columns["scores"] >= self.min_score]
            metrics["ap"] = float(average_precision(columns["scores"], columns["true_positives"], object_count))
            metrics["precision"] = float(reported.mean()) if len(reported) else 1.0
            metrics["threshold_recall"] = float(reported.sum()) / object_count
        return metrics

    def fit_calibration(self) -> Tensor:
        """The `(2,)` scale and offset that calibrate the detections' log-odds; the identity without ground truth."""
        scores, true_positives = (
            torch.cat([torch.zeros(0), *self._columns.get(key, ())]) for key in _MATCH_COLUMNS[1:3]
        )
        return fit_calibration(scores, true_positives)

    def _match_detections(self, image: RangeBatch, rows: ScoredPoses) -> None:
        source = self._sources.get(image.paths[0])
        if source not in self._evaluations:
            self._evaluations[source] = evaluation = Evaluation.from_bank(source, self.bank)
            evaluation.criterion = evaluation.surfaces if source is None else evaluation.criterion
        if not isinstance(source, KittiDataset):  # whose criterion ignores labels
            self.truth_names.update((image.targets[0] or {})["names"])
        rows = rows[find_labeled_rows(rows, build_targets(image, self.bank), self.bank, image.sensor)]
        detections, evaluation = (
            make_detections(rows, self.bank, image.sensor, image.depth.shape[2:]),
            self._evaluations[source],
        )
        evaluation.update(image, detections.to_dicts())
        self._append_columns(**{name: torch.cat(getattr(evaluation, name)) for name in _MATCH_COLUMNS})
        evaluation.reset()

    def _append_columns(self, **columns: Tensor) -> None:
        for name, column in columns.items():
            self._columns[name].append(column.detach().cpu().double())


def is_best_indexed(predicted: Tensor, exact: Tensor) -> Tensor:
    """`(N,)` 1 where the best exact score of `(N, T)` is among those of the 25 predicted best. Any tied one counts."""
    indexed = exact.gather(1, stable_topk(predicted.detach(), INDEXED_TEMPLATE_COUNT))
    return (indexed.amax(1) == exact.amax(1)).float()


def gather_objects[Value](value: Value) -> list[Value]:
    """Every process's `value`, in order of rank."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [value]
    values = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def _list_sources(dataset: Any) -> list[RangeDataset]:
    if isinstance(dataset, Subset):
        return _list_sources(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [source for part in dataset.datasets for source in _list_sources(part)]
    return [dataset] if isinstance(dataset, RangeDataset) else []
