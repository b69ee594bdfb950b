"""Evaluation of a detector on a data set, by the protocol that suits the data set."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from ftorch.geometry.sensors import Sensor, SphericalSensor
from ftorch.io import BopDataset, KittiDataset, RangeBatch, RangeDataset, RangeFolder
from ftorch.io.datasets.bop import ObjectModel
from ftorch.io.datasets.kitti import read_kitti_calibration, read_kitti_labels
from ftorch.io.writers.kitti import KittiLabeler
from ftorch.matching.templates.bank import TemplateBank
from ftorch.metrics import bop, kitti
from ftorch.metrics.base import ColumnMetric
from ftorch.metrics.criteria import Criterion, GroundDistance, PixelDistance, SurfaceDistance
from ftorch.metrics.statistics import MatchStatistics, collect_statistics, summarize_statistics


class Evaluation(ColumnMetric):
    """Every score of a detector on one data set. `from_bank` takes the arguments from a detector's bank.

    The criterion is `SurfaceDistance` on the data set's own meshes for BOP, and `GroundDistance` for KITTI. For any
    other data it is `PixelDistance` where the sensor is spherical, and `SurfaceDistance` where it is a pinhole.

    Args:
        dataset: The data set that the batches come from, or None.
        names: The model's labels, in the order of their indices.
        points: Each label's surface points, `(L, P, 3)` in its mesh file's coordinates in meters. Pinhole images
            need them, unless they are BOP's.
        classes: Each label's class, which the ground truth may name in place of a label.
        symmetries: Each label's `(S, 4, 4)` symmetries, in the coordinates of `points`. Those that the data set
            declares take precedence.
        kitti_labeler: Converts detections to boxes, for KITTI's AP40.
        **options: Those of `torchmetrics.Metric`.
    """

    def __init__(
        self,
        dataset: object,
        names: Sequence[str],
        points: Tensor | Sequence[Tensor] | None = None,
        *,
        classes: Sequence[str] | None = None,
        symmetries: Sequence[Tensor] = (),
        kitti_labeler: KittiLabeler | None = None,
        **options: Any,
    ) -> None:
        super().__init__([*MatchStatistics._fields, *bop.RECALL_NAMES, *kitti.COLUMN_NAMES], **options)
        self._vocabulary = _Vocabulary(names, classes or names)
        self._image_count = len(dataset) if isinstance(dataset, RangeDataset) else None
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        declared = dataset.read_symmetries() if isinstance(dataset, RangeFolder) else {}
        self._symmetries = dict(enumerate(symmetries)) | self._vocabulary.assign_to_labels(declared)
        self._bop_models = self._index_models(dataset.read_models()) if isinstance(dataset, BopDataset) else {}
        self._kitti_labeler = kitti_labeler if isinstance(dataset, KittiDataset) else None
        self._truth_names: set[str] = set()
        self._scored_paths: set[str] = set()
        self.surfaces = None if points is None else SurfaceDistance.from_points(points, symmetries=self._symmetries)
        self.criterion: Criterion | None = SurfaceDistance(self._bop_models) if self._bop_models else None
        if isinstance(dataset, KittiDataset):
            self.criterion = GroundDistance()

    @classmethod
    def from_bank(cls, dataset: object, bank: TemplateBank, **options: Any) -> Self:
        """Create the evaluation of a detector with `bank`, using its points, classes, symmetries and boxes."""
        return cls(
            dataset,
            bank.names,
            bank.file_points().cpu(),
            classes=bank.classes,
            symmetries=[
                from_file.inverse() @ bank.get_symmetries(label).cpu().double() @ from_file
                for label, from_file in enumerate(bank.from_file.cpu())
            ],
            kitti_labeler=KittiLabeler.from_bank(bank),
            **options,
        )

    def update(self, batch: RangeBatch, predictions: Sequence[dict[str, Tensor]]) -> None:
        """Add a batch and its detections, as `Detections.to_dicts()` gives them, with poses in the sensor's frame."""
        criterion = self.criterion or self._choose_criterion(batch.sensor)
        images = zip(batch.paths, batch.depth, batch.to_input.cpu().double(), batch.targets, predictions, strict=True)
        for path, depth, to_input, target, prediction in images:
            if target is None:
                raise ValueError(f"{path}: has no truth to score against: no truth.jsonl, scene_gt.json or label_2")
            self._scored_paths.add(path)
            if self._kitti_labeler:
                self._update_kitti_boxes(self._kitti_labeler, path, prediction, to_input)
            if isinstance(criterion, GroundDistance):
                target = target | {"labels": torch.zeros(len(target["names"]), dtype=torch.long)}
                prediction = prediction | {"poses": to_input @ prediction["poses"].cpu().double()}
            else:
                self._truth_names.update(target["names"])
                labels = torch.tensor(list(map(self._vocabulary.get_index, target["names"])), dtype=torch.long)
                target = target | {"labels": labels, "poses": to_input.inverse() @ target["poses"].cpu().double()}
                prediction = prediction | {"classes": self._vocabulary.class_indices[prediction["labels"].cpu()]}
            self._append_columns(collect_statistics(prediction, target, criterion)._asdict())
            if self._bop_models:
                self._append_columns(bop.compute_recalls(prediction, target, depth, batch.sensor, self._bop_models))

    def compute(self) -> dict[str, float]:
        """The scores by name. Once every image of the data set has been added, this calls `check_labels`.

        `targets` counts the objects and `correct` those detected; `recall`, `top1` and `ap` are as in `PoseRecall`,
        `PoseTop1` and `PoseAveragePrecision`; `translation_error` and `rotation_error_deg` as in `PoseError`.
        `best25_correct` is the fraction of each image's best 25 detections that are correct. BOP adds the scores of
        `BopAverageRecall`. KITTI adds `heading_within_45`, the fraction of the detected cars whose heading is correct,
        and with a `kitti_labeler` the scores of `KittiAveragePrecision`.
        """
        if len(self._scored_paths) == self._image_count:
            self.check_labels()
        scores = summarize_statistics(MatchStatistics(**self._get_columns(MatchStatistics._fields)), self.criterion)
        if self._bop_models:
            scores |= bop.summarize_recalls(self._get_columns(bop.RECALL_NAMES))
        if self._kitti_labeler:
            scores |= kitti.summarize_boxes(self._get_columns(kitti.COLUMN_NAMES))
        return {name: value.item() for name, value in scores.items()}

    def check_labels(self) -> None:
        """Raise if the ground truth so far has objects, but names none of the model's labels or classes."""
        self._vocabulary.check_overlap(sorted(self._truth_names), "give the meshes those names, or set --classes")

    def _index_models(self, models: Mapping[str, ObjectModel]) -> dict[int, ObjectModel]:
        self._vocabulary.check_overlap(list(models), "make the model from the meshes in the models directory")
        return {self._vocabulary.get_index(name): model for name, model in models.items()} | (
            self._vocabulary.assign_to_labels(models)
        )

    def _choose_criterion(self, sensor: Sensor) -> Criterion:
        if isinstance(sensor, SphericalSensor):
            return PixelDistance(sensor, symmetries=self._symmetries)
        if self.surfaces is None:
            raise ValueError("pinhole images are scored by ADD, which needs each label's surface points; give points")
        return self.surfaces

    def _update_kitti_boxes(
        self, labeler: KittiLabeler, path: str, prediction: dict[str, Tensor], to_input: Tensor
    ) -> None:
        calibration, labels = read_kitti_calibration(path), read_kitti_labels(path) or []
        if calibration.projection is not None:  # the protocol ignores detections by their height in the image
            fields = torch.from_numpy(np.array([values for _, values in labels]).reshape(-1, 14))
            target = {"names": [name for name, _ in labels], "fields": fields}
            self._append_columns(kitti.match_boxes(labeler.make_labels(prediction, to_input, calibration), target))


