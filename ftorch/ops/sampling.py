"""Subsampling of point sets."""

import torch
from torch import Tensor


def sample_farthest_points(points: Tensor, count: int) -> Tensor:
    """Select points one by one, each the farthest from those before it (Gonzalez, 1985), starting at index 0.

    Args:
        points: `(B, N, D)`.
        count: The number of points to select. Once no distinct point is left, index 0 repeats.

    Returns:
        `(B, count)` indices into `points`.

    >>> sample_farthest_points(torch.tensor([[[0.0], [1.0], [4.0], [10.0]]]), 3)
    tensor([[0, 3, 2]])
    """
    batch = torch.arange(len(points), device=points.device)
    indices, distances = [torch.zeros_like(batch)], torch.full_like(points[..., 0], torch.inf)
    for _ in range(count - 1):
        distances = distances.minimum((points - points[batch, indices[-1], None]).square().sum(-1))
        indices.append(distances.argmax(1))
    return torch.stack(indices, 1)
