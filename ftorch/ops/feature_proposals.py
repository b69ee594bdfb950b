"""Candidate positions from dense derivative responses, so that models are fitted in few windows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.filters import find_peaks, gaussian_blur
from ftorch.ops.smoothing import MIN_COVERAGE, compute_gradients, differentiate_images

_VERTEX_RIDGE = 0.02  # of the structure tensor's trace, since a straight edge leaves the system singular
_MAX_VERTEX_STEP = 4.0  # pixels


class ProposalRule(NamedTuple):
    """One kind of response. A maximum needs `min_response`; see `ftorch.features.FeatureConfig` for the rest."""

    kind: str
    sigma: float
    min_response: float
    response_unit: float
    integration_sigma: float
    vertex_step_gain: float
    bar_gradient_weight: float
    ridge_spacing: int


class Proposals(NamedTuple):
    """K candidates.

    Attributes:
        batch: `(K,)` the image of each, or -1 in the padding that follows them.
        xy: `(K, 2)` positions, at the scale of the images.
        responses: `(K,)` corner responses, as multiples of `response_unit`. Other proposals have none.
    """

    batch: Tensor
    xy: Tensor
    responses: Tensor | None = None


def propose_positions(values: Tensor, weights: Tensor, rule: ProposalRule, *, capacity: int | None) -> Proposals:
    """List the maxima of a response.

    Args:
        values: `(B, C, H, W)`, in units of the noise.
        weights: `(B, 1, H, W)`, 0 in holes.
        rule: The response and its threshold.
        capacity: The kernel pads or truncates its list to this length, and so needs no host synchronization. With
            None, and in the reference implementation, the list is complete and has no padding.
    """
    if should_use_float32_kernel(values):
        from ftorch.kernels import feature_proposals

        constants: dict[str, Any] = {"MIN_COVERAGE": MIN_COVERAGE, "RIDGE": _VERTEX_RIDGE, "MAX_STEP": _MAX_VERTEX_STEP}
        return Proposals(
            *feature_proposals.propose_positions(values, weights, capacity=capacity, **rule._asdict(), **constants)
        )
    propose = {"corner": _propose_corners, "edge": _propose_edges, "bar": _propose_bars, "blob": _propose_blobs}
    return propose[rule.kind](*compute_gradients(values, weights, rule.sigma), rule)


def estimate_vertices(values: Tensor, weights: Tensor, batch: Tensor, xy: Tensor, rule: ProposalRule) -> Tensor:
    """Förstner's `(K, 2)` estimate of the vertex near each point."""
    structure_tensor = _compute_structure_tensor(*compute_gradients(values, weights, rule.sigma), rule)
    return _solve_vertices(structure_tensor, batch, xy.round().long(), rule)


def compute_peak_offsets(previous: Tensor, center: Tensor, following: Tensor) -> Tensor:
    """The vertex of the parabola through three consecutive samples, in steps from the center one."""
    return (following - previous) / (2 * (2 * center - previous - following)).clamp(min=1e-9)


def _propose_corners(dx: Tensor, dy: Tensor, rule: ProposalRule) -> Proposals:
    """Maxima of Förstner and Gülch's (1987) corner response, each moved to their estimate of the vertex."""
    structure_tensor = _compute_structure_tensor(dx, dy, rule)
    xx, xy, yy = structure_tensor.unbind(1)
    responses = (xx * yy - xy * xy).div_((xx + yy).clamp_(min=1e-12))
    batch, pixels = _list_pixels(find_peaks(responses, threshold=rule.min_response))
    neighbors = _gather_neighbors(responses[:, None], batch, pixels)[..., 0]
    heights, offsets = _interpolate_peaks(neighbors / rule.response_unit)
    vertices = _solve_vertices(structure_tensor, batch, pixels, rule)
    return Proposals(batch, vertices + offsets * (rule.vertex_step_gain - 1), heights)


def _propose_edges(dx: Tensor, dy: Tensor, rule: ProposalRule) -> Proposals:
    """Points on the ridges of the gradient's magnitude."""
    xx, yy = dx.square().sum(1), dy.square().sum(1)
    return _find_ridges(xx + yy, is_vertical=xx > yy, threshold=rule.min_response, spacing=rule.ridge_spacing)


