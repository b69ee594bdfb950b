"""Render and compare: along the sensor's own rays, what a posed object predicts against what was measured."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.geometry.pixels import compute_pixel_angle, find_pixels, round_to_pixels
from ftorch.ops.detection.images import DepthImages, can_project_in_kernels
from ftorch.ops.detection.objects import ObjectModels, ScoredPoses
from ftorch.ops.icp import MIN_INCIDENCE_COSINE, IcpTargets, compute_tolerances
from ftorch.ops.record_ops import register_record_op
from ftorch.ops.render import RayHits, cast_rays, find_nearest_maps


class ResidualConstants(NamedTuple):
    """The thresholds by which `Residuals` judges a ray."""

    min_incidence_cosine: float = MIN_INCIDENCE_COSINE
    max_inlier_error: float = 1.5  # in tolerances
    threshold_per_mean: float = 3.5  # 2.8 standard deviations of Gaussian noise
    threshold_fit_count: int = 2


RESIDUAL_CONSTANTS = ResidualConstants()


@dataclass(frozen=True)
class Rays:
    """`P` of the sensor's rays for each of `N` poses.

    Attributes:
        directions: `(N, 3, P)` unit vectors.
        ranges: `(N, P)` as measured, with NaN for no return.
        in_view: `(N, P)` bool.
        is_searched: `(N, P)` bool, whether the ray is inside the search mask.
        plane_inliers: `(N, planes, P)` bool, whether the ray ends on each support plane.
    """

    directions: Tensor
    ranges: Tensor
    in_view: Tensor
    is_searched: Tensor
    plane_inliers: Tensor

    @cached_property
    def is_support(self) -> Tensor:
        """`(N, P)` bool, whether the ray ends on any support plane."""
        return self.plane_inliers.view(torch.uint8).amax(1).view(torch.bool)


@dataclass(frozen=True)
class PoseScales:
    """`(N,)` lengths at each pose, in the object's radii.

    Attributes:
        template_pixels: The size of a template's pixel.
        model_errors: The expected error of the model's surface at a roughly refined pose.
        footprints: The size of the sensor's pixel.
        beam_gaps: The distance between neighboring measurements, along the axis on which they are sparser.
        sensor_errors: The expected error of a range.
        base_offsets: The distance from the object's origin down to its base.
    """

    template_pixels: Tensor
    model_errors: Tensor
    footprints: Tensor
    beam_gaps: Tensor
    sensor_errors: Tensor
    base_offsets: Tensor


@dataclass(frozen=True)
class Residuals:
    """The comparison of `N` poses with their rays. Lengths are in the object's radii.

    Attributes:
        rays: The measurements.
        hits: The predictions, and the differences between the two.
        scales: The lengths by which to judge those differences.
        up: `(N, 3, 1)` the object's z axis, in the frame of `hits`.
    """

    rays: Rays
    hits: RayHits
    scales: PoseScales
    up: Tensor

    @cached_property
    def errors(self) -> Tensor:
        """`(N, P)` depth residuals over their tolerances: positive behind the object, and NaN for no return."""
        return self.hits.depth_residuals / compute_tolerances(
            self.hits, self.scales.model_errors, self.scales.sensor_errors
        )

    @cached_property
    def is_visible(self) -> Tensor:
        """`(N, P)` bool: the rays in view that meet the object with nothing in front of it."""
        return (self.hits.signed_distances < 0) & self.rays.in_view & ~(self.fitted_errors < -1)

    @cached_property
    def is_inlier(self) -> Tensor:
        """`(N, P)` bool: the rays that end on the object."""
        return (self.hits.signed_distances < 0) & (self.fitted_errors.abs() < 1) & ~self.rays.is_support

    @cached_property
    def fitted_errors(self) -> Tensor:
        """Residuals over a threshold that shrinks with those of a close fit, so that stacked thin parts stay apart."""
        distances = self.hits.depth_residuals * self.hits.incidence_cosines.clamp(min=MIN_INCIDENCE_COSINE)
        upper = RESIDUAL_CONSTANTS.max_inlier_error * torch.hypot(self.scales.model_errors, self.scales.sensor_errors)
        magnitudes = distances.abs().nan_to_num_(1e3).add_(self.hits.signed_distances >= 0, alpha=1e3)
        thresholds = upper
        for _ in range(RESIDUAL_CONSTANTS.threshold_fit_count):
            is_close = magnitudes < thresholds[:, None]
            means = (magnitudes * is_close).sum(1) / is_close.sum(1).clamp(min=1)
            thresholds = (
                (RESIDUAL_CONSTANTS.threshold_per_mean * means).maximum(self.scales.sensor_errors).minimum(upper)
            )
        return distances / thresholds[:, None]

    def compute_heights(self, points: Tensor) -> Tensor:
        """The `(N, P)` heights of `(N, 3, P)` points above the object's base."""
        return (points * self.up).sum(1).add_(self.scales.base_offsets[:, None])


