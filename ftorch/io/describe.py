"""A summary of a mesh or a range file, as `ftorch info` prints it."""

from pathlib import Path
from typing import Any

import numpy as np

from ftorch.core.files import PathLike
from ftorch.io.formats.calibration import describe_sensor
from ftorch.io.formats.ply import is_object_mesh
from ftorch.io.formats.raw import read_raw
from ftorch.io.formats.records import RawRange
from ftorch.io.formats.triangles import MESH_SUFFIXES, count_faces, read_triangles
from ftorch.io.ranges import make_sample


def describe_file(path: PathLike) -> dict[str, Any]:
    """Describe a mesh or a range file in its own units, with plain values that JSON can hold.

    A mesh has `vertices`, `faces`, `extents` and `center`. A range file has `shape`, the count of `valid` pixels or
    points, and the `min`, `median` and `max` of those pixels or of those points' z. It also has the `sensor` that
    detection would use or, if the file alone is not enough for that, what it `needs`. A triangulated scan has both.
    """
    suffix = Path(path).suffix.lower()
    has_faces = suffix in MESH_SUFFIXES and (suffix != ".ply" or count_faces(path) > 0)
    description = _describe_mesh(path) if has_faces else {}
    if has_faces and (suffix != ".ply" or is_object_mesh(path)):
        return description
    raw = read_raw(path)
    return description | _describe_values(raw) | _describe_projection(raw, path)


def _describe_mesh(path: PathLike) -> dict[str, Any]:
    vertices, faces = read_triangles(path)
    lower, upper = vertices.min(0), vertices.max(0)
    box = {"extents": (upper - lower).tolist(), "center": ((lower + upper) / 2).tolist()}
    return {"kind": "mesh", "label": Path(path).stem, "vertices": len(vertices), "faces": len(faces), **box}


def _describe_values(raw: RawRange) -> dict[str, Any]:
    finite = np.isfinite(raw.values)
    values = raw.values[..., 2] if raw.is_cloud else raw.values
    valid = values[finite.all(-1) if raw.is_cloud else finite & (values > 0)].astype(np.float64)
    quantiles = np.quantile(valid, [0, 0.5, 1]).tolist() if valid.size else [None] * 3
    return {
        "kind": "point cloud" if raw.is_cloud else "range image",
        "shape": list(values.shape),
        "dtype": values.dtype.name,
        "valid": valid.size,
        **dict(zip(("min", "median", "max"), quantiles, strict=True)),
    }


def _describe_projection(raw: RawRange, path: PathLike) -> dict[str, Any]:
    try:
        sample = make_sample(raw, path, sensor=None, depth_units=None)
    except ValueError as error:
        return {"needs": str(error).removeprefix(f"{path}: ")}
    return {"sensor": describe_sensor(sample.sensor), "image_size": list(sample.depth.shape[1:])}
