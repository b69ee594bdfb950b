"""Exact integer products of image windows with templates, behind both matching methods and the indexer.

- `planes` is `(rows, columns, 16)` int8 counts, none negative: a grid of cells. Images are stacked along the rows.
- `origins` is `(M,)` long: each window's top-left cell, as `row * columns + column`.
- `weights` is `(T, h, w, 16)` int8.

Similar templates leave the same cells empty, so templates go in tiles, and a tile reads only the cells that it uses.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_triton
from ftorch.ops.integer_product import make_int8_matmul, multiplies_column_major, sum_rows
from ftorch.ops.registry import register_op

PLANES = 16

_TEMPLATE_TILE = 384
_RUN_LENGTH = 256
_GATHER_COST = 32
_BYTES_PER_CORE = 1 << 20  # about its own cache
_GPU_CHUNK_BYTES = 1 << 28


def _correlate_windows(planes: Tensor, origins: Tensor, weights: Tensor) -> Tensor:
    """`(M, T)` int32: every window times every template."""
    planes, origins, weights = planes.contiguous(), origins.contiguous(), weights.contiguous()
    if should_use_triton(planes) and len(origins):
        from ftorch.kernels import correlation as kernels

        return kernels.correlate_windows(planes, origins, weights, find_used_cells(weights, kernels.TEMPLATE_TILE))
    out = planes.new_empty(len(origins), len(weights), dtype=torch.int32)
    for windows, templates, products in _iterate_tiles(planes, origins, weights):
        out[windows, templates] = products
    return out


def _correlate_windows_max(planes: Tensor, origins: Tensor, weights: Tensor, divisors: Tensor) -> tuple[Tensor, Tensor]:
    """For each window, the maximum product over its template's positive `(T,)` divisor, and that template."""
    planes, origins, weights = planes.contiguous(), origins.contiguous(), weights.contiguous()
    if should_use_triton(planes) and len(origins) and divisors.dtype == torch.float32:
        from ftorch.kernels import correlation as kernels

        used = find_used_cells(weights, kernels.TEMPLATE_TILE)
        return kernels.correlate_windows_max(planes, origins, weights, used, divisors.contiguous())
    scores, best = divisors.new_full(origins.shape, -torch.inf), torch.zeros_like(origins)
    for windows, templates, products in _iterate_tiles(planes, origins, weights):
        score, column = products.to(divisors.dtype).div_(divisors[templates]).max(1)
        best[windows] = torch.where(score > scores[windows], column + templates.start, best[windows])
        scores[windows] = score.maximum(scores[windows])
    return scores, best


