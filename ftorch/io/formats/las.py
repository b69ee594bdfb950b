"""LAS and LAZ point clouds, read with laspy."""

from pathlib import Path

import numpy as np

from ftorch.core.files import PathLike
from ftorch.core.limits import check_limit
from ftorch.io.formats.parsing import import_extra
from ftorch.io.formats.records import RawRange

_CHUNK_SIZE = 1_000_000  # points
_MAX_RECORD_COUNT = 10_000


def read_las(path: PathLike) -> RawRange:
    """Read the points in float64, with the file's scale and offset applied."""
    laspy = import_extra("laspy", "las", path)
    with Path(path).open("rb") as file:  # laspy would loop over every variable-length record that a header declares
        if int.from_bytes(file.read(104)[100:], "little") > _MAX_RECORD_COUNT:
            raise ValueError("its header is not valid")
    # The threaded decoder aborts the process on some damaged files, and its threads do not survive a worker's fork.
    with laspy.open(path, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as reader:
        point_count = reader.header.point_count
        check_limit(point_count, "points", path)
        chunks = [np.column_stack([chunk.x, chunk.y, chunk.z]) for chunk in reader.chunk_iterator(_CHUNK_SIZE)]
    points = np.concatenate([np.empty((0, 3)), *chunks])
    if len(points) != point_count:
        raise ValueError(f"it holds {len(points)} of its {point_count} points")
    return RawRange(points, is_cloud=True)
