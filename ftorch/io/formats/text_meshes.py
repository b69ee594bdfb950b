"""The geometry of OBJ and OFF files. trimesh fills their concave polygons, and misreads OBJ's relative indices."""

import re

import numpy as np
from numpy.typing import NDArray

from ftorch.core.files import PathLike
from ftorch.io.formats.parsing import read_text
from ftorch.io.formats.polygons import Polygons

_CHUNK_SIZE = 1 << 20  # characters
_OBJ_STATEMENT = re.compile(r"^[ \t]*([vf][ \t][^\n#]*)", re.MULTILINE)


def read_obj_polygons(path: PathLike) -> Polygons:
    """Read the `v` and `f` statements of a Wavefront OBJ file."""
    text = read_text(path, errors="replace")  # names and comments may be in any encoding
    # A Windows path in a comment may also end in a backslash, so a continuation must be followed by a number.
    text = re.sub(r"\\[ \t]*\n(?=[ \t]*[-+.\d])", " ", text)
    chunks, start, vertex_count = [], 0, 0
    while start <= len(text):  # a string for each line of a whole file would take several times its size
        end = text.find("\n", start + _CHUNK_SIZE) % (len(text) + 1)
        chunks.append(_parse_obj_statements(_OBJ_STATEMENT.findall(text, start, end), vertex_count))
        start, vertex_count = end + 1, vertex_count + len(chunks[-1].vertices)
    return Polygons(*map(np.concatenate, zip(*chunks, strict=True)))


def read_off_polygons(path: PathLike) -> Polygons:
    """Read a Geomview OFF file, with or without colors and normals."""
    header = re.fullmatch(r"\s*\w*?OFF(.*)", re.sub(r"#.*", "", read_text(path, errors="replace")), re.DOTALL)
    if header is None:
        raise ValueError("it does not start with OFF")
    counts, *lines = filter(str.strip, header[1].split("\n"))
    vertex_count, face_count = map(int, counts.split()[:2])
    if len(lines) < vertex_count + face_count:
        raise ValueError(f"it does not hold its {vertex_count} vertices and {face_count} faces")
    rows = [line.split() for line in lines[vertex_count : vertex_count + face_count]]
    corner_counts = np.array([row[0] for row in rows], np.int64)
    indices = np.array([index for row in rows for index in row[1 : int(row[0]) + 1]], np.int64)
    if len(indices) != corner_counts.sum():
        raise ValueError("a face has fewer corners than it declares")
    return Polygons(_parse_vertices(lines[:vertex_count]), indices, corner_counts)


def _parse_obj_statements(statements: list[str], initial_vertex_count: int) -> Polygons:
    is_vertex = np.array([statement[0] == "v" for statement in statements], bool)
    vertices = _parse_vertices([statement[2:] for statement in statements if statement[0] == "v"])
    faces = [statement[2:] for statement in statements if statement[0] == "f"]
    corner_counts = np.array([len(face.split()) for face in faces], np.int64)
    indices = np.fromstring(re.sub(r"/\S*", "", " ".join(faces)).strip(), np.int64, sep=" ")
    # An index counts from 1 or, if it is negative, back from the last vertex before its face.
    preceding_counts = initial_vertex_count + is_vertex.cumsum()[~is_vertex].repeat(corner_counts)
    return Polygons(vertices, np.where(indices < 0, indices + preceding_counts, indices - 1), corner_counts)


def _parse_vertices(lines: list[str]) -> NDArray[np.float64]:
    vertices = np.loadtxt(lines, usecols=(0, 1, 2), ndmin=2) if any(map(str.strip, lines)) else np.empty((0, 3))
    if len(vertices) != len(lines):
        raise ValueError("a vertex has no coordinates")
    return vertices
