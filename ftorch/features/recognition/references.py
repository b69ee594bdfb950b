"""Reference images, checked and converted to gray levels and an opacity."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ftorch.core.checks import check_images, check_shape
from ftorch.features.config import DEFAULT_CONFIG
from ftorch.features.preprocessing import normalize_images
from ftorch.ops.filters import max_filter
from ftorch.ops.smoothing import blur_weighted

_BACKGROUND_TOLERANCE = 0.06  # of the range of levels; JPEG's ringing stays within this
_MIN_PLAIN_BORDER = 0.75  # the fraction of an opaque reference's border that must be one level to be a background
_QUANTIZATION = 0.005  # of the highest level; banding in 8-bit shading is not an edge
_HULL_DIRECTIONS = 128


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A reference, cropped to its opaque pixels. Positions are pixels of the uncropped reference.

    Attributes:
        name: For error messages.
        levels: `(1, h, w)` gray levels, in standard deviations of their noise.
        opacity: `(1, h, w)` from 0 to 1.
        origin: `(2,)` the position of the crop's first pixel.
        center: `(2,)` of the bounding box.
        hull: `(128, 2)` points of the convex hull.
        diameter: Twice the largest distance from `center` to the hull.
        is_crop: Whether the whole rectangle is opaque.
    """

    name: str
    levels: Tensor
    opacity: Tensor
    origin: Tensor
    center: Tensor
    hull: Tensor
    diameter: float
    is_crop: bool


def prepare_reference(image: Tensor, name: str) -> Reference:
    """Convert a `(C, H, W)` gray or RGB image, with an optional last channel of opacity."""
    gray, opacity = split_opacity(image, name)
    pixels = (opacity[0] >= 0.5).nonzero().flip(1)
    (left, top), (right, bottom) = pixels.amin(0).tolist(), (pixels.amax(0) + 1).tolist()
    center = gray.new_tensor([left + right - 1, top + bottom - 1]) / 2
    left, top = max(0, left - 1), max(0, top - 1)
    gray, cropped_opacity = (plane[:, top : bottom + 1, left : right + 1] for plane in (gray, opacity))
    hull = _sample_hull(opacity[0] >= 0.5)
    return Reference(
        name=name,
        levels=_normalize_levels(gray, cropped_opacity),
        opacity=cropped_opacity,
        origin=gray.new_tensor([left, top]),
        center=center,
        hull=hull,
        diameter=2 * (hull - center).norm(dim=1).max().item(),
        is_crop=bool((opacity >= 0.5).all()),
    )


def split_opacity(image: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The `(1, H, W)` gray levels and opacity. NaN is transparent, as is an opaque image's plain background."""
    check_shape(image, name, "C H W")
    check_images(image[None], name)
    if not 1 <= len(image) <= 4 or not image.numel():
        raise ValueError(f"{name} must be (C, H, W) with 1 to 4 channels and a pixel, not {tuple(image.shape)}")
    image, color_count = image.detach().float(), 1 if len(image) < 3 else 3
    gray = image[:color_count].mean(0, keepdim=True)
    opacity = image[color_count:].nan_to_num(0, 0, 0).relu() if len(image) > color_count else torch.ones_like(gray)
    opacity, gray = opacity * gray.isfinite(), gray.nan_to_num(0, 0, 0)
    if not opacity.any():
        raise ValueError(f"{name}: every pixel is transparent")
    opacity = opacity / opacity.max()
    return gray, _remove_background(gray) if (opacity >= 0.5).all() else opacity


def _remove_background(gray: Tensor) -> Tensor:
    """The opacity of an image that has none: 0 at the border's level if the border is plain, and otherwise 1."""
    border = torch.cat([gray[0, 0], gray[0, -1], gray[0, :, 0], gray[0, :, -1]])
    differences = (gray - border.median()).abs()
    tolerance = _BACKGROUND_TOLERANCE * differences.max()
    if ((border - border.median()).abs() < tolerance).float().mean() < _MIN_PLAIN_BORDER:
        return torch.ones_like(gray)
    is_foreground = (differences > tolerance).to(gray)
    is_interior = max_filter(1 - is_foreground) == 0
    # A pixel on the outline mixes the background with the level next to it.
    return (is_foreground * differences / max_filter(differences).clamp(min=tolerance)).masked_fill(is_interior, 1)


def _normalize_levels(gray: Tensor, opacity: Tensor) -> Tensor:
    """Levels in units of their noise. Those on the outline, which a matte often darkens, are taken from inside it."""
    is_interior = max_filter(1 - opacity) < 0.01
    gray = gray.where(is_interior, blur_weighted(gray, is_interior + 1e-4 * opacity**4, 1.0))
    is_opaque = opacity >= 0.5
    normalized = normalize_images(gray[None], is_opaque[None], noise=None, config=DEFAULT_CONFIG)
    unit = normalized.unit.maximum(_QUANTIZATION * gray[is_opaque].abs().max())
    return (gray - normalized.offset) / unit * (opacity > 0)


def _sample_hull(mask: Tensor) -> Tensor:
    """The extreme corner of an `(H, W)` mask's pixels in each direction."""
    rows = mask.any(1).nonzero()[:, 0]
    left, right = mask[rows].byte().argmax(1) - 0.5, mask.shape[1] - 0.5 - mask[rows].flip(1).byte().argmax(1)
    corners = torch.cat([torch.stack([x, rows + dy], 1) for x in (left, right) for dy in (-0.5, 0.5)]).float()
    angles = torch.arange(_HULL_DIRECTIONS, device=mask.device) * (2 * torch.pi / _HULL_DIRECTIONS)
    return corners[(corners @ torch.stack([angles.cos(), angles.sin()])).argmax(0)]
