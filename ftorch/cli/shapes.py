"""Find a model's silhouettes in gray, thermal or range images."""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftorch.cli.inputs import InputReader
from ftorch.cli.options import add_device_option, add_output_options
from ftorch.cli.outputs import make_overlay_paths
from ftorch.core.files import open_json_lines
from ftorch.core.outputs import PICTURE, RESULTS, check_outputs
from ftorch.draw.canvas import save_picture
from ftorch.draw.shapes import draw_modes, draw_shapes
from ftorch.geometry.sensors import Sensor, mark_missing
from ftorch.io import read_photo, read_range, read_raw
from ftorch.io.formats.calibration import find_sensor, read_sensor
from ftorch.io.formats.images import read_pixels
from ftorch.shapes import Energy, ShapeMatches, ShapeModel, ShapeSearch
from ftorch.shapes.config import ENERGY_KINDS, POLARITY_SIGNS
from ftorch.shapes.search import DEFAULT_MIN_SCORE, METHODS

_RANGE_SUFFIXES = (".exr", ".npy", ".npz", ".bin", ".pcd", ".ply", ".las", ".laz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="a photo, a thermal image or a range file")
    add("--model", required=True, help="a file from `ftorch templates`, `ftorch fit` or ShapeModel.save")
    add("--sensor", metavar="JSON", help="the camera; with it, each result also has a pose")
    add("--size", type=float, nargs=2, metavar=("MIN", "MAX"), help="the longest side of an object's box, in pixels")
    add("--turn", type=float, default=0, metavar="DEGREES", help="in-plane rotation beyond the views (default: 0)")
    add("--top", type=int, metavar="K", help="write the best K of each label in each image, whatever their score")
    add("--min-score", type=float, default=DEFAULT_MIN_SCORE, help="-log P(false match) (default: %(default)s)")
    add("--method", choices=METHODS, default="beam", help="how to search (default: beam)")
    add(
        "--no-inner",
        dest="inner",
        action="store_false",
        help="match the outline alone, not the edges and shading inside it",
    )
    add(
        "--polarity",
        choices=POLARITY_SIGNS,
        default="either",
        help="objects against their surroundings (default: either)",
    )
    add("--energy", choices=ENERGY_KINDS, default="direction", help="what must agree (default: direction)")
    add(
        "--expected", type=float, nargs=2, default=(0, 0), metavar=("VALUE", "DEVIATION"), help="for the other energies"
    )
    add("--range", action="store_true", help="the images are ranges, with 0 for no return, though they have no sensor")
    add("--modes", metavar="DIR", help="plot each label's aligned outlines and first modes, into this directory")
    add_output_options(parser)
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    model, (expected, deviation) = ShapeModel.load(args.model), args.expected
    energy = Energy(kind=args.energy, polarity=args.polarity, expected=expected, deviation=deviation)
    options = {name: getattr(args, name) for name in ("size", "top", "min_score", "method", "inner")}
    search = ShapeSearch(model, turn=math.radians(args.turn), energy=energy, **options).to(args.device)
    sensor = _read_camera(args.sensor) if args.sensor else None
    if sensor is not None:
        search.check_pose_support()
    overlay_paths, reader = make_overlay_paths(args.images, args.overlay), InputReader()
    plot_paths = [Path(args.modes, f"modes_{label}.png") for label in range(len(model.names))] if args.modes else []
    outputs = {RESULTS: [args.output], PICTURE: [*overlay_paths.values(), *plot_paths]}
    check_outputs(outputs, inputs=[args.model, args.sensor, *args.images])
    for label, plot_path in enumerate(plot_paths):
        save_picture(draw_modes(model, label), plot_path)
    with open_json_lines(args.output) as write:
        for path, image in reader.read(args.images, partial(_read_image, is_range=args.range, has_camera=bool(sensor))):
            matches = None
            with reader.skip_errors(path):
                matches = search(image[None].to(args.device), sensor).to("cpu")
            if matches is not None:
                write(_make_records(matches, path, model))
                if overlay_paths:
                    save_picture(draw_shapes(image, matches, model.names), overlay_paths[path])
    return reader.exit_code


def _read_camera(path: str) -> Sensor:
    sensor = read_sensor(path).sensor
    if sensor is None:
        raise ValueError(f"{path}: --sensor must be of the kind pinhole or spherical")
    return sensor


def _read_image(path: str, *, is_range: bool, has_camera: bool) -> Tensor:
    """A photo, or ranges in any units with NaN for no return."""
    suffix = Path(path).suffix.lower()
    is_known_range = is_range or suffix in _RANGE_SUFFIXES
    if not is_known_range and (suffix in (".jpg", ".jpeg") or not _has_range_sensor(path)):
        return read_photo(path)
    if not is_known_range and has_camera and read_pixels(path).values.itemsize == 1:
        return read_photo(path)  # the --sensor file lies beside 8-bit photos
    raw = read_raw(path)
    if raw.is_cloud and has_camera:
        raise ValueError(f"{path}: is a point cloud, but --sensor describes images; use `ftorch detect` for its poses")
    if raw.is_cloud:
        return read_range(path, depth_units="m").depth
    values = torch.from_numpy(raw.values.astype("float32", order="C"))[None]
    return mark_missing(values) if is_range or _has_range_sensor(path) or not (values < 0).any() else values


def _has_range_sensor(path: str) -> bool:
    """Whether a sensor file applies to `path`, unless it is a photo beside the range images, as in a BOP scene."""
    return Path(path).parent.name not in ("rgb", "gray") and find_sensor(path).sensor is not None


def _make_records(matches: ShapeMatches, path: str, model: ShapeModel) -> Iterator[dict[str, Any]]:
    geometry = {
        "box": matches.boxes,
        "center": matches.centers,
        "view_deg": model.angles.cpu()[matches.views].rad2deg(),
        "contour": matches.contours,
    }
    columns = {"score": matches.scores, "probability": matches.probabilities, "label": matches.labels}
    columns |= {"view": matches.views, "energy": matches.energies}
    columns |= {} if matches.poses is None else {"pose": matches.poses}
    columns |= {key: column.double().round(decimals=2) for key, column in geometry.items()}
    for values in zip(*(column.tolist() for column in columns.values()), strict=True):
        record = dict(zip(columns, values, strict=True))
        yield {"image": path, **record, "label": model.names[record["label"]]}
