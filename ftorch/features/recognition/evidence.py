"""The verifier's inputs: what the image shows at each point of an aligned pattern, beside what the pattern predicts."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.features.recognition.config import MatcherConfig
from ftorch.features.recognition.patterns import INTERIOR_POINT_COUNT, PROFILE_OFFSETS, Pattern
from ftorch.features.recognition.sampling import ImageMaps
from ftorch.ops.bilinear import sample_bilinear
from ftorch.ops.contour_alignment import Correspondences, compute_agreements
from ftorch.ops.similarity import compute_normal_jacobian, compute_scales, transform_points

POINT_INPUT_COUNT = 5 * len(PROFILE_OFFSETS) + 12
POSE_INPUT_COUNT = 5
_CENTER = PROFILE_OFFSETS.index(0)
_CHANCE_OFFSET = 5.0  # pixels from the contour at which the agreement of clutter is measured
_MIN_TOLERANCE = 0.7  # noise deviations
_LEVEL_RIDGES = (1e-6, 1e-2, 0.02, 0.02)  # of the offset, the gain and the shading along x and y


class Evidence(NamedTuple):
    """The inputs for K hypotheses. None depends on the image's gain or offset.

    Attributes:
        point_inputs: `(K, N, POINT_INPUT_COUNT)` at the contour points, then at the interior points.
        pose_inputs: `(K, POSE_INPUT_COUNT)`.
        positions: `(K, N, 2)` or `(1, N, 2)` of the points in the pattern, in diameters.
    """

    point_inputs: Tensor
    pose_inputs: Tensor
    positions: Tensor


def measure_evidence(
    maps: ImageMaps, pattern: Pattern, poses: Tensor, matches: Correspondences, config: MatcherConfig
) -> Evidence:
    """Compare the levels along each point's normal, and the edge that it has found, with the pattern."""
    support, point_count = matches.compute_support(config.distance_sigma), pattern.profile_points.shape[0]
    samples = transform_points(poses, pattern.profile_points.flatten(0, 1)).unflatten(1, (point_count, -1))
    actual = sample_bilinear(maps.levels, samples, outside=torch.nan)[0]
    steps = (actual[..., _CENTER + 1] - actual[..., _CENTER - 1]).nan_to_num()
    contrast = _estimate_contrast(steps[:, : support.shape[1]], support)
    padded_support = F.pad(support, (0, INTERIOR_POINT_COUNT))
    expected = _fit_levels(pattern, actual, padded_support, _compute_tolerance(contrast, config))
    # The background decides the outline's polarity, so its profiles are flipped to rise outward.
    gains = torch.where(F.pad(~pattern.is_signed, (0, INTERIOR_POINT_COUNT)), steps.sign(), 1)[..., None]
    gains = gains * (2 / contrast[:, None, None])
    errors = actual - expected
    level_inputs = [
        _compress_range(errors),
        (errors * gains).tanh(),
        ((expected - expected[..., _CENTER, None]) * gains).tanh(),
        _compress_range(actual.diff()),
        actual.isfinite().float().mean(2, keepdim=True),
        pattern.profile_opacities.expand_as(actual),
    ]
    edge_inputs = F.pad(_measure_edges(maps, pattern, matches, support, config), (0, 0, 0, INTERIOR_POINT_COUNT))
    scales = compute_scales(poses)
    log_contrast, log_spacing = contrast.log() / 2, (scales * pattern.spacing).log()
    shared_inputs = torch.stack([log_contrast, log_spacing], 1)[:, None].expand(-1, point_count, -1)
    log_diameter, constraint = (scales * (pattern.diameter / 80)).log(), _measure_constraint(pattern, support)
    return Evidence(
        point_inputs=torch.cat([*level_inputs, edge_inputs, shared_inputs], 2).nan_to_num_(0, 0, 0),
        pose_inputs=torch.stack([log_contrast, log_spacing, log_diameter, 3 * constraint, 3 * support.mean(1)], 1),
        positions=pattern.profile_points[None, :, _CENTER] / pattern.diameter,
    )


def compute_level_consistency(
    maps: ImageMaps, pattern: Pattern, poses: Tensor, support: Tensor, config: MatcherConfig
) -> Tensor:
    """From 0 to 1, how well the levels behind each of the first M contour points fit, given their `(K, M)` support."""
    rows = slice(support.shape[1])
    samples = transform_points(poses, pattern.profile_points[rows, : _CENTER + 2].flatten(0, 1))
    actual = sample_bilinear(maps.levels, samples.unflatten(1, (support.shape[1], -1)))[0]
    contrast = _estimate_contrast((actual[..., _CENTER + 1] - actual[..., _CENTER - 1]).nan_to_num(), support)
    actual, tolerance = actual[..., :_CENTER], _compute_tolerance(contrast, config)
    errors = (actual - _fit_levels(pattern, actual, support, tolerance)) / tolerance[:, None, None]
    weights = pattern.profile_weights[rows, :_CENTER]
    return ((weights / (1 + errors.square_())).nan_to_num_().sum(2) + 0.1) / (weights.sum(1) + 0.1)


