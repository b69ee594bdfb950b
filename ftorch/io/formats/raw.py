"""Range files as they are stored, before units and sensors: an image of values, or a cloud of points."""

from collections.abc import Callable
from pathlib import Path

from ftorch.core.files import PathLike
from ftorch.io.formats.arrays import read_bin, read_npy, read_npz
from ftorch.io.formats.depth_images import read_depth_image, read_exr
from ftorch.io.formats.las import read_las
from ftorch.io.formats.parsing import wrap_parse_errors
from ftorch.io.formats.pcd import read_pcd
from ftorch.io.formats.ply import read_ply_cloud
from ftorch.io.formats.records import RawRange

_READERS: dict[str, Callable[[PathLike], RawRange]] = {
    **dict.fromkeys((".png", ".tif", ".tiff", ".pgm", ".pfm"), read_depth_image),
    ".exr": read_exr,
    ".npy": read_npy,
    ".npz": read_npz,
    ".bin": read_bin,
    ".pcd": read_pcd,
    ".ply": read_ply_cloud,
    ".las": read_las,
    ".laz": read_las,
}
RANGE_SUFFIXES = tuple(_READERS)


def read_raw(path: PathLike) -> RawRange:
    """Read any range image or point cloud, in the file's own units and dtype."""
    Path(path).stat()
    suffix = Path(path).suffix.lower()
    if suffix not in _READERS and suffix not in (".jpg", ".jpeg"):
        raise ValueError(f"{path}: not a known kind of range file; those are {', '.join(RANGE_SUFFIXES)}")
    with wrap_parse_errors(path, f"damaged, or not a {suffix} range file"):
        return _READERS.get(suffix, read_depth_image)(path)
