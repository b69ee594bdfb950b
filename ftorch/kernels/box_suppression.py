"""Greedy suppression of boxes: one program visits a group's boxes in order, and tests each against the kept ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 256


def suppress_boxes(
    boxes: Tensor, priorities: Tensor, *, max_iou: float, max_containment: float, min_area_ratio: float
) -> Tensor:
    """`ftorch.ops.box_suppression.suppress_boxes`."""
    priorities, order = priorities.sort(descending=True, stable=True)
    is_kept, box_count = torch.zeros_like(order, dtype=torch.bool), order.shape[-1]
    with torch.cuda.device_of(boxes):
        _suppression_kernel[(order.numel() // box_count,)](
            boxes.contiguous(), priorities.contiguous(), order.contiguous(), is_kept, box_count,
            float(max_iou), float(max_containment), float(min_area_ratio), BLOCK_SIZE=_BLOCK_SIZE,
        )  # fmt: skip
    return is_kept


@triton.jit(do_not_specialize=["box_count"])
def _suppression_kernel(  # type: ignore[no-untyped-def]
    boxes, priorities, order, is_kept, box_count, max_iou, max_containment, min_area_ratio, BLOCK_SIZE: tl.constexpr
):
    first, rank = tl.program_id(0).to(tl.int64) * box_count, 0
    while rank < box_count:
        index = first + tl.load(order + first + rank)
        left, top, right, bottom, area = _load_box(boxes, index, True)
        conflict_count, start = 0, 0
        while start < box_count:
            others = start + tl.arange(0, BLOCK_SIZE)
            mask = tl.load(is_kept + first + others, others < box_count, other=0) != 0
            x0, y0, x1, y1, areas = _load_box(boxes, first + others, mask)
            width, height = tl.minimum(x1, right) - tl.maximum(x0, left), tl.minimum(y1, bottom) - tl.maximum(y0, top)
            intersection = tl.maximum(width, 0.0) * tl.maximum(height, 0.0)
            is_contained = (intersection > max_containment * tl.minimum(areas, area)) & (
                intersection > min_area_ratio * tl.maximum(areas, area)
            )
            is_duplicate = is_contained | (intersection > max_iou * (areas + area - intersection))
            conflict_count += tl.sum((mask & is_duplicate).to(tl.int32))
            start += BLOCK_SIZE
        tl.store(is_kept + index, (conflict_count == 0) & (tl.load(priorities + first + rank) > float("-inf")))
        tl.debug_barrier()  # the next iteration's threads read this store
        rank += 1


@triton.jit
def _load_box(boxes, index, mask):  # type: ignore[no-untyped-def]
    x0, y0 = tl.load(boxes + 4 * index, mask, other=0.0), tl.load(boxes + 4 * index + 1, mask, other=0.0)
    x1, y1 = tl.load(boxes + 4 * index + 2, mask, other=0.0), tl.load(boxes + 4 * index + 3, mask, other=0.0)
    return x0, y0, x1, y1, (x1 - x0) * (y1 - y0)