class _Vocabulary:
    """Numbers the model's labels, then its classes, then the names that only the ground truth has."""

    def __init__(self, names: Sequence[str], classes: Sequence[str]) -> None:
        if len(classes) != len(names):
            raise ValueError(f"classes must have one entry for each of the {len(names)} names, not {len(classes)}")
        self.names, self.classes = (
            [unicodedata.normalize("NFC", name) for name in group] for group in (names, classes)
        )
        self.indices = {name: index for index, name in enumerate(dict.fromkeys(self.names + self.classes))}
        self.known_names = {_fold_name(name): name for name in self.indices}
        self.class_indices = torch.tensor([self.indices[name] for name in self.classes], dtype=torch.long)

    def get_index(self, name: str) -> int:
        """An object that the model does not know gets a new index, and so is missed."""
        name = unicodedata.normalize("NFC", name)
        if name not in self.indices and (similar := self.known_names.get(_fold_name(name))):
            raise ValueError(f"the truth has the label {name!r} where the model has {similar!r}; spell them alike")
        return self.indices.setdefault(name, len(self.indices))

    def assign_to_labels[Value](self, values: Mapping[str, Value]) -> dict[int, Value]:
        """Give each label the value that is listed under its name or, failing that, under its class."""
        indexed = {self.get_index(name): value for name, value in values.items()}
        keys = {label: label if label in indexed else index for label, index in enumerate(self.class_indices.tolist())}
        return {label: indexed[key] for label, key in keys.items() if key in indexed}

    def check_overlap(self, names: Sequence[str], advice: str) -> None:
        if names and self.known_names.keys().isdisjoint(map(_fold_name, names)):
            raise ValueError(
                f"the model's labels ({', '.join(self.known_names.values())}) name none of the data set's objects, "
                f"such as {', '.join(names[:3])}; {advice}"
            )


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(" .")