def _propose_bars(dx: Tensor, dy: Tensor, rule: ProposalRule) -> Proposals:
    """Points on the ridges of the larger principal curvature, except on the flanks of edges."""
    mean, anisotropy, is_vertical = _compute_curvatures(dx, dy)
    # Beside an edge the gradient is at least sigma times the curvature; on a bar it passes through 0.
    min_response = (dx * dx + dy * dy).sum(1).mul_(rule.bar_gradient_weight).clamp_(min=rule.min_response)
    responses = (mean + anisotropy).square_().sum(1)
    return _find_ridges(responses, is_vertical=is_vertical, threshold=min_response, spacing=rule.ridge_spacing)


def _propose_blobs(dx: Tensor, dy: Tensor, rule: ProposalRule) -> Proposals:
    """Maxima of the smaller principal curvature, where both have the same sign."""
    mean, anisotropy, _ = _compute_curvatures(dx, dy)
    responses = (mean - anisotropy).relu_().square_().sum(1)
    batch, pixels = _list_pixels(find_peaks(responses, threshold=rule.min_response))
    return Proposals(batch, pixels.to(mean))


def _compute_curvatures(dx: Tensor, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The magnitudes of the principal curvatures' mean and half difference, and whether x is the more curved axis."""
    (xx, xy), yy = differentiate_images(dx), differentiate_images(dy)[1]
    mean, half_difference = (xx + yy).mul_(0.5), xx.sub_(yy).mul_(0.5)
    return mean.abs(), half_difference.hypot(xy), (mean * half_difference).sum(1) > 0


def _compute_structure_tensor(dx: Tensor, dy: Tensor, rule: ProposalRule) -> Tensor:
    products = torch.stack([(dx * dx).sum(1), (dx * dy).sum(1), (dy * dy).sum(1)], 1)
    return gaussian_blur(products, rule.integration_sigma)


def _find_ridges(responses: Tensor, *, is_vertical: Tensor, threshold: Tensor | float, spacing: int) -> Proposals:
    """Ridge points above `threshold`: in every `spacing`-th row for vertical ridges, and column for the others."""
    is_ridge = torch.zeros_like(is_vertical)
    is_ridge[:, ::spacing] = is_vertical[:, ::spacing] & find_peaks(responses[:, ::spacing], (1, 3))
    is_ridge[:, :, ::spacing] |= (~is_vertical & find_peaks(responses, (3, 1)))[:, :, ::spacing]
    batch, pixels = _list_pixels(is_ridge & (responses > threshold))
    return Proposals(batch, pixels.to(responses))


def _list_pixels(mask: Tensor) -> tuple[Tensor, Tensor]:
    indices = mask.nonzero()
    return indices[:, 0], indices[:, 1:].flip(1)


def _gather_neighbors(maps: Tensor, batch: Tensor, pixels: Tensor) -> Tensor:
    """The `(K, 3, 2, C)` values of `(B, C, H, W)` maps before, at and after each pixel, along x and along y."""
    offsets = torch.arange(-1, 2, device=pixels.device)[:, None, None] * torch.eye(2, device=pixels.device).long()
    x, y = (pixels[:, None, None] + offsets).unbind(3)
    return maps[batch[:, None, None], :, y.clamp(0, maps.shape[2] - 1), x.clamp(0, maps.shape[3] - 1)]


def _interpolate_peaks(neighbors: Tensor) -> tuple[Tensor, Tensor]:
    """The heights and sub-pixel offsets of peaks, from a parabola along each axis."""
    previous, center, following = neighbors.unbind(1)
    offsets = compute_peak_offsets(previous, center, following)
    return center[:, 0] + (offsets * (following - previous)).sum(1) / 4, offsets


def _solve_vertices(structure_tensor: Tensor, batch: Tensor, pixels: Tensor, rule: ProposalRule) -> Tensor:
    """The least-squares intersection of the lines normal to the gradients around each pixel."""
    neighbors = _gather_neighbors(structure_tensor, batch, pixels)
    # A Gaussian's first moment is its derivative, so the moments of the tensor need no further blur.
    d_x, d_y = (neighbors[:, 2] - neighbors[:, 0]).unbind(1)
    moment_x, moment_y = (rule.integration_sigma**2 / 2 * (d_x[:, :2] + d_y[:, 1:])).unbind(1)
    xx, xy, yy = neighbors[:, 1, 0].unbind(1)
    ridge = _VERTEX_RIDGE * (xx + yy)
    xx, yy = xx + ridge, yy + ridge
    determinant = xx * yy - xy * xy + 1e-12
    steps = torch.stack([yy * moment_x - xy * moment_y, xx * moment_y - xy * moment_x], 1) / determinant[:, None]
    return pixels + (rule.vertex_step_gain * steps).clamp(-_MAX_VERTEX_STEP, _MAX_VERTEX_STEP)
