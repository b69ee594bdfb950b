"""Detections as the records of a JSON Lines file."""

from collections.abc import Sequence
from typing import Any

from ftorch.core.errors import report_error
from ftorch.io.samples import RangeBatch, map_within_memory
from ftorch.matching.detector import RangeDetector
from ftorch.matching.results import Detections
from ftorch.matching.templates.bank import TemplateBank

_OPTIONAL_KEYS = {"visible_fractions": "visible", "residuals": "residual", "sizes": "size"}


class PredictedRecords(list[dict[str, Any]]):
    """The records of one step, with the number of images that were searched for them."""

    image_count = 0


def predict_records(detector: RangeDetector, batches: Sequence[RangeBatch]) -> PredictedRecords:
    """Detect in each batch. An image that does not fit in memory is reported on stderr and skipped."""
    records = PredictedRecords()
    for batch in batches:
        for part, detections in map_within_memory(lambda part: detector(part.depth, part.sensor), batch, report_error):
            records += format_detections(detections, detector.bank, part)
            records.image_count += len(part.paths)
    return records


def format_detections(detections: Detections, bank: TemplateBank, batch: RangeBatch) -> list[dict[str, Any]]:
    """One record for each detection, with its pose in the frame of the input: for a point cloud, the cloud's own."""
    detections = detections.to("cpu")
    to_input = batch.to_input.cpu()[detections.batch]
    columns = {
        "image": [batch.paths[index] for index in detections.batch.tolist()],
        "score": detections.scores.double().round(decimals=8).tolist(),
        "label": [bank.names[label] for label in detections.labels.tolist()],
        "class": [bank.classes[label] for label in detections.labels.tolist()],
        "box": detections.boxes.double().round(decimals=2).tolist(),
        "center": detections.centers.double().round(decimals=2).tolist(),
        # Not rounded: the error of a rotation is multiplied by the distance from the mesh to its origin.
        "pose": (to_input @ detections.poses.double()).tolist(),
    }
    values = detections.columns()
    columns |= {
        key: values[name].double().round(decimals=6).tolist() for name, key in _OPTIONAL_KEYS.items() if name in values
    }
    if detections.box_poses is not None:
        columns["box_pose"] = (to_input @ detections.box_poses.double()).round(decimals=6).tolist()
    if detections.track_ids is not None:
        columns["track"] = detections.track_ids.tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
