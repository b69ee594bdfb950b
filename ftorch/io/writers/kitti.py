"""Detections as the label files of KITTI's object benchmark."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ftorch.core.outputs import OutputKind
from ftorch.io.datasets.kitti import KittiCalibration
from ftorch.matching.templates.bank import TemplateBank

_CLASS_NAMES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")
_IMAGE_SIZE = (375, 1242)  # KITTI's images differ from this by up to 18 pixels
_MIN_DEPTH = 0.1  # meters; nearer corners are projected from here
_RESULT_FIELD_COUNT = 16


@dataclass(frozen=True, eq=False)
class KittiLabeler:
    """Converts detections to KITTI's labels. The object frame's +x axis is taken as the front.

    Attributes:
        class_names: The class that each of `L` labels is written as.
        from_file: `(L, 4, 4)` from each mesh file's coordinates, in meters, to the frame of its bounding box.
        extents: `(L, 3)` the length, width and height of each box, for detections without `sizes`.
    """

    class_names: tuple[str, ...]
    from_file: Tensor
    extents: Tensor

    @classmethod
    def from_bank(cls, bank: TemplateBank) -> Self:
        """Take the classes and boxes from a bank. A mesh with no class is a `Car`, unless it is named like another."""
        class_names = tuple(map(_choose_class_name, bank.names, bank.classes))
        return cls(class_names, bank.from_file.cpu(), bank.extents.cpu())

    def make_labels(
        self, prediction: Mapping[str, Tensor], to_input: Tensor, calibration: KittiCalibration
    ) -> dict[str, Any]:
        """Convert the detections of one scan.

        Args:
            prediction: An entry of `Detections.to_dicts()`.
            to_input: `(4, 4)` from the sensor's frame to the scan's.
            calibration: The scan's calibration.

        Returns:
            N `names`, `(N, 14)` `fields` in the order of a label file, and `(N,)` `scores`. Truncation and occlusion
            are -1. Outside the camera's view the 2D box is all 0, so that KITTI's evaluator ignores the detection.
        """
        if calibration.projection is None:
            raise ValueError("KITTI's labels need the projection P2, which the calibration lacks")
        labels = prediction["labels"].cpu()
        to_camera = torch.from_numpy(calibration.scan_to_camera) @ to_input.cpu().double()
        object_poses = prediction["poses"].cpu().double() @ self.from_file.double().inverse()[labels]
        poses = to_camera @ prediction.get("box_poses", object_poses).cpu().double()
        length, width, height = prediction.get("sizes", self.extents[labels]).cpu().double().T
        (x, y, z), rotation_y = poses[:, :3, 3].T, torch.atan2(-poses[:, 2, 0], poses[:, 0, 0])
        fields = poses.new_full((len(labels), 14), -1)
        fields[:, 2] = (rotation_y - x.atan2(z) + math.pi) % math.tau - math.pi  # the observation angle
        fields[:, 7:] = torch.stack([height, width, length, x, y + height / 2, z, rotation_y], 1)
        fields[:, 3:7] = _project_boxes(compute_box_corners(fields), torch.from_numpy(calibration.projection))
        names = [self.class_names[label] for label in labels.tolist()]
        return {"names": names, "fields": fields, "scores": prediction["scores"].cpu()}


def format_kitti_labels(labels: Mapping[str, Any]) -> str:
    """The text of a result file, from the result of `KittiLabeler.make_labels`."""
    rows = zip(labels["names"], labels["fields"][:, 2:].tolist(), labels["scores"].tolist(), strict=True)
    return "".join(
        f"{name} -1 -1 {' '.join(f'{value:.4f}' for value in values)} {score:.8f}\n" for name, values, score in rows
    )


def compute_box_corners(fields: Tensor) -> Tensor:
    """The `(N, 8, 3)` corners in the camera frame of `(N, 14)` label fields. The first four go around the bottom."""
    height, width, length, x, y, z, rotation_y = fields[:, 7:, None].unbind(1)
    forward = fields.new_tensor([1, 1, -1, -1] * 2) * length / 2
    left = fields.new_tensor([-1, 1, 1, -1] * 2) * width / 2
    up, cos, sin = fields.new_tensor([0] * 4 + [1] * 4) * height, rotation_y.cos(), rotation_y.sin()
    return torch.stack([x + cos * forward + sin * left, y - up, z - sin * forward + cos * left], -1)


def _project_boxes(corners: Tensor, projection: Tensor) -> Tensor:
    is_in_front = (corners[..., 2] > _MIN_DEPTH).any(1)
    corners = torch.cat([corners[..., :2], corners[..., 2:].clamp(min=_MIN_DEPTH)], -1)
    homogeneous = corners @ projection[:, :3].T + projection[:, 3]
    pixels = (
        (homogeneous[..., :2] / homogeneous[..., 2:]).clamp(min=0).minimum(corners.new_tensor(_IMAGE_SIZE[::-1]) - 1)
    )
    low, high = pixels.aminmax(dim=1)
    return torch.cat([low, high], 1) * (is_in_front & (high > low).all(1))[:, None]


def _choose_class_name(label: str, class_name: str) -> str:
    if class_name.capitalize() in _CLASS_NAMES:
        return class_name.capitalize()
    return "Car" if class_name == label else "_".join(class_name.split())


def _matches_results(path: Path, header: bytes) -> bool:
    """A ground-truth label has no score, and so one field fewer."""
    return len(header.partition(b"\n")[0].split()) == _RESULT_FIELD_COUNT


KITTI_RESULTS = OutputKind("a KITTI result file", _matches_results)
