"""Stage 1: what can be computed from range images before any object is searched for."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ftorch.geometry.sensors import Sensor
from ftorch.matching.proposals.pyramid import StaticPlan
from ftorch.ops.detection.images import DepthImages
from ftorch.ops.detection.preprocessing import mark_depth
from ftorch.ops.detection.support_planes import find_support_planes


@dataclass(frozen=True)
class RangeImages:
    """The detector's input.

    Attributes:
        depth: `(B, 1, H, W)` in meters. Zero, negative, NaN and infinite values mean no return.
        sensor: Maps pixels to points.
        mask: `(B, 1, H, W)` bool, the pixels in which objects are searched for, or `None` for all.
        plan: With one, every stage pads its buffers to fixed sizes, and none synchronizes with the host.
    """

    depth: Tensor
    sensor: Sensor
    mask: Tensor | None = None
    plan: StaticPlan | None = None


@dataclass(frozen=True)
class PreprocessedDepth(DepthImages):
    """`DepthImages`, and the `plan` of their `RangeImages`."""

    plan: StaticPlan | None = None


class Preprocessor(nn.Module):
    """`preprocess_depth` as a module."""

    def forward(self, images: RangeImages) -> PreprocessedDepth:
        return preprocess_depth(images)


def preprocess_depth(images: RangeImages) -> PreprocessedDepth:
    """Mark missing returns and empty margins, estimate the noise, and find the support planes."""
    depth, noise = mark_depth(images.depth[:, 0].detach().float(), images.sensor.wraps(images.depth.shape[3]))
    search_mask = torch.ones_like(depth, dtype=torch.bool) if images.mask is None else images.mask[:, 0].contiguous()
    planes = find_support_planes(depth, images.sensor, noise)
    return PreprocessedDepth(depth, images.sensor, noise, planes, search_mask, images.plan)
