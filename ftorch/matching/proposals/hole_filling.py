"""Estimates of missing returns, for template matching. Refinement and verification see only what was measured."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.geometry.sensors import Sensor


def fill_dropouts(depth: Tensor) -> Tensor:
    """Give a pixel without a return the farther of its two neighbors in the row or, failing that, in the column."""
    padded = pad(depth, (1, 1, 1, 1), value=math.inf).nan_to_num_(math.inf, math.inf)
    from_row = padded[:, 1:-1, :-2].maximum(padded[:, 1:-1, 2:])
    from_column = padded[:, :-2, 1:-1].maximum(padded[:, 2:, 1:-1])
    return from_row.where(from_row < math.inf, from_column).where(depth == math.inf, depth)


def fill_dark_patches(depth: Tensor, sensor: Sensor, max_width: float) -> Tensor:
    """Give a gap in a row the range of its nearer end, if it is at most `max_width` meters and has a return above it.

    Glass and dark paint absorb rays, and a surface that absorbs a ray is in front of its surroundings.
    """
    has_return, last = depth < math.inf, depth.shape[2] - 1
    columns = torch.arange(last + 1, device=depth.device)
    left = (columns * has_return).cummax(2).values
    right = last - (columns * has_return.flip(2)).cummax(2).values.flip(2)
    nearer = depth.gather(2, left).minimum(depth.gather(2, right))
    is_narrow = (right - left) * nearer < max_width / sensor.pixel_angles[0]
    return nearer.where(is_narrow & (depth == math.inf) & (has_return.cumsum(1) > 0), depth)
