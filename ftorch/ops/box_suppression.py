"""Greedy non-maximum suppression of padded boxes that overlap or contain one another."""

import math

from torch import Tensor

from ftorch.ops.backend import should_use_triton
from ftorch.ops.nms import apply_nms


def suppress_boxes(
    boxes: Tensor, priorities: Tensor, *, max_iou: float, max_containment: float = math.inf, min_area_ratio: float = 0.0
) -> Tensor:
    """Keep each box that duplicates no kept box of a higher priority. Ties go to the lowest index.

    Args:
        boxes: `(..., N, 4)`. Boxes compete only along the axis `N`.
        priorities: `(..., N)`, or minus infinity for padding.
        max_iou: Boxes with a higher IoU are duplicates.
        max_containment: So are boxes whose intersection is a higher fraction of the smaller one,
        min_area_ratio: provided that it exceeds this fraction of the larger one.

    Returns:
        The `(..., N)` mask of the kept boxes.

    >>> import torch
    >>> boxes = torch.tensor([[0.0, 0, 4, 4], [1, 0, 5, 4], [2, 0, 6, 4]])
    >>> suppress_boxes(boxes, torch.tensor([3.0, 2.0, 1.0]), max_iou=0.4)
    tensor([ True, False,  True])
    """
    if should_use_triton(boxes) and boxes.numel():
        from ftorch.kernels import box_suppression

        return box_suppression.suppress_boxes(
            boxes, priorities, max_iou=max_iou, max_containment=max_containment, min_area_ratio=min_area_ratio
        )
    widths, heights = (
        (high[..., None].minimum(high[..., None, :]) - low[..., None].maximum(low[..., None, :])).relu_()
        for low, high in zip(boxes[..., :2].unbind(-1), boxes[..., 2:].unbind(-1), strict=True)
    )
    intersections, areas = widths * heights, compute_box_areas(boxes)
    row_areas, column_areas = areas[..., None], areas[..., None, :]
    is_duplicate = intersections > max_containment * row_areas.minimum(column_areas)
    is_duplicate &= intersections > min_area_ratio * row_areas.maximum(column_areas)
    is_duplicate |= intersections > max_iou * (row_areas + column_areas - intersections)
    ranks = priorities.argsort(descending=True, stable=True).argsort()
    is_valid, box_count = priorities > -math.inf, priorities.shape[-1]
    is_duplicate &= (ranks[..., None] < ranks[..., None, :]) & is_valid[..., None, :]
    groups, earlier, later = is_duplicate.reshape(math.prod(ranks.shape[:-1]), box_count, box_count).nonzero().T
    return is_valid & apply_nms(ranks.numel(), groups * box_count + earlier, groups * box_count + later).view_as(ranks)


def compute_box_areas(boxes: Tensor) -> Tensor:
    """The `(...)` areas of `(..., 4)` boxes."""
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)
