"""The tables, floors and walls of a range image, found by RANSAC with a fixed set of samples."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.geometry.pixels import compute_pixel_angle, find_pixels
from ftorch.geometry.sensors import Sensor
from ftorch.ops.detection.images import PLANE_COUNT, SupportPlanes, can_project_in_kernels
from ftorch.ops.filters import box_sum
from ftorch.ops.record_ops import register_record_op

_SAMPLE_COUNT, _CANDIDATE_COUNT, _FIT_COUNT = 2048, 128, 6
_GRID_SIZE = 16  # cells along each side of the image, in which a plane is present or absent


class _Constants(NamedTuple):
    # The steps of a low-discrepancy sequence, and the side of a candidate's triangle, in 2**-24 of the image's sides.
    # Integers give every device the same samples.
    x_step: int = 12664746
    y_step: int = 9560334
    triangle_side: int = 1006633
    min_tolerance: float = 0.5  # in pixel footprints
    search_tolerance: float = 2.0
    max_tolerance: float = 6.0
    tolerance_per_median: float = 4.0  # 2.7 standard deviations of Gaussian noise
    max_shell_ratio: float = 0.4  # of the samples between one and two tolerances from a plane to its inliers
    min_local_fraction: float = 0.12  # of the samples in 3x3 cells; a plane that only cuts through objects has fewer
    max_open_fraction: float = 0.2
    length_quantile: float = 0.3  # of the distances between inliers; low, so that stray ones do not enlarge a face


_CONSTANTS = _Constants()


def _allocate_planes(depth: Tensor, sensor: Sensor, noise: Tensor) -> SupportPlanes:
    shapes = (len(depth), PLANE_COUNT, 3), (len(depth), PLANE_COUNT), (len(depth), PLANE_COUNT)
    vectors, tolerances, lengths = (depth.new_empty(shape) for shape in shapes)
    return SupportPlanes(vectors, tolerances, lengths, depth.new_empty(depth.shape, dtype=torch.uint8))


@register_record_op(_allocate_planes)
def find_support_planes(depth: Tensor, sensor: Sensor, noise: Tensor) -> SupportPlanes:
    """Find the planes of `(B, H, W)` images that are marked as in `DepthImages`, with `(B,)` noise levels."""
    if can_project_in_kernels(depth, sensor):
        from ftorch.kernels.detection import support_planes as kernels

        planes, counts = _allocate_planes(depth, sensor, noise), (_SAMPLE_COUNT, _CANDIDATE_COUNT, _FIT_COUNT)
        kernels.find_support_planes(depth, sensor, noise, planes, _CONSTANTS, *counts, _GRID_SIZE)
        return planes
    size = depth.shape[1], depth.shape[2]
    pixels, rays = _make_samples(sensor, size, depth.device)
    values = depth.flatten(1)[:, pixels].nan_to_num_(torch.nan, torch.nan)
    samples, triangles = (values.nan_to_num()[..., None] * rays).split([_SAMPLE_COUNT, 3 * _CANDIDATE_COUNT], 1)
    relative_noise = noise / values[:, :_SAMPLE_COUNT].nanmedian(1).values.nan_to_num(1)
    unit = relative_noise.clamp(min=compute_pixel_angle(sensor))[:, None, None]
    is_inlier = _select_candidates(samples, triangles.unflatten(1, (-1, 3)), _CONSTANTS.search_tolerance * unit)

    tolerances, points = _CONSTANTS.search_tolerance * unit, samples.double()
    products = torch.cat([(points[..., None] * points[..., None, :]).flatten(2), points], 2)
    for _ in range(_FIT_COUNT):  # the tolerance grows from the search's until it fits the plane's own noise
        is_unassigned = is_inlier.cumsum(1) == is_inlier  # to a larger plane
        vectors = _solve_normal_equations(is_inlier.double() @ products).float()
        errors = (vectors @ samples.mT).sub_(1).abs_().where(is_unassigned, 1)
        medians = errors.where(errors < 1.5 * tolerances, torch.nan).nanmedian(2, keepdim=True).values.nan_to_num()
        tolerances = (_CONSTANTS.tolerance_per_median * medians).clamp(
            _CONSTANTS.min_tolerance * unit, _CONSTANTS.max_tolerance * unit
        )
        is_inlier = errors < tolerances
    is_peak = (errors < 2 * tolerances).sum(2) < (1 + _CONSTANTS.max_shell_ratio) * is_inlier.sum(2)
    lengths = _measure_solid_lengths(depth, sensor, samples, is_inlier, tolerances) * is_peak
    regions = _find_regions(is_inlier.float(), pixels[:_SAMPLE_COUNT], size)
    return SupportPlanes(vectors, tolerances[..., 0], lengths, regions)


def _select_candidates(samples: Tensor, triangles: Tensor, tolerances: Tensor) -> Tensor:
    """The `(B, PLANE_COUNT, N)` inliers of the triangles' planes that, in turn, have the most unassigned samples."""
    corner, second, third = triangles.unbind(2)
    normals = torch.linalg.cross(second - corner, third - corner)
    is_complete = triangles.abs().amax(3).amin(2, keepdim=True) > 0
    candidates = (normals / (normals * corner).sum(2, keepdim=True)).nan_to_num_(0, 0, 0) * is_complete
    inliers = (candidates @ samples.mT).sub_(1).abs_().lt_(tolerances)
    unassigned, members = torch.ones_like(inliers[:, :1]), []
    for _ in range(PLANE_COUNT):
        members.append(inliers.take_along_dim((inliers @ unassigned.mT).argmax(1, keepdim=True), 1) * unassigned)
        unassigned = unassigned - members[-1]
    return torch.cat(members, 1) > 0


