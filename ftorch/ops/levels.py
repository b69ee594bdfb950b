"""Images of several sizes in one tensor, and window filters that take one launch for all of them."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.constants import make_constant
from ftorch.ops.backend import should_use_triton
from ftorch.ops.filters import box_mean, gaussian_blur, max_filter

type Shapes = tuple[tuple[int, int], ...]


class Levels(NamedTuple):
    """The levels of an image pyramid, flattened and concatenated, so that pointwise operators apply to all at once.

    Attributes:
        values: `(B, C, N)`.
        shapes: Each level's `(height, width)`.

    >>> Levels.from_images([torch.zeros(1, 1, 2, 3), torch.ones(1, 1, 1, 2)]).layouts
    tensor([[0, 2, 3],
            [6, 1, 2]])
    """

    values: Tensor
    shapes: Shapes

    @classmethod
    def from_images(cls, images: Sequence[Tensor]) -> Self:
        """Concatenate `(B, C, h, w)` levels."""
        shapes = tuple((image.shape[2], image.shape[3]) for image in images)
        return cls(torch.cat([image.flatten(2) for image in images], 2), shapes)

    @property
    def layouts(self) -> Tensor:
        """`(L, 3)` each level's first index, height and width."""
        return make_layouts(self.shapes, self.values.device)

    def split(self) -> list[Tensor]:
        """The `(B, C, h, w)` levels, as views."""
        parts = self.values.split([math.prod(shape) for shape in self.shapes], 2)
        return [part.unflatten(2, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function to each `(B, C, h, w)` level."""
        return self.from_images([function(image) for image in self.split()])

    def broadcast(self, per_level: Tensor) -> Tensor:
        """Repeat `(..., L)` values for the pixels of their levels, as `(..., N)`."""
        parts = zip(per_level.split(1, -1), self.shapes, strict=True)
        return torch.cat([part.expand(*part.shape[:-1], math.prod(shape)) for part, shape in parts], -1)


def make_layouts(shapes: Shapes, device: torch.device) -> Tensor:
    """`Levels.layouts` for levels of these shapes."""
    starts = accumulate((math.prod(shape) for shape in shapes), initial=0)
    return make_constant(
        tuple((start, *shape) for start, shape in zip(starts, shapes, strict=False)), device, torch.int64
    )


def pad_shapes(shapes: Shapes, padding: int) -> Shapes:
    """The shapes with `padding` more pixels on every side."""
    return tuple((height + 2 * padding, width + 2 * padding) for height, width in shapes)


def differentiate_levels(levels: Levels, sigma: float) -> Levels:
    """Blur levels of one channel, whose borders repeat, and take central differences.

    Returns:
        Three channels: the differences in x and in y, and the blurred image.
    """
    radius = round(3 * sigma)
    if should_use_triton(levels.values):
        from ftorch.kernels import levels as kernels

        return levels._replace(values=kernels.differentiate_levels(levels, sigma=sigma, radius=radius))
    result = levels._replace(values=levels.values.new_empty(len(levels.values), 3, levels.values.shape[2]))
    for image, output in zip(levels.split(), result.split(), strict=True):
        padded = gaussian_blur(F.pad(image, [radius + 1] * 4, mode="replicate"), sigma)
        padded = padded[:, 0, radius : padded.shape[2] - radius, radius : padded.shape[3] - radius]
        torch.sub(padded[:, 1:-1, 2:], padded[:, 1:-1, :-2], out=output[:, 0])
        torch.sub(padded[:, 2:, 1:-1], padded[:, :-2, 1:-1], out=output[:, 1])
        output[:, 2] = padded[:, 1:-1, 1:-1]
    return result


def average_levels(levels: Levels, side: int) -> Levels:
    """`box_mean` of each level."""
    if should_use_triton(levels.values):
        return _launch_window_kernel(levels, levels.shapes, radius=side // 2)
    return levels.map(lambda image: box_mean(image, side))


def dilate_levels(levels: Levels) -> Levels:
    """The maximum of each 3x3 window."""
    if should_use_triton(levels.values):
        return _launch_window_kernel(levels, levels.shapes, radius=1, maximum=True)
    return levels.map(max_filter)


def pad_levels(levels: Levels, padding: int) -> Levels:
    """Add `padding` zeros on every side of each level."""
    if should_use_triton(levels.values):
        return _launch_window_kernel(levels, pad_shapes(levels.shapes, padding), padding=padding)
    return levels.map(lambda image: F.pad(image, [padding] * 4))


def pool_levels(levels: Levels, shapes: Shapes) -> Levels:
    """Average square cells of pixels. Each level's shape is a multiple of its shape in `shapes`."""
    if should_use_triton(levels.values):
        return _launch_window_kernel(levels, shapes)
    pairs = zip(levels.split(), shapes, strict=True)
    return Levels.from_images([F.avg_pool2d(image, image.shape[2] // height) for image, (height, _) in pairs])


def pool_table_rows(indices: Levels, table: Tensor, shapes: Shapes) -> Levels:
    """Look up each pixel's row of a table, take the maximum of each 3x3 window, and average cells as `pool_levels`.

    Args:
        indices: One channel of int32 indices into `table`.
        table: `(K, C)` uint8, small enough that the sum of a cell is at most 255.
        shapes: The shapes of the result.

    Returns:
        `C` float32 channels.
    """
    if should_use_triton(table):
        from ftorch.kernels import levels as kernels

        layouts = make_layouts(shapes, table.device)
        return Levels(kernels.pool_table_rows(indices, table, layouts, count_pixels(shapes)), shapes)
    result = Levels(
        table.new_empty(len(indices.values), table.shape[1], count_pixels(shapes), dtype=torch.float32), shapes
    )
    for image, output in zip(indices.split(), result.split(), strict=True):
        # With the channels last, each step adds or compares whole rows of bytes.
        cell_side, rows = (
            image.shape[2] // output.shape[2],
            F.embedding(F.pad(image, [1] * 4, mode="replicate")[:, 0], table),
        )
        rows = rows[:, :-2].maximum(rows[:, 1:-1]).clamp_(min=rows[:, 2:])
        rows = rows[:, :, :-2].maximum(rows[:, :, 1:-1]).clamp_(min=rows[:, :, 2:])
        rows = reduce(torch.add, rows.unflatten(1, (-1, cell_side)).unbind(2))
        sums = reduce(torch.add, rows.unfold(2, cell_side, 1).unbind(4))[:, :, ::cell_side]
        output.copy_(sums.permute(0, 3, 1, 2)).div_(cell_side**2)
    return result


def count_pixels(shapes: Shapes) -> int:
    """The pixels of all levels."""
    return sum(math.prod(shape) for shape in shapes)


def _launch_window_kernel(
    levels: Levels, shapes: Shapes, *, radius: int = 0, padding: int = 0, maximum: bool = False
) -> Levels:
    from ftorch.kernels.levels import reduce_windows

    layouts = make_layouts(shapes, levels.values.device)
    return Levels(
        reduce_windows(levels, layouts, count_pixels(shapes), radius=radius, padding=padding, maximum=maximum), shapes
    )
