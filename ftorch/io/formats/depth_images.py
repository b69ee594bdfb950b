"""Range images in image formats."""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from ftorch.core.files import PathLike
from ftorch.core.limits import check_limit
from ftorch.io.formats.images import read_pixels
from ftorch.io.formats.parsing import import_extra
from ftorch.io.formats.records import RawRange

DEPTH_NAMES = ("depth", "range", "z", "points", "xyz")


def read_depth_image(path: PathLike) -> RawRange:
    """Read a PNG, TIFF, PGM or PFM file."""
    values = read_pixels(path).values
    return RawRange(extract_depth_channel(values[..., : 1 if values.shape[2] < 3 else 3], path))


def read_exr(path: PathLike) -> RawRange:
    """Read the depth channel of an OpenEXR file, or its equal color channels."""
    exr, pixel_type = import_extra("OpenEXR", "exr", path), import_extra("Imath", "exr", path).PixelType
    # `File` reports damaged pixels on stdout and `InputFile` crashes on a damaged header, so each reads the other part.
    header = exr.File(str(path), header_only=True).header()
    width, height = (int(upper) - int(lower) + 1 for lower, upper in zip(*header["dataWindow"], strict=True))
    check_limit(width * height, "pixels", path)
    names = [channel.name for channel in header["channels"] if channel.name != "A"]
    depth_names = [name for name in names if name.lower().rpartition(".")[2] in DEPTH_NAMES]
    with closing(exr.InputFile(str(path))) as file:
        channels = file.channels(depth_names[:1] or names[:3], pixel_type(pixel_type.FLOAT))
    values = np.stack([np.frombuffer(channel, np.float32).reshape(height, width) for channel in channels], -1)
    return RawRange(extract_depth_channel(values, path))


def extract_depth_channel(values: NDArray, path: PathLike) -> NDArray:
    """The `(H, W)` image of `(H, W, C)` values, whose channels must be equal."""
    if not are_channels_equal(values):
        raise ValueError(f"{path}: is a color picture, not ranges; save the depth itself, as 16-bit PNG, TIFF or npy")
    return values[..., 0]


def are_channels_equal(values: NDArray) -> bool:
    """Whether all channels of `(H, W, C)` values are the same image."""
    first, *others = np.moveaxis(values, -1, 0)
    return all(np.array_equal(first, other, equal_nan=True) for other in others)
