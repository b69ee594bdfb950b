"""Smoothing, normals and side walls. A lane handles one cell."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl

from ftorch.kernels.detection.images import compute_errors, find_plane_inliers
from ftorch.kernels.detection.sensors import get_size, make_rays
from ftorch.kernels.elementary import INF, clamp, fill_nan, make_nan, round_to_integer
from ftorch.kernels.launch import launch_elementwise
from ftorch.kernels.pixels import load_pixels
from ftorch.kernels.vectors import add_scaled_vector, cross, dot, load, normalize, scale_vector, store

if TYPE_CHECKING:
    from ftorch.ops.detection.images import DepthImages
    from ftorch.ops.detection.oriented_points import OrientedPoints, SmoothedDepth

_SIZES = ["stride", "height", "width", "cell_count"]


def smooth_depth(images: "DepthImages", stride: int, smoothed: "SmoothedDepth", smoothing_range: float) -> None:
    """Fill `smoothed`."""
    arguments = images, smoothed, smoothing_range, stride, *smoothed.depth.shape[1:]
    launch_elementwise(_smooth_kernel, smoothed.depth.numel(), images.depth.device, *arguments)


def compute_oriented_points(
    images: "DepthImages", smoothed: "SmoothedDepth", stride: int, diameter: float, normal_radius: float,
    surface: "OrientedPoints", constants: tuple, edge_window: int,
) -> None:  # fmt: skip
    """Fill `surface`."""
    cell_count, device, sizes = smoothed.depth.numel(), images.depth.device, (stride, *smoothed.depth.shape[1:])
    edges = smoothed.depth.new_empty(cell_count, 2, dtype=torch.int8)
    arguments = images, smoothed, surface, edges, constants, float(diameter), float(normal_radius), *sizes
    launch_elementwise(_estimate_normals_kernel, cell_count, device, *arguments)
    launch_elementwise(_find_walls_kernel, cell_count, device, images, surface, edges, *sizes, WINDOW=edge_window)


@triton.jit(do_not_specialize=_SIZES)
def _smooth_kernel(
    images: tl.tuple, smoothed: tl.tuple, smoothing_range: float, stride: int, height: int, width: int, cell_count: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cell, image, y, x = _locate_cells(height, width, cell_count, BLOCK)
    row_count, column_count = get_size(images.sensor)
    depth, y, x = images.depth + image * row_count * column_count, y * stride, x * stride
    center = tl.load(depth + y * column_count + x)
    errors, sums, counts = compute_errors(images, image, center), tl.zeros((BLOCK,), tl.float32), 1.0
    for index in tl.static_range(4):
        dy, dx = (index + 5) // 3 - 1, (index + 5) % 3 - 1
        difference = load_pixels(depth, y + dy, x + dx, row_count, column_count)
        difference += load_pixels(depth, y - dy, x - dx, row_count, column_count)
        is_smooth = tl.abs(difference - 2 * center) < smoothing_range * errors
        sums += tl.where(is_smooth, difference - 2 * center, 0.0)
        counts += tl.where(is_smooth, 2.0, 0.0)
    tl.store(smoothed.depth + cell, center + sums / counts)
    tl.store(smoothed.errors + cell, errors)


@triton.jit(do_not_specialize=_SIZES)
def _estimate_normals_kernel(
    images: tl.tuple, smoothed: tl.tuple, surface: tl.tuple, edges: tl.tensor, constants: tl.tuple, diameter: float,
    normal_radius: float, stride: int, height: int, width: int, cell_count: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cell, image, y, x = _locate_cells(height, width, cell_count, BLOCK)
    sensor = images.sensor
    value, errors = tl.load(smoothed.depth + cell), tl.load(smoothed.errors + cell)
    radius = fill_nan(clamp(constants.min_normal_radius * errors, normal_radius * diameter, INF) / value, 0.0) / stride
    min_step = clamp(constants.min_edge_step * errors, constants.min_relative_edge_step * diameter, INF)
    x_slope, x_edge = _compute_slopes(smoothed.depth + cell, x, width, 1, radius / sensor.x_angle, min_step)
    y_slope, y_edge = _compute_slopes(smoothed.depth + cell, y, height, width, radius / sensor.y_angle, min_step)
    ray, x_gradient, y_gradient, z_gradient = _make_ray_fields(sensor, x, y, stride)
    normal = add_scaled_vector(
        add_scaled_vector(scale_vector(x_gradient, x_slope), y_gradient, y_slope), z_gradient, value
    )

    row_count, column_count = get_size(sensor)
    point, pixel = scale_vector(ray, value), (image * row_count + y * stride) * column_count + x * stride
    is_support = find_plane_inliers(images, image, point, pixel, diameter / 2) != 0
    is_searched = (tl.load(images.search_mask + pixel) != 0) & ~is_support & (value > diameter / 4)
    is_searched &= value < diameter / (constants.min_diameter_cells * stride * sensor.pixel_angle)
    vector = cell + image * 2 * height * width
    store(surface.points + vector, height * width, scale_vector(point, tl.where(is_searched, 1.0, make_nan())), None)
    store(surface.normals + vector, height * width, normalize(normal), None)
    store(edges + cell * 2, 1, (x_edge, y_edge), None)
    tl.store(surface.is_support + cell, is_support)


@triton.jit(do_not_specialize=_SIZES)
def _find_walls_kernel(
    images: tl.tuple, surface: tl.tuple, edges: tl.tensor, stride: int, height: int, width: int, cell_count: int,
    BLOCK: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    cell, image, y, x = _locate_cells(height, width, cell_count, BLOCK)
    variant, vector = (y * width + x) % 3, cell + image * 2 * height * width
    is_wall = ((tl.load(edges + cell * 2) | tl.load(edges + cell * 2 + 1)) != 0) & (variant > 0)
    x_direction, y_direction = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for index in range(WINDOW * WINDOW):
        dy, dx = index // WINDOW - WINDOW // 2, index % WINDOW - WINDOW // 2
        mask = is_wall & (y + dy >= 0) & (y + dy < height) & (x + dx >= 0) & (x + dx < width)
        x_direction += tl.load(edges + (cell + dy * width + dx) * 2, mask, 0).to(tl.float32)
        y_direction += tl.load(edges + (cell + dy * width + dx) * 2 + 1, mask, 0).to(tl.float32)
    fields, normal = _make_ray_fields(images.sensor, x, y, stride), load(surface.normals + vector, height * width)
    wall = add_scaled_vector(scale_vector(fields[1], x_direction), fields[2], y_direction)
    wall = normalize(add_scaled_vector(wall, normal, -dot(wall, normal) * (variant == 2).to(tl.float32)))
    for axis in tl.static_range(3):
        tl.store(surface.voting_normals + vector + axis * height * width, tl.where(is_wall, wall[axis], normal[axis]))


@triton.jit
def _locate_cells(height: tl.tensor, width: tl.tensor, cell_count: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """Each lane's flat index, image, row and column. Lanes past the end repeat the last cell."""
    cell = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), cell_count - 1)
    return cell.to(tl.int64), (cell // width // height).to(tl.int64), cell // width % height, cell % width


@triton.jit
def _make_ray_fields(sensor: tl.tuple, x: tl.tensor, y: tl.tensor, stride: tl.tensor) -> tuple:
    x, y = (x * stride).to(tl.float32), (y * stride).to(tl.float32)
    ray = make_rays(sensor, x, y)
    along_x = add_scaled_vector(make_rays(sensor, x + stride, y), ray, -1.0)
    along_y = add_scaled_vector(make_rays(sensor, x, y + stride), ray, -1.0)
    return ray, cross(along_y, ray), cross(ray, along_x), cross(along_y, along_x)


@triton.jit
def _compute_slopes(
    centers: tl.tensor, position: tl.tensor, length: tl.tensor, pitch: tl.tensor, radius: tl.tensor, min_step: tl.tensor
) -> tuple:
    value, radius = tl.load(centers), clamp(round_to_integer(radius), 1.0, 1e9)
    forward = tl.load(centers + tl.minimum(radius.to(tl.int32), length - 1 - position) * pitch) - value
    backward = tl.load(centers - tl.minimum(radius.to(tl.int32), position) * pitch) - value
    forward, backward = clamp(fill_nan(forward, -1e6), -1e6, 1e6), clamp(fill_nan(backward, -1e6), -1e6, 1e6)
    smaller = tl.minimum(tl.abs(forward), tl.abs(backward))
    limit = min_step + 2 * smaller
    weight = (tl.abs(forward) < tl.abs(backward)).to(tl.float32)
    weight = tl.where(tl.maximum(tl.abs(forward), tl.abs(backward)) <= limit, 0.5, weight)
    slope = tl.where(smaller < 1e5, (forward * weight + backward * (weight - 1)) / radius, 0.0)
    return slope, (forward > limit).to(tl.int8) - (backward > limit).to(tl.int8)
