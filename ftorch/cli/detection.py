"""What `detect` and `evaluate` share: their options, and detection over data sets."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from ftorch.cli.inputs import InputReader, prefetch_items
from ftorch.cli.main import NoReadableInputError
from ftorch.cli.options import add_device_option
from ftorch.io import RangeBatch, RangeDataset, batch_ranges
from ftorch.io.samples import map_within_memory
from ftorch.io.scale import check_scale
from ftorch.matching.detector import METHODS, RangeDetector
from ftorch.matching.results import Detections
from ftorch.matching.tracking import PoseTracker


def add_detection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a model file, from `ftorch templates` or `ftorch fit`")
    parser.add_argument("--sensor", metavar="FILE", help="a calibration, for images without a sensor.json beside them")
    parser.add_argument("--depth-units", metavar="UNITS", help="m, cm, mm, in, or the meters in one stored unit")
    parser.add_argument("--method", choices=METHODS, default="default", help="paper: the 1997 method, as published")
    parser.add_argument(
        "--exhaustive", action="store_true", help="match every template everywhere, without the indexer"
    )
    parser.add_argument("--effort", type=float, default=1.0, help="scale the number of candidates (default: 1)")
    add_device_option(parser)


def load_detector(args: argparse.Namespace) -> RangeDetector:
    options = {name: getattr(args, name) for name in ("min_score", "method", "exhaustive", "effort")}
    return RangeDetector.load(args.model, **options).to(args.device)


def detect_batches(
    detector: RangeDetector, datasets: Sequence[RangeDataset], reader: InputReader, *, track: bool = False
) -> Iterator[tuple[RangeBatch, Detections]]:
    """Yield batches with their detections, skipping files that are damaged, in the wrong units or too large."""
    device, radii = detector.bank.device, detector.bank.radii.cpu()
    loaders = {path: partial(data.__getitem__, index) for data in datasets for index, path in enumerate(data.paths)}
    paths = [path for dataset in datasets for path in dataset.paths]
    samples = (sample for _, sample in reader.read(paths, lambda path: check_scale(loaders[path](), radii)))
    initial_skipped_count = reader.skipped_count
    if track:
        tracker = PoseTracker(detector)
        for _, sequence in groupby(samples, lambda sample: Path(sample.path).parent):
            tracker.reset()
            for frame in batch_ranges(sequence, 1):
                yield from map_within_memory(
                    lambda part: tracker(part.depth.to(device), part.sensor), frame, reader.skip
                )
    else:
        batches = batch_ranges(samples, 16, pixels=1 << 20) if device.type == "cpu" else batch_ranges(samples, 64)
        if device.type == "cuda":
            batches = (batch._replace(depth=batch.depth.pin_memory()) for batch in batches)
        for batch in prefetch_items(batches):
            yield from map_within_memory(
                lambda part: detector(part.depth.to(device, non_blocking=True), part.sensor), batch, reader.skip
            )
    if reader.skipped_count - initial_skipped_count == len(paths):
        raise NoReadableInputError
