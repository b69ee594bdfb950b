"""Data sets in KITTI's object, tracking, odometry and raw layouts (Geiger et al., CVPR 2012)."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ftorch.core.files import PathLike
from ftorch.io.datasets.base import RangeDataset, list_range_files, make_absolute
from ftorch.io.formats.parsing import find_file, iter_numbered_lines, wrap_parse_errors
from ftorch.io.formats.records import RawRange
from ftorch.io.samples import Target, make_target

_VEHICLE_CLASSES = ("Car", "Van", "Truck")
_MAX_TRUNCATION, _MAX_OCCLUSION, _MIN_POINT_COUNT = 0.15, 1, 100
_TRACKING_TRUNCATIONS = {0: 0.0, 1: 0.3, 2: 0.7}  # tracking labels have levels where object labels have fractions
_SCAN_DIRECTORY_PATTERNS = (
    *(f"{split}velodyne/{sequence}" for split in ("", "training/", "testing/") for sequence in ("[0-9]*/", "")),
    *(f"{parents}[0-9]*/velodyne/" for parents in ("", "sequences/", "dataset/sequences/")),
    *(f"{parents}velodyne_points/data/" for parents in ("", "*_drive_*/", "*/*_drive_*/")),
)


class KittiCalibration(NamedTuple):
    """The calibration of one scan, for the left color camera.

    Attributes:
        scan_to_camera: `(4, 4)`, from the scanner's frame to the rectified camera frame in which labels are given.
        projection: `(3, 4)`, from that frame to homogeneous pixels, or None if the file lacks it.
    """

    scan_to_camera: NDArray[np.float64]
    projection: NDArray[np.float64] | None


class _Box(NamedTuple):
    name: str
    pose: NDArray
    size: NDArray
    truncation: float
    occlusion: float


class KittiDataset(RangeDataset):
    """Velodyne scans in any of KITTI's layouts, with the cars, vans and trucks of the object or tracking labels.

    It takes the arguments of `RangeDataset`. A pose has its origin at the center of the vehicle's box, x to the
    front and z up, and a target also has the boxes' `(N, 3)` `sizes`. All but the cars with truncation up to 0.15,
    occlusion up to 1 and at least 100 points are marked `ignore`.
    """

    def _find_files(self) -> list[Path]:
        return [path for directory in find_scan_directories(self.root) for path in list_range_files(directory)]

    def _read_target(self, path: Path, raw: RawRange) -> Target | None:
        labels = read_kitti_labels(path)
        if labels is None:
            return None
        camera_to_scan = np.linalg.inv(read_kitti_calibration(path).scan_to_camera)
        boxes = [_make_box(name, values, camera_to_scan) for name, values in labels if name in _VEHICLE_CLASSES]
        visible = [(1 - box.truncation) * (1 - box.occlusion / 3) for box in boxes]
        ignore = [not _is_scored(box, raw.values) for box in boxes]
        target = make_target([box.name for box in boxes], np.array([box.pose for box in boxes]), visible, ignore)
        return target | {"sizes": torch.from_numpy(np.array([box.size for box in boxes]).reshape(-1, 3))}


def find_scan_directories(root: Path) -> list[Path]:
    """The directories of scans below a KITTI data set, split, sequence, date or drive. Training precedes testing."""
    absolute = make_absolute(root)
    if root.is_dir() and absolute.parent.name == "velodyne" and absolute.name.isdecimal():
        return [root]  # one tracking sequence
    if absolute.name == "velodyne_points" and (root / "data").is_dir():
        return [root / "data"]
    return next(filter(None, (sorted(root.glob(pattern)) for pattern in _SCAN_DIRECTORY_PATTERNS)), [])


def read_kitti_labels(scan: PathLike) -> list[tuple[str, NDArray[np.float64]]] | None:
    """The class and the 14 numbers of each of a scan's labels, in the object layout's order; None without a file."""
    split, name, is_tracking = _locate_annotations(scan)
    path = find_file(split / ("label_02" if is_tracking else "label_2"), name)
    if path is None:
        return None
    labels = []
    for location, line in iter_numbered_lines(path):
        with wrap_parse_errors(location, "not a KITTI label: a class and 14 numbers"):
            tokens = line.split()
            if is_tracking and int(tokens[0]) != int(Path(scan).stem):
                continue
            class_name, *fields = tokens[2:] if is_tracking else tokens  # tracking starts with a frame and a track id
            if len(fields) not in (14, 15):  # results add a score
                raise ValueError(f"it has {len(fields)} values")
            values = _parse_numbers(fields[:14])
            values[0] = _TRACKING_TRUNCATIONS.get(values[0], values[0]) if is_tracking else values[0]
            labels.append((class_name.capitalize(), values))
    return labels


def read_kitti_calibration(scan: PathLike) -> KittiCalibration:
    """Read the calibration that belongs to a scan, in any of the four layouts."""
    paths = _locate_calibration(scan)
    lines = (line.replace(":", " ").split() for path in paths for _, line in iter_numbered_lines(path))
    rows = {tokens[0]: tokens[1:] for tokens in lines if tokens}

    def parse_matrix(*keys: str) -> NDArray:
        return _parse_numbers(rows[next((key for key in keys if key in rows), keys[0])]).reshape(3, -1)

    with wrap_parse_errors(paths[0], "not a valid KITTI calibration"):
        if "Tr" in rows:  # odometry's is rectified already
            scan_to_camera = parse_matrix("Tr")
        elif "T" in rows:  # raw
            scan_to_camera = parse_matrix("R_rect_00") @ np.hstack([parse_matrix("R"), parse_matrix("T")])
        else:
            scan_to_camera = parse_matrix("R0_rect", "R_rect") @ parse_matrix("Tr_velo_to_cam", "Tr_velo_cam")
        scan_to_camera = np.vstack([scan_to_camera, [0, 0, 0, 1]])
        if not abs(np.linalg.det(scan_to_camera) - 1) < 0.1:
            raise ValueError("its transform is not rigid")
        projection = parse_matrix("P2", "P_rect_02") if rows.keys() & {"P2", "P_rect_02"} else None
        return KittiCalibration(scan_to_camera, projection)


def _locate_annotations(scan: PathLike) -> tuple[Path, str, bool]:
    """The split's directory, the name of the scan's label and calibration files, and whether it is a tracking scan."""
    directory = make_absolute(scan).parent
    if directory.parent.name == "velodyne":
        return directory.parent.parent, f"{directory.name}.txt", True
    return directory.parent, f"{Path(scan).stem}.txt", False


def _locate_calibration(scan: PathLike) -> list[Path]:
    split, name, _ = _locate_annotations(scan)
    if split.name == "velodyne_points":
        return [split.parent.parent / file_name for file_name in ("calib_velo_to_cam.txt", "calib_cam_to_cam.txt")]
    return [find_file(split / "calib", name) or find_file(split, "calib.txt") or split / "calib" / name]


def _parse_numbers(tokens: list[str]) -> NDArray[np.float64]:
    numbers = np.array([float(token) for token in tokens])
    if not np.isfinite(numbers).all():
        raise ValueError("a value is not finite")
    return numbers


def _make_box(name: str, values: NDArray, camera_to_scan: NDArray) -> _Box:
    """A label gives the center of the box's bottom face and a rotation about y, in the camera frame, with y down."""
    height, width, length, x, y, z, rotation_y = values[7:14]
    cos, sin = math.cos(rotation_y), math.sin(rotation_y)
    box_to_camera = np.array([[cos, sin, 0, x], [0, 0, -1, y - height / 2], [-sin, cos, 0, z], [0, 0, 0, 1]])
    return _Box(name, camera_to_scan @ box_to_camera, np.array([length, width, height]), values[0], values[1])


def _is_scored(box: _Box, points: NDArray) -> bool:
    if box.name != "Car" or box.truncation > _MAX_TRUNCATION or box.occlusion > _MAX_OCCLUSION:
        return False
    front, center, up = box.pose[:3, 0], box.pose[:3, 3], np.array([0, 0, 1])
    nearby_points = points[np.abs(points[:, 0] - center[0]) < box.size.max()]
    offsets = (nearby_points - center) @ np.column_stack([front, np.cross(up, front), up])
    return bool((np.abs(offsets) < box.size / 2).all(1).sum() >= _MIN_POINT_COUNT)
