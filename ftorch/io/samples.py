"""One range image with its sensor, and batches of them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftorch.core.errors import is_out_of_memory
from ftorch.geometry.sensors import Sensor

Target = dict[str, Any]

MIN_VISIBLE_FRACTION = 0.5  # metrics ignore an object that is less visible


class RangeSample(NamedTuple):
    """A range image, read from a file or made from a point cloud.

    Attributes:
        depth: `(1, H, W)` float32 in meters, with NaN for no return.
        sensor: How its pixels map to points.
        to_input: `(4, 4)` float64, from the sensor's frame to the input's. It is the identity for an image.
        path: The file, as reached from the path that the user gave.
        target: The truth, if there is any: `names` (N labels), `poses` (`(N, 4, 4)` float64, from the mesh file's
            coordinates in meters to the input's frame), `visible` (`(N,)` in [0, 1]) and, optionally, `ignore`
            (`(N,)` bool, for objects that metrics ignore).
    """

    depth: Tensor
    sensor: Sensor
    to_input: Tensor
    path: str
    target: Target | None = None


class RangeBatch(NamedTuple):
    """Samples of one size and sensor, stacked: `depth` is `(B, 1, H, W)` and `to_input` is `(B, 4, 4)`."""

    depth: Tensor
    sensor: Sensor
    to_input: Tensor
    paths: list[str]
    targets: list[Target | None]

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "RangeBatch":
        """The batch with `depth` and `to_input` on a device. The targets stay where they are."""
        depth, to_input = (tensor.to(device, non_blocking=non_blocking) for tensor in (self.depth, self.to_input))
        return self._replace(depth=depth, to_input=to_input)


def collate_ranges(samples: Iterable[RangeSample]) -> list[RangeBatch]:
    """Stack consecutive samples that share a size and a sensor. Pass it to a `DataLoader` as `collate_fn`."""
    return [_stack_samples(list(group)) for _, group in groupby(samples, _get_batch_key)]


def batch_ranges(samples: Iterable[RangeSample], size: int, *, pixels: int = 20_000_000) -> Iterator[RangeBatch]:
    """Batch a stream of samples in order, reading no further ahead than one batch.

    Args:
        samples: Only consecutive samples of one size and sensor share a batch.
        size: The maximum number of samples in a batch.
        pixels: The maximum number of pixels in a batch of more than one sample.
    """
    if size < 1:
        raise ValueError(f"the batch size must be at least 1, not {size}")
    for (shape, _), group in groupby(samples, _get_batch_key):
        sample_count = max(1, min(size, pixels // max(1, shape.numel())))
        while chunk := list(islice(group, sample_count)):
            yield _stack_samples(chunk)


def map_within_memory[Result](
    function: Callable[[RangeBatch], Result], batch: RangeBatch, on_failure: Callable[[BaseException, str], None]
) -> Iterator[tuple[RangeBatch, Result]]:
    """Yield `(batch, function(batch))` or, if that runs out of memory, the same for each half of the batch.

    Args:
        function: The computation.
        batch: Its input.
        on_failure: Called with the error and the path of each image that does not fit in memory alone.
    """
    try:
        result = function(batch)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if len(batch.paths) == 1:
            on_failure(error, batch.paths[0])
            return
    else:
        yield batch, result
        return
    middle = len(batch.paths) // 2  # outside the handler, whose traceback holds the failed call's tensors
    for rows in slice(middle), slice(middle, None):
        half = RangeBatch(batch.depth[rows], batch.sensor, batch.to_input[rows], batch.paths[rows], batch.targets[rows])
        yield from map_within_memory(function, half, on_failure)


def make_target(names: list[str], poses: Any, visible: Any, ignore: Any) -> Target:
    """A target from N names and as many poses, visible fractions and flags, given as lists or arrays."""
    return {
        "names": names,
        "poses": torch.as_tensor(poses, dtype=torch.float64).reshape(len(names), 4, 4),
        "visible": torch.as_tensor(visible, dtype=torch.float64).reshape(len(names)),
        "ignore": torch.as_tensor(ignore, dtype=torch.bool).reshape(len(names)),
    }


def _get_batch_key(sample: RangeSample) -> tuple[torch.Size, Sensor]:
    return sample.depth.shape, sample.sensor


def _stack_samples(samples: list[RangeSample]) -> RangeBatch:
    depth, sensors, to_input, paths, targets = zip(*samples, strict=True)
    return RangeBatch(torch.stack(depth), sensors[0], torch.stack(to_input), list(paths), list(targets))
