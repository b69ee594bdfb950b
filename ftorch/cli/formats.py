"""The output formats of `detect`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from ftorch.cli.outputs import make_overlay_paths
from ftorch.core.files import PathLike, atomic_write, open_json_lines
from ftorch.core.outputs import RESULTS, OutputKind
from ftorch.io import RangeBatch
from ftorch.io.datasets.kitti import read_kitti_calibration
from ftorch.io.writers.bop import BOP_HEADER, BOP_RESULTS, format_bop_rows, parse_image_ids, parse_object_ids
from ftorch.io.writers.detections import format_detections
from ftorch.io.writers.kitti import KITTI_RESULTS, KittiLabeler, format_kitti_labels
from ftorch.matching.results import Detections
from ftorch.matching.templates.bank import TemplateBank

WriteBatch = Callable[[RangeBatch, Detections], None]


class OutputFormat(ABC):
    """Where the detections of the images at `paths` go. The constructor raises if the format cannot hold them."""

    kind: OutputKind

    def __init__(self, output: str | None, paths: Sequence[str]) -> None:
        self.output = output
        self.files: list[PathLike | None] = [output]

    @abstractmethod
    def open(self, bank: TemplateBank) -> AbstractContextManager[WriteBatch]:
        """Yield a function that writes the detections of a batch."""


class JsonLinesFormat(OutputFormat):
    kind = RESULTS

    @contextmanager
    def open(self, bank: TemplateBank) -> Iterator[WriteBatch]:
        with open_json_lines(self.output) as write_records:
            yield lambda batch, detections: write_records(format_detections(detections, bank, batch))


class BopFormat(OutputFormat):
    kind = BOP_RESULTS

    def __init__(self, output: str | None, paths: Sequence[str]) -> None:
        super().__init__(output, paths)
        if output is None:
            raise ValueError("--format bop writes a CSV file; give it as -o FILE")
        self.path, self.image_ids = output, parse_image_ids(paths)

    @contextmanager
    def open(self, bank: TemplateBank) -> Iterator[WriteBatch]:
        object_ids, start_time = parse_object_ids(bank.names, bank.classes), time.perf_counter()

        def write_batch(batch: RangeBatch, detections: Detections) -> None:
            nonlocal start_time
            predictions = detections.to("cpu").to_dicts()
            seconds = (time.perf_counter() - start_time) / len(predictions)
            for path, prediction in zip(batch.paths, predictions, strict=True):
                file.write(format_bop_rows(prediction, self.image_ids[path], object_ids, seconds=seconds).encode())
            start_time = time.perf_counter()

        with atomic_write(self.path) as file:
            file.write(BOP_HEADER.encode())
            yield write_batch


class KittiFormat(OutputFormat):
    kind = KITTI_RESULTS

    def __init__(self, output: str | None, paths: Sequence[str]) -> None:
        super().__init__(output, paths)
        if output is None or Path(output).is_file():
            raise ValueError("--format kitti writes one file for each scan; give their directory as -o DIR")
        if Path(output).resolve().name in ("label_2", "label_02"):  # an empty label file looks like a result
            raise ValueError(f"{output}: is where KITTI keeps its ground truth; give another output directory")
        self.calibrations = {path: read_kitti_calibration(path) for path in paths}
        if path := next((path for path in paths if self.calibrations[path].projection is None), None):
            raise ValueError(f"{path}: its calibration has no projection P2, which KITTI's 2D boxes need")
        self.label_paths = {path: file.with_suffix(".txt") for path, file in make_overlay_paths(paths, output).items()}
        self.files = list(self.label_paths.values())

    @contextmanager
    def open(self, bank: TemplateBank) -> Iterator[WriteBatch]:
        labeler = KittiLabeler.from_bank(bank)

        def write_batch(batch: RangeBatch, detections: Detections) -> None:
            for path, to_input, prediction in zip(batch.paths, batch.to_input, detections.to_dicts(), strict=True):
                labels = labeler.make_labels(prediction, to_input, self.calibrations[path])
                with atomic_write(self.label_paths[path]) as file:
                    file.write(format_kitti_labels(labels).encode(errors="surrogateescape"))

        yield write_batch


FORMATS: dict[str, type[OutputFormat]] = {"jsonl": JsonLinesFormat, "bop": BopFormat, "kitti": KittiFormat}
