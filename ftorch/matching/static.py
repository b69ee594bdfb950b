"""The detector with static shapes, for `torch.export`, `torch.compile(fullgraph=True)` and CUDA graphs."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import _register_namedtuple

from ftorch.core.checks import check_shape
from ftorch.core.precision import disable_mixed_precision
from ftorch.geometry.sensors import Sensor
from ftorch.matching.passes import Pass, continue_search, select_poses, start_search
from ftorch.matching.proposals.preprocessing import RangeImages
from ftorch.matching.results import to_file_poses
from ftorch.ops.groups import argsort_by_group

if TYPE_CHECKING:
    from ftorch.matching.detector import RangeDetector

DETECTIONS_PER_PASS = 64


class StaticDetections(NamedTuple):
    """`K` slots for each of `B` images, best first. An empty slot has the label -1, and zeros.

    Attributes:
        labels: `(B, K)` indices into the detector's `names`.
        scores: `(B, K)` as in `Detections`.
        poses: `(B, K, 4, 4)` as in `Detections`.
        valid: `(B, K)` bool, whether a slot holds a detection.
        overflow: `(B,)` bool, whether the detector may find more in an image. A larger `max_detections` clears it.
    """

    labels: Tensor
    scores: Tensor
    poses: Tensor
    valid: Tensor
    overflow: Tensor


_register_namedtuple(StaticDetections, serialized_type_name="ftorch.StaticDetections")  # for `torch.export.save`


class StaticDetector(nn.Module):
    """A detector's stages with fixed buffer sizes and no host synchronization. `RangeDetector.to_static` makes one."""

    def __init__(self, detector: "RangeDetector", sensor: Sensor, size: tuple[int, int], max_detections: int) -> None:
        super().__init__()
        self.detector, self.sensor, self.size, self.max_detections = detector, sensor, size, max_detections
        self.capacity = math.ceil(max_detections / DETECTIONS_PER_PASS)
        self.plan = detector.proposer.templates.make_static_plan(sensor, size, self.capacity)

    def forward(self, depth: Tensor, mask: Tensor | None = None) -> StaticDetections:
        """Detect the objects in `(B, 1, H, W)` images. `depth` and `mask` are as for `RangeDetector`."""
        detector = self.detector
        detector.check_input(depth, self.sensor, mask)
        check_shape(depth, "depth", f"B 1 {self.size[0]} {self.size[1]}")
        with torch.no_grad(), disable_mixed_precision(depth.device):
            images = detector.preprocessor(RangeImages(depth, self.sensor, mask, self.plan))

            def run_pass(search_mask: Tensor) -> Pass:
                return detector.run_pass(replace(images, search_mask=search_mask))

            search = start_search(detector, run_pass(images.search_mask))
            for _ in range(min(self.capacity, detector.config.max_pass_count) - 1):
                search = continue_search(detector, search, run_pass)
            rows, slot_count = search.poses, self.max_detections
            order = argsort_by_group(rows.batch, rows.scores).view(depth.shape[0], -1)
            is_kept = pad(select_poses(rows, detector.get_min_score())[order], (0, slot_count + 1))
            order, valid = pad(order, (0, slot_count))[:, :slot_count], is_kept[:, :slot_count]
            labels = rows.labels[order]
            poses = to_file_poses(rows.poses[order], labels, detector.bank)
            is_crowded = search.is_growing & (self.capacity < detector.config.max_pass_count)
            return StaticDetections(
                labels=labels.where(valid, -1),
                scores=rows.scores[order].sigmoid().where(valid, 0),
                poses=poses.where(valid[..., None, None], 0),
                valid=valid.contiguous(),
                overflow=search.overflow | is_crowded | is_kept[:, slot_count],
            )

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self.plan = self.detector.proposer.templates.make_static_plan(self.sensor, self.size, self.capacity)
        return self
