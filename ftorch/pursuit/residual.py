"""The residual images of a pursuit, and the records that its stages exchange."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.pursuit.dictionary import Dictionary


class Placements(NamedTuple):
    """One fitted template for each image: the output of a search.

    Attributes:
        positions: `(B,)` the flat index into `Residual.pixels` of the template's top-left pixel.
        template_indices: `(B,)` indices into the dictionary.
        fits: `(B, 3)` cost, gain and offset. The gain is NaN if nothing matches.
    """

    positions: Tensor
    template_indices: Tensor
    fits: Tensor


class Residual:
    """The pixels that no atom explains yet.

    Attributes:
        pixels: `(B, H', W')`, NaN where invalid or explained. They are padded with NaN at the bottom and the right, so
            that a window of `window_size` fits at every position of the smallest template.
        batch: `(B,)` the indices 0 to B - 1.
        image_size: The height and width before that padding.
        window_size: The height and width of the padded templates.
    """

    def __init__(self, images: Tensor, dictionary: Dictionary) -> None:
        self.image_size = images.shape[1], images.shape[2]
        self.window_size = height, width = dictionary.pixels.shape[1], dictionary.pixels.shape[2]
        min_height, min_width = (min(group.size[dim] for group in dictionary.groups) for dim in (0, 1))
        self.pixels = pad(images, (0, width - min_width, 0, height - min_height), value=torch.nan).contiguous()
        self.batch = torch.arange(len(images), device=images.device)
        row_offsets = torch.arange(0, height * self.row_stride, self.row_stride, device=images.device)
        self._window_offsets = (row_offsets[:, None] + torch.arange(width, device=images.device)).flatten()

    @property
    def row_stride(self) -> int:
        """The position of the pixel `(x, y)` is `y * row_stride + x`."""
        return self.pixels.shape[2]

    def read_windows(self, positions: Tensor, size: tuple[int, int]) -> Tensor:
        """`(B, K, height, width)`: the windows of `size` at `(B, K)` positions."""
        batch_size, padded_height, row_stride = self.pixels.shape
        position_count = (padded_height - size[0]) * row_stride + row_stride - size[1] + 1
        strides = padded_height * row_stride, 1, row_stride, 1
        return self.pixels.as_strided((batch_size, position_count, *size), strides)[self.batch[:, None], positions]

    def write_windows(self, positions: Tensor, windows: Tensor) -> None:
        """Overwrite the window of `window_size` at one of `(B,)` positions in each image."""
        self.pixels.flatten(1).scatter_(1, positions[:, None] + self._window_offsets, windows.flatten(1))

    def keep_images(self, rows: Tensor) -> None:
        """Drop every image whose index is not in `rows`."""
        self.pixels, self.batch = self.pixels[rows], self.batch[: len(rows)]

    def convert_to_xy(self, positions: Tensor) -> Tensor:
        """`(N, 2)` pixel coordinates of `(N,)` positions."""
        return torch.stack([positions % self.row_stride, positions // self.row_stride], 1)
