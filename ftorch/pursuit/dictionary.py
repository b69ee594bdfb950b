"""The dictionary: templates of any sizes and masks, validated, padded to one tensor and grouped by size."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.core.checks import check_shape
from ftorch.core.limits import check_limit
from ftorch.ops.contrast_correlation import ContrastEncoding, ContrastFilters
from ftorch.ops.lp import find_supports, get_compute_dtype, is_flat

MAX_TEMPLATE_PIXELS = 512 * 512
"""The limit on a template's area: the time of an exact fit is quadratic in it."""

TemplateImages = Tensor | Sequence[Tensor]
"""`(T, h, w)` or `(T, C, h, w)`, or a sequence of `(h, w)` or `(C, h, w)` tensors that may differ in size."""


@dataclass(frozen=True, kw_only=True)
class TemplateGroup:
    """The templates of one size, as rows in which NaN is transparent.

    Attributes:
        size: `(height, width)`.
        indices: `(T,)` their indices in the dictionary.
        rows: `(T, n)` their pixels.
        supports: `(G, n)` their distinct masks, as 1 and NaN.
        support_indices: `(T,)` each template's row of `supports`.
    """

    size: tuple[int, int]
    indices: Tensor
    rows: Tensor
    supports: Tensor
    support_indices: Tensor


@dataclass(frozen=True, kw_only=True)
class SizeClass:
    """The templates whose sides are in the same octave. They are searched together, padded to one size.

    Attributes:
        groups: The templates by exact size.
        indices: `(T,)` their indices in the dictionary, ascending.
        pixels: `(T, h, w)` their pixels, NaN where transparent or padded.
        min_opaque_count: The pixel count of the smallest mask.
        filters: Their correlation filters.
    """

    groups: list[TemplateGroup]
    indices: Tensor
    pixels: Tensor
    min_opaque_count: int
    filters: ContrastFilters


@dataclass(frozen=True, kw_only=True)
class Dictionary:
    """All the templates.

    Attributes:
        pixels: `(T, h, w)` the templates, padded at the bottom and right to the largest size; NaN outside their masks.
        sizes: `(T, 2)` their heights and widths.
        groups: The same templates by size.
        encoding: The parameters of their correlation filters.
    """

    pixels: Tensor
    sizes: Tensor
    groups: list[TemplateGroup]
    encoding: ContrastEncoding

    @classmethod
    def from_stack(cls, templates: Tensor, masks: Tensor, sizes: Tensor, encoding: ContrastEncoding) -> "Dictionary":
        """Group the output of `stack_templates`."""
        pixels = templates.detach().where(masks, torch.nan)
        indices_by_size = defaultdict(list)
        for index, (height, width) in enumerate(sizes.tolist()):
            indices_by_size[height, width].append(index)
        groups = [_make_group(pixels, size, indices) for size, indices in indices_by_size.items()]
        return cls(pixels=pixels, sizes=sizes.clone(), groups=groups, encoding=encoding)

    @cached_property
    def size_classes(self) -> list[SizeClass]:
        """The same templates by size class. Correlations are comparable only between templates of similar sizes."""
        groups_by_octave = defaultdict(list)
        for group in self.groups:
            groups_by_octave[group.size[0].bit_length(), group.size[1].bit_length()].append(group)
        return [self._make_size_class(groups) for groups in groups_by_octave.values()]

    def check_sizes(self, image_size: Sequence[int], *, names: Sequence[str] | None) -> None:
        """Reject a template that is larger than the image or than `MAX_TEMPLATE_PIXELS`."""
        image_height, image_width = image_size
        for group in self.groups:
            height, width = group.size
            fits_image = height <= image_height and width <= image_width
            if not fits_image or height * width > MAX_TEMPLATE_PIXELS:
                limit = f"limit of {MAX_TEMPLATE_PIXELS:,}" if fits_image else f"{image_width}x{image_height} image"
                name = _format_name(int(group.indices[0]), names)
                raise ValueError(f"{name} is {width}x{height} pixels, larger than the {limit}")

    def _make_size_class(self, groups: list[TemplateGroup]) -> SizeClass:
        indices = torch.cat([group.indices for group in groups]).sort().values
        height, width = (max(group.size[dim] for group in groups) for dim in (0, 1))
        pixels = self.pixels[indices, :height, :width].contiguous()
        return SizeClass(
            groups=groups,
            indices=indices,
            pixels=pixels,
            min_opaque_count=int(pixels.isfinite().sum((1, 2)).min()),
            filters=ContrastFilters.from_templates(pixels, self.sizes[indices], self.encoding),
        )


