"""Gauss-Newton steps that move contours onto the nearest edges along their normals.

The search along normals follows Harris and Stennett, "RAPiD: a video rate object tracker", BMVC 1990, and the fit of
the modes follows Cootes et al., "Active shape models: their training and application", CVIU 1995.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.affine import apply_affine, compute_affine_scales, sample_normal_lines, transform_normals
from ftorch.ops.atlas import AgreementKernel, Atlas, Contours
from ftorch.ops.backend import should_use_triton

AFFINE_PARAMETER_COUNT = 6
SEARCH_RADIUS = 3
"""The steps on each side of a sample."""


class FitOptions(NamedTuple):
    """The schedule of `fit_contours`.

    Attributes:
        steps: `(I,)` the spacing of the search along the normals in each iteration, in sizes.
        min_step: The minimum spacing, in pixels.
        stiffness: The ridge weights of x, y, scale, rotation, stretch, shear, and at least as many modes as are fitted.
        reweighting_rounds: Solves in each iteration. In clutter a sample has several edges in range, and their mean is
            none of them, so each later round favors the edges near the last solution.
        reweighting_sigma: The deviation of that preference, in steps.
        kernel: What counts as an edge.
    """

    steps: Tensor
    min_step: float
    stiffness: Tensor
    reweighting_rounds: int
    reweighting_sigma: float
    kernel: AgreementKernel


def fit_contours(
    gradients: Atlas, contours: Contours, transforms: Tensor, *, modes: Tensor | None = None, options: FitOptions
) -> tuple[Tensor, Tensor]:
    """Refine the affine maps of contours, and the weights of their modes.

    Args:
        gradients: Of `B` images, with norms up to 1.
        contours: `(B, ...)` contours.
        transforms: `(B, ..., 2, 3)` their initial maps to pixels.
        modes: `(B, ..., P, 2, M)` displacements of the points.
        options: The schedule.

    Returns:
        The refined maps, and the `(B, ..., M)` weights.
    """
    if should_use_triton(transforms) and transforms.numel():
        from ftorch.kernels import contour_fit

        return contour_fit.fit_contours(gradients, contours, transforms, modes, options, search_radius=SEARCH_RADIUS)
    sizes, fitted = compute_affine_scales(transforms), transforms
    offsets = torch.arange(-SEARCH_RADIUS, SEARCH_RADIUS + 1.0, device=sizes.device)
    jacobian = _compute_jacobian(contours, modes)
    parameters = jacobian.new_zeros(jacobian.shape[:-1])
    for relative_step in options.steps:
        points, normals = contours.points, transform_normals(fitted, contours.normals)
        if modes is not None:
            points = points + (modes @ parameters[..., None, AFFINE_PARAMETER_COUNT:, None])[..., 0]
        pixel_steps = (sizes * relative_step).clamp(min=options.min_step)
        lines = sample_normal_lines(apply_affine(fitted, points), normals, pixel_steps[..., None] * offsets)
        responses = gradients.compute_agreement(lines, normals, sizes, options.kernel).square_()
        parameters = parameters + _solve_update(
            responses,
            offsets=offsets[:, None],
            steps=(pixel_steps / sizes)[..., None],
            jacobian=jacobian,
            weights=contours.weights,
            parameters=parameters,
            options=options,
        )
        fitted = _compose_affine(transforms, parameters[..., :AFFINE_PARAMETER_COUNT])
    return fitted, parameters[..., AFFINE_PARAMETER_COUNT:]


def _solve_update(
    responses: Tensor,
    *,
    offsets: Tensor,
    steps: Tensor,
    jacobian: Tensor,
    weights: Tensor,
    parameters: Tensor,
    options: FitOptions,
) -> Tensor:
    """The update of `parameters` that moves `P` samples onto edges, given their `(..., offsets, P)` responses."""
    stiffness, reweighted = options.stiffness[: jacobian.shape[-2]], responses
    for remaining_rounds in reversed(range(options.reweighting_rounds)):
        residuals = (reweighted * offsets).sum(-2) / (reweighted.sum(-2) + 1e-12) * steps
        weighted_jacobian = jacobian * (reweighted.amax(-2) * weights)[..., None, :]
        negative_gradient = (weighted_jacobian * residuals[..., None, :]).sum(-1) - stiffness * parameters
        update = torch.linalg.solve_ex(weighted_jacobian @ jacobian.mT + stiffness.diag(), negative_gradient).result
        if remaining_rounds:
            distances = offsets - (update / steps)[..., None, :] @ jacobian
            reweighted = (
                distances.square_().mul_(-0.5 / options.reweighting_sigma**2).clamp_(-20).exp_().mul_(responses)
            )
    return update


def _compute_jacobian(contours: Contours, modes: Tensor | None) -> Tensor:
    """`(..., 6 + M, P)` each sample's motion along its normal: by x, y, scale, rotation, stretch, shear and modes."""
    (x, y), (u, v) = contours.points.unbind(-1), contours.normals.unbind(-1)
    affine = torch.stack([u, v, u * x + v * y, v * x - u * y, u * x - v * y, u * y + v * x], -2)
    if modes is None:
        return affine
    return torch.cat([affine, (u[..., None] * modes[..., 0, :] + v[..., None] * modes[..., 1, :]).mT], -2)


def _compose_affine(transforms: Tensor, parameters: Tensor) -> Tensor:
    x, y, scale, rotation, stretch, shear = parameters.unbind(-1)
    increment = torch.stack([scale + stretch, shear - rotation, x, shear + rotation, scale - stretch, y], -1)
    return transforms + transforms[..., :2] @ increment.unflatten(-1, (2, 3))
