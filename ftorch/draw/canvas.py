"""What every picture starts from: an RGB canvas, a palette, and a way to save it."""

import colorsys

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from ftorch.core.files import PathLike, atomic_write
from ftorch.core.outputs import PNG_TAG

Picture = NDArray[np.uint8]
"""An `(H, W, 3)` RGB picture."""


def to_canvas(image: Tensor, *, zoom: int = 1) -> Picture:
    """Show a `(C, H, W)` image of any range of values, stretched for contrast and enlarged; NaN is dark blue."""
    values = image.detach().float().cpu()
    values = values[:3] if len(values) >= 3 else values[:1].expand(3, -1, -1)
    is_valid = values.isfinite().all(0)
    low, high = np.percentile(values[:, is_valid].numpy(), [0.5, 99.5]) if is_valid.any() else (0, 1)
    gray = ((values - low) / max(high - low, 1e-12)).clamp(0, 1) * 255
    pixels = gray.where(is_valid, torch.tensor([10.0, 15.0, 45.0])[:, None, None]).permute(1, 2, 0).byte().numpy()
    return np.ascontiguousarray(pixels.repeat(zoom, 0).repeat(zoom, 1))


def compute_zoom(image: Tensor) -> int:
    """The integer factor that makes a small image large enough to draw on."""
    return max(1, 900 // max(image.shape[-2:]))


def get_color(index: int) -> tuple[int, int, int]:
    """A bright color for a label or a kind; neighboring indices differ clearly."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + index * 0.382) % 1, 0.65, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def save_picture(picture: Picture, path: PathLike) -> None:
    """Write a picture as a PNG file, tagged so that a later command knows that it may replace it."""
    metadata = PngInfo()
    metadata.add_text(*PNG_TAG)
    with atomic_write(path) as file:
        Image.fromarray(picture).save(file, "PNG", compress_level=3, pnginfo=metadata)
