"""The range folder: images, sensor.json and, optionally, truth.jsonl."""

import json
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ftorch.core.files import PathLike
from ftorch.io.datasets.base import RangeDataset
from ftorch.io.formats.parsing import find_file, iter_numbered_lines, wrap_parse_errors
from ftorch.io.formats.records import RawRange
from ftorch.io.formats.symmetries import read_symmetries
from ftorch.io.samples import MIN_VISIBLE_FRACTION, Target, make_target


class _Annotation(NamedTuple):
    label: str
    pose: np.ndarray
    visible_fraction: float


class RangeFolder(RangeDataset):
    """A directory of range files, or one of them, with the ground truth from a truth.jsonl beside them.

    It takes the arguments of `RangeDataset`. Objects that are less than half visible are marked `ignore`.
    """

    def __init__(self, root: PathLike, **options: Any) -> None:
        super().__init__(root, **options)
        directory = self.root if self.root.is_dir() else self.root.parent
        truth_path = find_file(directory, "truth.jsonl") if self.truth else None
        self._annotations = _read_annotations(truth_path) if truth_path else None

    def read_symmetries(self) -> dict[str, Tensor]:
        """The `(S, 4, 4)` symmetries of each label or class that a symmetries.json beside the images declares."""
        path = find_file(self.root if self.root.is_dir() else self.root.parent, "symmetries.json")
        return read_symmetries(path) if path else {}

    def _read_target(self, path: Path, raw: RawRange) -> Target | None:
        if self._annotations is None:
            return None
        annotations = self._annotations.get(_normalize_file_name(path.name), [])
        names, poses, visible = zip(*annotations, strict=True) if annotations else ((), (), ())
        ignore = [fraction < MIN_VISIBLE_FRACTION for fraction in visible]
        return make_target(list(names), np.array(poses), visible, ignore)


def _read_annotations(path: Path) -> dict[str, list[_Annotation]]:
    annotations = defaultdict(list)
    for location, line in iter_numbered_lines(path):
        with wrap_parse_errors(location, "not a valid object with image, label, pose and visible"):
            record = json.loads(line)
            annotations[_normalize_file_name(PureWindowsPath(record["image"]).name)].append(_parse_annotation(record))
    file_names = {_normalize_file_name(file.name) for file in path.parent.iterdir()}
    if annotations and file_names.isdisjoint(annotations):
        raise ValueError(f"{path}: none of the images that it names, such as {next(iter(annotations))}, is beside it")
    return dict(annotations)


def _parse_annotation(record: dict[str, Any]) -> _Annotation:
    pose, visible_fraction = np.array(record["pose"], float).reshape(4, 4), float(record.get("visible", 1))
    if not np.allclose(pose[3], [0, 0, 0, 1]) or not np.isfinite(pose).all() or not 0 <= visible_fraction <= 1:
        raise ValueError("pose must be 4 finite rows, the last 0 0 0 1, and visible must lie in [0, 1]")
    label = record["label"]
    if not isinstance(label, str | int) or not str(label).strip():
        raise ValueError(f"label must be a mesh's name, not {label!r}")
    return _Annotation(unicodedata.normalize("NFC", str(label).strip()), pose, visible_fraction)


def _normalize_file_name(name: str) -> str:
    """The name in Unicode NFC, with a lower-case extension."""
    path = Path(unicodedata.normalize("NFC", name))
    return path.stem + path.suffix.lower()
