"""The points and normals of range images, at the scale of one object."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.geometry.pixels import compute_pixel_angle
from ftorch.geometry.sensors import Sensor
from ftorch.ops.backend import should_use_triton
from ftorch.ops.detection.images import DepthImages, can_project_in_kernels
from ftorch.ops.filters import box_sum
from ftorch.ops.record_ops import register_record_op

_MIN_SUBSAMPLED_SIDE = 200  # in pixels
_SMOOTHING_RANGE = 3.0  # in sensor errors
_EDGE_WINDOW = 5  # in cells


class _Constants(NamedTuple):
    min_normal_radius: float = 2.0  # in sensor errors
    min_edge_step: float = 2.0
    min_relative_edge_step: float = 0.02  # in object diameters
    min_diameter_cells: float = 6.0


_CONSTANTS = _Constants()


class SmoothedDepth(NamedTuple):
    """Range images on a grid of cells, after a bilateral filter.

    Attributes:
        depth: `(B, h, w)`, marked as in `DepthImages`.
        errors: `(B, h, w)` its expected error in meters.
    """

    depth: Tensor
    errors: Tensor


class OrientedPoints(NamedTuple):
    """One oriented point for each cell of a `SmoothedDepth`.

    Attributes:
        points: `(B, 3, h * w)`, NaN where a cell cannot be on the object: it has no return, lies on a support plane,
            is outside the search mask, or is too near or too far.
        normals: `(B, 3, h * w)` unit surface normals.
        voting_normals: The same, except that two thirds of the cells at occluding edges have the normal of the side
            wall. That gives a flat part, whose surface normals are all parallel, distinctive pairs.
        is_support: `(B, h * w)` bool.
    """

    points: Tensor
    normals: Tensor
    voting_normals: Tensor
    is_support: Tensor


def get_cell_stride(images: DepthImages) -> int:
    """The side of a cell, in pixels."""
    return 1 + (min(images.size) >= _MIN_SUBSAMPLED_SIDE)


def gather_cells(field: Tensor, cells: Tensor) -> Tensor:
    """The `(B, R, 3, P)` vectors of a `(B, 3, h * w)` field at `(B, R, P)` cells."""
    return field.gather(2, cells.flatten(1)[:, None].expand(-1, 3, -1)).unflatten(2, cells.shape[1:]).transpose(1, 2)


def _allocate_smoothed(images: DepthImages) -> SmoothedDepth:
    shape = images.depth[:, :: get_cell_stride(images), :: get_cell_stride(images)].shape
    return SmoothedDepth(images.depth.new_empty(shape), images.depth.new_empty(shape))


@register_record_op(_allocate_smoothed)
def smooth_depth(images: DepthImages) -> SmoothedDepth:
    """Average each cell's pixel with those of its 3x3 neighborhood that lie on the same surface."""
    stride, (height, width) = get_cell_stride(images), images.size
    if should_use_triton(images.depth):
        from ftorch.kernels.detection import oriented_points as kernels

        smoothed = _allocate_smoothed(images)
        kernels.smooth_depth(images, stride, smoothed, _SMOOTHING_RANGE)
        return smoothed
    centers, padded = images.depth[:, ::stride, ::stride].contiguous(), pad(images.depth, (1, 1, 1, 1), value=math.nan)
    errors = images.compute_errors(torch.arange(len(centers), device=centers.device)[:, None, None], centers)
    limits, sums, counts = _SMOOTHING_RANGE * errors, torch.zeros_like(centers), torch.ones_like(centers)
    # Opposite neighbors count together or not at all, which leaves a slanted surface unbiased.
    for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1)):
        first, second = (
            padded[:, 1 + sign * dy :, 1 + sign * dx :][:, :height:stride, :width:stride] for sign in (1, -1)
        )
        second_differences = (first + second).sub_(centers, alpha=2).nan_to_num_(1e9, 1e9, 1e9)
        is_smooth = (second_differences.abs() < limits).float()
        sums.addcmul_(second_differences, is_smooth)
        counts.add_(is_smooth, alpha=2)
    return SmoothedDepth(centers.addcdiv(sums, counts), errors)


def _allocate_points(images: DepthImages, smoothed: SmoothedDepth, *_: float) -> OrientedPoints:
    batch_size, cell_count = smoothed.depth.flatten(1).shape
    points, normals, voting_normals = (images.depth.new_empty(batch_size, 3, cell_count) for _field in range(3))
    return OrientedPoints(points, normals, voting_normals, points.new_empty(batch_size, cell_count, dtype=torch.bool))


