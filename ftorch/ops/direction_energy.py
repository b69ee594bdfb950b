"""The occlusion-tolerant energy of landmarks, from the directions of an image's gradients."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.checks import check_images
from ftorch.core.constants import make_constant
from ftorch.ops.backend import should_use_triton
from ftorch.ops.registry import register_op

_CPU_CHUNK_POINTS = 2**16


def contour_energy(
    gradients: Tensor,
    points: Tensor,
    normals: Tensor,
    *,
    sigma: float = 0.35,
    hidden: float = 0.2,
    signed: bool = False,
) -> Tensor:
    """Measure the disagreement of the gradient at each landmark with the direction expected there.

    The energy is `-log(hidden + (1 - hidden) * c * exp(-d^2 / (2 sigma^2)))`, from 0 to `-log(hidden)`. Here `d` is
    the chord between the two unit directions, which is close to their angle, and `c` is the gradient's squared
    length, up to 1. So scale gradients such that a length of 1 means full confidence. Where there is no gradient, and
    outside the image, a landmark counts as occluded. A contour's energy is the mean over its landmarks (Geiger, Hummel,
    Baldwin, Liu and Parida, "The feature transform for ATR image decomposition").

    Args:
        gradients: `(B, 2, H, W)` x and y gradients, which are sampled bilinearly.
        points: `(B, ..., 2)` landmarks `(x, y)`.
        normals: The unit directions expected there, which broadcast to `points`.
        sigma: The deviation of the direction at a visible landmark, in radians.
        hidden: The probability that a landmark is occluded.
        signed: Whether opposite directions disagree. By default either polarity matches.

    Returns:
        `(B, ...)` energies, differentiable in all three tensors.

    >>> gradients = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).expand(1, 2, 4, 4)
    >>> points = torch.tensor([[[1.0, 1.0], [2.0, 2.0], [9.0, 1.0]]])
    >>> normals = torch.tensor([[[-1.0, 0.0], [0.8, 0.6], [1.0, 0.0]]])
    >>> contour_energy(gradients, points, normals).abs()
    tensor([[0.0000, 1.0319, 1.6094]])
    """
    check_images(gradients, "gradients", channels=2)
    if points.ndim < 2 or points.shape[-1] != 2 or len(points) != len(gradients):
        raise ValueError(f"points must have shape ({len(gradients)}, ..., 2), not {tuple(points.shape)}")
    sizes = zip(reversed(normals.shape), reversed(points.shape), strict=False)
    if normals.ndim > points.ndim or normals.shape[-1:] != (2,) or any(n not in (1, p) for n, p in sizes):
        raise ValueError(f"normals must broadcast to {tuple(points.shape)}, not have shape {tuple(normals.shape)}")
    if not (sigma > 0 and 0 < hidden < 1):
        raise ValueError(f"sigma must be positive and hidden between 0 and 1, not {sigma} and {hidden}")
    dtype = torch.float64 if torch.float64 in (gradients.dtype, points.dtype) else torch.float32
    gradients, points, normals = gradients.to(dtype), points.to(dtype), normals.to(dtype)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (gradients, points, normals))
    compute = compute_landmark_energies if needs_gradient else _landmark_energies_op
    return compute(gradients, points, normals, sigma=sigma, hidden=hidden, signed=signed)


def compute_landmark_energies(
    gradients: Tensor, points: Tensor, normals: Tensor, *, sigma: float, hidden: float, signed: bool
) -> Tensor:
    """The reference implementation of `contour_energy`."""
    if not points.numel() or not gradients.numel():
        return points.new_full(points.shape[:-1], -math.log(hidden))
    dx, dy = sample_channels(gradients, points)
    normal_x, normal_y = normals.movedim(-1, 0).contiguous()
    squared_norms = (dx * dx).addcmul(dy, dy)
    cosines = (dx * normal_x).addcmul(dy, normal_y) * (squared_norms + 1e-20).rsqrt()
    exponents = ((cosines if signed else cosines.abs()) - 1) / sigma**2
    # The floor keeps exp away from subnormal numbers, which are slow.
    return -((1 - hidden) * squared_norms.clamp(max=1) * exponents.clamp(min=-40).exp() + hidden).log()


def sample_channels(images: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    """Sample each channel of `(B, C, H, W)` images bilinearly at `(B, ..., 2)` points, as `(B, ...)`; 0 outside."""
    channel_count, height, width = images.shape[1:]
    # With all x before all y, each operator vectorizes, and grid_sample reads that layout without a copy.
    scales = make_constant((2 / width, 2 / height), points.device, points.dtype)[:, None, None]
    planes = points.movedim(-1, 0).reshape(2, len(points), -1)
    grid = (scales / 2 - 1).addcmul(planes, scales).nan_to_num_(4.0, 4.0, 4.0).permute(1, 2, 0)[:, None]
    samples = F.grid_sample(images, grid, align_corners=False)
    return samples.view(len(points), channel_count, *points.shape[1:-1]).unbind(1)


def _dispatch_energies(
    gradients: Tensor, points: Tensor, normals: Tensor, sigma: float, hidden: float, signed: bool
) -> Tensor:
    options: dict[str, Any] = {"sigma": sigma, "hidden": hidden, "signed": signed}
    if should_use_triton(points) and points.dtype == torch.float32 and points.numel() and gradients.numel():
        from ftorch.kernels import direction_energy

        return direction_energy.compute_landmark_energies(gradients, points, normals, **options)
    if not points.is_cpu or points.numel() <= 2 * _CPU_CHUNK_POINTS or len(points) == 1:
        return compute_landmark_energies(gradients, points, normals, **options).contiguous()
    # The intermediate results of a few images stay in the cache.
    energies, normals = points.new_empty(points.shape[:-1]), normals[(None,) * (points.ndim - normals.ndim)]
    columns = gradients, points, normals.expand(len(points), *normals.shape[1:]), energies
    chunk_size = max(1, _CPU_CHUNK_POINTS // energies[0].numel())
    for *inputs, outputs in zip(*(column.split(chunk_size) for column in columns), strict=True):
        outputs.copy_(compute_landmark_energies(inputs[0], inputs[1], inputs[2], **options))
    return energies


def _allocate_energies(
    gradients: Tensor, points: Tensor, normals: Tensor, sigma: float, hidden: float, signed: bool
) -> Tensor:
    return points.new_empty(points.shape[:-1])


_landmark_energies_op = register_op("landmark_energies", _dispatch_energies, _allocate_energies)