def _allocate_targets(images: DepthImages, models: ObjectModels, rows: ScoredPoses, ray_count: int) -> IcpTargets:
    ranges = rows.poses.new_empty(len(rows), ray_count)
    return IcpTargets(
        directions=ranges.new_empty(len(rows), 3, ray_count),
        ranges=ranges,
        is_background=torch.empty_like(ranges, dtype=torch.bool),
        model_errors=ranges.new_empty(len(rows)),
        sensor_errors=ranges.new_empty(len(rows)),
        base_offsets=ranges.new_empty(len(rows)),
    )


@register_record_op(_allocate_targets)
def sample_icp_targets(images: DepthImages, models: ObjectModels, rows: ScoredPoses, ray_count: int) -> IcpTargets:
    """The measurements on and around each pose's silhouette, for `ftorch.ops.icp.refine_poses`."""
    if can_project_in_kernels(images.depth, images.sensor):
        from ftorch.kernels.detection import residuals as kernels

        targets = _allocate_targets(images, models, rows, ray_count)
        kernels.sample_icp_targets(images, models, rows, targets)
        return targets
    rays, scales = sample_rays(images, models, rows, ray_count), compute_scales(images, models, rows)
    return IcpTargets(
        directions=rays.directions,
        ranges=rays.ranges,
        is_background=rays.is_support,
        model_errors=scales.model_errors,
        sensor_errors=scales.sensor_errors,
        base_offsets=scales.base_offsets,
    )


def sample_rays(images: DepthImages, models: ObjectModels, rows: ScoredPoses, count: int) -> Rays:
    """The rays nearest to the first `count` sample points of each pose, on and around its silhouette."""
    samples = models.samples[..., :count].index_select(0, find_nearest_maps(models.maps, rows.poses, rows.labels))
    x, y, values = images.sensor.project(torch.baddbmm(rows.poses[:, :3, 3:], rows.poses[:, :3, :3], samples).mT)
    return read_rays(images, models, rows, x, y, values)


def read_rays(
    images: DepthImages, models: ObjectModels, rows: ScoredPoses, x: Tensor, y: Tensor, values: Tensor
) -> Rays:
    """The rays of the pixels nearest to the `(N, P)` results of `sensor.project`."""
    pixels, in_view = find_pixels(images.sensor, x, y, values, images.size)
    pixels += rows.batch[:, None] * math.prod(images.size)
    directions = images.sensor.rays(*round_to_pixels(images.sensor, x, y, images.size[1])).mT.contiguous()
    depth = images.depth.take(pixels).where(in_view, math.nan)
    in_view, depth = depth == depth, depth.nan_to_num_(math.nan, math.nan)
    points, radii = directions * depth[:, None], models.maps.radii[rows.labels, None]
    plane_inliers = images.planes.find_inliers(rows.batch, points, images.planes.regions.take(pixels), radii)
    lengths = directions.square().sum(1).sqrt_()
    is_searched = images.search_mask.take(pixels)
    return Rays(directions.div_(lengths[:, None]), depth.mul_(lengths), in_view, is_searched, plane_inliers)


def compute_scales(images: DepthImages, models: ObjectModels, rows: ScoredPoses) -> PoseScales:
    """The resolution and the accuracy of the model and of the sensor at each pose."""
    radii, ranges = models.maps.radii[rows.labels], rows.poses[:, :3, 3].norm(dim=1)
    return PoseScales(
        template_pixels=models.pixel_sizes[rows.labels] / radii,
        model_errors=models.surface_errors[rows.labels] / radii,
        footprints=ranges * compute_pixel_angle(images.sensor) / radii,
        beam_gaps=ranges * images.sensor.widest_gap / radii,
        sensor_errors=images.compute_errors(rows.batch, ranges) / radii,
        base_offsets=models.extents[rows.labels, 2] / 2 / radii,
    )


def compute_residuals(images: DepthImages, models: ObjectModels, rows: ScoredPoses, rays: Rays) -> Residuals:
    """Intersect each pose's rays with its object."""
    hits = cast_rays(models.maps, rows.poses, rows.labels, rays.directions, rays.ranges)
    return Residuals(rays, hits, compute_scales(images, models, rows), hits.rotations @ rows.poses[:, :3, 2:3])
