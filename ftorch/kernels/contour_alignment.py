"""The search for edges along the normals of a contour, and the step of ICP, with a program for each pose."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.direction_energy import compute_likelihood, sample_gradient
from ftorch.kernels.elementary import clamp, square
from ftorch.kernels.vectors import eliminate_unknowns, store


def find_correspondences(
    gradients: Tensor, directions: Tensor, points: Tensor, normals: Tensor, is_signed: Tensor, poses: Tensor, *,
    step_count: int, step: float, radius: float, gradient_noise: float, sigma: float, hidden: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The kernel of `ftorch.ops.contour_alignment.find_correspondences`."""
    table = poses.new_empty(len(poses), len(points), 6)
    with torch.cuda.device_of(poses):
        _find_correspondences[(len(poses),)](
            gradients.contiguous(), directions.contiguous(), points.contiguous(), normals.contiguous(), is_signed,
            poses.contiguous(), table, len(points), *gradients.shape[1:], step_count, float(step), float(radius),
            float(gradient_noise), sigma**-2, hidden, BLOCK=triton.next_power_of_2(len(points)), num_warps=2,
        )  # fmt: skip
    return table[..., :2], table[..., 2:4], table[..., 4], table[..., 5]


def update_poses(
    poses: Tensor, points: Tensor, normals: Tensor, distances: Tensor, agreements: Tensor, *, radius: float,
    rim_radius: float, damping: float,
) -> Tensor:  # fmt: skip
    """The kernel of `ftorch.ops.contour_alignment.update_poses`."""
    updated = poses.new_empty(poses.shape)
    matches = torch.cat([normals, distances[..., None], agreements[..., None]], 2)
    with torch.cuda.device_of(poses):
        _update_poses[(len(poses),)](
            poses.contiguous(), points.contiguous(), matches, updated, len(points), float(radius), float(rim_radius),
            damping, BLOCK=triton.next_power_of_2(len(points)), num_warps=4,
        )  # fmt: skip
    return updated


@triton.jit(
    do_not_specialize=["point_count", "height", "width", "step_count"],
    do_not_specialize_on_alignment=["gradients", "directions"],
)
def _find_correspondences(
    gradients: tl.tensor, directions: tl.tensor, points: tl.tensor, normals: tl.tensor, signs: tl.tensor,
    poses: tl.tensor, table: tl.tensor, point_count: tl.tensor, height: tl.tensor, width: tl.tensor,
    step_count: tl.tensor, step: tl.tensor, radius: tl.tensor, noise: tl.tensor, concentration: tl.tensor,
    hidden: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask, a, b = index < point_count, tl.load(poses + 4 * row), tl.load(poses + 4 * row + 1)
    u, v = tl.load(points + 2 * index, mask, 0.0), tl.load(points + 2 * index + 1, mask, 0.0)
    x, y = a * u - b * v + tl.load(poses + 4 * row + 2), b * u + a * v + tl.load(poses + 4 * row + 3)
    u, v = tl.load(normals + 2 * index, mask, 0.0), tl.load(normals + 2 * index + 1, mask, 0.0)
    normal_x, normal_y = (a * u - b * v) / tl.sqrt(a * a + b * b), (b * u + a * v) / tl.sqrt(a * a + b * b)
    is_signed, zeros = tl.load(signs + index, mask, 0) != 0, tl.zeros([BLOCK], tl.float32)
    previous, center, center_cosine, best_quality, distance = zeros, zeros, zeros, zeros - 1, zeros
    sample = 0
    while sample < 2 * step_count + 3:
        offset = (sample - step_count - 1) * step
        dx, dy = sample_gradient(gradients, height, width, x + offset * normal_x, y + offset * normal_y, mask)
        following = dx * normal_x + dy * normal_y
        following = tl.where(is_signed, tl.maximum(following, 0.0), tl.abs(following))
        if sample >= 2:
            proximity = tl.exp(-0.5 * square((offset - step) / radius))
            quality = square(square(center_cosine)) * proximity
            quality = tl.where((center >= previous) & (center > following), quality, 0.0)
            fraction = (following - previous) / tl.maximum(2 * (2 * center - previous - following), 1e-9)
            peak = (clamp(fraction, -0.5, 0.5) - 1) * step + offset
            distance, best_quality = tl.where(quality > best_quality, peak, distance), tl.maximum(quality, best_quality)
        previous, center, center_cosine = center, following, following * following / (dx * dx + dy * dy + noise * noise)
        sample += 1
    dx, dy = sample_gradient(directions, height, width, x + distance * normal_x, y + distance * normal_y, mask)
    likelihood = compute_likelihood(dx, dy, normal_x, normal_y, concentration, hidden, False)
    agreement = tl.where(best_quality > 0, 1 - tl.log(likelihood) / tl.log(zeros + hidden), 0.0)
    store(table + (row * point_count + index) * 6, 1, (x, y, normal_x, normal_y, distance, agreement), mask)


@triton.jit(do_not_specialize=["point_count"])
def _update_poses(
    poses: tl.tensor, points: tl.tensor, matches: tl.tensor, updated: tl.tensor, point_count: tl.tensor,
    radius: tl.tensor, rim_radius: tl.tensor, damping: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, index, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, 8)
    mask, matches = index < point_count, matches + (row * point_count + index) * 4
    x, y = tl.load(points + 2 * index, mask, 0.0) / rim_radius, tl.load(points + 2 * index + 1, mask, 0.0) / rim_radius
    normal_x, normal_y = tl.load(matches, mask, 0.0), tl.load(matches + 1, mask, 0.0)
    distances, agreements = tl.load(matches + 2, mask, 0.0), tl.load(matches + 3, mask, 0.0)
    # Rows 0 to 3 are the Jacobian and row 4 the distances, so one product holds both sides of the normal equations.
    line = slot[:, None]
    rows = tl.where(line == 0, (x * normal_x + y * normal_y)[None, :], (x * normal_y - y * normal_x)[None, :])
    rows = tl.where(line < 2, rows, tl.where(line == 2, normal_x[None, :], normal_y[None, :]))
    rows = tl.where(line < 4, rows, tl.where(line == 4, distances[None, :], 0.0))
    residuals, update = distances, tl.zeros([8], tl.float32)
    for divisor in range(1, 4):
        weighted = rows * (agreements / square(1 + square(residuals * divisor / radius)))[None, :]
        system = tl.sum(weighted[:, None, :] * rows[None, :, :], 2) + tl.where(line == slot[None, :], damping, 0.0)
        update = tl.sum(tl.where((slot[None, :] == 4) & (line < 4), eliminate_unknowns(system, 0, 4), 0.0), 1)
        residuals = distances - tl.sum(rows * update[:, None], 0)
    update = tl.where(slot < 2, update / rim_radius, update)
    tl.store(updated + 4 * row + slot, tl.load(poses + 4 * row + slot, slot < 4, 0.0) + update, slot < 4)
