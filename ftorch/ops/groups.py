"""Ordering of rows that belong to groups, such as the detections of each image."""

import torch
from torch import Tensor


def argsort_by_group(groups: Tensor, scores: Tensor) -> Tensor:
    """The `(N,)` order of rows by ascending group, then by descending score. Ties go to the lower index.

    >>> argsort_by_group(torch.tensor([1, 0, 0]), torch.tensor([0.9, 0.2, 0.5]))
    tensor([2, 1, 0])
    """
    by_score = scores.argsort(descending=True, stable=True)
    return by_score[groups[by_score].argsort(stable=True)]


def compute_group_ranks(groups: Tensor, scores: Tensor) -> Tensor:
    """Each row's `(N,)` rank in its group, from 0 for the highest score. Ties go to the lower index.

    >>> compute_group_ranks(torch.tensor([0, 1, 0, 1]), torch.tensor([0.2, 0.9, 0.5, 0.1]))
    tensor([1, 0, 0, 1])
    """
    order = argsort_by_group(groups, scores)
    sorted_groups = groups[order]
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(sorted_groups, sorted_groups)
    return torch.empty_like(order).scatter_(0, order, ranks)
