"""The suppression of duplicate matches."""

import math

from torch import Tensor

from ftorch.ops.box_suppression import compute_box_areas, suppress_boxes
from ftorch.shapes.config import ShapeSearchConfig


def suppress_duplicates(boxes: Tensor, scores: Tensor, config: ShapeSearchConfig) -> Tensor:
    """Suppress boxes that overlap or contain one another, in order of their odds and their area.

    Args:
        boxes: `(..., N, 4)`. Boxes compete only along the axis `N`.
        scores: `(..., N)` the verifier's scores, or minus infinity for padding.
        config: The thresholds.

    Returns:
        The `(..., N)` mask of the kept boxes.
    """
    log_odds = scores + (-(-scores).expm1()).log()
    priorities = log_odds.add(compute_box_areas(boxes).clamp(min=1).log(), alpha=config.nms_area_exponent)
    return suppress_boxes(
        boxes,
        priorities.nan_to_num(-math.inf, neginf=-math.inf),
        max_iou=config.nms_iou,
        max_containment=config.nms_containment,
        min_area_ratio=config.nms_min_area_ratio,
    )
