"""Range data as bare arrays: NumPy's npy and npz, and headerless float32 scans."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import recfunctions
from numpy.typing import NDArray

from ftorch.core.files import PathLike
from ftorch.core.limits import check_limit
from ftorch.geometry.clouds import MAX_POINT_COLUMNS
from ftorch.io.formats.depth_images import DEPTH_NAMES, are_channels_equal, extract_depth_channel
from ftorch.io.formats.records import RawRange

_MAX_METADATA_SIZE = 16  # values: a pose or a camera matrix
_BIN_COLUMN_COUNTS = range(3, 9)
_MIN_PROBE_SIZE, _MAX_PROBE_SIZE = 400, 20_000  # values from which the column count is inferred


def read_npy(path: PathLike) -> RawRange:
    """Read an `(H, W)` image, or `(N, C)` or `(H, W, C)` points whose first three columns are x, y and z."""
    with Path(path).open("rb") as file:
        return _read_array(file, path)


def read_npz(path: PathLike) -> RawRange:
    """Read the member that has one of `DEPTH_NAMES`, or else the only large one, as `read_npy` does."""
    with zipfile.ZipFile(path) as archive:
        sizes = {name: _count_values(archive, name) for name in archive.namelist()}
        names = [name for name, size in sizes.items() if size]
        depth_names = [name for name in names if name.lower().removesuffix(".npy") in DEPTH_NAMES]
        names = depth_names or [name for name in names if sizes[name] > _MAX_METADATA_SIZE] or names
        if len(names) != 1:
            raise ValueError(f"{path}: cannot tell which of {', '.join(sizes)} holds the ranges; name it `depth`")
        with archive.open(names[0]) as file:
            return _read_array(file, path)


def read_bin(path: PathLike) -> RawRange:
    """Read float32 points of 3 to 8 columns, such as KITTI's four or nuScenes' five."""
    probe = np.fromfile(path, "<f4", _MAX_PROBE_SIZE)
    column_count = _infer_column_count(probe) or (5 if str(path).lower().endswith(".pcd.bin") else 4)
    point_count, remainder = divmod(Path(path).stat().st_size, 4 * column_count)
    check_limit(point_count, "points", path)
    if remainder or not point_count:
        raise ValueError(f"its size is not that of points with {column_count} float32 columns")
    points = np.fromfile(path, "<f4").reshape(point_count, column_count)[:, :3]
    magnitudes = np.abs(points[:: 1 + point_count // 1000])
    if (magnitudes[np.isfinite(magnitudes)] > 1e15).any():  # without a header, the only sign of another format
        raise ValueError("its values are not float32 coordinates")
    return RawRange(points, is_cloud=True)


def _infer_column_count(values: NDArray[np.float32]) -> int | None:
    """The period of a flattened table: the smallest one that explains nearly as much variance as any other does.

    The file's size is no guide, since one five-column scan in four also divides into four columns. The variance is
    that of the values' signs and compressed magnitudes, which differ between columns in any order of the points.
    """
    if len(values) < _MIN_PROBE_SIZE:
        return None
    magnitudes = np.abs(np.where(np.isfinite(values), values, 0)).astype(np.float64)
    features = np.stack([values < 0, magnitudes / (magnitudes + np.median(magnitudes) + 1e-30)], 1)
    explained = {
        count: features[: len(values) // count * count].reshape(-1, count, 2).mean(0).var(0).sum()
        for count in _BIN_COLUMN_COUNTS
    }
    best = max(explained.values())
    if best <= 0.05 * features.var(0).sum():
        return None
    return next(count for count, variance in explained.items() if variance > 0.9 * best)


def _count_values(archive: zipfile.ZipFile, name: str) -> int:
    """The size of an archive's member if it could be ranges, and otherwise 0."""
    try:
        with archive.open(name) as file:
            shape, dtype = _read_header(file)
    except (ValueError, TypeError):  # other programs store strings with dtypes that NumPy rejects
        return 0
    return math.prod(shape) if dtype.kind in "iuf" and len(shape) > 1 else 0


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype. A structured array with x, y and z, as ROS gives it, counts as three columns."""
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return ((*shape, 3), dtype["x"]) if {"x", "y", "z"} <= set(dtype.names or ()) else (shape, dtype)


def _read_array(file: IO[bytes], path: PathLike) -> RawRange:
    stored_shape, dtype = _read_header(file)
    shape = stored_shape
    while len(shape) > 2 and 1 in (shape[0], shape[-1]):
        shape = shape[:-1] if shape[-1] == 1 else shape[1:]
    is_point_list = len(shape) == 2 and _is_point_list(shape[0], shape[1], dtype)
    is_point_grid = len(shape) == 3 and (shape[2] == 3 or 3 < shape[2] <= min(MAX_POINT_COLUMNS, shape[0] - 1))
    if dtype.kind not in "iuf" or not (len(shape) == 2 or is_point_grid):
        raise ValueError(
            f"{path}: holds {dtype} {stored_shape}, not a range image (H, W) or points (N, C) or (H, W, C)"
        )
    check_limit(shape[0] if is_point_list else shape[0] * shape[1], "points" if is_point_list else "pixels", path)
    file.seek(0)
    values = np.lib.format.read_array(file, allow_pickle=False)
    values = recfunctions.structured_to_unstructured(values[["x", "y", "z"]]) if values.dtype.names else values
    values = values.reshape(shape)
    if is_point_list or (is_point_grid and dtype != np.uint8 and not are_channels_equal(values[..., :3])):
        return RawRange(values[..., :3], is_cloud=True)
    return RawRange(extract_depth_channel(np.atleast_3d(values)[..., :3], path))


def _is_point_list(row_count: int, column_count: int, dtype: np.dtype) -> bool:
    min_row_count = 17 if dtype.kind == "f" and column_count <= 4 else 16 * column_count
    return 3 <= column_count <= MAX_POINT_COLUMNS and row_count >= min_row_count
