"""The JSON of glTF files: what they hold, and whether trimesh can read it."""

import json
from pathlib import Path
from typing import Any

from ftorch.core.files import PathLike

# trimesh leaves the vertices that these extensions hold at zero, or draws an instanced mesh once.
_UNSUPPORTED_EXTENSIONS = {
    "KHR_draco_mesh_compression": "Draco compression",
    "EXT_meshopt_compression": "meshopt compression",
    "KHR_meshopt_compression": "meshopt compression",
    "EXT_mesh_gpu_instancing": "GPU instancing",
}


def count_gltf_faces(path: PathLike) -> int:
    """The number of triangles in all the nodes of a file."""
    document = _read_document(path)
    meshes = [document["meshes"][node["mesh"]] for node in document.get("nodes", []) if "mesh" in node]
    primitives = [primitive for mesh in meshes for primitive in mesh["primitives"]]
    accessors = [primitive.get("indices", primitive["attributes"]["POSITION"]) for primitive in primitives]
    return sum(document["accessors"][index]["count"] for index in accessors) // 3


def check_gltf_support(path: PathLike) -> None:
    """Raise if the file stores its geometry in a way that would be misread."""
    document = _read_document(path)
    extensions = {*document.get("extensionsUsed", ()), *document.get("extensionsRequired", ())}
    features = [f"{feature} ({name})" for name, feature in _UNSUPPORTED_EXTENSIONS.items() if name in extensions]
    primitives = [primitive for mesh in document.get("meshes", []) for primitive in mesh["primitives"]]
    if any("sparse" in document["accessors"][primitive["attributes"]["POSITION"]] for primitive in primitives):
        features.append("sparse positions")
    if features:
        raise ValueError(f"{path}: uses {features[0]}, which is not supported; export it again without that")


def _read_document(path: PathLike) -> dict[str, Any]:
    with Path(path).open("rb") as file:
        if Path(path).suffix.lower() == ".gltf":
            return json.load(file)
        chunk_size = int.from_bytes(file.read(20)[12:16], "little")
        return json.loads(file.read(min(chunk_size, Path(path).stat().st_size)))
