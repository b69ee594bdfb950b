"""Suppression of nearby points, by binary search among the sorted keys of their grid cells."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 32
_GREEDY_BLOCK = 256


def suppress_points(batch: Tensor, xy: Tensor, radius: float, *, greedy: bool, CELL_BITS: int) -> Tensor:
    """The kernel of `ftorch.ops.point_suppression.suppress_points`."""
    point_count, xy = len(batch), xy.contiguous()
    keys, is_kept = batch.new_empty(point_count), batch.new_empty(point_count, dtype=torch.bool)
    neighbors = batch.new_empty(point_count, 32, dtype=torch.int32) if greedy else None
    grid = (triton.cdiv(point_count, _BLOCK),)
    with torch.cuda.device_of(xy):
        _compute_keys[grid](
            batch.contiguous(), xy, keys, point_count, 2 / radius, CELL_BITS=CELL_BITS, BLOCK=_BLOCK, num_warps=1
        )
        _find_earlier_neighbors[grid](
            keys, *keys.sort(stable=True), xy, is_kept, neighbors, point_count, point_count.bit_length(),
            float(radius**2), CELL_BITS=CELL_BITS, BLOCK=_BLOCK,
        )  # fmt: skip
        if greedy:
            _apply_nms[(1,)](
                neighbors,
                is_kept,
                torch.empty_like(keys, dtype=torch.int8),
                point_count,
                BLOCK=_GREEDY_BLOCK,
                num_warps=16,
            )
    return is_kept


@triton.jit(do_not_specialize=["point_count"])
def _compute_keys(
    batch: tl.tensor, positions: tl.tensor, keys: tl.tensor, point_count: tl.tensor, cells_per_unit: tl.tensor,
    CELL_BITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    image = tl.load(batch + row, row < point_count, -1)
    x = tl.floor(tl.load(positions + 2 * row, image >= 0, 0.0) * cells_per_unit).to(tl.int64)
    y = tl.floor(tl.load(positions + 2 * row + 1, image >= 0, 0.0) * cells_per_unit).to(tl.int64)
    key = ((((image + 1) << CELL_BITS) + y) << CELL_BITS) + x
    tl.store(keys + row, tl.where(image >= 0, key, -1), row < point_count)


@triton.jit(do_not_specialize=["point_count", "step_count"])
def _find_earlier_neighbors(
    keys: tl.tensor, sorted_keys: tl.tensor, order: tl.tensor, positions: tl.tensor, is_kept: tl.tensor,
    neighbors: tl.tensor, point_count: tl.tensor, step_count: tl.tensor, squared_radius: tl.tensor,
    CELL_BITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32)[None, :]
    key = tl.load(keys + row, row < point_count, -1)
    is_searched = (key >= 0)[:, None] & (cell < 25)
    target = key[:, None] + ((cell // 5 - 2) * (1 << CELL_BITS) + cell % 5 - 2)
    index = tl.zeros([BLOCK, 32], tl.int32)  # the number of smaller keys, found one bit at a time
    while step_count > 0:
        step_count -= 1
        trial = index + (1 << step_count)
        is_inside = is_searched & (trial <= point_count)
        index = tl.where(is_inside & (tl.load(sorted_keys + trial - 1, is_inside, 0) < target), trial, index)
    is_found = is_searched & (tl.load(sorted_keys + index, is_searched & (index < point_count), -1) == target)
    neighbor = tl.load(order + index, is_found, 0)
    dx = tl.load(positions + 2 * neighbor, is_found, 0.0) - tl.load(positions + 2 * row, key >= 0, 0.0)[:, None]
    dy = tl.load(positions + 2 * neighbor + 1, is_found, 0.0) - tl.load(positions + 2 * row + 1, key >= 0, 0.0)[:, None]
    is_conflict = is_found & (neighbor < row[:, None]) & (dx * dx + dy * dy <= squared_radius)
    if neighbors is None:
        tl.store(is_kept + row, (key >= 0) & (tl.max(is_conflict.to(tl.int32), 1) == 0), row < point_count)
    else:
        tl.store(is_kept + row, key >= 0, row < point_count)
        tl.store(
            neighbors + row[:, None] * 32 + cell,
            tl.where(is_conflict, neighbor, -1).to(tl.int32),
            row[:, None] < point_count,
        )


@triton.jit(do_not_specialize=["point_count"])
def _apply_nms(
    neighbors: tl.tensor, is_kept: tl.tensor, states: tl.tensor, point_count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program decides each block of rows in rounds. A state is 0 if suppressed, 1 if undecided and 2 if kept."""
    start = 0
    while start < point_count:
        row = (start + tl.arange(0, BLOCK)).to(tl.int64)
        is_inside = row < point_count
        earlier = tl.load(neighbors + row[:, None] * 32 + tl.arange(0, 32)[None, :], is_inside[:, None], -1)
        state = tl.load(is_kept + row, is_inside, 0).to(tl.int32)
        tl.store(states + row, state.to(tl.int8), is_inside)
        while tl.max(state % 2) > 0:
            tl.debug_barrier()
            highest = tl.max(tl.load(states + earlier, earlier >= 0, 0, volatile=True).to(tl.int32), 1)
            state = tl.where(state == 1, 2 - highest, state)
            tl.debug_barrier()
            tl.store(states + row, state.to(tl.int8), is_inside)
        tl.debug_barrier()
        tl.store(is_kept + row, state == 2, is_inside)
        start += BLOCK
