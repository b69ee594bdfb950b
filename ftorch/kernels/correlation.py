"""Products of image windows with int8 templates: an implicit matrix product on tensor cores, and listed pairs.

A cell is 16 int8 planes, so one 16-byte load. See `ftorch.ops.correlation` for the layout.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TEMPLATE_TILE = 128
CELL_TILE = 8
PAIR_TILE = 32
_MIN_TALL_TILE_WORK = 1 << 16  # windows times template tiles; fewer do not occupy every multiprocessor
_INDEX_MASK = 0x7FFFFFFF


@triton.jit
def _tile_kernel(
    planes: tl.tensor,
    origins: tl.tensor,
    weights: tl.tensor,
    used_cells: tl.tensor,
    used_offsets: tl.tensor,
    used_counts: tl.tensor,
    divisors: tl.tensor,
    out: tl.tensor,
    windows: tl.tensor,
    templates: tl.tensor,
    cells: tl.tensor,
    cell_list: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
) -> None:
    # Programs that run together share their windows, which keeps those in L2.
    tiles = tl.cdiv(templates, BLOCK_N)
    tile = tl.program_id(0) % tiles
    m = (tl.program_id(0) // tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    # Rows past the end repeat the last one, so that the loop needs no mask for them.
    window_starts = planes + tl.load(origins + tl.minimum(m, windows - 1)) * 16
    template_starts = weights + tl.minimum(n, templates - 1).to(tl.int64) * cells * 16
    k = tl.arange(0, BLOCK_CELLS * 16)
    count = tl.load(used_counts + tile)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for first in range(0, count, BLOCK_CELLS):
        slot = first + k // 16
        in_image = tl.load(used_offsets + tile * cell_list + slot) * 16 + k % 16
        in_template = tl.load(used_cells + tile * cell_list + slot) * 16 + k % 16
        in_image = tl.max_contiguous(tl.multiple_of(in_image, 16), 16)
        in_template = tl.max_contiguous(tl.multiple_of(in_template, 16), 16)
        left = tl.load(window_starts[:, None] + in_image[None, :])
        right = tl.load(template_starts[None, :] + in_template[:, None], mask=(slot < count)[:, None], other=0)
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    if divisors is None:
        tl.store(
            out + m[:, None] * templates + n[None, :], sums, mask=(m < windows)[:, None] & (n < templates)[None, :]
        )
    else:
        divisor = tl.load(divisors + tl.minimum(n, templates - 1))
        scores = tl.math.div_rn(sums.to(tl.float32), divisor[None, :])
        best = tl.max(scores, 1)
        column = tl.min(tl.where(scores == best[:, None], tl.arange(0, BLOCK_N)[None, :], BLOCK_N), 1)
        # One integer that orders by score, then by falling index, lets tiles merge with an atomic maximum.
        bits = best.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
        tl.atomic_max(
            out + m, (ordered << 32) | (0x7FFFFFFF - tile * BLOCK_N - column), mask=m < windows, sem="relaxed"
        )


@triton.jit
def _pair_kernel(
    planes: tl.tensor,
    origins: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    index_count: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    pitch: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
) -> None:
    window = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    window_start = planes + tl.load(origins + window) * 16
    template_starts = weights + tl.load(indices + window * index_count + n, mask=n < index_count, other=0) * cells * 16
    k = tl.arange(0, BLOCK_CELLS * 16)
    sums = tl.zeros((BLOCK_N, BLOCK_CELLS * 16), tl.int32)
    for first in range(0, cells, BLOCK_CELLS):
        cell = first + k // 16
        in_image = tl.max_contiguous(tl.multiple_of((cell // width * pitch + cell % width) * 16 + k % 16, 16), 16)
        left = tl.load(window_start + in_image, mask=cell < cells, other=0)
        mask = (n < index_count)[:, None] & (cell < cells)[None, :]
        right = tl.load(template_starts[:, None] + (first * 16 + k)[None, :], mask=mask, other=0)
        sums += left.to(tl.int32)[None, :] * right.to(tl.int32)
    tl.store(out + window * index_count + n, tl.sum(sums, 1), mask=n < index_count)


def correlate_windows(planes: Tensor, origins: Tensor, weights: Tensor, used: Tensor) -> Tensor:
    out = planes.new_empty(len(origins), len(weights), dtype=torch.int32)
    _launch_tiles(planes, origins, weights, used, None, out)
    return out


def correlate_windows_max(
    planes: Tensor, origins: Tensor, weights: Tensor, used: Tensor, divisors: Tensor
) -> tuple[Tensor, Tensor]:
    keys = torch.full_like(origins, torch.iinfo(torch.int64).min)
    _launch_tiles(planes, origins, weights, used, divisors, keys)
    ordered = (keys >> 32).int()
    return ordered.where(ordered >= 0, ordered ^ _INDEX_MASK).view(torch.float32), _INDEX_MASK - (keys & _INDEX_MASK)


def correlate_pairs(planes: Tensor, origins: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    out = torch.empty_like(indices, dtype=torch.int32)
    (windows, index_count), (_, height, width, _) = indices.shape, weights.shape
    with torch.cuda.device_of(planes):
        _pair_kernel[windows, triton.cdiv(index_count, PAIR_TILE)](
            *(planes, origins, weights, indices, out, index_count, width, height * width, planes.shape[1]),
            BLOCK_N=PAIR_TILE,
            BLOCK_CELLS=CELL_TILE,
            num_warps=4,
        )
    return out


def _launch_tiles(
    planes: Tensor, origins: Tensor, weights: Tensor, used: Tensor, divisors: Tensor | None, out: Tensor
) -> None:
    """`used` is `(tiles, cells)` bool: the cells in which any template of each tile has a weight."""
    (tiles, cells), width = used.shape, weights.shape[2]
    cell_list = torch.nn.functional.pad((~used).byte().argsort(dim=1, stable=True).int(), (0, -cells % CELL_TILE))
    offsets = cell_list // width * planes.shape[1] + cell_list % width
    # Loads from L2 bound the rate, and a taller tile needs fewer. Only Hopper has the shared memory for it.
    # Storing every product of so tall a tile spills registers under Triton 3.6.
    is_tall = divisors is not None and _is_hopper(planes) and len(origins) * tiles >= _MIN_TALL_TILE_WORK
    window_tile = 256 if is_tall else 128
    with torch.cuda.device_of(planes):
        _tile_kernel[(triton.cdiv(len(origins), window_tile) * tiles,)](
            *(planes, origins, weights, cell_list, offsets, used.sum(1, dtype=torch.int32), divisors, out),
            *(len(origins), len(weights), cells, cell_list.shape[1]),
            BLOCK_M=window_tile,
            BLOCK_N=TEMPLATE_TILE,
            BLOCK_CELLS=CELL_TILE,
            num_warps=8,
            num_stages=5,
        )


def _is_hopper(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device)[0] == 9
