"""Dense, differentiable maps of how much each pixel looks like the vertex of a junction."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.precision import disable_mixed_precision
from ftorch.features.preprocessing import split_holes
from ftorch.ops.filters import gaussian_blur, max_filter
from ftorch.ops.partitioning import partition
from ftorch.ops.region_initialization import SECTOR_COUNT, compute_sector_memberships
from ftorch.ops.smoothing import blur_weighted

MAX_RADIUS = 32
_RADIAL_WEIGHT = 1.5  # without the radial variance, an off-center edge would imitate a corner
_FILL_SIGMA = 0.8  # pixels
_MAX_BAND_SIZE = {"cpu": 2**22, "cuda": 2**28}  # window pixels that are unfolded at once


def junction_energy(
    images: Tensor, mask: Tensor | None = None, *, parts: Sequence[int] = (2, 3, 4), radius: int = 7
) -> Tensor:
    """How much better wedges centered on each pixel fit its window than a straight edge does.

    The energy is the variance that the best wedges explain, minus the variance that the best edge explains, minus 1.5
    times the variance along the rays. It is in the images' units squared, averaged over the channels: positive at a
    vertex, 0 where the image is flat, and negative beside edges and in noise. Gradients flow to the images. The wedge
    model is that of Geiger et al., "The feature transform for ATR image decomposition".

    Args:
        images: `(B, C, H, W)`. Small holes are filled from their neighbors; windows that meet larger ones give 0.
        mask: `(B, 1, H, W)`, false or 0 at holes other than NaN and infinite values.
        parts: The numbers of wedges, each from 2 to 12: one map for each.
        radius: Of the window, from 2 to 32 pixels. The images' borders are repeated outwards.

    Returns:
        `(B, len(parts), H, W)`.

    >>> image = torch.zeros(1, 1, 21, 21)
    >>> image[..., 10:, 10:] = 1
    >>> image[..., 10, 10:] /= 2
    >>> image[..., 10:, 10] /= 2
    >>> divmod(junction_energy(image, parts=[2]).argmax().item(), 21)
    (10, 10)
    """
    if not 2 <= radius <= MAX_RADIUS:
        raise ValueError(f"radius must be from 2 to {MAX_RADIUS}, not {radius}")
    if not parts or not all(2 <= wedge_count <= SECTOR_COUNT // 2 for wedge_count in parts):
        raise ValueError(f"parts must be numbers from 2 to {SECTOR_COUNT // 2}, not {parts}")
    images, valid = split_holes(images, mask)
    if not len(images):
        return images.new_zeros(0, len(parts), *images.shape[2:])
    with disable_mixed_precision(images.device):
        filled, in_large_hole = _fill_holes(images, valid)
        padded, filters = F.pad(filled, (radius,) * 4, "replicate"), _build_sector_filters(radius, images)
        row_count = max(
            1, _MAX_BAND_SIZE["cpu" if images.is_cpu else "cuda"] // (images[:, :, 0].numel() * len(filters))
        )
        bands = (padded[:, :, top : top + row_count + 2 * radius] for top in range(0, images.shape[2], row_count))
        energy = torch.cat([_compute_band_energy(band, filters, parts, radius) for band in bands], 2)
    return energy * (1 - max_filter(in_large_hole, (2 * radius + 1, 2 * radius + 1)))


def _fill_holes(images: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    zero_filled, weights = images.where(valid, 0), valid.to(images)
    filled = zero_filled.where(valid, blur_weighted(zero_filled, weights, _FILL_SIGMA))
    return filled, (gaussian_blur(weights, _FILL_SIGMA) == 0).to(images)


def _build_sector_filters(radius: int, like: Tensor) -> Tensor:
    """`(P, sectors)` weights that each average one sector of a Gaussian window."""
    axis = torch.arange(-radius, radius + 1, dtype=like.dtype, device=like.device)
    points = torch.cartesian_prod(axis, axis).T.flip(0)
    distance = points.norm(dim=0)
    window = (-0.5 * (distance / (0.6 * radius)) ** 2).exp() * (distance <= radius + 0.5)
    filters = compute_sector_memberships(points) * window[:, None]
    return filters / filters.sum(0)


def _compute_band_energy(band: Tensor, filters: Tensor, parts: Sequence[int], radius: int) -> Tensor:
    side = 2 * radius + 1
    windows = band.unfold(2, side, 1).unfold(3, side, 1).movedim(1, 3)
    # Subtracting each window's center value keeps the squares small, whatever the image's offset.
    windows = windows.flatten(4) - windows[..., radius, radius, None]
    profiles = windows @ filters
    radial_variance = (windows.square() @ filters.mean(1) - profiles.square().mean(-1)).mean(-1)
    costs = [partition(profiles, wedge_count, circular=True, min_length=2, joint=True).cost for wedge_count in parts]
    gains = (_compute_edge_cost(profiles)[:, None] - torch.stack(costs, 1)) / (SECTOR_COUNT * band.shape[1])
    return gains - _RADIAL_WEIGHT * radial_variance[:, None]


def _compute_edge_cost(profiles: Tensor) -> Tensor:
    """The least squared error of two opposite halves."""
    sectors = torch.arange(SECTOR_COUNT, device=profiles.device)
    halves = ((sectors[:, None] - sectors[: SECTOR_COUNT // 2]) % SECTOR_COUNT < SECTOR_COUNT // 2).to(profiles) * 2 - 1
    centered = profiles - profiles.mean(-1, keepdim=True)
    return centered.square().sum((-2, -1)) - (centered @ halves).square().sum(-2).amax(-1) / SECTOR_COUNT
