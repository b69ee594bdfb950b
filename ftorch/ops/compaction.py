"""Stream compaction into a fixed number of slots, which needs no host synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor


class TrueIndices(NamedTuple):
    """`(B, K)` ascending indices, followed by padding, and the `(B,)` number of true elements, which may exceed `K`."""

    indices: Tensor
    counts: Tensor


def list_true_indices(mask: Tensor, slot_count: int, *, min_count: int = 1, fill_value: int = -1) -> TrueIndices:
    """The indices of the first `slot_count` true elements in each row of a `(B, N)` mask.

    Args:
        mask: Bool, with fewer than 2**31 elements.
        slot_count: `K`. With 0 it is the largest count, and at least `min_count`, which synchronizes.
        min_count: See `slot_count`.
        fill_value: Pads the rows.

    >>> list_true_indices(torch.tensor([[False, True, False], [True, True, True]]), 2)
    TrueIndices(indices=tensor([[ 1, -1],
            [ 0,  1]]), counts=tensor([1, 3]))
    """
    counts, length = mask.sum(1), mask.shape[1]
    slot_count = slot_count or max(min_count, int(counts.max()))
    # One scan of all rows, since a GPU scans each of a few long rows with one block of threads.
    cumulative_counts = mask.flatten().cumsum(0, dtype=torch.int32).view_as(mask)
    last_ranks = cumulative_counts[:, -1:] - counts[:, None]
    indices = torch.searchsorted(cumulative_counts, last_ranks + torch.arange(1, slot_count + 1, device=mask.device))
    return TrueIndices(indices.masked_fill_(indices == length, fill_value), counts)
