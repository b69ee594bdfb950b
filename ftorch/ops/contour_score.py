"""The score of placed contours: their agreement with an image, less that of the same contours, shifted."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.ops.affine import (
    apply_affine,
    compute_affine_scales,
    compute_anisotropies,
    pull_back_gradients,
    sample_normal_lines,
    transform_normals,
)
from ftorch.ops.atlas import AgreementKernel, Atlas, Contours, Surface
from ftorch.ops.backend import should_use_triton

_DIRECTION_VARIANCE = 0.3  # of the shading's von Mises kernel, in squared radians
_MEAN_SIMILARITY = float(torch.special.i0e(torch.tensor(1 / _DIRECTION_VARIANCE)))  # the kernel's, over all directions
_ISOTROPY_EXPONENT = 0.3


class Shifts(NamedTuple):
    """Copies of a contour whose agreements are summed.

    Attributes:
        offsets: `(G, 2)` their translations, in sizes. The first is 0.
        weights: `(G,)`.
    """

    offsets: Tensor
    weights: Tensor


class ScoreOptions(NamedTuple):
    """The terms of `score_contours`.

    Attributes:
        shifts, tolerance, min_tolerance, kernel: As for `compute_edge_agreement`.
        outline_count: The first samples, which lie on the outline.
        baseline_agreement: Subtracted from the mean agreement of the edges.
        outline_only_penalty: The outline's mean agreement less this replaces that of all edges, if it is higher.
        shading_weight, shading_baseline: The shading's agreement above the baseline is added with this weight.
        stretch_penalty: Subtracted for each unit of anisotropy.
        support_exponent: The sum is multiplied by the size times the edge count, to this power.
    """

    shifts: Shifts
    tolerance: float
    min_tolerance: float
    kernel: AgreementKernel
    outline_count: int
    baseline_agreement: float
    outline_only_penalty: float
    shading_weight: float
    shading_baseline: float
    stretch_penalty: float
    support_exponent: float


def score_contours(
    gradients: Atlas,
    contours: Contours,
    surface: Surface,
    transforms: Tensor,
    *,
    edge_counts: Tensor,
    options: ScoreOptions,
) -> Tensor:
    """Combine the agreement of the edges and of the shading.

    Args:
        gradients: Of `B` images, with norms up to 1.
        contours, surface: The samples of `(B, ...)` contours. Each contour's weights sum to 1.
        transforms: `(B, ..., 2, 3)` their maps to pixels.
        edge_counts: `(B, ...)` their numbers of independent edges.
        options: The terms.

    Returns:
        `(B, ...)`.
    """
    if should_use_triton(transforms) and transforms.numel():
        from ftorch.kernels import contour_score

        constants = {
            "variance": _DIRECTION_VARIANCE,
            "mean_similarity": _MEAN_SIMILARITY,
            "isotropy_exponent": _ISOTROPY_EXPONENT,
        }
        return contour_score.score_contours(
            gradients, contours, surface, transforms, edge_counts=edge_counts, options=options, constants=constants
        )
    terms = contours.weights * compute_edge_agreement(
        gradients,
        contours.points,
        contours.normals,
        transforms,
        shifts=options.shifts,
        tolerance=options.tolerance,
        min_tolerance=options.min_tolerance,
        kernel=options.kernel,
    )
    # Against the light, or at one temperature, an object shows no inner edges.
    outline_mean = terms[..., : options.outline_count].sum(-1) / contours.weights[..., : options.outline_count].sum(-1)
    excess = terms.sum(-1).maximum(outline_mean - options.outline_only_penalty) - options.baseline_agreement
    if surface.points.numel():  # a flat or painted object loses nothing here
        shading = compute_shading_agreement(gradients, surface.points, surface.bases, transforms, shifts=options.shifts)
        excess += options.shading_weight * (shading - options.shading_baseline).relu()
    excess -= options.stretch_penalty * compute_anisotropies(transforms)
    return excess * (edge_counts * compute_affine_scales(transforms)) ** options.support_exponent


def compute_edge_agreement(
    gradients: Atlas,
    points: Tensor,
    normals: Tensor,
    transforms: Tensor,
    *,
    shifts: Shifts,
    tolerance: float,
    min_tolerance: float,
    kernel: AgreementKernel,
) -> Tensor:
    """Sum the agreement of each sample of contours over their shifted copies.

    Args:
        gradients: Of `B` images, with norms up to 1.
        points, normals: `(B, ..., P, 2)`, in coordinates in which a contour's size is 1.
        transforms: `(B, ..., 2, 3)` their maps to pixels.
        shifts: The copies.
        tolerance: In sizes. In the first copy, a sample takes the best agreement this far along its normal.
        min_tolerance: The same, in pixels.
        kernel: What counts as agreement.

    Returns:
        `(B, ..., P)`.
    """
    sizes = compute_affine_scales(transforms)
    points, normals = apply_affine(transforms, points), transform_normals(transforms, normals)
    distances = (sizes[..., None] * tolerance).clamp(min=min_tolerance) * torch.arange(-1, 2, device=sizes.device)
    best = gradients.compute_agreement(sample_normal_lines(points, normals, distances), normals, sizes, kernel).amax(-2)
    shifted = gradients.compute_agreement(_shift_points(points, shifts.offsets[1:], sizes), normals, sizes, kernel)
    return shifts.weights[0] * best + (shifted * shifts.weights[1:, None]).sum(-2)


def compute_shading_agreement(
    gradients: Atlas, points: Tensor, bases: Tensor, transforms: Tensor, *, shifts: Shifts
) -> Tensor:
    """Compare the gradients inside contours with Lambertian shading, under the light that best fits the first copy.

    Only directions are compared, since those depend on neither the albedo nor the camera's response.

    Args:
        gradients: Of `B` images, with norms up to 1.
        points: `(B, ..., S, 2)`, in coordinates in which a contour's size is 1.
        bases: `(B, ..., 3, 2, S)` orthonormal fields of the gradients that three lights give there.
        transforms: `(B, ..., 2, 3)` the maps to pixels.
        shifts: The copies.

    Returns:
        The `(B, ...)` weighted sum over the copies. A copy gives about 0 for a constant image or for unrelated
        directions, and up to 0.77 for a perfect fit.
    """
    sizes, fields = compute_affine_scales(transforms), bases.flatten(-2)
    dx, dy = gradients.sample(_shift_points(apply_affine(transforms, points), shifts.offsets, sizes), sizes)
    samples = pull_back_gradients(transforms, dx, dy)
    light = F.normalize((samples[..., :1, :, :].flatten(-2) * fields).sum(-1), dim=-1)
    (u, v), (x, y) = (light[..., None, :] @ fields).unflatten(-1, (2, -1)).unbind(-2), samples.unbind(-2)
    uu, vv, squared_norms = u * u, v * v, (x * x).addcmul_(y, y)
    expected_norms = (uu + vv).sqrt_()
    cosines = (u * x).addcmul_(v, y).div_(squared_norms.sqrt().mul_(expected_norms).add_(1e-9))
    similarities = cosines.sub_(1).div_(_DIRECTION_VARIANCE).exp_().sub_(_MEAN_SIMILARITY)
    # The structure tensor's determinant: any stripe matches shading whose gradients are all parallel.
    isotropy = 4 * (uu.sum(-1) * vv.sum(-1) - (u * v).sum(-1).square()).relu()
    correlations = similarities.mul_(expected_norms).mul_(squared_norms).sum(-1) / math.sqrt(x.shape[-1])
    return (correlations * isotropy**_ISOTROPY_EXPONENT * shifts.weights).sum(-1)


def _shift_points(points: Tensor, offsets: Tensor, sizes: Tensor) -> Tensor:
    return (points.mT[..., None, :, :] + offsets[..., None] * sizes[..., None, None, None]).mT
