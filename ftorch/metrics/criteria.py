"""Criteria for a correct detection: by surface distance, by pixel distance, or by distance on the ground plane."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ftorch.core.checks import check_shape
from ftorch.geometry.poses import compute_rotation_angle, transform_points
from ftorch.geometry.sensors import Sensor, SphericalSensor
from ftorch.io.datasets.bop import ObjectModel
from ftorch.metrics.objects import Objects


class Judgement(NamedTuple):
    """The result of `Criterion.judge`.

    Attributes:
        fits: `(D, T)` whether each detection is correct for each object.
        excused: `(D,)` the detections that are never counted as false positives.
    """

    fits: Tensor
    excused: Tensor


class Criterion(ABC):
    """Compares the detections of one image with its true objects.

    Attributes:
        best_only: Whether recall uses only a label's n best detections, in an image with n objects of that label.
    """

    best_only: ClassVar[bool] = False

    @abstractmethod
    def judge(self, found: Objects, truth: Objects, ignore: Tensor) -> Judgement:
        """Compare D detections with T objects. Those marked in `ignore` `(T,)` are neither detected nor missed."""

    def rotation_errors(self, found: Objects, truth: Objects) -> Tensor:
        """The angle in radians between each detection and the object in the same row; NaN where it is undefined."""
        return compute_rotation_angle(found.poses[:, :3, :3], truth.poses[:, :3, :3])

    def checks(self, found: Objects, truth: Objects) -> dict[str, Tensor]:
        """Further tests of such pairs, by name. The fraction that passes is reported."""
        return {}


def add_error(found: Tensor, truth: Tensor, points: Tensor, *, symmetric: bool = False) -> Tensor:
    """Compute ADD, the mean distance between an object's points under two poses (Hinterstoisser et al., ACCV 2012).

    Args:
        found: `(..., 4, 4)` estimated poses.
        truth: `(..., 4, 4)` true poses.
        points: `(P, 3)` points of the object.
        symmetric: Compute ADD-S, which measures from each point under `truth` to the nearest point under `found`.

    >>> points, half_turn = torch.tensor([[1.0, 0, 0], [-1, 0, 0]]), torch.tensor([-1.0, -1, 1, 1]).diag()
    >>> add_error(half_turn, torch.eye(4), points), add_error(half_turn, torch.eye(4), points, symmetric=True)
    (tensor(2.), tensor(0.))
    """
    expected, actual = transform_points(truth, points), transform_points(found, points)
    return (torch.cdist(expected, actual).amin(-1) if symmetric else (expected - actual).norm(dim=-1)).mean(-1)


@dataclass(frozen=True, eq=False)
class SurfaceDistance(Criterion):
    """The correct label or class, and ADD under `threshold` times the object's diameter.

    A model that is marked `symmetric` is scored by ADD-S, and any other by the minimum of ADD over its `symmetries`.
    A detection within half a diameter of an ignored object is excused.
    """

    models: Mapping[int, ObjectModel]
    threshold: float = 0.1
    best_only: ClassVar[bool] = True

    @classmethod
    def from_points(
        cls,
        points: Tensor | Sequence[Tensor],
        *,
        symmetric: Sequence[int] = (),
        symmetries: Mapping[int, Tensor] | None = None,
        threshold: float = 0.1,
    ) -> Self:
        """Create the criterion from surface points.

        Args:
            points: Each label's `(P, 3)` points, in its mesh file's coordinates in meters.
            symmetric: The labels that are scored by ADD-S.
            symmetries: For any labels, the `(S, 4, 4)` transforms in the same coordinates that leave them unchanged.
            threshold: The maximum error, in diameters.
        """
        models = {}
        for label, label_points in enumerate(points):
            check_shape(label_points, "each label's points", "P 3")
            label_points = label_points.detach().cpu().double()
            diameter = max(torch.cdist(chunk, label_points).max().item() for chunk in label_points.split(1024))
            models[label] = ObjectModel(
                label_points, diameter, label in symmetric, _get_symmetries(symmetries or {}, label)
            )
        return cls(models, threshold)

    def judge(self, found: Objects, truth: Objects, ignore: Tensor) -> Judgement:
        has_label = found.match_labels(truth)
        fits, excused = torch.zeros_like(has_label), torch.zeros(len(found.labels), dtype=torch.bool)
        for column, (label, pose) in enumerate(zip(truth.labels.tolist(), truth.poses, strict=True)):
            # An object that is given by its class is measured with the model of each detection's own label.
            for model_label in {label, *found.labels[has_label[:, column]].tolist()} & self.models.keys():
                model = self.models[model_label]
                offsets = add_error(found.poses, pose, model.points.mean(0, keepdim=True)) / model.diameter
                if ignore[column]:
                    excused |= offsets < 0.5
                    continue
                # A symmetry fixes the centroid, up to sampling, and the centroid's offset is a lower bound of ADD.
                is_near = offsets < self.threshold + (1 if model.symmetric else 0.25)
                for row in (has_label[:, column] & (found.labels == model_label) & is_near).nonzero()[:, 0]:
                    references = pose if model.symmetric else pose @ model.symmetries
                    error = add_error(found.poses[row], references, model.points, symmetric=model.symmetric).min()
                    fits[row, column] = error < self.threshold * model.diameter
        return Judgement(fits, excused)

    def rotation_errors(self, found: Objects, truth: Objects) -> Tensor:
        models = [self.models[label] for label in found.labels.tolist()]
        is_symmetric = torch.tensor(
            [model.symmetric or len(model.symmetries) > 1 for model in models], dtype=torch.bool
        )
        return super().rotation_errors(found, truth).masked_fill(is_symmetric, math.nan)


@dataclass(frozen=True)
class PixelDistance(Criterion):
    """The paper's criterion: the correct label or class, with a nearly correct center and rotation.

    Poses are in the sensor's frame.

    Attributes:
        sensor: Projects the centers.
        pixels: The maximum offset of the center, on each image axis.
        angle: The maximum rotation error, in radians.
        margin: A detection within this many pixels of an ignored object is excused.
        symmetries: For any labels, their `(S, 4, 4)` symmetries in their mesh files' coordinates.
    """

    sensor: Sensor
    pixels: float = 1.0
    angle: float = math.pi / 4
    margin: float = 10.0
    symmetries: Mapping[int, Tensor] = field(default_factory=dict, compare=False)

    def judge(self, found: Objects, truth: Objects, ignore: Tensor) -> Judgement:
        excused = ((self._compute_offsets(found.poses[:, None], truth.poses) < self.margin) & ignore).any(1)
        fits = found.match_labels(truth) & ~excused[:, None]
        for label in found.labels.unique().tolist():
            rows = found.labels == label
            poses, references = (
                found.poses[rows, None, None],
                truth.poses[:, None] @ _get_symmetries(self.symmetries, label),
            )
            angles = compute_rotation_angle(poses[..., :3, :3], references[..., :3, :3])
            fits[rows] &= ((self._compute_offsets(poses, references) <= self.pixels) & (angles <= self.angle)).any(-1)
        return Judgement(fits, excused)

    def rotation_errors(self, found: Objects, truth: Objects) -> Tensor:
        counts = [len(_get_symmetries(self.symmetries, label)) for label in found.labels.tolist()]
        return super().rotation_errors(found, truth).masked_fill(torch.tensor(counts) > 1, math.nan)

    def _compute_offsets(self, poses: Tensor, references: Tensor) -> Tensor:
        """The Chebyshev distances in pixels between the projected origins of poses that broadcast."""
        (x, y, _), (true_x, true_y, _) = (self.sensor.project(tensor[..., :3, 3]) for tensor in (poses, references))
        x_offsets = (x - true_x).abs()
        if isinstance(self.sensor, SphericalSensor):
            x_offsets = x_offsets.minimum(math.tau / self.sensor.azimuth_step - x_offsets)
        return x_offsets.maximum((y - true_y).abs())


@dataclass(frozen=True)
class GroundDistance(Criterion):
    """For vehicles in a frame with x forward and z up: any label, near the closest object in x and y.

    Attributes:
        meters: The maximum distance from the object.
        margin: A detection whose closest object is ignored and within this many meters is excused.
        reach: The range in meters at which the labeled region ends. Detections outside it are excused.
        half_view: The azimuth in radians, to either side, at which the labeled region ends.
    """

    meters: float = 1.0
    margin: float = 2.0
    reach: float = 45.0
    half_view: float = math.radians(40)

    def judge(self, found: Objects, truth: Objects, ignore: Tensor) -> Judgement:
        x, y, _ = found.centers.unbind(1)
        is_unlabeled = (x.hypot(y) >= self.reach) | (y.atan2(x).abs() >= self.half_view)
        distances = (found.centers[:, None, :2] - truth.centers[:, :2]).norm(dim=-1)
        if distances.numel():
            distances = distances.where(torch.arange(len(ignore)) == distances.argmin(1, keepdim=True), math.inf)
        return Judgement(distances < self.meters, is_unlabeled | ((distances < self.margin) & ignore).any(1))

    def checks(self, found: Objects, truth: Objects) -> dict[str, Tensor]:
        return {"heading_within_45": (found.poses[:, :3, 0] * truth.poses[:, :3, 0]).sum(1) > math.cos(math.pi / 4)}


def _get_symmetries(symmetries: Mapping[int, Tensor], label: int) -> Tensor:
    return symmetries.get(label, torch.eye(4)[None]).cpu().double()
