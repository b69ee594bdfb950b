"""Greedy non-maximum suppression (NMS) of rows that are sorted by priority."""

import torch
from torch import Tensor


def apply_nms(row_count: int, earlier: Tensor, later: Tensor, *, max_conflicts: int = 0) -> Tensor:
    """Keep each row that conflicts with at most `max_conflicts` earlier rows that are themselves kept.

    The result equals that of the sequential algorithm. Each parallel round decides every row whose outcome no longer
    depends on an undecided row (Blelloch, Fineman and Shun, "Greedy sequential maximal independent set and matching
    are parallel on average", SPAA 2012).

    Args:
        row_count: N, the number of rows.
        earlier: `(P,)` the row of higher priority in each conflicting pair. Pairs are distinct and form no cycle.
        later: `(P,)` the row of lower priority in each pair.
        max_conflicts: The number of kept, conflicting rows that a row tolerates.

    Returns:
        The `(N,)` mask of the kept rows.

    >>> apply_nms(4, torch.tensor([0, 1, 2]), torch.tensor([1, 2, 3]))
    tensor([ True, False,  True, False])
    """
    conflict_counts = later.new_zeros(row_count)  # with rows that are known to be kept
    while len(later):
        upper_bounds = conflict_counts.index_add(0, later, torch.ones_like(later))
        is_kept = upper_bounds <= max_conflicts
        conflict_counts.index_add_(0, later, is_kept[earlier].long())
        is_undecided = ~is_kept & (conflict_counts <= max_conflicts)
        pending = (is_undecided[earlier] & is_undecided[later]).nonzero()[:, 0]
        if len(pending) == len(later):
            raise ValueError("the pairs (earlier, later) must not form a cycle")
        earlier, later = earlier[pending], later[pending]
    return conflict_counts <= max_conflicts
