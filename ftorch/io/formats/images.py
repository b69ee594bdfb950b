"""Image files. Pillow reads the headers, and the pixels where it is exact; OpenCV reads the deeper formats."""

import re
import warnings
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from ftorch.core.files import PathLike
from ftorch.core.limits import check_limit
from ftorch.io.formats.parsing import wrap_parse_errors

# Both would print their own warning about a bad file beside the error that is raised here.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "PPM", "WEBP")
_SEPARATOR = rb"(?:\s|#[^\n]*\n)++"
_NETPBM_HEADER = re.compile(
    rb"P([2356-9fF])" + _SEPARATOR + rb"(\d+)" + _SEPARATOR + rb"(\d+)" + _SEPARATOR + rb"(\S+)"
)
_TIFF_WIDTH, _TIFF_HEIGHT, _TIFF_BITS, _TIFF_EXTRA_SAMPLES = 256, 257, 258, 338


class Pixels(NamedTuple):
    """An image as stored: `(H, W, C)` values in the order gray or RGB, then alpha; and white, if the file states it."""

    values: NDArray
    white: int | None = None


def read_photo(path: PathLike, *, alpha: bool = False) -> Tensor:
    """Read a gray or color image, with its EXIF orientation applied.

    Args:
        path: A PNG, JPEG, TIFF, PGM, PPM, PFM, BMP or WebP file. Values of 8 and 16 bits are divided by their white.
            Other values are kept if they lie in [0, 1], and otherwise stretched to it.
        alpha: Add a last channel of opacity, which is 1 where the file has none.

    Returns:
        `(C, H, W)` float32 in [0, 1]. C is 1 for gray and 3 for RGB, plus 1 with `alpha`.
    """
    values, white = read_pixels(path)
    channels, color_count = values.transpose(2, 0, 1), 1 if values.shape[2] < 3 else 3
    photo = _scale_to_unit_range(channels[:color_count], white)
    if alpha:
        opacity = _scale_to_unit_range(channels[-1:], white) if len(channels) > color_count else np.ones_like(photo[:1])
        photo = np.concatenate([photo, opacity])
    return torch.from_numpy(np.ascontiguousarray(photo))


def read_pixels(path: PathLike) -> Pixels:
    """The unscaled pixels of an image file, whatever its extension says."""
    data = Path(path).read_bytes()
    with wrap_parse_errors(path, "damaged, or not an image"):
        if header := _NETPBM_HEADER.match(data[:65536]):
            return _decode_netpbm(data, header, path)
        if data[:4] in TiffImagePlugin.PREFIXES:
            return Pixels(_decode_tiff(data, path))
        return Pixels(_decode_with_pillow(data, path))


def _scale_to_unit_range(values: NDArray, white: int | None) -> NDArray[np.float32]:
    if values.dtype in (np.uint8, np.uint16):
        return (values / np.float32(white or np.iinfo(values.dtype).max)).clip(0, 1)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    if low < 0 or high > 1:
        values = (values.astype(np.float64) - low) / (high - low) if high > low else values
    return np.nan_to_num(values).clip(0, 1).astype(np.float32)


def _decode_netpbm(data: bytes, header: re.Match[bytes], path: PathLike) -> Pixels:
    kind, width, height, white = (part.decode() for part in header.groups())
    if kind in "789":
        raise ValueError(f"{path}: its header, P{kind}, is not that of a standard PGM or PFM; save it as TIFF or npy")
    check_limit(int(width) * int(height), "pixels", path)
    return Pixels(_decode_with_opencv(data), int(white) if kind in "56" or int(float(white)) > 255 else None)


def _decode_tiff(data: bytes, path: PathLike) -> NDArray:
    file, tags = BytesIO(data), TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
    file.seek(tags.next)
    tags.load(file)
    check_limit(tags[_TIFF_WIDTH] * tags[_TIFF_HEIGHT], "pixels", path)
    if _TIFF_EXTRA_SAMPLES in tags and tags[_TIFF_BITS][0] == 8:  # OpenCV would drop the alpha, or multiply by it
        return _decode_with_pillow(data, path)
    return _decode_with_opencv(data)


def _open_with_pillow(data: bytes, path: PathLike) -> ImageFile.ImageFile:
    try:
        image = Image.open(BytesIO(data), formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("its header fits no known format") from None
    except Image.DecompressionBombError as error:  # Pillow's limit lies above ours, and its message has the count
        check_limit(int(re.findall(r"\d+", str(error))[0]), "pixels", path)
        raise
    check_limit(image.width * image.height, "pixels", path)
    return image


def _decode_with_pillow(data: bytes, path: PathLike) -> NDArray:
    _open_with_pillow(data, path).verify()  # loading skips the checksums of a PNG's pixels
    image = _open_with_pillow(data, path)
    raw_mode = image.tile[0].args if image.format == "PNG" else None
    if raw_mode in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return _decode_deep_png(data, path, str(raw_mode))
    ImageOps.exif_transpose(image, in_place=True)
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image if raw_mode == "I;16B" or mode == image.mode else image.convert(mode)))


def _decode_deep_png(data: bytes, path: PathLike, raw_mode: str) -> NDArray[np.uint16]:
    """Pillow keeps only the high byte of 16-bit color. Decoding again in the other byte order gives the low byte."""

    def decode_bytes(mode: str) -> NDArray[np.uint16]:
        image = _open_with_pillow(data, path)
        image.tile = [tile._replace(args=mode) for tile in image.tile]
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image).astype(np.uint16)

    if raw_mode == "LA;16B":  # its four bytes fit the four channels of one image
        channels = decode_bytes("RGBA")
        return channels[..., ::2] << 8 | channels[..., 1::2]
    values = decode_bytes(raw_mode) << 8 | decode_bytes(raw_mode.replace("16B", "16L"))
    if (transparent_color := _open_with_pillow(data, path).info.get("transparency")) is None:
        return values
    return np.dstack([values, (values != transparent_color).any(-1) * np.uint16(65535)])


def _decode_with_opencv(data: bytes) -> NDArray:
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its pixels cannot be decoded")
    values = np.atleast_3d(values)
    return values if values.shape[2] < 3 else values[..., [2, 1, 0, 3][: values.shape[2]]]
