"""Writing samples as a range folder."""

import itertools
import json
import math
import operator
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import torch

from ftorch.core.files import PathLike, copy_permissions
from ftorch.core.outputs import OutputKind, check_outputs
from ftorch.geometry.sensors import Sensor, mark_missing
from ftorch.io.formats.calibration import write_sensor
from ftorch.io.formats.parsing import parse_length_unit, read_json
from ftorch.io.samples import RangeSample, Target

_MAX_PIXEL_VALUE = 65535
_OUTPUT_NAME = re.compile(r"\d{6,}\.png|sensor\.json|truth\.jsonl")


def write_range_folder(
    folder: PathLike, samples: Iterable[RangeSample], *, meters_per_unit: float | None = None
) -> list[Path]:
    """Write samples of one sensor as a range folder of 16-bit PNG files, and return their paths.

    Memory stays constant, and the directory does not change until the last sample has been written.

    Args:
        folder: The output directory, which is created if it is missing. An earlier output of this function is
            replaced, unless it has been edited. No other file is overwritten or deleted.
        samples: Their `path` is not used. Their poses are written in the sensor's frame.
        meters_per_unit: The default is the finest round step that holds the largest range. If one is given, ranges
            past 65,535 steps become no return.
    """
    directory = Path(folder)
    unit = None if meters_per_unit is None else parse_length_unit(meters_per_unit, "meters_per_unit")
    check_range_folder_output(directory, operator.length_hint(samples))
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".part", dir=directory) as temporary_directory:
        staging = Path(temporary_directory)
        sensor, max_range, sizes = _stage_samples(samples, staging)
        unit, image_count = unit or _choose_unit(max_range), sizes.total()
        for index in range(image_count):
            _quantize_image(staging / _format_image_name(index), unit)
        files = _list_data_files(staging, image_count)
        provenance = {"written_by": "ftorch", "image_count": image_count, "crc32": _compute_checksum(files)}
        size = dict(zip(("height", "width"), next(iter(sizes)), strict=True)) if len(sizes) == 1 else {}
        write_sensor(staging / "sensor.json", sensor, unit, **size, **provenance)
        previous_files = check_range_folder_output(directory, image_count)
        files.append(staging / "sensor.json")  # last, since it makes the images readable
        for path in files:
            copy_permissions(directory / path.name, path)
        for path in previous_files:
            path.unlink()
        for path in files:
            path.replace(directory / path.name)
    return [directory / _format_image_name(index) for index in range(image_count)]


def check_range_folder_output(directory: Path, image_count: int) -> list[Path]:
    """Raise unless `image_count` images can be written to `directory`, and return the files that they supersede."""
    previous_files = _list_previous_output(directory)
    replaceable = {path.resolve() for path in previous_files}
    kind = OutputKind("part of a range folder that ftorch wrote", lambda path, _: path in replaceable)
    names = [*map(_format_image_name, range(image_count)), "truth.jsonl", "sensor.json"]
    check_outputs({kind: [directory / name for name in names]})
    return previous_files


def _list_previous_output(directory: Path) -> list[Path]:
    names = {path.name for path in directory.iterdir()} if directory.is_dir() else set()
    if not any(map(_OUTPUT_NAME.fullmatch, names)):
        return []
    provenance = read_json(directory / "sensor.json") if "sensor.json" in names else None
    if not isinstance(provenance, dict) or provenance.get("written_by") != "ftorch":
        raise ValueError(f"{directory}: already holds data that ftorch did not write; choose another directory")
    if "crc32" not in provenance:  # release 0.1 recorded neither a count nor a checksum
        image_count = next(index for index in itertools.count() if _format_image_name(index) not in names)
        return [directory / "sensor.json", *_list_data_files(directory, image_count)]
    files = _list_data_files(directory, provenance.get("image_count", 0))
    if _compute_checksum(files) != provenance["crc32"]:
        raise ValueError(f"{directory}: was edited after ftorch wrote it; choose another directory, or delete it")
    return [directory / "sensor.json", *files]


def _format_image_name(index: int) -> str:
    return f"{index:06d}.png"


def _list_data_files(directory: Path, image_count: int) -> list[Path]:
    names = [*map(_format_image_name, range(image_count)), "truth.jsonl"]
    return [directory / name for name in names if (directory / name).is_file()]


def _compute_checksum(paths: Iterable[Path]) -> int:
    checksum = 0
    for path in paths:
        checksum = zlib.crc32(path.read_bytes(), checksum)
    return checksum


def _stage_samples(samples: Iterable[RangeSample], staging: Path) -> tuple[Sensor, float, Counter[torch.Size]]:
    """Write the truth, and each image as float32, since the unit depends on the largest range of all images."""
    sensor, max_range, sizes = None, 0.0, Counter[torch.Size]()
    for index, sample in enumerate(samples):
        sensor = sensor or sample.sensor
        if sample.sensor != sensor:
            raise ValueError(f"a range folder has one sensor, but sample {index} has {sample.sensor}, not {sensor}")
        depth = mark_missing(sample.depth.detach().cpu().float()[0]).nan_to_num(0)
        max_range = max(max_range, depth.max().item())
        sizes[depth.shape] += 1
        name = _format_image_name(index)
        np.save((staging / name).with_suffix(".npy"), depth.numpy())
        if sample.target is not None:
            with (staging / "truth.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(_format_truth_lines(name, sample.target, sample.to_input))
    if sensor is None:
        raise ValueError("there are no samples to write")
    return sensor, max_range, sizes


def _format_truth_lines(image: str, target: Target, to_input: torch.Tensor) -> list[str]:
    poses = to_input.cpu().double().inverse() @ target["poses"].cpu().double()
    return [
        json.dumps({"image": image, "label": label, "pose": pose, "visible": visible_fraction}) + "\n"
        for label, pose, visible_fraction in zip(
            target["names"], poses.tolist(), target["visible"].tolist(), strict=True
        )
    ]


def _choose_unit(max_range: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten with which `max_range` fits in 16 bits.

    >>> _choose_unit(1.5), _choose_unit(400)
    (5e-05, 0.01)
    """
    min_unit = max(max_range / _MAX_PIXEL_VALUE, 1e-6)
    units = (float(f"{digit}e{math.floor(math.log10(min_unit))}") for digit in (1, 2, 5, 10))
    return next(unit for unit in units if unit >= min_unit)


def _quantize_image(path: Path, unit: float) -> None:
    """Convert the staged float32 image of the same stem into the PNG file `path`."""
    values = np.rint(np.load(path.with_suffix(".npy")).astype(np.float64) / unit)
    path.write_bytes(cv2.imencode(".png", np.where(values > _MAX_PIXEL_VALUE, 0, values).astype(np.uint16))[1].data)
    path.with_suffix(".npy").unlink()
