"""PLY meshes and point clouds (Turk, 1994).

trimesh refuses binary files whose lists vary in length, as mixed polygons and range grids do, and elements without
properties, which PCL writes. The libraries that read them are under the GPL or lack builds for current Pythons.
"""

import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftorch.core.files import PathLike
from ftorch.core.limits import check_limit
from ftorch.io.formats.polygons import Polygons, triangulate_polygons
from ftorch.io.formats.records import RawRange, make_raw_cloud

_TYPE_CODES = {
    **dict(zip(("char", "uchar", "short", "ushort", "int", "uint", "float", "double"), "bBhHiIfd", strict=True)),
    **dict(zip(("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"), "bBhHiIqQ", strict=True)),
    **dict(zip(("float16", "float32", "float64"), "efd", strict=True)),
}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_MAX_HEADER_LINES, _MAX_LINE_BYTES = 10_000, 65536


class Property(NamedTuple):
    """A column of an element: the `struct` formats of its values and, if it is a list, of its length."""

    name: str
    value_format: str
    length_format: str | None


class Element(NamedTuple):
    """A table in the file."""

    row_count: int
    properties: list[Property]


class Header(NamedTuple):
    """The declarations of a file. ASCII values are parsed into a float64 buffer, which the formats then describe."""

    is_ascii: bool
    elements: dict[str, Element]
    comments: list[str]
    info: dict[str, str]

    def count_rows(self, name: str) -> int:
        return self.elements[name].row_count if name in self.elements else 0


class Table(NamedTuple):
    """The values of an element, by property name. A list's values are concatenated, and its `lengths` are kept."""

    values: dict[str, NDArray]
    lengths: dict[str, NDArray]


def read_ply_cloud(path: PathLike) -> RawRange:
    """Read the vertices, with the grid and the viewpoint that PCL's writer and range scanners store beside them."""
    header, tables = _read_tables(path)
    points, row_count = _stack_vertices(tables), int(header.info.get("num_rows", 1))
    if "camera" in tables and "viewporty" in tables["camera"].values:
        row_count = int(tables["camera"].values["viewporty"][0])
    if "range_grid" in tables:
        (indices,), (lengths,) = tables["range_grid"].values.values(), tables["range_grid"].lengths.values()
        if lengths.max(initial=0) <= 1:
            grid = np.full((len(lengths), 3), np.nan, np.result_type(points, np.float32))
            grid[lengths == 1] = points[indices.astype(np.int64)]
            points = grid
    return make_raw_cloud(points, row_count=row_count, viewpoint=_get_viewpoint(header, tables))


def read_ply_polygons(path: PathLike) -> Polygons:
    """Read the vertices and faces."""
    _, tables = _read_tables(path)
    faces = tables.get("face", Table({}, {}))
    name = next((name for name in faces.lengths if name.startswith("vertex_ind")), None)
    indices, lengths = (faces.values[name], faces.lengths[name]) if name else (np.empty(0), np.empty(0))
    return Polygons(_stack_vertices(tables).astype(np.float64), indices.astype(np.int64), lengths.astype(np.int64))


def write_ply_mesh(file: BinaryIO, vertices: NDArray, faces: NDArray) -> None:
    """Write triangles with float64 vertices. trimesh writes float32, which loses 0.25 m in survey coordinates."""
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property double {axis}" for axis in "xyz"]
    header += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header", ""]
    rows = np.empty(len(faces), [("length", "u1"), ("indices", "<i4", 3)])
    rows["length"], rows["indices"] = 3, faces
    file.write("\n".join(header).encode() + vertices.astype("<f8").tobytes() + rows.tobytes())


def read_ply_header(path: PathLike) -> Header:
    """Read only the declarations."""
    with Path(path).open("rb") as file:
        return _parse_header(file)


def is_object_mesh(path: PathLike) -> bool:
    """Whether a file is an object's mesh, and neither a point cloud nor a triangulated scan.

    The triangles of a scan lie on one side of the camera along z, and all have the same winding as seen from it.
    A damaged file is no mesh, so that reading it as a scan reports the damage.
    """
    try:
        header = read_ply_header(path)
        if not header.count_rows("face") or any("realsense" in comment.lower() for comment in header.comments):
            return False
        polygons = read_ply_polygons(path)
        corners = polygons.vertices[triangulate_polygons(polygons)]
    except (ValueError, OSError, LookupError, TypeError, struct.error):
        return False
    with np.errstate(all="ignore"):
        windings = np.sign(np.nan_to_num(np.linalg.det(corners)))
    is_in_front = bool((corners[..., 2] > 0).all() or (corners[..., 2] < 0).all())
    return not (is_in_front and abs(windings.sum()) > 0.9 * np.count_nonzero(windings))


