"""Writing meshes."""

from pathlib import Path

import numpy as np

from ftorch.core.checks import check_choice
from ftorch.core.files import PathLike, atomic_write
from ftorch.geometry.mesh import Mesh
from ftorch.io.formats.ply import write_ply_mesh

_MAX_ROUNDING_ERROR = 1e-3  # as a fraction of the mesh's radius


def write_mesh(mesh: Mesh, path: PathLike) -> None:
    """Write a mesh in the coordinates that its poses refer to, in meters.

    Args:
        mesh: The mesh.
        path: A PLY, OBJ, STL, OFF or GLB file. STL and GLB hold float32, and are refused if that would deform the mesh.
    """
    import trimesh

    suffix = Path(path).suffix.lower()
    check_choice(suffix, f"{path}: the extension", (".obj", ".stl", ".ply", ".off", ".glb"))
    vertices = (mesh.vertices - mesh.from_file[:3, 3]) @ mesh.from_file[:3, :3]
    rounding_error = np.abs(vertices.astype(np.float32) - vertices).max()
    if suffix in (".stl", ".glb") and rounding_error > _MAX_ROUNDING_ERROR * mesh.radius:
        raise ValueError(f"{path}: float32 would move vertices by {rounding_error:.2g} m; write PLY or OBJ")
    with atomic_write(path) as file:
        if suffix == ".ply":
            write_ply_mesh(file, vertices, mesh.faces)
        else:
            trimesh.Trimesh(vertices, mesh.faces, process=False).export(file, file_type=suffix[1:])
