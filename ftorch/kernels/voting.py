"""Point pair voting. A program accumulates the votes of one reference point. See `ftorch.ops.voting`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PAIR_BLOCK = 32


def vote_point_pairs(
    table: Tensor, keys: Tensor, angle_bins: Tensor, peak_count: int, model_point_count: int, angle_bin_count: int
) -> Tensor:
    """The `(3, R, peak_count)` vote counts, model points and angle bins."""
    reference_count, pair_count = keys.shape
    accumulators = keys.new_zeros(reference_count, angle_bin_count * model_point_count)
    peaks = keys.new_empty(3, reference_count, peak_count, dtype=torch.long)
    with torch.cuda.device_of(keys):
        _vote_kernel[(reference_count,)](
            table.contiguous(),
            keys.contiguous(),
            angle_bins.contiguous(),
            accumulators,
            peaks,
            pair_count,
            peak_count,
            POINTS=model_point_count,
            ANGLES=angle_bin_count,
            CAPACITY=table.shape[1],
            BLOCK=_PAIR_BLOCK,
            num_warps=4,
        )
    return peaks


@triton.jit(do_not_specialize=["pair_count", "peak_count"])
def _vote_kernel(  # type: ignore[no-untyped-def]
    table, keys, angle_bins, accumulators, peaks, pair_count, peak_count,
    POINTS: tl.constexpr, ANGLES: tl.constexpr, CAPACITY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    accumulator, start = accumulators + row * (ANGLES * POINTS), 0
    while start < pair_count:
        pairs = start + tl.arange(0, BLOCK)
        mask = pairs < pair_count
        key = tl.load(keys + row * pair_count + pairs, mask, other=0)
        angle_bin = tl.load(angle_bins + row * pair_count + pairs, mask, other=0).to(tl.int32)
        entries = tl.load(table + key[:, None] * CAPACITY + tl.arange(0, CAPACITY)[None, :]).to(tl.int32)
        cells = (entries + angle_bin[:, None] * POINTS) % (ANGLES * POINTS)
        tl.atomic_add(
            accumulator + cells, 1, mask[:, None] & (cells % POINTS != POINTS - 1), sem="relaxed", scope="cta"
        )
        start += BLOCK
    tl.debug_barrier()

    # One integer for each model point orders by count, then by lowest point, then by lowest angle bin.
    points, ranks = tl.arange(0, POINTS), tl.zeros((POINTS,), tl.int32)
    for angle in range(ANGLES):
        counts = tl.load(accumulator + angle * POINTS + points, cache_modifier=".cg")
        ranks = tl.maximum(ranks, (counts * POINTS + (POINTS - 1 - points)) * ANGLES + (ANGLES - 1 - angle))
    peak, stride = 0, tl.num_programs(0).to(tl.int64) * peak_count
    while peak < peak_count:
        best, output = tl.max(ranks), peaks + row * peak_count + peak
        tl.store(output, best // (POINTS * ANGLES))
        tl.store(output + stride, POINTS - 1 - best // ANGLES % POINTS)
        tl.store(output + 2 * stride, ANGLES - 1 - best % ANGLES)
        ranks = tl.where(ranks == best, 0, ranks)
        peak += 1
