"""Data sets in the layout of the BOP benchmark (Hodan et al., ECCV 2018)."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftorch.geometry.mesh import Mesh
from ftorch.io.datasets.base import RangeDataset, list_range_files, make_absolute
from ftorch.io.formats.calibration import locate_bop_file
from ftorch.io.formats.parsing import read_json, wrap_parse_errors
from ftorch.io.formats.records import RawRange
from ftorch.io.formats.symmetries import parse_symmetries
from ftorch.io.formats.triangles import read_triangles
from ftorch.io.samples import Target, make_target

_METERS_PER_UNIT = 0.001
_MODEL_POINT_COUNT = 1000
_MODEL_DIRECTORIES = ("models_eval", "models", "models_cad", "models_*")
# Of several splits or sensors, the benchmark scores these: T-LESS's and HB's, then XYZ-IBD's, IPD's and ITODD-MV's.
_DEFAULT_SPLIT_SUFFIXES = ("", "_primesense")
_DEFAULT_DEPTH_DIRECTORIES = ("depth", "depth_xyz", "depth_photoneo", "depth_3dlong")


class ObjectModel(NamedTuple):
    """What the pose errors need of an object, in its mesh file's coordinates in meters.

    Attributes:
        points: `(P, 3)` surface points.
        diameter: The largest distance between two points.
        symmetric: Whether ADD-S replaces ADD.
        symmetries: `(S, 4, 4)` float64 transforms that leave the object unchanged, with the identity first.
        mesh: The surface, which BOP's errors need.
    """

    points: Tensor
    diameter: float
    symmetric: bool = False
    symmetries: Tensor = torch.eye(4, dtype=torch.float64)[None]
    mesh: Mesh | None = None


class BopDataset(RangeDataset):
    """The depth images of a BOP data set, of one split, of one scene, or of one of a scene's depth directories.

    It takes the arguments of `RangeDataset`. Objects are named as their meshes are: `obj_000001`.

    A data set's root stands for its test split or, with `truth` where the test split has none, its validation split.
    With `truth`, a test split holds only the images of `test_targets_bop19.json`, and the instances that are not
    targets are marked `ignore`.
    """

    def read_models(self) -> dict[str, ObjectModel]:
        """The objects by name, from `models_eval`, `models` or `models_cad`. It is empty if there is none of them."""
        path = self._find_shared_file(*(f"{directory}/models_info.json" for directory in _MODEL_DIRECTORIES))
        if path is None:
            return {}
        with wrap_parse_errors(path, "not a valid list of models"):
            entries = {_format_object_name(object_id): entry for object_id, entry in read_json(path).items()}
            return {name: _read_model(path.with_name(f"{name}.ply"), entry) for name, entry in entries.items()}

    def _find_files(self) -> list[Path]:
        directories = _find_depth_directories(self.root, needs_truth=self.truth)
        paths = [path for directory in directories for path in list_range_files(directory)]
        if self.truth and paths and self._is_target_split(paths[0]):
            return [path for path in paths if parse_image_id(path) in self._instance_counts]
        return paths

    def _read_target(self, path: Path, raw: RawRange) -> Target | None:
        directory = make_absolute(path).parent
        truth_path, info_path = (locate_bop_file(directory, stem) for stem in ("scene_gt", "scene_gt_info"))
        if not truth_path.is_file():
            return None
        with wrap_parse_errors(truth_path, f"has no valid truth for {path}"):
            frame = str(int(path.stem))
            instances = read_json(truth_path).get(frame, [])
            infos = (
                read_json(info_path).get(frame, []) if info_path.is_file() else [{"visib_fract": 1}] * len(instances)
            )
            names = [_format_object_name(instance["obj_id"]) for instance in instances]
            visible = [info["visib_fract"] for info in infos]
            image_id = parse_image_id(path)
            counts = self._instance_counts.get(image_id) if image_id and self._is_target_split(path) else None
            ignore = _mark_non_targets(names, visible, counts) if counts else [False] * len(names)
            return make_target(names, np.array([_parse_pose(instance) for instance in instances]), visible, ignore)

    def _is_target_split(self, path: Path) -> bool:
        return make_absolute(path).parent.parent.parent.name.startswith("test") and bool(self._instance_counts)

    @cached_property
    def _instance_counts(self) -> dict[tuple[int, int], dict[str, int]]:
        """For each target image, the number of targets of each object. The lists since 2024 name only images."""
        path = self._find_shared_file("test_targets_bop19.json", "test_targets_bop2[0-9].json")
        if path is None:
            return {}
        counts: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
        with wrap_parse_errors(path, "not a valid list of targets"):
            for entry in read_json(path):
                image_counts = counts[int(entry["scene_id"]), int(entry["im_id"])]
                if "obj_id" in entry:
                    image_counts[_format_object_name(entry["obj_id"])] = int(entry["inst_count"])
        return dict(counts)

    def _find_shared_file(self, *patterns: str) -> Path | None:
        """The first match in the data set's root, which lies up to three levels above `self.root`."""
        root = make_absolute(self.root)
        directories = (root, *root.parents[: 3 if _is_depth_directory(root) else 2])
        matches = (
            path for directory in directories for pattern in patterns for path in sorted(directory.glob(pattern))
        )
        return next(matches, None)


