"""The search for the best cuts, with one thread for each profile.

Profiles lie along the last axis of every array, so loads coalesce, and threads never communicate. Gains are
computed from the prefix sums when needed: no table of M x M gains is stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 64
_LAUNCH = {"num_warps": _BLOCK // 32, "maxnreg": 96}  # with no limit, the assembler spills to fit in more warps


def search_cuts(
    sums: Tensor,
    weight_sums: Tensor,
    rewards: Tensor | None,
    *,
    bins: int,
    parts: int,
    start_count: int,
    min_length: int,
) -> Tensor:
    """The kernel of `ftorch.ops.partitioning.search_cuts`."""
    channel_count, length, profile_count = sums.shape
    tails = sums.new_empty(parts - 1, bins, profile_count)
    cuts = sums.new_empty(profile_count, parts, dtype=torch.int64)
    start_count = min(start_count, bins - (parts - 1) * min_length)
    is_weighted = weight_sums.shape[1] == profile_count
    with torch.cuda.device_of(sums):
        _search_cuts[(triton.cdiv(profile_count, _BLOCK),)](
            sums,
            weight_sums if is_weighted else None,
            rewards,
            tails,
            cuts,
            profile_count,
            length,
            bins,
            parts,
            start_count,
            min_length,
            C=channel_count,
            BLOCK=_BLOCK,
            **_LAUNCH,
        )
    return cuts


@triton.jit(do_not_specialize=["profile_count", "length", "bins", "parts", "start_count", "min_length"])
def _search_cuts(
    sums: tl.tensor, weight_sums: tl.tensor, rewards: tl.tensor, tails: tl.tensor, cuts: tl.tensor,
    profile_count: tl.tensor, length: tl.tensor, bins: tl.tensor, parts: tl.tensor, start_count: tl.tensor,
    min_length: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    lanes = lane, lane < profile_count, profile_count, length
    sizes = bins, parts, min_length
    best = tl.full([BLOCK], -float("inf"), tl.float32)
    first = tl.zeros([BLOCK], tl.int32)
    start = 0
    while start < start_count:
        _fill_tails(sums, weight_sums, rewards, tails, lanes, sizes, start, start, C)
        last = tails + (parts - 2) * bins * profile_count
        total, _ = _find_best_run(sums, weight_sums, rewards, last, lanes, sizes, start, start, C)
        first = tl.where(total > best, start, first)
        best = tl.maximum(total, best)
        start += 1
    # Backtracking only from each profile's best first cut keeps the argmax out of the cubic loop.
    if start_count > 1:
        _fill_tails(sums, weight_sums, rewards, tails, lanes, sizes, first, 0, C)
    tl.store(cuts + lane * parts, first, lane < profile_count)
    part = 1
    while part < parts:
        tail = tails + (parts - 1 - part) * bins * profile_count
        _, first = _find_best_run(sums, weight_sums, rewards, tail, lanes, sizes, first, 0, C)
        tl.store(cuts + lane * parts + part, first, lane < profile_count)
        part += 1


@triton.jit
def _fill_tails(
    sums: tl.tensor, weight_sums: tl.tensor, rewards: tl.tensor, tails: tl.tensor, lanes: tl.tuple, sizes: tl.tuple,
    first: tl.tensor, min_cut: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Set tails[n, i] to the maximum gain of n + 1 runs from bin i around to the first cut."""
    lane, mask, profile_count, _ = lanes
    bins, parts, min_length = sizes
    cut = bins - 1
    while cut > min_cut:
        gain = _compute_gain(sums, weight_sums, rewards, lanes, cut, first + bins, min_length, C)
        tl.store(tails + cut * profile_count + lane, gain, mask)
        run_count = 1
        while run_count < parts - 1:
            tail = tails + (run_count - 1) * bins * profile_count
            total, _next = _find_best_run(sums, weight_sums, rewards, tail, lanes, sizes, cut, cut, C)
            tl.store(tail + (bins + cut) * profile_count + lane, total, mask)
            run_count += 1
        cut -= 1


@triton.jit
def _find_best_run(
    sums: tl.tensor, weight_sums: tl.tensor, rewards: tl.tensor, tail: tl.tensor, lanes: tl.tuple, sizes: tl.tuple,
    first: tl.tensor, min_cut: tl.tensor, C: tl.constexpr,
) -> tuple:  # fmt: skip
    """The maximum gain of a run from `first` and the tail after it, and where that run ends."""
    lane, mask, profile_count, _ = lanes
    bins, _parts, min_length = sizes
    best = tl.full(lane.shape, -float("inf"), tl.float32)
    best_end = tl.zeros(lane.shape, tl.int32)
    end = min_cut + min_length
    while end < bins:
        total = _compute_gain(sums, weight_sums, rewards, lanes, first, end, min_length, C)
        total += tl.load(tail + end * profile_count + lane, mask, 0.0)
        best_end = tl.where(total > best, end, best_end)
        best = tl.maximum(total, best)
        end += 1
    return best, best_end


@triton.jit
def _compute_gain(
    sums: tl.tensor, weight_sums: tl.tensor, rewards: tl.tensor, lanes: tl.tuple, first: tl.tensor, end: tl.tensor,
    min_length: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    lane, mask, profile_count, length = lanes
    gain = tl.zeros(lane.shape, tl.float32)
    for channel in tl.static_range(C):
        row = sums + channel * length * profile_count + lane
        total = tl.load(row + end * profile_count, mask, 0.0) - tl.load(row + first * profile_count, mask, 0.0)
        gain += total * total
    if weight_sums is None:
        weight = (end - first).to(tl.float32)
    else:
        weight = tl.load(weight_sums + end * profile_count + lane, mask, 1.0) - tl.load(
            weight_sums + first * profile_count + lane, mask, 0.0
        )
    is_too_short = end - first < min_length
    gain = tl.where(is_too_short, -float("inf"), gain / tl.where(is_too_short, 1.0, weight))
    if rewards is not None:
        gain += tl.load(rewards + first * profile_count + lane, mask, 0.0)
    return gain
