"""The base class of the data sets: a list of range files."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from ftorch.core.files import PathLike
from ftorch.geometry.sensors import Sensor
from ftorch.io.formats.calibration import read_sensor
from ftorch.io.formats.parsing import parse_length_unit
from ftorch.io.formats.ply import is_object_mesh
from ftorch.io.formats.raw import RANGE_SUFFIXES, read_raw
from ftorch.io.formats.records import RawRange
from ftorch.io.ranges import make_sample
from ftorch.io.samples import RangeSample, Target


class RangeDataset(Dataset[RangeSample]):
    """Range files as a data set of `RangeSample`. Each file is read when it is indexed.

    Args:
        root: A range file, or a directory of them.
        sensor: As for `read_range`.
        depth_units: As for `read_range`.
        truth: Whether to read the ground truth, where the layout has any. Without it, every `target` is None.
        transform: Applied to each sample. torchvision's v2 transforms change its `depth` and nothing else.

    Attributes:
        paths: The files, in order, as reached from `root`.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        sensor: Sensor | PathLike | None = None,
        depth_units: str | float | None = None,
        truth: bool = True,
        transform: Callable[[RangeSample], Any] | None = None,
    ) -> None:
        self.root, self.sensor, self.depth_units = Path(root), sensor, depth_units
        self.truth, self.transform = truth, transform
        self._check_options()
        self.paths = [os.fspath(root)] if self.root.is_file() else list(map(str, self._find_files()))
        if not self.paths:
            raise ValueError(f"{root}: holds no range files ({', '.join(RANGE_SUFFIXES)}), BOP depth or KITTI scans")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> RangeSample:
        path = self.paths[index]
        raw = read_raw(path)
        sample = make_sample(raw, path, sensor=self.sensor, depth_units=self.depth_units)
        sample = sample._replace(target=self._read_target(Path(path), raw) if self.truth else None)
        return self.transform(sample) if self.transform else sample

    def __iter__(self) -> Iterator[RangeSample]:
        return (self[index] for index in range(len(self)))

    def _check_options(self) -> None:
        """Report an invalid option once, not for each file."""
        self.root.stat()
        if self.depth_units is not None:
            parse_length_unit(self.depth_units, "depth_units (--depth-units)")
        if self.sensor is not None and not isinstance(self.sensor, Sensor):
            read_sensor(self.sensor)

    def _find_files(self) -> Iterable[Path]:
        return list_range_files(self.root)

    def _read_target(self, path: Path, raw: RawRange) -> Target | None:
        return None


def list_range_files(directory: Path) -> list[Path]:
    """A directory's range files, sorted by name, without hidden files and without the meshes of objects."""
    candidates = (path for path in directory.iterdir() if path.suffix.lower() in RANGE_SUFFIXES)
    paths = sorted(path for path in candidates if not path.name.startswith(".") and not path.is_dir())
    return [path for path in paths if path.suffix.lower() != ".ply" or not is_object_mesh(path)] or paths


def make_absolute(path: PathLike) -> Path:
    """An absolute path in which symbolic links are not followed, since data sets often link their files."""
    return Path(os.path.normpath(Path(path).absolute()))