def is_bop_directory(root: Path) -> bool:
    """Whether `root` is a BOP data set, a split, a scene or a scene's depth directory."""
    patterns = ("", "*/", "test*/*/", "val*/*/", "train*/*/")
    return _is_depth_directory(root) or any(any(root.glob(f"{pattern}scene_camera*.json")) for pattern in patterns)


def parse_image_id(path: Path) -> tuple[int, int] | None:
    """The `(scene_id, im_id)` of an image in a BOP scene, or None if its path does not hold them.

    >>> parse_image_id(Path("test/000048/depth/000007.png"))
    (48, 7)
    """
    scene = make_absolute(path).parent.parent.name
    return (int(scene), int(path.stem)) if scene.isdecimal() and path.stem.isdecimal() else None


def _is_depth_directory(path: Path) -> bool:
    path = make_absolute(path)
    return path.name.startswith("depth") and locate_bop_file(path, "scene_camera").is_file()


def _find_depth_directories(root: Path, *, needs_truth: bool) -> list[Path]:
    if _is_depth_directory(root):
        return [root]
    scenes = [root] if any(root.glob("scene_camera*.json")) else _list_scenes(root)
    scenes = scenes or _list_scenes(_choose_split(root, needs_truth=needs_truth))
    candidates = [sorted(filter(_is_depth_directory, scene.glob("depth*/"))) for scene in scenes]
    return [_choose_directory(paths, _DEFAULT_DEPTH_DIRECTORIES, "depth sensors") for paths in candidates if paths]


def _list_scenes(split: Path) -> list[Path]:
    return sorted({path.parent for path in split.glob("*/scene_camera*.json")})


def _choose_split(root: Path, *, needs_truth: bool) -> Path:
    """The training split is chosen only where there is no other, so that it is never scored by accident."""
    test, validation, training = (sorted(root.glob(f"{name}*/")) for name in ("test", "val", "train"))
    if needs_truth and validation and not any(any(split.glob("*/scene_gt*.json")) for split in test):
        test = []
    defaults = [name + suffix for name in ("test", "val", "train") for suffix in _DEFAULT_SPLIT_SUFFIXES]
    return _choose_directory(test or validation or training or [root], tuple(defaults), "splits")


def _choose_directory(paths: list[Path], defaults: tuple[str, ...], description: str) -> Path:
    matches = paths if len(paths) == 1 else [path for name in defaults for path in paths if path.name == name]
    if not matches:
        names = ", ".join(path.name for path in paths)
        raise ValueError(f"{paths[0].parent}: has several {description} ({names}); give the directory of one")
    return matches[0]


def _mark_non_targets(names: list[str], visible: list[float], counts: dict[str, int]) -> list[bool]:
    """The targets of an object are its `inst_count` most visible instances."""
    remaining, ignore = dict(counts), [True] * len(names)
    for index in sorted(range(len(names)), key=lambda index: -visible[index]):
        if remaining.get(names[index], 0) > 0:
            remaining[names[index]] -= 1
            ignore[index] = False
    return ignore


def _format_object_name(object_id: int | str) -> str:
    return f"obj_{int(object_id):06d}"


def _parse_pose(instance: dict) -> np.ndarray:
    pose = np.eye(4)
    pose[:3, :3] = np.reshape(instance["cam_R_m2c"], (3, 3))
    pose[:3, 3] = np.reshape(instance["cam_t_m2c"], 3) * _METERS_PER_UNIT
    return pose


def _read_model(path: Path, entry: dict) -> ObjectModel:
    vertices, faces = read_triangles(path)
    points = torch.from_numpy(vertices[:: max(1, len(vertices) // _MODEL_POINT_COUNT)] * _METERS_PER_UNIT)
    symmetric = any(key.startswith("symmetries") for key in entry)
    symmetries = parse_symmetries(entry, meters_per_unit=_METERS_PER_UNIT)
    mesh = Mesh.from_arrays(path.stem, vertices * _METERS_PER_UNIT, faces)
    return ObjectModel(points, entry["diameter"] * _METERS_PER_UNIT, symmetric, symmetries, mesh)