def _correlate_pairs(planes: Tensor, origins: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    """`(M, K)` int32: each window times the templates at its `(M, K)` `indices`. Each term must fit in int8."""
    planes, origins, weights, indices = (part.contiguous() for part in (planes, origins, weights, indices))
    if should_use_triton(planes) and indices.numel():
        from ftorch.kernels import correlation as kernels

        return kernels.correlate_pairs(planes, origins, weights, indices)
    out, flat = torch.empty_like(indices, dtype=torch.int32), weights.flatten(1)
    for rows in _split_rows(len(origins), indices.shape[1] * flat.shape[1], planes.device):
        terms = flat.index_select(0, indices[rows].flatten()).view(*indices[rows].shape, flat.shape[1])
        terms *= gather_windows(planes, origins[rows], (weights.shape[1], weights.shape[2])).flatten(1)[:, None]
        out[rows] = sum_rows(terms.flatten(0, 1)).view_as(indices[rows])
    return out


correlate_windows = register_op(
    "correlate_windows",
    _correlate_windows,
    lambda planes, origins, weights: planes.new_empty(origins.shape[0], weights.shape[0], dtype=torch.int32),
)
correlate_windows_max = register_op(
    "correlate_windows_max",
    _correlate_windows_max,
    lambda planes, origins, weights, divisors: (divisors.new_empty(origins.shape), origins.new_empty(origins.shape)),
)
correlate_pairs = register_op(
    "correlate_pairs",
    _correlate_pairs,
    lambda planes, origins, weights, indices: indices.new_empty(indices.shape, dtype=torch.int32),
)


def gather_windows(planes: Tensor, origins: Tensor, size: tuple[int, int]) -> Tensor:
    """`(M, h, w, 16)` copies of windows of `size`."""
    height, width = size
    starts = origins[:, None] + torch.arange(height, device=planes.device) * planes.shape[1]
    runs = planes.view(-1).unfold(0, width * PLANES, PLANES)
    return runs.index_select(0, starts.flatten()).view(len(origins), height, width, PLANES)


def _iterate_tiles(planes: Tensor, origins: Tensor, weights: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the products of a few windows with a few templates, until every pair is done."""
    if not len(origins):
        return
    runs, counts = (origins // _RUN_LENGTH).unique_consecutive(return_counts=True)
    if planes.is_cpu and len(origins) > _RUN_LENGTH * len(runs) / 2:
        yield from _iterate_run_tiles(planes, origins, weights, runs.tolist(), counts.tolist())
    else:
        yield from _iterate_cell_tiles(planes, origins, weights)


def _iterate_cell_tiles(planes: Tensor, origins: Tensor, weights: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """For scattered windows: gather each one's used cells, or its whole rows if most are used, which is faster."""
    (height, width), packed_cells = weights.shape[1:3], planes.view(torch.complex128).flatten()  # one element for each
    for tile, used in enumerate(find_used_cells(weights, _TEMPLATE_TILE)):
        templates, cells = slice(tile * _TEMPLATE_TILE, (tile + 1) * _TEMPLATE_TILE), _find_nonzero(used)
        # Gathering a cell costs about as much as multiplying it with `_GATHER_COST` templates.
        is_dense = (height * width - len(cells)) * len(weights[templates]) < len(cells) * _GATHER_COST
        tile_weights = weights[templates] if is_dense else weights[templates].flatten(1, 2).index_select(1, cells)
        multiply, offsets = make_int8_matmul(tile_weights.flatten(1)), cells // width * planes.shape[1] + cells % width
        for windows in _split_rows(len(origins), tile_weights[0].numel(), planes.device):
            if is_dense:
                counts = gather_windows(planes, origins[windows], (height, width))
            else:
                counts = packed_cells.index_select(0, (origins[windows, None] + offsets).flatten()).view(torch.int8)
            yield windows, templates, multiply(counts.view(-1, tile_weights[0].numel()))


def _iterate_run_tiles(
    planes: Tensor, origins: Tensor, weights: Tensor, runs: list[int], counts: list[int]
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For windows side by side: one weight multiplies a run of one plane, so every unused weight can be skipped."""
    # Where the product needs the runs transposed, four planes move as one word, which is four times faster.
    word = torch.int8 if multiplies_column_major(planes) else torch.int32
    width, word_count = weights.shape[2], PLANES // word.itemsize
    planar = torch.nn.functional.pad(planes.view(word).view(-1, word_count).T, (0, _RUN_LENGTH)).contiguous()
    all_runs, run_offsets = planar.view(-1).unfold(0, _RUN_LENGTH, 1), origins % _RUN_LENGTH
    for tile, tile_weights in enumerate(weights.flatten(1).split(_TEMPLATE_TILE)):
        templates = slice(tile * _TEMPLATE_TILE, (tile + 1) * _TEMPLATE_TILE)
        used = _find_nonzero(tile_weights.view(torch.uint8).amax(0).view(word))
        multiply = make_int8_matmul(
            tile_weights.view(word).gather(1, used.expand(len(tile_weights), -1)).view(torch.int8)
        )
        cells = used // word_count
        offsets = used % word_count * planar.shape[1] + cells // width * planes.shape[1] + cells % width
        for run, count, end in zip(runs, counts, accumulate(counts), strict=True):
            windows, words = slice(end - count, end), all_runs.index_select(0, offsets + run * _RUN_LENGTH).T
            if word == torch.int8:
                yield windows, templates, multiply(words).index_select(0, run_offsets[windows])
            else:
                rows = words.clone(memory_format=torch.contiguous_format).index_select(0, run_offsets[windows])
                yield windows, templates, multiply(rows.view(torch.int8))


def _find_nonzero(used: Tensor) -> Tensor:
    """The indices at which a vector is not zero; at least one, so that no product is empty."""
    return used.nonzero()[:, 0] if used.any() else used.new_zeros(1, dtype=torch.long)


def find_used_cells(weights: Tensor, tile: int) -> Tensor:
    """`(tiles, h * w)` bool: whether any template of a tile has a weight in a cell."""
    raw, full_count = weights.view(torch.uint8).flatten(1, 2), len(weights) // tile * tile
    last = [raw[full_count:].amax(0, keepdim=True)] if full_count < len(weights) else []
    return torch.cat([raw[:full_count].unflatten(0, (full_count // tile, tile)).amax(1), *last]).amax(2) > 0


def _split_rows(rows: int, row_bytes: int, device: torch.device) -> Iterator[slice]:
    budget = _BYTES_PER_CORE * torch.get_num_threads() if device.type == "cpu" else _GPU_CHUNK_BYTES
    step = max(1, budget // max(1, row_bytes))
    return (slice(start, start + step) for start in range(0, rows, step))
