"""Detecting the layout of a data set."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftorch.core.files import PathLike
from ftorch.geometry.sensors import Sensor
from ftorch.io.datasets.base import RangeDataset
from ftorch.io.datasets.bop import BopDataset, is_bop_directory
from ftorch.io.datasets.kitti import KittiDataset, find_scan_directories
from ftorch.io.datasets.range_folder import RangeFolder
from ftorch.io.samples import RangeSample


def open_dataset(
    path: PathLike,
    *,
    sensor: Sensor | PathLike | None = None,
    depth_units: str | float | None = None,
    truth: bool = True,
    transform: Callable[[RangeSample], Any] | None = None,
) -> RangeDataset:
    """Open a KITTI root, a BOP root, split or scene, a range folder, or one file as a data set of one.

    The options are those of `RangeDataset`. With `truth=False`, a damaged truth file is not read.
    """
    root = Path(path)
    layout = KittiDataset if find_scan_directories(root) else BopDataset if is_bop_directory(root) else RangeFolder
    return layout(path, sensor=sensor, depth_units=depth_units, truth=truth, transform=transform)
