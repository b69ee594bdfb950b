"""Bilinear sampling at pixel coordinates."""

import torch
from torch import Tensor
from torch.nn import functional as F


def sample_bilinear(maps: Tensor, points: Tensor, *, outside: float = 0.0) -> Tensor:
    """The `(C, ...)` values of `(C, H, W)` maps at `(..., 2)` points, and `outside` beyond the outer pixel centers."""
    height, width = maps.shape[1:]
    grid = torch.stack([(2 * points[..., 0] + 1) / width - 1, (2 * points[..., 1] + 1) / height - 1], -1)
    samples = F.grid_sample(maps[None], grid.view(1, 1, -1, 2), align_corners=False).view(len(maps), *points.shape[:-1])
    if outside == 0:
        return samples
    return samples.where((grid[..., 0].abs() <= 1 - 1 / width) & (grid[..., 1].abs() <= 1 - 1 / height), outside)
