"""Non-maximum suppression of points by their distance."""

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.nms import apply_nms

_CELL_BITS = 22  # of each coordinate in a cell's key


def suppress_points(batch: Tensor, xy: Tensor, radius: float, *, greedy: bool = True) -> Tensor:
    """Suppress points that lie within `radius` of an earlier point of the same image.

    To keep the cost linear, only the first point in each cell of a grid of pitch `radius / 2` suppresses others.

    Args:
        batch: `(N,)` the image of each point, or -1 for a row that is neither kept nor compared.
        xy: `(N, 2)` positions, in order of decreasing priority within each image.
        radius: The suppression distance, in the units of `xy`.
        greedy: Whether only kept points suppress others. Otherwise suppressed points do too, which takes one round.

    Returns:
        The `(N,)` mask of the kept points.

    >>> suppress_points(torch.zeros(3, dtype=torch.long), torch.tensor([[0.0, 0], [3, 0], [6, 0]]), 4)
    tensor([ True, False,  True])
    """
    if should_use_float32_kernel(xy):
        from ftorch.kernels import point_suppression

        return point_suppression.suppress_points(batch, xy, radius, greedy=greedy, CELL_BITS=_CELL_BITS)
    is_point = batch >= 0
    neighbors, is_conflict = _find_earlier_neighbors(batch, xy.where(is_point[:, None], 0), radius)
    if not greedy:
        return is_point & ~is_conflict.any(1)
    later, column = is_conflict.nonzero().unbind(1)
    return is_point & apply_nms(len(batch), neighbors[later, column], later)


def _find_earlier_neighbors(batch: Tensor, xy: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """The `(N, 25)` first points of the cells around each point, and the mask of the earlier ones within `radius`."""
    cells = (xy * (2 / radius)).floor().long()
    keys = ((((batch + 1) << _CELL_BITS) + cells[:, 1]) << _CELL_BITS) + cells[:, 0]
    sorted_keys, order = keys.sort(stable=True)
    offsets = torch.arange(-2, 3, device=xy.device)
    neighbor_keys = keys[:, None] + (offsets[:, None] * 2**_CELL_BITS + offsets).flatten()
    neighbors = order[torch.searchsorted(sorted_keys, neighbor_keys).clamp(max=len(keys) - 1)]
    is_near = (keys[neighbors] == neighbor_keys) & ((xy[neighbors] - xy[:, None]).square().sum(2) <= radius**2)
    return neighbors, is_near & (neighbors < torch.arange(len(keys), device=xy.device)[:, None])
