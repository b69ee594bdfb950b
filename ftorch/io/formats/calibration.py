"""Sensor files: ftorch's sensor.json, and the camera calibrations of other tools."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ftorch.core.checks import check_choice
from ftorch.core.files import PathLike, atomic_write
from ftorch.geometry.sensors import PinholeSensor, Sensor, SphericalSensor
from ftorch.io.formats.intrinsics import Fields, pop_image_size, pop_pinhole_sensor
from ftorch.io.formats.parsing import find_file, parse_length_unit, read_json, read_text, wrap_parse_errors

# Words in a key that would change which point a pixel measures. Other unknown keys are notes.
_GEOMETRY_WORDS = (
    r"skew|\w*distort\w*|dist|\w*coef\w*|radial|tangential|prism|fisheye|xi|alpha|omega|tau\w*|tilt|[kps]\d|d|"
    r"offsets?|shift|scale|factor|binning|decimation|roi|crop|flip\w*|mirror\w*|disparity|projection"
)
# Other tools store extrinsics beside intrinsics. In ftorch's own file, a user would expect them to be applied.
_POSE_WORDS = (
    r"origin|viewpoint|pose|position|orientation|extrinsics?|transform|rotat\w*|translation|roll|pitch|yaw|"
    r"elevations?|azimuths?|angles?"
)


class SensorFile(NamedTuple):
    """The contents of a sensor file. A field is None if the file does not state it.

    Attributes:
        sensor: The sensor of range images, or None in a file of the kind `cloud`.
        meters_per_unit: The scale of the stored values.
        origin: In a file of the kind `cloud`, the scanner's position, in the cloud's frame and units.
        size: The `(height, width)` of the images that the calibration is for.
    """

    sensor: Sensor | None = None
    meters_per_unit: float | None = None
    origin: tuple[float, ...] | None = None
    size: tuple[int, int] | None = None


def read_sensor(path: PathLike) -> SensorFile:
    """Read a sensor file. A key that would change the geometry is either applied or refused, never ignored.

    Args:
        path: ftorch's sensor.json; the JSON of BOP, Open3D, RealSense or MegaPose; the YAML of ROS camera_info or
            OpenCV; or a text file of the 3x3 camera matrix, such as cam_K.txt.
    """
    with wrap_parse_errors(path, "not a valid sensor file"):
        return _parse_sensor(_read_fields(path))


def write_sensor(path: PathLike, sensor: Sensor, meters_per_unit: float, **notes: Any) -> None:
    """Write a sensor.json.

    Args:
        path: The output file.
        sensor: The sensor of the images.
        meters_per_unit: The scale of their stored values.
        notes: Further keys, such as `width` and `height`.
    """
    fields = describe_sensor(sensor)
    if isinstance(sensor, SphericalSensor):
        fields |= {f"{name}_deg": math.degrees(fields.pop(name)) for name in ("azimuth_step", "elevation_step")}
        if sensor.rows_per_beam == 1:
            del fields["rows_per_beam"]
    with atomic_write(path) as file:
        file.write(json.dumps(fields | {"meters_per_unit": meters_per_unit} | notes, indent=2).encode() + b"\n")


def describe_sensor(sensor: Sensor) -> dict[str, Any]:
    """The kind and the parameters of a sensor, as plain values."""
    parameters = {name: value for name, value in asdict(sensor).items() if value is not None}
    return {"kind": "pinhole" if isinstance(sensor, PinholeSensor) else "spherical", **parameters}


def find_sensor(image: PathLike, *, size: tuple[int, int] | None = None) -> SensorFile:
    """Read the sensor.json beside a range file, or else the file's entry in the cameras of its BOP scene.

    Args:
        image: The range file.
        size: Its `(height, width)`, which a BOP entry is taken to be for, since each image has its own.
    """
    directory, stem = Path(image).parent, Path(image).stem
    if path := find_file(directory, "sensor.json"):
        return read_sensor(path)
    path = locate_bop_file(directory.resolve(), "scene_camera")
    if not (stem.isdecimal() and path.is_file()):
        return SensorFile()
    with wrap_parse_errors(path, f"has no valid camera for {image}"):
        calibration = _parse_sensor(read_json(path)[str(int(stem))])
    return calibration._replace(size=calibration.size or size)


def locate_bop_file(image_directory: Path, stem: str) -> Path:
    """The path of a BOP scene's JSON file for the images in `depth`, or for those of one sensor in `depth_SENSOR`.

    >>> locate_bop_file(Path("000001/depth_photoneo"), "scene_gt").name
    'scene_gt_photoneo.json'
    """
    scene, (modality, _, sensor) = image_directory.parent, image_directory.name.partition("_")
    shared, own = scene / f"{stem}.json", scene / f"{stem}_{sensor}.json"
    return own if modality == "depth" and sensor and (own.is_file() or not shared.is_file()) else shared


def _read_fields(path: PathLike) -> Any:
    suffix = Path(path).suffix.lower()
    if suffix == ".json":
        return read_json(path)
    # OpenCV's version directive is not valid YAML, and the base loader ignores its tags.
    text = re.sub(r"\A%YAML.*", "", read_text(path))
    if ":" in re.sub(r"#.*", "", text):
        return next(yaml.load_all(text.replace("\t", " "), yaml.BaseLoader))
    return {"k": re.sub(r"#.*|[\[\],;]", " ", text).split()}


def _parse_sensor(document: Any) -> SensorFile:
    fields = _flatten_fields(document)
    kind = fields.pop("kind", None)
    check_choice(kind or "pinhole", "kind", ("pinhole", "spherical", "cloud"))
    meters_per_unit, size = _pop_scale(fields, is_native=kind is not None), pop_image_size(fields)
    if kind == "cloud":
        calibration = SensorFile(None, meters_per_unit, _pop_origin(fields))
    else:
        sensor = _pop_spherical_sensor(fields) if kind == "spherical" else pop_pinhole_sensor(fields)
        calibration = SensorFile(sensor, meters_per_unit, size=size)
    pattern = _GEOMETRY_WORDS if kind is None else f"{_GEOMETRY_WORDS}|{_POSE_WORDS}"
    if kind == "cloud" and meters_per_unit is None:  # an image has no default unit, but a cloud has
        pattern += "|units?"
    for key, value in fields.items():
        if any(re.fullmatch(pattern, word) for word in re.split(r"[\W_]", key)) and not _is_zero(value):
            raise ValueError(f"the key {key!r} would change the geometry, and is not supported")
    return calibration


def _flatten_fields(document: Any) -> Fields:
    """A copy with lower-case keys, in which a nested `intrinsic` section, as Open3D writes it, is at the top."""
    if not isinstance(document, dict):
        raise ValueError(f"it must hold named fields, not a {type(document).__name__}")
    fields = {key.strip().lower(): value for key, value in document.items()}
    for key in ("intrinsic", "intrinsics"):
        if isinstance(fields.get(key), dict):
            fields |= _flatten_fields(fields.pop(key))
    return fields


def _pop_scale(fields: Fields, *, is_native: bool) -> float | None:
    """`depth_scale` is meters per unit in RealSense's files, units per meter in Open3D's, and millimeters in BOP's."""
    if (value := fields.pop("meters_per_unit", None)) is not None:
        fields.pop("depth_scale", None)
        return parse_length_unit(value, "meters_per_unit")
    if is_native or "depth_scale" not in fields:
        return None
    scale = parse_length_unit(fields.pop("depth_scale"), "depth_scale")
    if "ppx" in fields:
        return scale
    if "intrinsic_matrix" in fields:
        return 1 / scale
    return scale / 1000 if "cam_k" in fields or "cx" in fields else None


def _pop_spherical_sensor(fields: Fields) -> SphericalSensor:
    return SphericalSensor(
        azimuth_step=math.radians(float(fields.pop("azimuth_step_deg"))),
        elevation_step=math.radians(float(fields.pop("elevation_step_deg"))),
        cx=float(fields.pop("cx")),
        cy=float(fields.pop("cy")),
        rows_per_beam=float(fields.pop("rows_per_beam", 1)),
    )


def _pop_origin(fields: Fields) -> tuple[float, ...] | None:
    if "origin" not in fields:
        return None
    values = fields.pop("origin")
    if not isinstance(values, list) or len(values) != 3 or not all(math.isfinite(float(value)) for value in values):
        raise ValueError(f"origin must be three numbers, not {values}")
    return tuple(map(float, values))


def _is_zero(value: Any) -> bool:
    """Whether a value, or every value inside it, is zero, false or empty. YAML's scalars arrive as strings."""
    if isinstance(value, dict | list):
        return all(map(_is_zero, value.values() if isinstance(value, dict) else value))
    return re.fullmatch(r"-?0*\.?0*|false|none|null", str(value).lower()) is not None
