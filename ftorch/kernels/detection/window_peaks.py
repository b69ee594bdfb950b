"""Local maxima of windows. A lane handles one score, and finds its neighbors by binary search."""

import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import INF
from ftorch.kernels.launch import launch_elementwise


def raise_window_peaks(
    scores: Tensor, origins: Tensor, is_valid: Tensor, column_count: int, bonus: float, priorities: Tensor
) -> None:
    """Fill `priorities`."""
    arguments = scores, origins, is_valid, priorities, bonus, column_count, *priorities.shape
    launch_elementwise(_raise_peaks_kernel, scores.numel(), scores.device, *arguments)


@triton.jit(do_not_specialize=["column_count", "label_count", "batch_size", "slot_count", "score_count"])
def _raise_peaks_kernel(
    scores: tl.tensor, origins: tl.tensor, is_valid: tl.tensor, priorities: tl.tensor, bonus: float, column_count: int,
    label_count: int, batch_size: int, slot_count: int, score_count: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), score_count - 1)
    row, label = index % (batch_size * slot_count), index // (batch_size * slot_count)
    mask, first = tl.load(is_valid + row) != 0, row // slot_count * slot_count
    score, is_peak = tl.where(mask, tl.load(scores + row * label_count + label), -INF), mask
    if tl.max(mask.to(tl.int32)) > 0:
        for side in tl.static_range(4):
            target = tl.load(origins + row) + (column_count if side < 2 else 1) * (side % 2 * 2 - 1)
            neighbor, length = first, slot_count
            while length > 1:  # toward the last valid slot that is not past the target
                middle = neighbor + length // 2
                is_before = (tl.load(is_valid + middle) != 0) & (tl.load(origins + middle) <= target)
                neighbor, length = tl.where(is_before, middle, neighbor), length - length // 2
            is_adjacent = mask & (tl.load(origins + neighbor) == target)
            is_peak &= score >= tl.load(scores + neighbor * label_count + label, is_adjacent, -INF)
    tl.store(priorities + index, tl.where(is_peak, score + bonus, score))
