"""All iterations of a contour's fit in one program: the edge search, the normal equations and their solution."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.atlas import (
    SIZE_ARGUMENTS,
    apply_affine,
    compute_agreement,
    load_contour_frame,
    load_pairs,
    make_atlas_arguments,
    transform_normal,
)
from ftorch.kernels.vectors import eliminate_unknowns, extract_element, store

_POINT_BLOCK = 128


def fit_contours(
    gradients: Any, contours: Any, transforms: Tensor, modes: Tensor | None, options: Any, *, search_radius: int
) -> tuple[Tensor, Tensor]:
    """`ftorch.ops.contour_fit.fit_contours`."""
    point_count, mode_count = contours.points.shape[-2], 0 if modes is None else modes.shape[-1]
    fitted, mode_weights = (
        transforms.new_empty(transforms.shape),
        transforms.new_empty(*transforms.shape[:-2], mode_count),
    )
    with torch.cuda.device_of(transforms):
        _fit_kernel[(transforms.numel() // 6,)](
            **make_atlas_arguments(gradients, transforms, contours),
            modes=None if modes is None else modes.contiguous(),
            steps=options.steps.contiguous(), stiffness=options.stiffness.contiguous(),
            fitted=fitted, mode_weights=None if modes is None else mode_weights,
            MODES=mode_count, step_count=len(options.steps),
            round_count=options.reweighting_rounds, min_step=float(options.min_step),
            reweighting_scale=-0.5 / options.reweighting_sigma**2, concentration=1 / options.kernel.sigma**2,
            hidden=options.kernel.hidden, SIGNED=options.kernel.signed, RADIUS=search_radius,
            OFFSETS=triton.next_power_of_2(2 * search_radius + 1),
            POINTS=max(_POINT_BLOCK, triton.next_power_of_2(point_count)),
            SLOTS=max(16, triton.next_power_of_2(6 + mode_count + 1)), num_warps=8, maxnreg=192,
        )  # fmt: skip
    return fitted, mode_weights


@triton.jit(do_not_specialize=[*SIZE_ARGUMENTS, "step_count", "round_count"])
def _fit_kernel(  # type: ignore[no-untyped-def]
    images, layouts, transforms, points, normals, weights, modes, steps, stiffness, fitted, mode_weights,
    contours_per_image, height, width, octave_count, point_count, step_count, round_count,
    max_size, min_step, reweighting_scale, concentration, hidden, MODES: tl.constexpr,
    SIGNED: tl.constexpr, RADIUS: tl.constexpr, OFFSETS: tl.constexpr, POINTS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Arrays have a row for each point. The system has a column for each parameter, and a last for its right side."""
    initial, size, octave = load_contour_frame(
        images, layouts, transforms, contours_per_image, height, width, octave_count, max_size, 2
    )
    contour, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    sample, mask = contour * point_count + tl.arange(0, POINTS)[:, None], tl.arange(0, POINTS)[:, None] < point_count
    x, y = load_pairs(points, sample, mask)
    u, v = load_pairs(normals, sample, mask)
    weight = tl.load(weights + sample, mask, other=0.0)
    is_parameter, is_mode = slot < 6 + MODES, (slot >= 6) & (slot < 6 + MODES)
    ridge = tl.load(stiffness + slot, is_parameter, other=0.0)
    offset, in_range = (
        (tl.arange(0, OFFSETS)[None, :] - RADIUS).to(tl.float32),
        tl.arange(0, OFFSETS)[None, :] <= 2 * RADIUS,
    )

    jacobian, columns = (
        tl.zeros([POINTS, SLOTS], tl.float32),
        (u, v, u * x + v * y, v * x - u * y, u * x - v * y, u * y + v * x),
    )
    for column in tl.static_range(6):
        jacobian = tl.where(slot[None, :] == column, columns[column], jacobian)
    if modes is not None:
        mode_x, mode_y = _load_modes(modes, sample, mask, slot, MODES)
        jacobian += u * mode_x + v * mode_y

    parameters, iteration = tl.zeros([SLOTS], tl.float32), 0
    while iteration < step_count:
        transform, moved_x, moved_y = _compose_affine(initial, parameters), x, y
        if modes is not None:
            mode_x, mode_y = _load_modes(modes, sample, mask, slot, MODES)
            moved_x += tl.sum(mode_x * parameters[None, :], 1, keep_dims=True)
            moved_y += tl.sum(mode_y * parameters[None, :], 1, keep_dims=True)
        pixel_x, pixel_y = apply_affine(transform, moved_x, moved_y)
        normal_x, normal_y = transform_normal(transform, u, v)
        pixel_step = tl.maximum(size * tl.load(steps + iteration), min_step)
        agreement = compute_agreement(
            octave, pixel_x + offset * pixel_step * normal_x, pixel_y + offset * pixel_step * normal_y,
            normal_x, normal_y, mask & in_range, concentration, hidden, SIGNED,
        )  # fmt: skip
        response, step = tl.where(in_range, agreement * agreement, 0.0), pixel_step / size
        reweighted, update, round_index = response, tl.zeros([SLOTS], tl.float32), 0
        while round_index < round_count:
            total = tl.sum(reweighted, 1, keep_dims=True) + 1e-12
            residual = tl.sum(reweighted * offset, 1, keep_dims=True) / total * step
            weighted = jacobian * (tl.max(reweighted, 1, keep_dims=True) * weight)
            negative_gradient = tl.sum(weighted * residual, 0) - ridge * parameters
            system = tl.dot(tl.trans(weighted), jacobian, input_precision="ieee")
            system += tl.where(slot[:, None] == slot[None, :], ridge[:, None], 0.0)
            system = tl.where(slot[None, :] == SLOTS - 1, negative_gradient[:, None], system)
            system = eliminate_unknowns(system, 0, 6 + MODES)
            update = tl.where(is_parameter, tl.sum(tl.where(slot[None, :] == SLOTS - 1, system, 0.0), 1), 0.0)
            distance = offset - tl.sum(jacobian * update[None, :], 1, keep_dims=True) / step
            reweighted = tl.exp(tl.maximum(distance * distance * reweighting_scale, -20.0)) * response
            round_index += 1
        parameters += update
        iteration += 1

    x_row, y_row = _compose_affine(initial, parameters)
    store(fitted + 6 * contour, 1, x_row, True)
    store(fitted + 6 * contour + 3, 1, y_row, True)
    if modes is not None:
        tl.store(mode_weights + contour * MODES + slot - 6, parameters, is_mode)


@triton.jit
def _load_modes(modes, sample, mask, slot, MODES: tl.constexpr):  # type: ignore[no-untyped-def]
    """The x and y displacements of each point, in the columns of the modes' parameters."""
    start, is_mode = modes + sample * 2 * MODES + slot[None, :] - 6, (slot >= 6) & (slot < 6 + MODES)
    mask = mask & is_mode[None, :]
    return tl.load(start, mask, other=0.0), tl.load(start + MODES, mask, other=0.0)


@triton.jit
def _compose_affine(transform, parameters):  # type: ignore[no-untyped-def]
    scale, rotation = extract_element(parameters, 2), extract_element(parameters, 3)
    stretch, shear = extract_element(parameters, 4), extract_element(parameters, 5)
    x, y = apply_affine(transform, extract_element(parameters, 0), extract_element(parameters, 1))
    xx, xy, yx, yy = 1 + scale + stretch, shear - rotation, shear + rotation, 1 + scale - stretch
    x_row, y_row = transform
    return (
        (x_row[0] * xx + x_row[1] * yx, x_row[0] * xy + x_row[1] * yy, x),
        (y_row[0] * xx + y_row[1] * yx, y_row[0] * xy + y_row[1] * yy, y),
    )
