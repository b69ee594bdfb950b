"""The shape verifier's input: the image around and inside a placed contour, in the coordinates of its samples.

The features do not change with the object's position or rotation, nor with the image's gain or offset.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.constants import make_constant
from ftorch.ops.affine import (
    apply_affine,
    compute_affine_scales,
    compute_anisotropies,
    pull_back_gradients,
    sample_normal_lines,
    transform_normals,
)
from ftorch.ops.atlas import Atlas, Contours, Surface
from ftorch.ops.backend import should_use_triton

OUTLINE_CHANNELS, INNER_CHANNELS, SURFACE_CHANNELS, STATISTIC_COUNT = 32, 8, 10, 8
OUTLINE_SAMPLE_COUNT, INNER_SAMPLE_COUNT, SURFACE_SAMPLE_COUNT = 64, 32, 128

# These define the features, so a change needs new weights.
_PROFILE_OFFSETS = (-8.0, -4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0, 8.0)  # steps along the outward normal
_INSIDE, _ON_EDGE = slice(1, 3), slice(3, 6)  # of the offsets
_RELATIVE_STEP, _MIN_STEP = 0.0125, 0.7  # sizes; pixels
_CONCENTRATION = 20.0  # of the von Mises kernel on an edge's direction
_CONTRAST_FRACTION = 0.25  # of the outline's mean contrast: the compression of intensities is linear below it


class ContourFeatures(NamedTuple):
    """The features of `(...)` contours. Those of inner edges or of a surface that a model lacks are 0.

    Attributes:
        outline: `(..., 64, 32)` the profile across the outline at each sample, in order along it.
        inner: `(..., 32, 8)` the profile across the inner edges.
        surface: `(..., 128, 10)` the interior, beside the shading that its surface predicts.
        summary: `(..., C)` values of the whole contour: its size, shape, contrast and fit to Lambertian shading.
    """

    outline: Tensor
    inner: Tensor
    surface: Tensor
    summary: Tensor


class _Profiles(NamedTuple):
    """`(B, ..., G, P)` samples along normals. Derivatives are magnitudes, and all is in units of the noise floor."""

    normal_derivatives: Tensor
    tangential_derivatives: Tensor
    intensities: Tensor
    coverage: Tensor  # 1 inside the image

    def compute_agreement(self, offsets: slice = slice(None)) -> Tensor:
        normal, tangential = self.normal_derivatives[..., offsets, :], self.tangential_derivatives[..., offsets, :]
        squared_norms = (normal * normal).addcmul_(tangential, tangential)
        cosines = normal * (squared_norms + 1e-12).rsqrt_()
        return cosines.sub_(1).mul_(_CONCENTRATION).exp_().mul_(squared_norms / (squared_norms + 1))


def extract_contour_features(
    intensities: Atlas,
    contours: Contours,
    surface: Surface,
    transforms: Tensor,
    *,
    surface_normals: Tensor,
    signed: bool,
) -> ContourFeatures:
    """Sample images at contours.

    Args:
        intensities: Of `B` images: the x and y derivatives and the image, in units of its noise, and a channel of ones.
        contours: `(B, ...)` contours of 64 samples on the outline, and then 32 or 0 on inner edges.
        surface: Their 128 or 0 surface samples.
        transforms: `(B, ..., 2, 3)` their maps to pixels.
        surface_normals: `(B, ..., S, 3)` at the surface samples.
        signed: Whether a gradient against the normal counts as none.
    """
    if should_use_triton(transforms) and transforms.numel():
        from ftorch.kernels import contour_features

        shapes = [
            (OUTLINE_SAMPLE_COUNT, OUTLINE_CHANNELS),
            (INNER_SAMPLE_COUNT, INNER_CHANNELS),
            (SURFACE_SAMPLE_COUNT, SURFACE_CHANNELS),
            (STATISTIC_COUNT,),
        ]
        constants = {
            "relative_step": _RELATIVE_STEP,
            "min_step": _MIN_STEP,
            "concentration": _CONCENTRATION,
            "contrast_fraction": _CONTRAST_FRACTION,
        }
        features = contour_features.extract_contour_features(
            intensities,
            contours,
            surface,
            transforms,
            offsets=make_constant(_PROFILE_OFFSETS, transforms.device),
            surface_normals=surface_normals,
            signed=signed,
            shapes=shapes,
            constants=constants,
        )
        return ContourFeatures(*features)
    sizes, shape, weights = compute_affine_scales(transforms), transforms.shape[:-2], contours.weights
    points, normals = apply_affine(transforms, contours.points), transform_normals(transforms, contours.normals)
    sample_profiles = partial(_sample_profiles, intensities, sizes=sizes, signed=signed)
    offsets = make_constant(_PROFILE_OFFSETS, sizes.device)
    distances = (sizes[..., None] * _RELATIVE_STEP).clamp(min=_MIN_STEP) * offsets
    on_outline, inside = slice(OUTLINE_SAMPLE_COUNT), slice(OUTLINE_SAMPLE_COUNT, None)

    profiles = sample_profiles(points[..., on_outline, :], normals[..., on_outline, :], distances)
    edge_strengths = profiles.normal_derivatives[..., _ON_EDGE, :].amax(-2, keepdim=True)
    contrast = edge_strengths.mean(-1, keepdim=True)
    gain = 1 / (_CONTRAST_FRACTION * contrast + 1)
    intensity_sum, coverage_sum = (part[..., _INSIDE, :].sum((-1, -2), keepdim=True) for part in profiles[2:])
    centered = profiles.intensities - intensity_sum / coverage_sum.clamp(min=1e-3) * profiles.coverage
    outline_weights = F.normalize(weights[..., None, on_outline], p=1, dim=-1) * OUTLINE_SAMPLE_COUNT
    outline = [
        _compress(torch.cat([profiles.normal_derivatives, profiles.tangential_derivatives, centered], -2) * gain),
        profiles.compute_agreement(_ON_EDGE),
        _compress(edge_strengths),
        outline_weights,
    ]

    inner = sizes.new_zeros(*shape, INNER_CHANNELS, INNER_SAMPLE_COUNT)
    if points.shape[-2] > OUTLINE_SAMPLE_COUNT:
        edges = sample_profiles(points[..., inside, :], normals[..., inside, :], distances[..., _ON_EDGE])
        derivatives = torch.cat([edges.normal_derivatives, edges.tangential_derivatives[..., 1:2, :]], -2)
        inner_weights = weights[..., None, inside] * weights.shape[-1]
        inner = torch.cat([_compress(derivatives * gain), edges.compute_agreement(), inner_weights], -2)
        inner *= inner_weights > 0

    interior, shading = sizes.new_zeros(*shape, SURFACE_CHANNELS, SURFACE_SAMPLE_COUNT), sizes.new_zeros(*shape, 2)
    if surface.points.numel():
        interior, shading = _extract_surface_features(
            intensities, surface, transforms, normals=surface_normals.mT, gain=gain
        )

    summary = [
        (sizes.clamp(16, 256) / 64).log(),
        5 * compute_anisotropies(transforms),
        _compress(contrast[..., 0, 0]),
        2 * weights[..., inside].sum(-1),
        profiles.coverage.mean((-1, -2)),
        4 * (contours.points * contours.normals)[..., on_outline, :].sum(-1).mean(-1),  # compactness
    ]
    return ContourFeatures(
        outline=torch.cat(outline, -2).mT,
        inner=inner.mT,
        surface=interior.mT,
        summary=torch.cat([torch.stack(summary, -1), shading], -1),
    )


def _sample_profiles(
    atlas: Atlas, points: Tensor, normals: Tensor, distances: Tensor, *, sizes: Tensor, signed: bool
) -> _Profiles:
    dx, dy, intensities, coverage = atlas.sample(sample_normal_lines(points, normals, distances), sizes)
    normal_x, normal_y = normals[..., None, :, :].unbind(-1)
    normal, tangential = (dx * normal_x).addcmul_(dy, normal_y), (dx * normal_y).addcmul_(dy, normal_x, value=-1)
    return _Profiles(normal.relu_() if signed else normal.abs_(), tangential.abs_(), intensities, coverage)


def _extract_surface_features(
    atlas: Atlas, surface: Surface, transforms: Tensor, *, normals: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor]:
    """The `(B, ..., 10, S)` features; and `(B, ..., 2)` the fit of Lambertian shading, and the normals' spread."""
    points = apply_affine(transforms, surface.points)[..., None, :, :]
    dx, dy, intensities, coverage = atlas.sample(points, compute_affine_scales(transforms))
    coverage_sum = coverage.sum(-1, keepdim=True).clamp(min=1e-3)
    intensities = intensities - intensities.sum(-1, keepdim=True) / coverage_sum * coverage
    compressed = _compress(intensities * gain)

    # A ridge regression of the intensities on the normals.
    centered = (normals - (normals * coverage).sum(-1, keepdim=True) / coverage_sum) * coverage
    covariance = centered @ centered.mT + torch.eye(3, device=normals.device)
    predicted = torch.linalg.solve_ex(covariance, centered @ compressed.mT).result.mT @ centered
    explained_fraction = predicted.square().sum(-1) / (compressed.square().sum(-1) + 1)

    gradients = pull_back_gradients(transforms, dx, dy)[..., 0, :, :]
    norms = dx.hypot(dy)
    directions = gradients / (norms * norms + 1).sqrt_()
    bases = surface.bases.flatten(-2)
    light = F.normalize(directions.flatten(-2)[..., None, :] @ bases.mT, dim=-1)
    u, v = (light @ bases).view_as(gradients).split(1, -2)
    expected_norms, (x, y) = u.hypot(v), directions.split(1, -2)
    channels = [
        compressed,
        predicted,
        (compressed - predicted).abs(),
        _compress(norms * gain),
        x.hypot(y),
        10 * expected_norms,
        (u * x + v * y) / (expected_norms + 1e-3),
        (u * y - v * x).abs() / (expected_norms + 1e-3),
        5 * bases.unflatten(-1, (2, -1)).square().sum((-2, -3))[..., None, :].sqrt(),
        normals[..., 2:, :],
    ]
    spread = centered.square().sum(-2).mean(-1, keepdim=True).sqrt()
    return torch.cat(channels, -2), torch.cat([2 * explained_fraction, 2 * spread], -1)


def _compress(values: Tensor) -> Tensor:
    """An odd function that is linear near 0 and then grows as the fourth root, so that no edge dominates."""
    return values * (values * values + 1).pow_(-0.375)
