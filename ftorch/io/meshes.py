"""Mesh files as `Mesh` objects, in meters with z up."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ftorch.core.checks import check_choice
from ftorch.core.files import PathLike
from ftorch.geometry.mesh import UP_AXES, Mesh
from ftorch.io.formats.parsing import parse_length_unit, wrap_parse_errors
from ftorch.io.formats.triangles import GLTF_SUFFIXES, STEP_SUFFIXES, read_triangles


def load_meshes(
    meshes: Sequence[PathLike | Mesh] | PathLike | Mesh,
    *,
    units: str | float | None = None,
    length: float | None = None,
    up: str | None = None,
) -> list[Mesh]:
    """Load one mesh or several, as `load_mesh` does. No two may share a label."""
    sources = [meshes] if isinstance(meshes, str | os.PathLike | Mesh) else list(meshes)
    if not sources:
        raise ValueError("meshes is empty; give at least one mesh")
    labels = Counter(source.label if isinstance(source, Mesh) else Path(source).stem for source in sources)
    label, count = labels.most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} meshes have the label {label!r}, which is the file's stem; rename all but one")
    return [load_mesh(source, units=units, length=length, up=up) for source in sources]


def load_mesh(
    mesh: PathLike | Mesh, *, units: str | float | None = None, length: float | None = None, up: str | None = None
) -> Mesh:
    """Load an OBJ, STL, PLY, OFF, glTF or STEP file, labelled with its stem. A `Mesh` is returned as it is.

    Args:
        mesh: The file.
        units: `"m"`, `"cm"`, `"mm"`, `"in"`, or the meters in one unit. The default for glTF is meters. A STEP
            file states its own units, which are always used.
        length: In place of `units`: the longest side of the bounding box, in meters.
        up: The file's up axis. The default is `"y"` for glTF and `"z"` for the rest.
    """
    if isinstance(mesh, Mesh):
        return mesh
    suffix = Path(mesh).suffix.lower()
    up = up or ("y" if suffix in GLTF_SUFFIXES else "z")
    check_choice(up, "up", UP_AXES)
    if length is None and (suffix in STEP_SUFFIXES or (suffix in GLTF_SUFFIXES and units is None)):
        units = "m"
    vertices, faces = read_triangles(mesh)
    scale = _compute_scale(mesh, vertices, units, length)
    with wrap_parse_errors(mesh, "not a usable mesh"):
        return Mesh.from_arrays(Path(mesh).stem, vertices * scale, faces, up=up)


def _compute_scale(path: PathLike, vertices: NDArray, units: str | float | None, length: float | None) -> float:
    if units is not None and length is not None:
        raise ValueError("give units (--units) or length (--length), not both")
    if units is not None:
        return parse_length_unit(units, "units")
    max_extent = float(np.ptp(vertices, axis=0).max())
    if length is None:
        raise ValueError(
            f"{path}: the file states no units, and its longest side is {max_extent:.4g}; "
            "give --units m|cm|mm|in, or --length METERS (in Python, units= or length=)"
        )
    if not 0 < length < math.inf:
        raise ValueError(f"length (--length) must be a positive number of meters, not {length}")
    return length / (max_extent or 1)
