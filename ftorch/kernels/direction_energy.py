"""The energy of landmarks in one pass: sample the gradient, compare its direction, and take the logarithm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 512


def compute_landmark_energies(
    gradients: Tensor, points: Tensor, normals: Tensor, *, sigma: float, hidden: float, signed: bool
) -> Tensor:
    """`ftorch.ops.direction_energy.compute_landmark_energies` for float32."""
    energies = points.new_empty(points.shape[:-1])
    # Normals are often broadcast along the last axis of samples, and are then not expanded along it.
    points_per_normal = points.shape[-2] if normals.ndim > 1 and normals.shape[-2] == 1 and points.ndim > 2 else 1
    normals = normals.expand(*points.shape[:-2], points.shape[-2] // points_per_normal, 2).contiguous()
    with torch.cuda.device_of(points):
        _landmark_energies_kernel[(triton.cdiv(energies.numel(), _BLOCK_SIZE),)](
            gradients.contiguous(), points.contiguous(), normals, energies,
            energies.numel(), energies[0].numel(), points_per_normal, gradients.shape[2], gradients.shape[3],
            1 / sigma**2, hidden, SIGNED=signed, BLOCK_SIZE=_BLOCK_SIZE,
        )  # fmt: skip
    return energies


@triton.jit(do_not_specialize=["point_count", "points_per_image", "points_per_normal", "height", "width"])
def _landmark_energies_kernel(  # type: ignore[no-untyped-def]
    gradients, points, normals, energies,
    point_count, points_per_image, points_per_normal, height, width,
    concentration, hidden, SIGNED: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = index < point_count
    x, y = tl.load(points + 2 * index, mask, other=0.0), tl.load(points + 2 * index + 1, mask, other=0.0)
    dx, dy = sample_gradient(gradients + index // points_per_image * 2 * height * width, height, width, x, y, mask)
    normal = normals + index // points_per_normal * 2
    normal_x, normal_y = tl.load(normal, mask, other=0.0), tl.load(normal + 1, mask, other=0.0)
    likelihood = compute_likelihood(dx, dy, normal_x, normal_y, concentration, hidden, SIGNED)
    tl.store(energies + index, -tl.log(likelihood), mask)


@triton.jit
def sample_gradient(image, height, width, x, y, mask):  # type: ignore[no-untyped-def]
    """Sample a `(2, height, width)` image bilinearly; 0 outside it."""
    in_range = mask & (x > -1) & (x < width) & (y > -1) & (y < height)
    x, y = tl.where(in_range, x, 0.0), tl.where(in_range, y, 0.0)
    left, top = tl.floor(x), tl.floor(y)
    dx, dy = tl.zeros(x.shape, tl.float32), tl.zeros(x.shape, tl.float32)
    for corner in tl.static_range(4):
        column, row = left + corner % 2, top + corner // 2
        is_inside = in_range & (column >= 0) & (column < width) & (row >= 0) & (row < height)
        weight = (1 - tl.abs(x - column)) * (1 - tl.abs(y - row))
        pixel = image + row.to(tl.int32) * width + column.to(tl.int32)
        dx += weight * tl.load(pixel, is_inside, other=0.0)
        dy += weight * tl.load(pixel + height * width, is_inside, other=0.0)
    return dx, dy


@triton.jit
def compute_likelihood(dx, dy, normal_x, normal_y, concentration, hidden, SIGNED: tl.constexpr):  # type: ignore[no-untyped-def]
    """The exponential of minus the energy."""
    squared_norm = dx * dx + dy * dy
    cosine = (dx * normal_x + dy * normal_y) * tl.rsqrt(squared_norm + 1e-20)
    if not SIGNED:
        cosine = tl.abs(cosine)
    return hidden + (1 - hidden) * tl.minimum(squared_norm, 1.0) * tl.exp((cosine - 1) * concentration)