def _estimate_contrast(steps: Tensor, support: Tensor) -> Tensor:
    return (steps.abs() * support).sum(1) / support.sum(1).clamp(min=1e-3) + 0.5


def _compute_tolerance(contrast: Tensor, config: MatcherConfig) -> Tensor:
    return (config.level_tolerance * contrast).clamp(min=_MIN_TOLERANCE)


def _compress_range(differences: Tensor) -> Tensor:
    """About 0.4 for a difference of one noise deviation, and 2 for one of a hundred."""
    return differences.abs().mul_(2).log1p_().mul_(0.4)


def _measure_edges(
    maps: ImageMaps, pattern: Pattern, matches: Correspondences, support: Tensor, config: MatcherConfig
) -> Tensor:
    """The `(K, M, 10)` inputs that only contour points have."""
    points, normals, sigma = matches.points, matches.normals, config.direction_sigma
    sides = points + _CHANCE_OFFSET * torch.stack([-normals, normals])
    dx, dy = sample_bilinear(maps.gradients, points)
    columns = [
        support,
        matches.agreements,
        matches.agreements * matches.distances,
        compute_agreements(maps.directions, points, normals, sigma / 3),
        compute_agreements(maps.directions, sides, normals, sigma).mean(0),
        _compress_range(3 * (dx * normals[..., 1] - dy * normals[..., 0])),
        torch.ones_like(support),
        *(column.expand_as(support) for column in (pattern.is_signed, pattern.curvatures, pattern.collinearities)),
    ]
    return torch.stack(columns, 2)


def _fit_levels(pattern: Pattern, actual: Tensor, support: Tensor, tolerance: Tensor) -> Tensor:
    """The first of the pattern's profiles, after a robust fit of gain, offset and shading to `(K, N, O)` `actual`."""
    samples = slice(actual.shape[1]), slice(actual.shape[2])
    levels, reliabilities = pattern.profile_levels[samples].flatten(), pattern.profile_weights[samples].flatten()
    deviations = levels - (levels * reliabilities).sum() / reliabilities.sum()
    deviations = deviations / (((deviations.square() * reliabilities).sum() / reliabilities.sum()).sqrt() + 3)
    points = pattern.profile_points[samples].flatten(0, 1) / pattern.diameter
    basis = torch.cat([torch.stack([torch.ones_like(levels), deviations], 1), points], 1)
    products, ridge = (basis[:, :, None] * basis[:, None]).flatten(1), _get_level_ridge(basis.device)
    # Levels beside matched edges are the least likely to be occluded, so the fit starts from them.
    known = pattern.profile_weights[samples] * actual.isfinite()
    weights, priors = (((support[..., None] + floor) * known).flatten(1) for floor in (0.03, 0.2))
    values = actual.nan_to_num().flatten(1)
    for loss_scale in (4, 2, 1, 1):
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-12)
        gram, moments = (weights @ products).view(-1, 4, 4) + ridge, (weights * values) @ basis
        expected = torch.linalg.solve_ex(gram, moments[..., None]).result[..., 0] @ basis.T
        weights = priors / ((values - expected) / (loss_scale * tolerance[:, None])).square_().add_(2).square_()
    return expected.view_as(actual)


@cache
@torch.inference_mode(False)
def _get_level_ridge(device: torch.device) -> Tensor:
    return torch.tensor(_LEVEL_RIDGES, dtype=torch.float32, device=device).diag()


def _measure_constraint(pattern: Pattern, support: Tensor) -> Tensor:
    """How well the supported points fix the pose, relative to all points: low if they lie on a few straight lines."""
    jacobian = compute_normal_jacobian(pattern.points / (pattern.diameter / 2), pattern.normals)
    products, ridge = (jacobian[:, :, None] * jacobian[:, None]).flatten(1), torch.eye(4, device=support.device)
    supported = (support @ products).view(-1, 4, 4) + ridge
    ratios = torch.linalg.solve_ex(supported, products.sum(0).view(1, 4, 4) + ridge).result
    return 4 / ratios.diagonal(dim1=1, dim2=2).sum(1)  # the harmonic mean of the generalized eigenvalues