def _parse_header(file: BinaryIO) -> Header:
    lines = (file.readline(_MAX_LINE_BYTES).decode("utf-8-sig", "replace").split() for _ in range(_MAX_HEADER_LINES))
    if [token.lower() for token in next(lines)] != ["ply"]:
        raise ValueError("its first line is not `ply`")
    encoding, elements, info = "", {}, {}
    comments: list[str] = []
    properties: list[Property] = []

    def get_format(type_name: str) -> str:
        return _BYTE_ORDERS[encoding] + ("d" if encoding == "ascii" else _TYPE_CODES[type_name])

    for tokens in lines:
        match tokens:
            case ["format", encoding, _]:
                pass
            case ["element", name, count] if count.isdecimal():
                properties = []
                elements[name] = Element(int(count), properties)
            case ["property", "list", length_type, value_type, name]:
                properties.append(Property(name, get_format(value_type), get_format(length_type)))
            case ["property", value_type, name]:
                properties.append(Property(name, get_format(value_type), None))
            case ["obj_info", key, value]:
                info[key] = value
            case ["element" | "property", *_]:
                raise ValueError(f"the header line `{' '.join(tokens)}` is not valid")
            case ["end_header"]:
                return Header(encoding == "ascii", elements, comments, info)
            case [_, *words]:
                comments.append(" ".join(words))
    raise ValueError("its header has no end")


def _read_tables(path: PathLike) -> tuple[Header, dict[str, Table]]:
    with Path(path).open("rb") as file:
        header = _parse_header(file)
        check_limit(header.count_rows("vertex"), "points", path)
        check_limit(header.count_rows("face"), "faces", path)
        body = file.read()
    if header.is_ascii:
        body = np.fromstring(body.strip(), np.float64, sep=" ").tobytes()
    tables, offset = {}, 0
    for name, element in header.elements.items():
        if element.properties and element.row_count:
            if element.row_count > len(body) - offset:
                raise ValueError(f"it does not hold its {element.row_count} rows of {name}")
            tables[name], offset = _read_uniform_table(body, offset, element) or _read_table(body, offset, element)
    if body[offset:] if header.is_ascii else body[offset:].strip(b"\0\r\n "):
        raise ValueError("it holds more values than its header declares")
    return header, tables


def _read_uniform_table(body: bytes, offset: int, element: Element) -> tuple[Table, int] | None:
    """Read an element as one structured array, if each of its lists has the same length in every row."""
    first_row, _ = _read_table(body, offset, element._replace(row_count=1))
    fields: list[tuple] = []
    for index, (name, value_format, length_format) in enumerate(element.properties):
        if length_format:
            fields.append((f"length{index}", length_format))
        fields.append((f"value{index}", value_format, (len(first_row.values[name]),)))
    end = offset + np.dtype(fields).itemsize * element.row_count
    if end > len(body):
        if first_row.lengths:
            return None
        raise ValueError(f"it does not hold its {element.row_count} rows")
    rows, table = np.frombuffer(body, fields, element.row_count, offset), Table({}, {})
    for index, (name, _, length_format) in enumerate(element.properties):
        table.values[name] = rows[f"value{index}"].reshape(-1)
        if length_format:
            table.lengths[name] = rows[f"length{index}"]
    is_uniform = all((lengths == lengths[0]).all() for lengths in table.lengths.values())
    return (table, end) if is_uniform else None


def _read_table(body: bytes, offset: int, element: Element) -> tuple[Table, int]:
    """Read an element row by row."""
    columns: list[tuple[bytearray, list[int], int, str | None]] = [
        (bytearray(), [], struct.calcsize(column.value_format), column.length_format) for column in element.properties
    ]
    for _ in range(element.row_count):
        for data, lengths, value_size, length_format in columns:
            length = 1
            if length_format:
                length = int(struct.unpack_from(length_format, body, offset)[0])
                lengths.append(length)
                offset += struct.calcsize(length_format)
            if not 0 <= length * value_size <= len(body) - offset:
                raise ValueError("it ends inside a row")
            data += body[offset : offset + length * value_size]
            offset += length * value_size
    table = Table({}, {})
    for column, (data, lengths, _, _) in zip(element.properties, columns, strict=True):
        table.values[column.name] = np.frombuffer(data, column.value_format)
        if column.length_format:
            table.lengths[column.name] = np.array(lengths)
    return table, offset


def _stack_vertices(tables: dict[str, Table]) -> NDArray:
    return np.stack([tables["vertex"].values[axis] for axis in "xyz"], -1) if "vertex" in tables else np.empty((0, 3))


def _get_viewpoint(header: Header, tables: dict[str, Table]) -> NDArray[np.float64] | None:
    """PCL stores the sensor's pose in a `camera` element or, without one, its position in `obj_info`."""
    pose = np.eye(4)
    camera = tables["camera"].values if "camera" in tables else {}
    if "view_px" in camera and "x_axisx" in camera:
        pose[:3, 3] = [camera[f"view_p{axis}"][0] for axis in "xyz"]
        pose[:3, :3] = [[camera[f"{row}_axis{column}"][0] for column in "xyz"] for row in "xyz"]
    elif "PCL generated" in header.comments:
        pose[:3, 3] = [float(header.info.get(f"echo_rgb_offset_{axis}", 0)) for axis in "xyz"]
    return None if np.array_equal(pose, np.eye(4)) else pose
