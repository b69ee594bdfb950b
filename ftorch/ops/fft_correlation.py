"""Cross-correlation with many filters by the overlap-save method: FFTs of overlapping tiles."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.ops.lp_sums import get_chunk_size

_TILE_TO_FILTER_RATIO = 4  # larger tiles overlap less, but make the filters' spectra larger
_MIN_TILE_SIDE = 32


def correlate_fft(images: Tensor, filters: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Compute `conv2d(images, filters)` a few filters at a time, in a time that hardly depends on their size.

    Args:
        images: `(B, C, H, W)` finite floats.
        filters: `(T, C, h, w)`, no larger than the images.

    Yields:
        A slice of the filters, and their `(B, t, H - h + 1, W - w + 1)` correlations.

    >>> [correlations.round() for _, correlations in correlate_fft(torch.ones(1, 2, 2, 3), torch.ones(1, 2, 2, 2))]
    [tensor([[[[8., 8.]]]])]
    """
    (height, width), (filter_height, filter_width) = images.shape[2:], filters.shape[2:]
    tile_height, tile_rows = _choose_tiling(height, filter_height)
    tile_width, tile_columns = _choose_tiling(width, filter_width)
    stride_y, stride_x = tile_height - filter_height + 1, tile_width - filter_width + 1
    output_height, output_width = height - filter_height + 1, width - filter_width + 1
    padded = pad(images, (0, tile_columns * stride_x - output_width, 0, tile_rows * stride_y - output_height))
    spectra = torch.fft.rfft2(padded.unfold(2, tile_height, stride_y).unfold(3, tile_width, stride_x))
    chunk_size = get_chunk_size(images, spectra[:, 0].numel())
    for start in range(0, len(filters), chunk_size):
        chunk = slice(start, start + chunk_size)
        # Rows are transformed before the padding, and only the valid rows are transformed back.
        row_spectra = torch.fft.rfft(filters[chunk].to(images.dtype).flip(2, 3), tile_width)
        filter_spectra = torch.fft.fft(row_spectra, tile_height, 2)[:, :, None, None]
        products = spectra[:, None, 0] * filter_spectra[:, 0]
        for channel in range(1, images.shape[1]):
            products.addcmul_(spectra[:, None, channel], filter_spectra[:, channel])
        rows = torch.fft.ifft(products, dim=-2)[..., filter_height - 1 :, :]
        tiles = torch.fft.irfft(rows, tile_width)[..., filter_width - 1 :]
        yield chunk, tiles.transpose(3, 4).flatten(4).flatten(2, 3)[..., :output_height, :output_width]


def _choose_tiling(image_side: int, filter_side: int) -> tuple[int, int]:
    """The tile side and the tile count along one dimension."""
    position_count = image_side - filter_side + 1
    preferred_side = max(_MIN_TILE_SIDE, _TILE_TO_FILTER_RATIO * filter_side)
    tile_count = max(1, round(position_count / (preferred_side - filter_side + 1)))
    min_side = -(-position_count // tile_count) + filter_side - 1
    multiple = 1 << max(1, min_side.bit_length() - 3)  # 4 to 8 times a power of two transforms fast
    tile_side = min_side + -min_side % multiple
    return tile_side, -(-position_count // (tile_side - filter_side + 1))
