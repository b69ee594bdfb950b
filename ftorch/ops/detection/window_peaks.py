"""Local maxima among the scores of a sparse list of windows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.ops.backend import should_use_triton
from ftorch.ops.record_ops import register_record_op


def _allocate_priorities(scores: Tensor, origins: Tensor, is_valid: Tensor, *_: float) -> Tensor:
    return scores.new_empty(scores.shape[1], *is_valid.shape)


@register_record_op(_allocate_priorities)
def raise_window_peaks(scores: Tensor, origins: Tensor, is_valid: Tensor, column_count: int, bonus: float) -> Tensor:
    """Add `bonus` to each score that is no lower than those of the four adjacent windows.

    Args:
        scores: `(B * M, labels)`.
        origins: `(B * M,)` as in `ftorch.ops.correlation`. The valid ones ascend.
        is_valid: `(B, M)` bool. Each image's valid slots come first.
        column_count: Of the grid of cells.
        bonus: For a local maximum.

    Returns:
        `(labels, B, M)`, with minus infinity in the slots that are not valid.
    """
    if should_use_triton(scores) and scores.dtype == torch.float32:
        from ftorch.kernels.detection import window_peaks as kernels

        priorities = _allocate_priorities(scores, origins, is_valid)
        kernels.raise_window_peaks(scores, origins, is_valid, column_count, bonus, priorities)
        return priorities
    scores, cells = scores.where(is_valid.view(-1, 1), -torch.inf), origins + column_count
    rows = cells.new_full((int(cells.max()) + column_count + 1,), len(cells), dtype=torch.int32)
    valid_rows = is_valid.flatten().nonzero()[:, 0]
    rows[cells[valid_rows]] = valid_rows.int()
    neighbors = rows.take(torch.cat([cells + shift for shift in (-column_count, -1, 1, column_count)]))
    maxima = pad(scores, (0, 0, 0, 1), value=-torch.inf).index_select(0, neighbors).view(4, *scores.shape).amax(0)
    return scores.add_(scores >= maxima, alpha=bonus).T.unflatten(1, is_valid.shape)
