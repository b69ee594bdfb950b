"""Ray casting against depth maps. A program handles one pose. See `ftorch.ops.render` for each quantity."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import fill_nan
from ftorch.kernels.vectors import (
    add_scaled_vector,
    apply,
    apply_transposed,
    dot,
    load,
    load_rows,
    multiply,
    scale_vector,
    store,
    transpose,
)

BLOCK = 128


def cast_rays(
    maps: Sequence[Tensor], poses: Tensor, labels: Tensor, directions: Tensor, ranges: Tensor, outputs: list[Tensor]
) -> None:
    """Fill `outputs`, the fields of a `RayHits`."""
    texels, _, rotations, radii = maps
    with torch.cuda.device_of(poses):
        _cast_kernel[(len(poses),)](
            *(tensor.contiguous() for tensor in (*maps, poses, labels, directions, ranges)),
            *outputs,
            texels.shape[1],
            len(rotations) // len(radii),
            ranges.shape[1],
            BLOCK=BLOCK,
            num_warps=4,
        )


@triton.jit(do_not_specialize=["size", "direction_count", "ray_count"])
def _cast_kernel(  # type: ignore[no-untyped-def]
    texels, windows, rotations, radii, poses, labels, directions, ranges,
    out_rotations, camera_centers, plane_points, points, measured_points, depth_residuals, out_texels,
    size, direction_count, ray_count, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    label, pose = tl.load(labels + row), poses + row * 16
    radius = tl.load(radii + label)
    index, rotation, camera_center = select_map(
        rotations, direction_count, label, radius, load_rows(pose, 4, 1), load(pose + 3, 4), BLOCK
    )
    store(out_rotations + row * 9, 1, rotation[0] + rotation[1] + rotation[2], None)
    store(camera_centers + row * 3, 1, camera_center, None)
    start = 0
    while start < ray_count:
        mask = start + tl.arange(0, BLOCK) < ray_count
        ray = tl.minimum(start + tl.arange(0, BLOCK), ray_count - 1)
        direction = apply(rotation, load(directions + row * 3 * ray_count + ray, ray_count))
        distance = tl.load(ranges + row * ray_count + ray) / radius
        plane_point, point, measured, residual, texel = intersect_depth_map(
            texels, windows, size, index, camera_center, direction, distance
        )
        store(plane_points + row * 2 * ray_count + ray, ray_count, plane_point, mask)
        store(points + row * 3 * ray_count + ray, ray_count, point, mask)
        store(measured_points + row * 3 * ray_count + ray, ray_count, measured, mask)
        tl.store(depth_residuals + row * ray_count + ray, residual, mask)
        store(out_texels + row * ray_count + ray, tl.num_programs(0).to(tl.int64) * ray_count, texel, mask)
        start += BLOCK


@triton.jit
def select_map(  # type: ignore[no-untyped-def]
    rotations, direction_count, label, radius, pose_rotation, translation, BLOCK: tl.constexpr
):
    """The results of `find_nearest_map` and of `make_map_frame`."""
    index = find_nearest_map(rotations, direction_count, label, apply_transposed(pose_rotation, translation), BLOCK)
    rotation, camera_center = make_map_frame(rotations, index, radius, pose_rotation, translation)
    return index, rotation, camera_center


@triton.jit
def find_nearest_map(
    rotations: tl.tensor, direction_count: tl.tensor, label: tl.tensor, line_of_sight: tl.tuple, BLOCK: tl.constexpr
) -> tl.tensor:
    """`find_nearest_maps`, for a line of sight in the object frame."""
    max_cosine, nearest, start = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32), 0
    while start < direction_count:
        direction = tl.minimum(start + tl.arange(0, BLOCK), direction_count - 1)
        cosine = dot(load(rotations + direction * 9 + 6, 1), line_of_sight)
        nearest = tl.where(cosine > max_cosine, direction, nearest)
        max_cosine = tl.where(cosine > max_cosine, cosine, max_cosine)
        start += BLOCK
    return label * direction_count + tl.min(tl.where(max_cosine == tl.max(max_cosine), nearest, direction_count - 1))


@triton.jit
def make_map_frame(
    rotations: tl.tensor, index: tl.tensor, radius: tl.tensor, pose_rotation: tl.tuple, translation: tl.tuple
) -> tuple:
    """The rotation from the sensor's frame to a map's camera, and the sensor's position there."""
    rotation = multiply(load_rows(rotations + index * 9, 3, 1), transpose(pose_rotation))
    return rotation, scale_vector(apply(rotation, translation), -1 / radius)


@triton.jit
def intersect_depth_map(  # type: ignore[no-untyped-def]
    texels, windows, size, index, camera_center, direction, distance
):
    """A ray's point in the plane z = 0, its hit, the measured point, the depth residual and the six texel values."""
    depth_map, window = texels + index * size * size * 6, windows + index * 4
    measured, axial = add_scaled_vector(camera_center, direction, distance), tl.maximum(direction[2], 0.05)
    slope_x, slope_y = direction[0] / axial, direction[1] / axial
    plane_x, plane_y = camera_center[0] - slope_x * camera_center[2], camera_center[1] - slope_y * camera_center[2]
    z = tl.minimum(tl.maximum(fill_nan(measured[2], 0.0), -1.0), 1.0)
    z = tl.load(_locate_texel(depth_map, window, size, plane_x + slope_x * z, plane_y + slope_y * z)[0]).to(tl.float32)
    x, y = plane_x + slope_x * z, plane_y + slope_y * z
    texel, dx, dy = _locate_texel(depth_map, window, size, x, y)
    depth = _extrapolate_value(texel, dx, dy)
    values = depth + _extrapolate_value(texel + 3, dx, dy)
    return (plane_x, plane_y), (x, y, depth[0]), measured, (measured[2] - depth[0]) / axial, values


@triton.jit
def _locate_texel(depth_map: tl.tensor, window: tl.tensor, size: tl.tensor, x: tl.tensor, y: tl.tensor) -> tuple:
    """A pointer to the nearest texel, and the offset from its center to the point."""
    width, height = tl.load(window + 2), tl.load(window + 3)
    u = fill_nan((x - (tl.load(window) - width * (size / 2))) / width, 0.0)
    v = fill_nan((y - (tl.load(window + 1) - height * (size / 2))) / height, 0.0)
    column, row = tl.floor(tl.minimum(tl.maximum(u, 0.0), size - 1)), tl.floor(tl.minimum(tl.maximum(v, 0.0), size - 1))
    return depth_map + (row * size + column).to(tl.int32) * 6, (u - column - 0.5) * width, (v - row - 0.5) * height


@triton.jit
def _extrapolate_value(texel: tl.tensor, dx: tl.tensor, dy: tl.tensor) -> tuple:
    value, x_derivative, y_derivative = load(texel, 1)
    x_derivative, y_derivative = x_derivative.to(tl.float32), y_derivative.to(tl.float32)
    return value.to(tl.float32) + x_derivative * dx + y_derivative * dy, x_derivative, y_derivative
