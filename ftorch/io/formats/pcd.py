"""PCL's PCD point clouds. pypcd4 decodes the points, once the header is in the only form that it accepts."""

from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ftorch.core.files import PathLike
from ftorch.core.limits import check_limit
from ftorch.io.formats.records import RawRange, make_raw_cloud

Header = dict[str, list[str]]

_MAX_HEADER_LINES, _MAX_LINE_BYTES, _MAX_FIELD_VALUES = 1000, 65536, 10_000


def read_pcd(path: PathLike) -> RawRange:
    """Read a file of any version, in ASCII, binary or compressed form."""
    from pypcd4 import PointCloud

    with Path(path).open("rb") as file:
        header = _normalize_header(_read_header(file))
        point_count = int(header["POINTS"][0])
        check_limit(point_count, "points", path)
        body = file.read()
    if header["DATA"] == ["ascii"]:  # pypcd4 takes exactly one space between values, and none after
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    header_text = "".join(f"{key} {' '.join(values)}\n" for key, values in header.items())
    rows = np.atleast_1d(PointCloud.from_fileobj(BytesIO(header_text.encode() + body)).pc_data)
    if len(rows) != point_count:
        raise ValueError(f"it holds {len(rows)} of its {point_count} points")
    points = np.stack([rows[axis] for axis in "xyz"], -1)
    return make_raw_cloud(points, row_count=int(header["HEIGHT"][0]), viewpoint=_parse_viewpoint(header["VIEWPOINT"]))


def _read_header(file: BinaryIO) -> Header:
    header = {}
    for _ in range(_MAX_HEADER_LINES):
        key, *values = file.readline(_MAX_LINE_BYTES).decode("utf-8-sig", "replace").split() or ["#"]
        header[key.upper()] = values
        if key.upper() == "DATA":
            return header
    raise ValueError("its header has no DATA line")


def _normalize_header(header: Header) -> Header:
    """A version 0.7 header: with PCL's defaults for missing lines, unique field names, and no fields of count 0."""
    names = header.get("FIELDS") or header["COLUMNS"]
    defaults = {"SIZE": "4", "TYPE": "F", "COUNT": "1"}
    sizes, types, counts = (header.get(key, [default] * len(names)) for key, default in defaults.items())
    if sum(map(int, counts)) > _MAX_FIELD_VALUES:
        raise ValueError(f"its COUNT line, {' '.join(counts)}, is not valid")
    names = [name.lower() if name.lower() in ("x", "y", "z") else f"field{index}" for index, name in enumerate(names)]
    columns = [column for column in zip(names, sizes, types, counts, strict=True) if int(column[3]) > 0]
    height = header.get("HEIGHT", ["1"])
    points = header.get("POINTS") or [str(int(header["WIDTH"][0]) * int(height[0]))]
    return {
        "VERSION": ["0.7"],
        **{key: [column[index] for column in columns] for index, key in enumerate(["FIELDS", *defaults])},
        "WIDTH": header.get("WIDTH", points),
        "HEIGHT": height,
        "VIEWPOINT": header.get("VIEWPOINT", ["0", "0", "0", "1", "0", "0", "0"]),
        "POINTS": points,
        "DATA": [value.lower() for value in header["DATA"]],
    }


def _parse_viewpoint(tokens: list[str]) -> NDArray[np.float64] | None:
    """The pose of a translation and a quaternion `(w, x, y, z)`, or None for the default, which states nothing."""
    values = np.array(tokens, np.float64)
    if not values[[0, 1, 2, 4, 5, 6]].any():
        return None
    from scipy.spatial.transform import Rotation

    pose = np.eye(4)
    pose[:3, 3] = values[:3]
    if values[3:].any():
        pose[:3, :3] = Rotation.from_quat(values[[4, 5, 6, 3]]).as_matrix()
    return pose
