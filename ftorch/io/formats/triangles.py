"""Mesh files as triangles, in their own units and axes."""

import re
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ftorch.core.checks import check_choice
from ftorch.core.files import PathLike
from ftorch.core.limits import check_limit
from ftorch.io.formats.gltf import check_gltf_support, count_gltf_faces
from ftorch.io.formats.parsing import wrap_parse_errors
from ftorch.io.formats.ply import read_ply_header, read_ply_polygons
from ftorch.io.formats.polygons import Polygons, triangulate_polygons
from ftorch.io.formats.step import convert_step_to_glb
from ftorch.io.formats.text_meshes import read_obj_polygons, read_off_polygons

GLTF_SUFFIXES, STEP_SUFFIXES = (".glb", ".gltf"), (".step", ".stp")
MESH_SUFFIXES = (".obj", ".stl", ".ply", ".off", *GLTF_SUFFIXES, *STEP_SUFFIXES)

_POLYGON_READERS: dict[str, Callable[[PathLike], Polygons]] = {
    ".obj": read_obj_polygons,
    ".off": read_off_polygons,
    ".ply": read_ply_polygons,
}
_HEADER_BYTES, _BLOCK_BYTES = 1 << 16, 1 << 24


def read_triangles(path: PathLike) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The `(V, 3)` vertices and `(F, 3)` faces of a mesh file, with equal vertices merged. STEP comes in meters."""
    import trimesh

    suffix = Path(path).suffix.lower()
    with wrap_parse_errors(path, "damaged, or not a mesh"), np.errstate(all="ignore"):
        check_limit(count_faces(path), "faces", path)
        check_choice(suffix, f"{path}: a mesh's extension", MESH_SUFFIXES)
        if suffix in _POLYGON_READERS:
            polygons = _POLYGON_READERS[suffix](path)
            check_limit(int((polygons.corner_counts - 2).sum()), "faces", path)
            mesh = trimesh.Trimesh(polygons.vertices, triangulate_polygons(polygons))
        elif suffix in STEP_SUFFIXES:
            mesh = trimesh.load_mesh(BytesIO(convert_step_to_glb(path)), file_type="glb", skip_materials=True)
        else:
            if suffix in GLTF_SUFFIXES:
                check_gltf_support(path)
            mesh = trimesh.load_mesh(str(path), file_type=suffix[1:], skip_materials=True)
        vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    if not len(faces):
        raise ValueError(f"{path}: holds no faces, so it is empty, damaged or a point cloud; export it as triangles")
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise ValueError(f"{path}: damaged: its faces name vertices that it lacks; export it again")
    return vertices, faces


def count_faces(path: PathLike) -> int:
    """The number of faces that a mesh file declares, found without loading it; 0 if the format does not tell."""
    with Path(path).open("rb") as file, wrap_parse_errors(path, "damaged, or not a mesh"):
        header = file.read(_HEADER_BYTES)
        match Path(path).suffix.lower():
            case ".ply":
                return read_ply_header(path).count_rows("face")
            case ".off" if counts := re.search(rb"OFF(?:\s|#[^\n]*\n)*+\d+\s+(\d+)", header):
                return int(counts[1])
            case ".glb" | ".gltf":
                return count_gltf_faces(path)
            case ".stl" if Path(path).stat().st_size == 84 + 50 * (count := int.from_bytes(header[80:84], "little")):
                return count
            case ".stl":
                return _count_occurrences(b"endfacet", file)
            case ".obj":
                return _count_occurrences(b"\nf ", file)
    return 0


def _count_occurrences(token: bytes, file: BinaryIO) -> int:
    file.seek(0)
    return sum(block.count(token) for block in iter(lambda: file.read(_BLOCK_BYTES), b""))
