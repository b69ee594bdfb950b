"""Every iteration of ICP in one launch. A program refines one pose. See `ftorch.ops.icp` for the constraints."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import fill_nan
from ftorch.kernels.render import BLOCK, intersect_depth_map, select_map
from ftorch.kernels.vectors import (
    add_scaled_vector,
    apply,
    apply_transposed,
    cross,
    dot,
    extract_element,
    load,
    rotate,
    store_pose,
    transpose,
)

_STEP_BLOCK = 8  # the tuple of tolerance scales is padded, since each length compiles a kernel of its own


def refine_poses(
    maps: Sequence[Tensor],
    poses: Tensor,
    labels: Tensor,
    targets: Sequence[Tensor],
    tolerance_scales: list[float],
    **constants: float,
) -> Tensor:
    """The `(N, 4, 4)` refined poses. `constants` are the kernel's float parameters."""
    (texels, _, rotations, radii), refined = maps, poses.new_empty(poses.shape)
    with torch.cuda.device_of(poses):
        _icp_kernel[(len(poses),)](
            *(tensor.contiguous() for tensor in (*maps, poses, labels, *targets)),
            (*tolerance_scales, *[1.0] * (_STEP_BLOCK - len(tolerance_scales) % _STEP_BLOCK)),
            refined,
            size=texels.shape[1],
            direction_count=len(rotations) // len(radii),
            ray_count=targets[0].shape[2],
            step_count=len(tolerance_scales),
            **constants,
            BLOCK=BLOCK,
            num_warps=4,
            maxnreg=168,  # the compiler's own choice of 128 spills
        )
    return refined


@triton.jit(do_not_specialize=["size", "direction_count", "ray_count", "step_count"])
def _icp_kernel(  # type: ignore[no-untyped-def]
    texels, windows, rotations, radii, poses, labels,
    directions, ranges, is_background, model_errors, sensor_errors, base_offsets, tolerance_scales, refined,
    size, direction_count, ray_count, step_count,
    ground_weight, min_incidence_cosine, tukey_cutoff, damping, max_step, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    label, pose = tl.load(labels + row), poses + row * 16
    x_axis, y_axis, z_axis, translation = load(pose, 4), load(pose + 1, 4), load(pose + 2, 4), load(pose + 3, 4)
    radius, base_offset = tl.load(radii + label), tl.load(base_offsets + row)
    model_error, sensor_error, step = tl.load(model_errors + row), tl.load(sensor_errors + row), 0
    while step < step_count:
        scale = 1.0
        for position in tl.static_range(len(tolerance_scales)):
            scale = tl.where(step == position, tolerance_scales[position], scale)
        index, rotation, camera_center = select_map(
            rotations, direction_count, label, radius, transpose((x_axis, y_axis, z_axis)), translation, BLOCK
        )
        up, moments, start = apply(rotation, z_axis), tl.zeros((8, 8), tl.float32), 0
        while start < ray_count:
            mask = start + tl.arange(0, BLOCK) < ray_count
            ray = tl.minimum(start + tl.arange(0, BLOCK), ray_count - 1)
            direction = apply(rotation, load(directions + row * 3 * ray_count + ray, ray_count))
            distance = tl.load(ranges + row * ray_count + ray) / radius
            background = tl.load(is_background + row * ray_count + ray) != 0
            _plane_point, point, measured, residual, texel = intersect_depth_map(
                texels, windows, size, index, camera_center, direction, distance
            )
            cosine, signed_distance = tl.rsqrt(texel[1] * texel[1] + texel[2] * texel[2] + 1), texel[3]
            oblique_error = model_error * scale / tl.maximum(cosine, min_incidence_cosine)
            range_error = sensor_error * tl.maximum(scale, 1.0)
            cutoff = tukey_cutoff * tl.sqrt(oblique_error * oblique_error + range_error * range_error)
            is_inside, height = signed_distance < 0, dot(measured, up) + base_offset

            surface = tl.where(is_inside & ~background, _sqrt_tukey_weight(residual / cutoff), 0.0) * cosine
            boundary = _sqrt_tukey_weight(signed_distance / (2 * model_error * (scale + 1)))
            boundary = tl.where(is_inside & (residual > tl.where(background, sensor_error, cutoff)), boundary, 0.0)
            ground = tl.where(is_inside, 0.0, _sqrt_tukey_weight(height / (2 * model_error * scale)) * ground_weight)
            ground /= tl.maximum(fill_nan(dot(measured, measured), 0.0) / 4, 1.0)

            normal = texel[4] * boundary - texel[1] * surface, texel[5] * boundary - texel[2] * surface, surface
            error = fill_nan(residual, 0.0) * surface + signed_distance * boundary + fill_nan(height, 0.0) * ground
            point = (
                tl.where(ground > 0, measured[0], point[0]),
                tl.where(ground > 0, measured[1], point[1]),
                tl.where(ground > 0, measured[2], point[2]),
            )
            moments += _compute_moments(point, add_scaled_vector(normal, up, ground), error, mask)
            start += BLOCK
        axis_angle, shift = _solve_twist(moments / ray_count, damping, max_step)
        axis_angle = apply_transposed(rotation, axis_angle)
        x_axis, y_axis, z_axis = rotate(axis_angle, x_axis), rotate(axis_angle, y_axis), rotate(axis_angle, z_axis)
        translation = add_scaled_vector(translation, apply_transposed(rotation, shift), radius)
        step += 1
    store_pose(refined + row * 16, transpose((x_axis, y_axis, z_axis)), translation)


@triton.jit
def _compute_moments(point: tl.tuple, normal: tl.tuple, error: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The `(8, 8)` normal equations, with the right-hand side in column 6."""
    terms, system = cross(point, normal) + normal + (error,), tl.zeros((8, error.shape[0]), tl.float32)
    for index in tl.static_range(7):
        system = tl.where((tl.arange(0, 8)[:, None] == index) & mask[None, :], terms[index][None, :], system)
    return tl.sum(system[:, None, :] * system[None, :, :], 2)


@triton.jit
def _solve_twist(system: tl.tensor, damping: tl.tensor, max_step: tl.tensor) -> tuple:
    """The rotation and the translation, by Gauss-Jordan elimination. Damped normal equations need no pivoting."""
    index = tl.arange(0, 8)
    system += tl.where(index[:, None] == index[None, :], damping, 0.0)
    for pivot in tl.static_range(6):
        row = tl.sum(tl.where(index[:, None] == pivot, system, 0.0), 0)
        column = tl.sum(tl.where(index[None, :] == pivot, system, 0.0), 1)
        row /= extract_element(row, pivot)
        system = tl.where(index[:, None] == pivot, row[None, :], system - column[:, None] * row[None, :])
    twist = fill_nan(tl.sum(tl.where(index[None, :] == 6, system, 0.0), 1), 0.0)
    twist = tl.minimum(tl.maximum(twist, -max_step), max_step)
    axis_angle = extract_element(twist, 0), extract_element(twist, 1), extract_element(twist, 2)
    return axis_angle, (extract_element(twist, 3), extract_element(twist, 4), extract_element(twist, 5))


@triton.jit
def _sqrt_tukey_weight(errors: tl.tensor) -> tl.tensor:
    return tl.where(errors * errors < 1, 1 - errors * errors, 0.0)
