"""Pose proposals by indexed template matching, which finds small and noisy objects by their depth edges."""

import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from ftorch.geometry.sensors import Sensor, SphericalSensor
from ftorch.matching.config import RangeDetectorConfig
from ftorch.matching.hypotheses import Hypotheses
from ftorch.matching.proposals.candidates import ExactIndex, find_candidates
from ftorch.matching.proposals.hole_filling import fill_dark_patches, fill_dropouts
from ftorch.matching.proposals.indexer import Indexer, IndexerFactory
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.proposals.pyramid import Pyramid, StaticPlan, build_pyramid, make_pyramid_layout
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.matching.templates.filters import TemplateFilters
from ftorch.ops.detection.initialization import initialize_poses
from ftorch.ops.detection.spherical_image import SphericalImage, build_resampling


class TemplateProposer(nn.Module):
    """The filters and the indexer of each group of objects of similar size. The indexers start at zero."""

    label_order: Tensor

    def __init__(
        self, atlas: DepthMapAtlas, config: RangeDetectorConfig, indexer_network: IndexerFactory | None = None
    ) -> None:
        super().__init__()
        self.atlas, self.config = atlas, config
        groups = [TemplateFilters(atlas.bank, labels) for labels in atlas.bank.size_groups()]
        self.filters = nn.ModuleList(groups)
        self.register_buffer("label_order", torch.cat([group.labels for group in groups]).argsort(), persistent=False)
        make_indexer = indexer_network or Indexer
        self.indexers = nn.ModuleList(make_indexer(group.size, len(group.labels), group.view_count) for group in groups)

    def iterate_groups(self) -> Iterator[tuple[TemplateFilters, Indexer]]:
        """Each group's filters and indexer."""
        return cast(Iterator[tuple[TemplateFilters, Indexer]], zip(self.filters, self.indexers, strict=True))

    def forward(self, images: PreprocessedDepth, *, exhaustive: bool = False, effort: float = 1.0) -> Hypotheses:
        (image, pyramids), atlas, slots = self.build_pyramids(images), self.atlas, []
        slot_count = self.compute_slot_count(pyramids, effort)
        for (filters, indexer), pyramid in zip(self.iterate_groups(), pyramids, strict=True):
            candidates = find_candidates(
                pyramid,
                filters,
                ExactIndex(filters) if exhaustive else indexer,
                window_counts=self.compute_window_counts(pyramid.window_counts, effort),
                slot_count=slot_count,
                template_count=self.config.templates_per_window,
            )
            slots.append(
                initialize_poses(candidates, pyramid.layout, image, atlas.models, filters.labels, atlas.view_rotations)
            )
        (poses, scores), overflow = slots[0], pyramids[0].overflow
        if len(slots) > 1:
            poses, scores = (torch.cat([group[part] for group in slots])[self.label_order] for part in (0, 1))
            overflow = torch.stack([pyramid.overflow for pyramid in pyramids]).any(0)
        return Hypotheses(images, poses.transpose(0, 1), scores.transpose(0, 1), overflow)

    def make_static_plan(self, sensor: Sensor, size: tuple[int, int], capacity: int) -> StaticPlan:
        """The plan for images of `size`, as `(height, width)`, on the proposer's device."""
        device, resampling = self.label_order.device, None
        if not isinstance(sensor, SphericalSensor):
            resampling = build_resampling(sensor, size, device)
            sensor, size = resampling.grid, (resampling.sources.shape[0] - 1, resampling.sources.shape[1] - 1)
        layouts = (make_pyramid_layout(sensor, size, filters.window, device) for filters, _ in self.iterate_groups())
        return StaticPlan(resampling, tuple(layouts), capacity)

    def build_pyramids(self, images: PreprocessedDepth) -> tuple[SphericalImage, list[Pyramid]]:
        """The images on an equal-angle grid, with holes filled, and each group's pyramid."""
        depth, plan = fill_dropouts(images.depth), images.plan or self.make_static_plan(images.sensor, images.size, 0)
        if self.atlas.bank.grounded:
            depth = fill_dark_patches(depth, images.sensor, min(layout.window.radius for layout in plan.layouts))
        depth = torch.cat([depth, depth.where(images.search_mask, torch.nan)])
        both = SphericalImage.from_depth(depth, images.sensor, plan.resampling)
        ranges, foreground = both.ranges.chunk(2)
        image = SphericalImage(ranges, both.grid)
        return image, [build_pyramid(image, foreground, layout, plan.capacity) for layout in plan.layouts]

    def compute_window_counts(self, occupied_counts: Tensor, effort: float) -> Tensor:
        """The `(B,)` number of windows for each label, which is larger in an image with more occupied windows."""
        counts = occupied_counts.sqrt().mul_(self.config.window_count_factor * effort)
        return counts.clamp_(min=self.config.min_window_count * effort).ceil_()

    def compute_slot_count(self, pyramids: list[Pyramid], effort: float) -> int:
        """An upper bound of `compute_window_counts`, from the pyramids' shapes."""
        max_count = self.config.window_count_factor * math.sqrt(max(pyramid.is_valid.shape[1] for pyramid in pyramids))
        return math.ceil(max(max_count, self.config.min_window_count) * effort) + 1  # float32 may round up
