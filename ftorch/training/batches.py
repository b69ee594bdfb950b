"""The forms that a batch may take."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ftorch.core.checks import check_images
from ftorch.io import RangeBatch, RangeSample, collate_ranges


def to_range_batches(batch: Any) -> list[RangeBatch]:
    """Flatten a `RangeBatch`, a dictionary of its fields, or any list or dictionary of those.

    A dictionary of fields needs `depth` and `sensor`, which is one sensor or one for each image.

    >>> import ftorch
    >>> batch = {"depth": torch.ones(2, 1, 4, 4), "sensor": ftorch.PinholeSensor(5, 5, 1.5, 1.5)}
    >>> [len(part.depth) for part in to_range_batches({"real": batch, "synthetic": [batch]})]
    [2, 2]
    """
    if isinstance(batch, RangeBatch):
        return [batch]
    if isinstance(batch, Mapping) and {"depth", "sensor"} <= batch.keys():
        return _collate_fields(batch)
    if isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return [item for part in parts if part is not None for item in to_range_batches(part)]
    raise TypeError(
        "a batch must consist of ftorch.io.RangeBatch (use collate_fn=ftorch.io.collate_ranges), or of dictionaries "
        f"with the keys depth and sensor; got {type(batch).__name__}"
    )


def iterate_images(batch: Any) -> Iterator[RangeBatch]:
    """Yield each image as a batch of one."""
    for part in to_range_batches(batch):
        for rows in (slice(index, index + 1) for index in range(len(part.depth))):
            yield RangeBatch(part.depth[rows], part.sensor, part.to_input[rows], part.paths[rows], part.targets[rows])


def _collate_fields(fields: Mapping[str, Any]) -> list[RangeBatch]:
    depth, sensor = fields["depth"], fields["sensor"]
    check_images(depth, "depth", channels=1)
    columns = (
        depth,
        sensor if isinstance(sensor, Sequence) else [sensor] * len(depth),
        fields.get("to_input", torch.eye(4, dtype=torch.float64, device=depth.device).expand(len(depth), 4, 4)),
        fields.get("paths", [""] * len(depth)),
        fields.get("targets", [None] * len(depth)),
    )
    if any(len(column) != len(depth) for column in columns):
        raise ValueError(
            f"sensor, to_input, paths and targets must each have one entry for each of {len(depth)} images"
        )
    return collate_ranges(map(RangeSample, *columns))