@register_record_op(_allocate_points)
def compute_oriented_points(
    images: DepthImages, smoothed: SmoothedDepth, diameter: float, normal_radius: float
) -> OrientedPoints:
    """Estimate normals by central differences over `normal_radius` times `diameter`, or more if the noise needs it."""
    stride, values = get_cell_stride(images), smoothed.depth
    if can_project_in_kernels(values, images.sensor):
        from ftorch.kernels.detection import oriented_points as kernels

        surface = _allocate_points(images, smoothed)
        kernels.compute_oriented_points(
            images, smoothed, stride, diameter, normal_radius, surface, _CONSTANTS, _EDGE_WINDOW
        )
        return surface
    rays, x_gradients, y_gradients, z_gradients = _make_ray_fields(images.sensor, images.size, stride, values.device)
    radii = (
        (_CONSTANTS.min_normal_radius * smoothed.errors).clamp_(min=normal_radius * diameter).div_(values).nan_to_num_()
    )
    min_steps = (_CONSTANTS.min_edge_step * smoothed.errors).clamp_(min=_CONSTANTS.min_relative_edge_step * diameter)
    (x_slopes, x_edges), (y_slopes, y_edges) = (
        _compute_slopes(values, radii / (angle * stride), min_steps, dim)
        for angle, dim in zip(images.sensor.pixel_angles, (2, 1), strict=True)
    )
    values = values.flatten(1)[:, None]
    normals = _normalize((x_slopes * x_gradients).addcmul_(y_slopes, y_gradients).addcmul_(values, z_gradients))

    x_directions, y_directions = (
        box_sum(edges, (_EDGE_WINDOW, _EDGE_WINDOW)).flatten(1)[:, None].float() for edges in (x_edges, y_edges)
    )
    wall_normals = (x_directions * x_gradients).addcmul_(y_directions, y_gradients)
    # A rounded edge's wall is parallel to the ray, and a sharp edge's is perpendicular to the surface.
    variants = torch.arange(values.shape[2], device=values.device) % 3
    wall_normals.addcmul_(normals, (wall_normals * normals).sum(1, keepdim=True).mul_(variants == 2), value=-1)
    is_wall = ((x_edges | y_edges) != 0).flatten(1)[:, None] & (variants > 0)

    points = values * rays
    regions = images.planes.regions[:, ::stride, ::stride].flatten(1)
    batch = torch.arange(len(points), device=points.device)
    is_support = images.planes.find_inliers(batch, points, regions, diameter / 2).view(torch.uint8).amax(1) > 0
    max_value = diameter / (_CONSTANTS.min_diameter_cells * stride * compute_pixel_angle(images.sensor))
    is_searched = ~is_support & (values[:, 0] > diameter / 4) & (values[:, 0] < max_value)
    is_searched &= images.search_mask[:, ::stride, ::stride].flatten(1)
    points += torch.where(is_searched, 0.0, math.nan)[:, None]
    return OrientedPoints(points, normals, _normalize(wall_normals).where(is_wall, normals), is_support)


def _compute_slopes(values: Tensor, radii: Tensor, min_steps: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The `(B, 1, h * w)` derivative along `dim`, and `(B, h, w)` int8 signs of the side that an occluding edge is on.

    Beside a depth discontinuity the derivative is one-sided.
    """
    length, radii = values.shape[dim], radii.round_().clamp_(min=1)
    positions, offsets = torch.arange(length, device=values.device).view(-1, *[1] * (2 - dim)), radii.long()
    forward = values.gather(dim, (positions + offsets).clamp_(max=length - 1)).sub_(values).nan_to_num_(-1e6, 1e6, -1e6)
    backward = values.gather(dim, (positions - offsets).clamp_(min=0)).sub_(values).nan_to_num_(-1e6, 1e6, -1e6)
    forward_size, backward_size = forward.abs(), backward.abs()
    smaller = forward_size.minimum(backward_size)
    is_forward_edge, is_backward_edge = (step > min_steps.add(smaller, alpha=2) for step in (forward, backward))
    is_continuous = forward_size.maximum(backward_size) <= min_steps.add(smaller, alpha=2)
    forward_weights = (forward_size < backward_size).float().masked_fill_(is_continuous, 0.5)
    slopes = (forward * forward_weights).addcmul_(backward, forward_weights - 1).mul_(smaller < 1e5).div_(radii)
    return slopes.flatten(1)[:, None], is_forward_edge.view(torch.int8) - is_backward_edge.view(torch.int8)


def _normalize(vectors: Tensor) -> Tensor:
    """Several times faster on the CPU than `normalize` along a short dimension."""
    return vectors.mul_(vectors.square().sum(1, keepdim=True).add_(1e-30).rsqrt_())


@lru_cache(maxsize=4)
def _make_ray_fields(sensor: Sensor, size: tuple[int, int], stride: int, device: torch.device) -> tuple[Tensor, ...]:
    """`(3, h * w)` fields: each cell's ray, and the normal's coefficients of the two derivatives and of the value."""
    y, x = (torch.arange(0, length, stride, device=device, dtype=torch.float64) for length in size)
    rays = sensor.rays(x, y[:, None])
    along_x, along_y = sensor.rays(x + stride, y[:, None]) - rays, sensor.rays(x, y[:, None] + stride) - rays
    factors = (torch.linalg.cross(*pair) for pair in ((along_y, rays), (rays, along_x), (along_y, along_x)))
    return tuple(field.flatten(0, 1).T.float().contiguous() for field in (rays, *factors))
