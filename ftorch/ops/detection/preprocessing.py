"""The missing returns, the empty margins and the noise of range images."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.geometry.sensors import mark_missing
from ftorch.ops.backend import should_use_triton
from ftorch.ops.record_ops import register_record_op

_NOISE_SAMPLE_COUNT = 4096
_NOISE_QUANTILE = 0.3  # low, so that foliage does not count as noise
_DIFFERENCE_PER_DEVIATION = 0.385 * math.sqrt(6)  # that quantile of the second differences of Gaussian noise


class MarkedDepth(NamedTuple):
    """`depth` and `noise`, as in `DepthImages`."""

    depth: Tensor
    noise: Tensor


def _allocate_marked_depth(depth: Tensor, wraps: bool) -> MarkedDepth:
    return MarkedDepth(depth.new_empty(depth.shape), depth.new_empty(len(depth)))


@register_record_op(_allocate_marked_depth)
def mark_depth(depth: Tensor, wraps: bool) -> MarkedDepth:
    """Set missing returns to infinity, and estimate the noise.

    In an image whose returns span more than half of it, the margins are outside the sensor's view, not free space, so
    they become NaN.

    Args:
        depth: `(B, H, W)` float32. Zero, negative, NaN and infinite values mean no return.
        wraps: Whether an image is a full revolution, which has no left and right margins.
    """
    stride = depth.shape[1] * depth.shape[2] // _NOISE_SAMPLE_COUNT | 1
    if should_use_triton(depth):
        from ftorch.kernels.detection import preprocessing as kernels

        marked = _allocate_marked_depth(depth, wraps)
        kernels.mark_depth(depth, marked, wraps, stride, _NOISE_QUANTILE, _DIFFERENCE_PER_DEVIATION)
        return marked
    values = depth.nan_to_num(0, 0, 0).clamp_(min=0)
    return MarkedDepth(_mark_pixels(values, wraps), _estimate_noise(depth.flatten(1), stride))


def _mark_pixels(values: Tensor, wraps: bool) -> Tensor:
    """From images in which no return is 0."""
    rows, columns = _find_span(values.amax(2) > 0), _find_span(values.amax(1) > 0)
    has_margins = (2 * rows.sum(1) * columns.sum(1) > values[0].numel())[:, None]
    rows, columns = (torch.where(has_margins & ~is_inside, math.nan, 0.0) for is_inside in (rows, columns))
    # Adds 0 to a return, and infinity to any other value. On a CPU that is ten times faster than `where`.
    marked = values.sign().reciprocal_().sub_(1).add_(values).add_(rows[:, :, None])
    return marked if wraps else marked.add_(columns[:, None])


def _estimate_noise(values: Tensor, stride: int) -> Tensor:
    """The `(B,)` standard deviation, from second differences along the rows, which are zero on a smooth surface."""
    if values.shape[1] < 3:
        return values.new_zeros(len(values))
    left, center, right = mark_missing(values.unfold(1, 3, stride)).unbind(2)
    second_differences = (left - 2 * center + right).abs()
    quantiles = second_differences.nanquantile(_NOISE_QUANTILE, dim=1, interpolation="lower")
    return quantiles.nan_to_num() / _DIFFERENCE_PER_DEVIATION


def _find_span(is_occupied: Tensor) -> Tensor:
    """The `(B, N)` mask from the first to the last occupied line, without a line beside a margin, which is ragged."""
    counts_before = is_occupied.cumsum(1) + is_occupied[:, :1]
    counts_after = is_occupied.flip(1).cumsum(1).flip(1) + is_occupied[:, -1:]
    return (counts_before > 1) & (counts_after > 1)
