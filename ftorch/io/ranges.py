"""From a range file to a sample in meters, with its sensor."""

import os

import numpy as np
import torch
from numpy.typing import NDArray

from ftorch.core.files import PathLike
from ftorch.geometry.clouds import project_cloud
from ftorch.geometry.sensors import PinholeSensor, Sensor, mark_missing
from ftorch.io.formats.calibration import SensorFile, find_sensor, read_sensor
from ftorch.io.formats.parsing import METERS_PER_UNIT, parse_length_unit
from ftorch.io.formats.raw import read_raw
from ftorch.io.formats.records import RawRange
from ftorch.io.samples import RangeSample

_MAX_MEDIAN_RANGE = 200.0  # meters: a cloud with a larger median range is probably in millimeters
_MIN_FRAME_SIDE = 64  # pixels: a smaller image is a crop, whose principal point can lie anywhere


def read_range(
    path: PathLike, *, sensor: Sensor | PathLike | None = None, depth_units: str | float | None = None
) -> RangeSample:
    """Read a range image, or a point cloud as a range image.

    Args:
        path: PNG, TIFF, PGM, PFM, EXR, npy, npz, PCD, PLY, KITTI bin, LAS or LAZ.
        sensor: An image's sensor, or a file for `read_sensor`. The default is a sensor.json beside the image, or the
            image's camera in its BOP scene. A cloud needs none, and uses only a file of the kind `cloud`.
        depth_units: `"m"`, `"cm"`, `"mm"`, `"in"`, or the meters in one stored unit. It overrides the sensor file's
            `meters_per_unit`. An image needs one of the two; a cloud is in meters without them.
    """
    return make_sample(read_raw(path), path, sensor=sensor, depth_units=depth_units)


def make_sample(
    raw: RawRange, path: PathLike, *, sensor: Sensor | PathLike | None, depth_units: str | float | None
) -> RangeSample:
    """The second half of `read_range`, for a caller that also needs the stored values."""
    scale = None if depth_units is None else parse_length_unit(depth_units, "depth_units (--depth-units)")
    calibration = _resolve_calibration(raw, path, sensor, needs_units=scale is None)
    if raw.is_cloud:
        calibration = calibration if calibration.sensor is None else SensorFile()
        return _make_cloud_sample(raw, path, scale or calibration.meters_per_unit, calibration.origin)
    if raw.values.dtype.itemsize == 1 and (depth_units is None or depth_units in METERS_PER_UNIT):
        raise ValueError(
            f"{path}: has 8 bits, so it is a picture of a depth map, not the depth; save that as 16-bit PNG, TIFF or "
            "npy or, if its gray levels are ranges, give the meters in one level as --depth-units NUMBER"
        )
    return _make_image_sample(raw.values, path, calibration, scale or calibration.meters_per_unit)


def _resolve_calibration(
    raw: RawRange, path: PathLike, sensor: Sensor | PathLike | None, *, needs_units: bool
) -> SensorFile:
    size = None if raw.is_cloud else (raw.values.shape[0], raw.values.shape[1])
    if sensor is None:
        return find_sensor(path, size=size)
    calibration = SensorFile(sensor, size=size) if isinstance(sensor, Sensor) else read_sensor(sensor)
    if needs_units and calibration.sensor and calibration.meters_per_unit is None:
        return calibration._replace(meters_per_unit=find_sensor(path).meters_per_unit)
    return calibration


def _make_image_sample(values: NDArray, path: PathLike, calibration: SensorFile, scale: float | None) -> RangeSample:
    if calibration.sensor is None:
        raise ValueError(
            f"{path}: a range image needs its sensor; give --sensor FILE or put a sensor.json beside it, such as "
            '{"kind": "pinhole", "fx": 525, "fy": 525, "cx": 319.5, "cy": 239.5, "meters_per_unit": 0.001}'
        )
    if scale is None:
        raise ValueError(
            f"{path}: the units of its values are not stated; give --depth-units m|cm|mm|in|NUMBER "
            "(in Python, depth_units=), or meters_per_unit in the sensor file"
        )
    if not values.size:
        raise ValueError(f"{path}: holds no pixels")
    _check_image_size(values.shape, calibration, path)
    with np.errstate(all="ignore"):
        depth = torch.from_numpy(np.multiply(values, scale, dtype=np.float64).astype(np.float32, order="C"))
    identity = torch.eye(4, dtype=torch.float64)
    return RangeSample(mark_missing(depth)[None], calibration.sensor, identity, os.fspath(path))


def _check_image_size(size: tuple[int, ...], calibration: SensorFile, path: PathLike) -> None:
    """Refuse a calibration for another image size: a stated one, or the one that its principal point implies."""
    (height, width), sensor = size, calibration.sensor
    if calibration.size is not None and calibration.size != size:
        raise ValueError(
            f"{path}: is {width}x{height} pixels, but its calibration is for {calibration.size[1]}x"
            f"{calibration.size[0]}; give the calibration of this resolution"
        )
    if calibration.size is None and isinstance(sensor, PinholeSensor) and min(size) >= _MIN_FRAME_SIDE:
        # A resized image moves both coordinates of the principal point off the center by the same factor.
        x_ratio, y_ratio = (2 * sensor.cx + 1) / width, (2 * sensor.cy + 1) / height
        if abs(x_ratio - y_ratio) < 0.15 * x_ratio and not 0.75 < (x_ratio + y_ratio) / 2 < 1.3:
            raise ValueError(
                f"{path}: is {width}x{height} pixels, but the principal point ({sensor.cx:g}, {sensor.cy:g}) suits "
                f"about {2 * sensor.cx + 1:.0f}x{2 * sensor.cy + 1:.0f}; give the calibration of this resolution or, "
                "if the image is a crop, state its width and height in a sensor.json"
            )


def _make_cloud_sample(
    raw: RawRange, path: PathLike, scale: float | None, origin: tuple[float, ...] | None
) -> RangeSample:
    factor = scale or 1
    points = raw.values if factor == 1 else raw.values.astype(np.float64) * factor
    viewpoint = None if raw.viewpoint is None else raw.viewpoint.copy()
    if viewpoint is not None:
        viewpoint[:3, 3] *= factor
    try:
        depth, sensor, to_cloud = project_cloud(
            points, origin=None if origin is None else np.multiply(origin, factor), viewpoint=viewpoint
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if scale is None and (depth > _MAX_MEDIAN_RANGE).sum() > (depth <= _MAX_MEDIAN_RANGE).sum():
        raise ValueError(
            f"{path}: its median range is {depth.nanmedian():,.0f}, which may not be meters; "
            "give --depth-units m|cm|mm|in|NUMBER (in Python, depth_units=), and the scanner's position if it is not "
            'the origin, in a sensor.json such as {"kind": "cloud", "origin": [x, y, z]}'
        )
    return RangeSample(depth, sensor, to_cloud, os.fspath(path))
