"""The correlation of many sparse templates with every window, reduced to its maximum as it is computed."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.ops.backend import should_use_triton
from ftorch.ops.levels import Levels, count_pixels, make_layouts, pad_shapes

_CPU_STRIP_WIDTH = 64  # columns whose sums stay in registers
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 2**17, 2**26  # on the CPU, the sums of one call stay in the cache
_VECTOR_WIDTH = 16


def max_sparse_correlation(maps: Levels, taps: Tensor, weights: Tensor, window_size: int) -> Levels:
    """For each group of templates and each window, the maximum over the templates of the weighted sum of their taps.

    Args:
        maps: `C` channels.
        taps: `(G, T, K)` int32 indices into a window, each `(y * window_size + x) * C + channel`.
        weights: `(G, T, K)`.
        window_size: The odd side of the square window.

    Returns:
        `G` channels, for the windows that lie inside each level.

    >>> maps, taps = torch.arange(12.0).view(1, 1, 3, 4), torch.tensor([[[0, 8], [1, 1]]], dtype=torch.int32)
    >>> max_sparse_correlation(Levels.from_images([maps]), taps, torch.ones(1, 2, 2), 3).values
    tensor([[[10., 12.]]])
    """
    shapes = pad_shapes(maps.shapes, -(window_size // 2))
    if should_use_triton(weights):
        from ftorch.kernels import sparse_correlation

        maxima = sparse_correlation.max_sparse_correlation(
            maps,
            taps,
            weights,
            window_size=window_size,
            output_layouts=make_layouts(shapes, taps.device),
            output_count=count_pixels(shapes),
        )
        return Levels(maxima, shapes)
    result = Levels(weights.new_empty(len(maps.values), len(taps), count_pixels(shapes)), shapes)
    for level, outputs in zip(maps.split(), result.split(), strict=True):
        for image, output in zip(level, outputs, strict=True):
            _correlate_image(image, taps, weights, window_size=window_size, out=output)
    return result


def _correlate_image(maps: Tensor, taps: Tensor, weights: Tensor, *, window_size: int, out: Tensor) -> None:
    """With each shift of a strip of columns as a row of a table, a template's sums along it are an embedding bag."""
    (height, width), template_count = out.shape[1:], math.prod(taps.shape[:2])
    strip_width = _CPU_STRIP_WIDTH if maps.is_cpu else width
    chunk_elements = _CPU_CHUNK_ELEMENTS if maps.is_cpu else _GPU_CHUNK_ELEMENTS
    chunk_rows, row_stride = (
        min(height, max(1, chunk_elements // (strip_width * template_count))),
        window_size * len(maps),
    )
    row_starts = torch.arange(chunk_rows, dtype=taps.dtype, device=taps.device) * row_stride
    bags, bag_weights = (row_starts.view(-1, 1, 1, 1) + taps).flatten(0, 2), weights.flatten(0, 1).repeat(chunk_rows, 1)
    maps = F.pad(maps, (0, _VECTOR_WIDTH - 1))
    for left in range(0, width, strip_width):
        column_count = min(strip_width, width - left)
        padded_count = math.ceil(column_count / _VECTOR_WIDTH) * _VECTOR_WIDTH
        shifts = maps[..., left : left + padded_count + window_size - 1].unfold(2, padded_count, 1)
        table = shifts.permute(1, 2, 0, 3).reshape(-1, padded_count).contiguous()
        for top in range(0, height, chunk_rows):
            bag_count = min(chunk_rows, height - top) * template_count
            sums = F.embedding_bag(
                bags[:bag_count], table[top * row_stride :], mode="sum", per_sample_weights=bag_weights[:bag_count]
            )
            maxima = sums.view(-1, *taps.shape[:2], padded_count).amax(2)
            out[:, top : top + chunk_rows, left : left + column_count] = maxima[..., :column_count].transpose(0, 1)