def _solve_normal_equations(moments: Tensor) -> Tensor:
    """`(..., 3)` by Cramer's rule, from a symmetric matrix and the right-hand side as `(..., 12)`; 0 if singular."""
    matrices, sums = moments[..., :9].unflatten(-1, (3, 3)), moments[..., 9:]
    adjugates = torch.linalg.cross(matrices.roll(-1, -2), matrices.roll(1, -2))
    determinants = (adjugates[..., 0, :] * matrices[..., 0, :]).sum(-1, keepdim=True)
    is_regular = determinants > 1e-14 * matrices.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True) ** 3
    return ((adjugates * sums[..., None, :]).sum(-1) / determinants).where(is_regular, 0)


def _find_regions(inliers: Tensor, pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """`SupportPlanes.regions`, from `(B, PLANE_COUNT, N)` inliers among the samples at `(N,)` flat pixel indices."""
    rows, columns = (torch.arange(length, device=pixels.device) * _GRID_SIZE // length for length in size)
    cells = rows[pixels // size[1]] * _GRID_SIZE + columns[pixels % size[1]]
    counts = inliers.new_zeros(len(inliers), PLANE_COUNT + 1, _GRID_SIZE**2)
    counts.index_add_(2, cells, torch.cat([inliers, torch.ones_like(inliers[:, :1])], 1))
    counts = box_sum(counts.unflatten(2, (_GRID_SIZE, _GRID_SIZE)), (3, 3))
    bits = 1 << torch.arange(PLANE_COUNT, device=pixels.device)[:, None, None]
    grid = ((counts[:, :-1] > _CONSTANTS.min_local_fraction * counts[:, -1:]) * bits).sum(1).to(torch.uint8)
    return grid.index_select(2, columns).index_select(1, rows)


def _measure_solid_lengths(
    depth: Tensor, sensor: Sensor, samples: Tensor, inliers: Tensor, tolerances: Tensor
) -> Tensor:
    """The extent of each plane's inliers, or 0 if the sensor sees through the plane between them.

    That keeps the coplanar top faces of separate parts from passing for a table.
    """
    fractions = torch.arange(2 * _CANDIDATE_COUNT, device=depth.device) * 40503 % 65536  # the golden ratio's multiples
    ranks = fractions * inliers.sum(2, keepdim=True) >> 16
    indices = torch.searchsorted(inliers.cumsum(2), ranks + 1).clamp(max=_SAMPLE_COUNT - 1)
    first, second = samples[:, None].take_along_dim(indices[..., None], 2).chunk(2, 2)
    x, y, expected = sensor.project((first + second.flip(2)) / 2)
    pixels, in_view = find_pixels(sensor, x, y, expected, (depth.shape[1], depth.shape[2]))
    measured = depth.flatten(1).gather(1, pixels.flatten(1)).view_as(pixels)
    is_open = in_view & (measured > expected * (1 + 2 * tolerances))
    is_solid = is_open.float().mean(2) < _CONSTANTS.max_open_fraction
    distances = (first - second.flip(2)).norm(dim=3).quantile(_CONSTANTS.length_quantile, 2, interpolation="lower")
    return distances * is_solid / _CONSTANTS.length_quantile


@lru_cache(maxsize=8)
def _make_samples(sensor: Sensor, size: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The flat pixel indices and rays of a low-discrepancy point set, followed by the corners of the candidates."""
    cpu, side = torch.device("cpu"), _CONSTANTS.triangle_side
    steps = torch.tensor([_CONSTANTS.x_step, _CONSTANTS.y_step], device=cpu)
    positions = torch.arange(_SAMPLE_COUNT, device=cpu)[:, None] * steps % (1 << 24)
    offsets = torch.tensor([[0, 0], [side, 0], [0, side]], device=cpu)
    corners = (positions[:_CANDIDATE_COUNT, None] * ((1 << 24) - side) >> 24) + offsets
    x, y = (torch.cat([positions, corners.flatten(0, 1)]) * torch.tensor(size[::-1], device=cpu) >> 24).unbind(1)
    return (y * size[1] + x).to(device), sensor.rays(x.float(), y.float()).to(device)