def stack_templates(templates: TemplateImages, masks: TemplateImages | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Pad templates to one size: `(T, h, w)` values, `(T, h, w)` masks, and `(T, 2)` sizes before the padding."""
    if not len(templates):
        raise ValueError("templates is empty: give at least one")
    check_limit(len(templates), "templates", "templates")
    values, sizes = _stack_images(templates, "template")
    opaque = values.isfinite()
    if masks is not None:
        alphas, mask_sizes = _stack_images(masks, "mask")
        if mask_sizes != sizes:
            raise ValueError("masks must hold one mask for each template, of that template's size")
        opaque &= alphas.to(opaque.device) >= 0.5
    return values.nan_to_num(0, 0, 0), opaque, torch.tensor(sizes, device=values.device)


def check_templates(templates: Tensor, masks: Tensor, *, names: Sequence[str] | None) -> None:
    """Reject an empty or flat template, by name."""
    if names is not None and len(names) != len(templates):
        raise ValueError(f"there are {len(names)} names for {len(templates)} templates")
    rows = templates.detach().where(masks, torch.nan).flatten(1)
    for index in is_flat(rows).nonzero()[:1, 0].tolist():
        if not rows[index].nan_to_num().any():
            raise ValueError(f"{_format_name(index, names)} is empty: all its pixels are zero or transparent")
        raise ValueError(f"{_format_name(index, names)} is flat: all its pixels are equal, so it fits any flat patch")


def convert_to_gray(images: Tensor, name: str) -> Tensor:
    """The luma of `(..., C, h, w)` images with one or three channels, as `(..., h, w)` floats."""
    channels = images.to(get_compute_dtype(images)).unbind(-3)
    if len(channels) not in (1, 3):
        raise ValueError(f"{name} must have 1 or 3 channels, not {len(channels)}")
    return channels[0] if len(channels) == 1 else 0.299 * channels[0] + 0.587 * channels[1] + 0.114 * channels[2]


def _stack_images(images: TemplateImages, name: str) -> tuple[Tensor, list[tuple[int, ...]]]:
    if isinstance(images, Tensor):
        stack = _drop_channels(images, f"{name}s", "T h w")
        return _pad_with_nan(stack, stack.shape[1], stack.shape[2]), [tuple(stack.shape[1:])] * len(stack)
    planes = [_drop_channels(image, f"{name} {index}", "h w") for index, image in enumerate(images)]
    sizes = [tuple(plane.shape) for plane in planes]
    height, width = (max((size[dim] for size in sizes), default=0) for dim in (0, 1))
    return torch.stack([_pad_with_nan(plane, height, width) for plane in planes]) if planes else torch.empty(0), sizes


def _drop_channels(images: Tensor, name: str, shape: str) -> Tensor:
    """Require `shape`, after converting to gray if there is a channel dimension as well."""
    if isinstance(images, Tensor) and images.ndim == len(shape.split()) + 1:
        return convert_to_gray(images, name)
    check_shape(images, name, shape)
    return images


def _pad_with_nan(planes: Tensor, height: int, width: int) -> Tensor:
    padding = (0, max(1, width) - planes.shape[-1], 0, max(1, height) - planes.shape[-2])
    return pad(planes.to(get_compute_dtype(planes)), padding, value=torch.nan)


def _make_group(pixels: Tensor, size: tuple[int, int], members: list[int]) -> TemplateGroup:
    indices = torch.tensor(members, device=pixels.device)
    rows = pixels[indices, : size[0], : size[1]].flatten(1)
    supports, support_indices = find_supports(rows)
    return TemplateGroup(size=size, indices=indices, rows=rows, supports=supports, support_indices=support_indices)


def _format_name(index: int, names: Sequence[str] | None) -> str:
    return f"template {index if names is None else names[index]}"
