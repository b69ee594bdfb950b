"""The detections and the ground truth of one image, as the metrics read them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftorch.core.checks import check_shape


class Objects(NamedTuple):
    """The detections or the true objects of one image, on the CPU.

    Attributes:
        labels: `(N,)` integers. That of a true object may be a class's.
        poses: `(N, 4, 4)` float64.
        classes: `(N,)` each detection's class, numbered among the labels. By default it is its label.
    """

    labels: Tensor
    poses: Tensor
    classes: Tensor

    @property
    def centers(self) -> Tensor:
        return self.poses[:, :3, 3]

    def select_rows(self, rows: Tensor) -> "Objects":
        return Objects(*(column[rows] for column in self))

    def match_labels(self, truth: "Objects") -> Tensor:
        """`(D, T)`: whether each true object names each detection's label or class."""
        return (self.labels[:, None] == truth.labels) | (self.classes[:, None] == truth.labels)


def parse_prediction(prediction: Mapping[str, Tensor]) -> tuple[Objects, Tensor]:
    """One image's detections and their scores, in order of descending score."""
    detections = _parse_objects(prediction, "prediction")
    check_shape(prediction["scores"], "a prediction's scores", str(len(detections.labels)))
    scores, order = prediction["scores"].detach().cpu().sort(descending=True, stable=True)
    return detections.select_rows(order), scores


def parse_target(target: Mapping[str, Any]) -> tuple[Objects, Tensor]:
    """One image's true objects and their visible fractions."""
    truth = _parse_objects(target, "target")
    return truth, torch.as_tensor(target.get("visible", torch.ones(len(truth.labels)))).cpu()


def _parse_objects(columns: Mapping[str, Any], name: str) -> Objects:
    if missing := {"labels", "poses"} - columns.keys():
        raise ValueError(f"each {name} needs labels and poses, but one lacks {' and '.join(sorted(missing))}")
    check_shape(columns["labels"], f"a {name}'s labels", "N")
    check_shape(columns["poses"], f"a {name}'s poses", f"{len(columns['labels'])} 4 4")
    labels, classes = columns["labels"], columns.get("classes", columns["labels"])
    return Objects(labels.cpu().long(), columns["poses"].detach().cpu().double(), classes.cpu().long())
