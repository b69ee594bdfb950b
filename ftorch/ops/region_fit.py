"""Weighted least-squares fitting of the region models, shared by every feature detector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.regions import LOGISTIC_SCALE, MAX_LOGIT, MODELS, RegionModel, compute_wedge_widths
from ftorch.ops.registry import register_op

GEOMETRY_SIZE = 7  # the most parameters that a model has
_CPU_CHUNK_SIZE = 256  # windows whose arrays stay in a core's cache


@dataclass(frozen=True)
class RegionFitConfig:
    """The priors and limits of the fit. Lengths are pixels, angles radians, and costs noise variances.

    Attributes:
        blur_prior_mean: The blur of a typical lens.
        blur_prior_weight: The cost of a blur that is 1 pixel from `blur_prior_mean`.
        position_prior_weight: The fraction of a junction's excess cost added per squared pixel of displacement, so
            that one which fits badly stays near its proposal.
        level_ridge: The ridge penalty that keeps the level of an empty region finite.
        ramp_ridge: The ridge penalty on shading, times the window's squared weight, to act alike in any window.
        noise_cost: The cost per unit of weight that noise explains. The rest is the excess cost.
        min_blur, max_blur: Bounds on the blur, beyond which the pixel grid or the window hides it.
        min_size, max_size: Bounds on a width or a radius, for the same reason.
        min_wedge_width: The narrowest wedge that the window resolves.
        max_length_step, max_blur_step, max_angle_step: The largest update of each parameter in one iteration. They
            also scale the damping.
        initial_damping: Levenberg-Marquardt's lambda, relative to the mean diagonal of the scaled Hessian.
    """

    blur_prior_mean: float = 0.7
    blur_prior_weight: float = 30.0
    position_prior_weight: float = 0.5
    level_ridge: float = 1e-4
    ramp_ridge: float = 0.025
    noise_cost: float = 1.1
    min_blur: float = 0.3
    max_blur: float = 2.0
    min_size: float = 1.0
    max_size: float = 7.0
    min_wedge_width: float = 0.25
    max_length_step: float = 1.0
    max_blur_step: float = 0.3
    max_angle_step: float = 0.2
    initial_damping: float = 0.01


FIT_CONFIG = RegionFitConfig()
_KERNEL_CONSTANTS = {
    "LOGISTIC_SCALE": LOGISTIC_SCALE,
    "MAX_LOGIT": MAX_LOGIT,
    "BLUR_PRIOR_MEAN": FIT_CONFIG.blur_prior_mean,
    "BLUR_PRIOR_WEIGHT": FIT_CONFIG.blur_prior_weight,
    "POSITION_PRIOR_WEIGHT": FIT_CONFIG.position_prior_weight,
    "LEVEL_RIDGE": FIT_CONFIG.level_ridge,
    "RAMP_RIDGE": FIT_CONFIG.ramp_ridge,
    "NOISE_COST": FIT_CONFIG.noise_cost,
    "MIN_WEDGE_WIDTH": FIT_CONFIG.min_wedge_width,
    "INITIAL_DAMPING": FIT_CONFIG.initial_damping,
}


class RegionFits(NamedTuple):
    """The fits of N models to K windows, padded with NaN.

    Attributes:
        table: `(N, K, 1 + C, 8)`: the geometry and the cost, then each channel's levels and ramps.
    """

    table: Tensor

    @property
    def geometry(self) -> Tensor:
        """`(N, K, GEOMETRY_SIZE)`, in the layout of `ftorch.ops.regions`."""
        return self.table[..., 0, :GEOMETRY_SIZE]

    @property
    def cost(self) -> Tensor:
        """`(N, K)` the weighted sum of squared errors, plus the priors."""
        return self.table[..., 0, GEOMETRY_SIZE]

    @property
    def levels(self) -> Tensor:
        """`(N, K, C, 4)` the level of each region."""
        return self.table[..., 1:, :4]

    @property
    def ramps(self) -> Tensor:
        """`(N, K, C, 2)` the shading's slope along x and y."""
        return self.table[..., 1:, 4:6]


def fit_regions(
    values: Tensor,
    weights: Tensor,
    pixels: Tensor,
    initial_geometries: Tensor,
    batch: Tensor,
    *,
    models: Sequence[str],
    iterations: Sequence[int],
) -> RegionFits:
    """Fit region models to windows by Levenberg-Marquardt, with the levels eliminated by variable projection.

    See Golub and Pereyra, "The differentiation of pseudo-inverses and nonlinear least squares problems whose variables
    separate", SIAM J. Numer. Anal. 10, 1973.

    Args:
        values: `(K, C, P)`, in standard deviations of the noise.
        weights: `(K, P)`.
        pixels: `(3, P)` columns of `x, y, 1`.
        initial_geometries: `(N, K, GEOMETRY_SIZE)`.
        batch: `(K,)`. The kernel skips the windows where it is -1.
        models: N keys of `ftorch.ops.regions.MODELS`.
        iterations: The number of steps to try for each.

    >>> axis = torch.arange(-4.0, 4.0)
    >>> pixels = torch.cartesian_prod(axis, axis, torch.ones(1)).T
    >>> values = 50 * torch.special.ndtr((pixels[1] - 0.5) / 0.7).view(1, 1, 64)
    >>> start, batch = torch.tensor([[[0.0, 0.0, 0.7, 0.0, 0.0, 0.0, 0.0]]]), torch.tensor([0])
    >>> fits = fit_regions(values, torch.ones(1, 64), pixels, start, batch, models=["edge"], iterations=[4])
    >>> round(fits.geometry[0, 0, 1].item(), 2)
    0.5
    """
    model_indices = [list(MODELS).index(model) for model in models]
    return RegionFits(
        _fit_regions_op(values, weights, pixels, initial_geometries, batch, model_indices, iterations, torch.nan)
    )


def _dispatch_fits(
    values: Tensor,
    weights: Tensor,
    pixels: Tensor,
    initial_geometries: Tensor,
    batch: Tensor,
    model_indices: Sequence[int],
    iterations: Sequence[int],
    padding: float,
) -> Tensor:
    table = _allocate_table(values, weights, pixels, initial_geometries, padding)
    for index, iteration_count, initial, output in zip(
        model_indices, iterations, initial_geometries, table, strict=True
    ):
        name, model = list(MODELS.items())[index]
        limits = _get_parameter_limits(name, values.device, values.dtype)
        if should_use_float32_kernel(values):
            from ftorch.kernels import region_fit

            region_fit.fit_regions(
                values,
                weights,
                pixels,
                initial,
                batch,
                limits,
                output,
                iterations=iteration_count,
                MODEL="wedges" if model.is_junction else name,
                REGIONS=model.region_count,
                **_KERNEL_CONSTANTS,
            )
            continue
        chunk_size = _CPU_CHUNK_SIZE if values.is_cpu else max(1, len(values))
        for rows in (slice(start, start + chunk_size) for start in range(0, len(values), chunk_size)):
            solver = _Solver(model, values[rows], weights[rows], pixels, initial[rows, : model.parameter_count], limits)
            state, fits = solver.solve(iteration_count), RegionFits(output[rows])
            fits.geometry[:, : model.parameter_count], fits.cost[:] = state.geometry, state.cost
            fits.levels[..., : model.region_count], fits.ramps[:] = state.levels.split([model.region_count, 2], 2)
    return table


def _allocate_table(
    values: Tensor, weights: Tensor, pixels: Tensor, initial_geometries: Tensor, *options: Any
) -> Tensor:
    """The last option is the padding."""
    return values.new_full((*initial_geometries.shape[:2], 1 + values.shape[1], 8), options[-1])


_fit_regions_op = register_op("fit_regions", _dispatch_fits, _allocate_table)


@cache
@torch.inference_mode(False)
def _get_parameter_limits(model: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The `(3, Q)` largest step, lower bound and upper bound of each geometry parameter."""
    position = FIT_CONFIG.max_length_step, -math.inf, math.inf
    blur = FIT_CONFIG.max_blur_step, FIT_CONFIG.min_blur, FIT_CONFIG.max_blur
    angles = [(FIT_CONFIG.max_angle_step, -math.inf, math.inf)] * MODELS[model].angle_count
    sizes = [(FIT_CONFIG.max_length_step, FIT_CONFIG.min_size, FIT_CONFIG.max_size)] * MODELS[model].has_size
    return torch.tensor([position, position, blur, *angles, *sizes], dtype=dtype, device=device).T.contiguous()


class _State(NamedTuple):
    geometry: Tensor
    levels: Tensor
    cost: Tensor
    hessian: Tensor
    negative_gradient: Tensor


class _Solver:
    """The reference implementation of `fit_regions`."""

    def __init__(
        self, model: RegionModel, values: Tensor, weights: Tensor, pixels: Tensor, initial: Tensor, limits: Tensor
    ) -> None:
        self.model, self.pixels, self.initial_geometry = model, pixels, initial
        self.sqrt_weights, self.total_weight = weights.sqrt()[:, None], weights.sum(1)
        self.values, self.ramps = values * self.sqrt_weights, pixels[:2].expand(len(values), -1, -1)
        self.ridge = values.new_full((len(values), model.region_count + 2), FIT_CONFIG.level_ridge)
        self.ridge[:, -2:] += FIT_CONFIG.ramp_ridge * self.total_weight[:, None] ** 2
        self.max_step, self.lower_bounds, self.upper_bounds = limits

    def solve(self, iterations: int) -> _State:
        best = self._evaluate(self.initial_geometry, linearize=iterations > 0)
        damping = torch.full_like(best.cost, FIT_CONFIG.initial_damping)
        for remaining in reversed(range(iterations)):
            trial = self._evaluate(self._take_step(best, damping), linearize=remaining > 0)
            accepted = (trial.cost < best.cost) & self._is_feasible(trial.geometry)
            best = _State._make(
                new.where(accepted.view(-1, *[1] * (new.ndim - 1)), old) for new, old in zip(trial, best, strict=True)
            )
            damping = damping * torch.where(accepted, 1 / 3, 10)
        return best

    def _evaluate(self, geometry: Tensor, *, linearize: bool) -> _State:
        memberships, compute_jacobian = self.model.evaluate(geometry, self.pixels)
        basis = torch.cat([memberships, self.ramps], 1).mul_(self.sqrt_weights)
        inverse_gram = torch.linalg.inv_ex(basis @ basis.mT + self.ridge.diag_embed()).inverse
        levels = self.values @ basis.mT @ inverse_gram
        residual = torch.baddbmm(self.values, levels, basis, alpha=-1)
        blur_deviation = geometry[:, 2] - FIT_CONFIG.blur_prior_mean
        cost = residual.square().sum((1, 2)) + (levels.square().sum(1) * self.ridge).sum(1)
        cost = cost + FIT_CONFIG.blur_prior_weight * blur_deviation**2
        excess_cost = (cost - FIT_CONFIG.noise_cost * self.total_weight).relu()
        position_weight = excess_cost * (FIT_CONFIG.position_prior_weight if self.model.is_junction else 0)
        displacement = geometry[:, :2] - self.initial_geometry[:, :2]
        cost = cost + position_weight * displacement.square().sum(1)
        if not linearize:
            return _State(geometry, levels, cost, hessian=cost[:, None, None], negative_gradient=cost[:, None])

        augmented = torch.stack([*compute_jacobian(levels[..., :-2, None]), residual], 1)
        jacobian = augmented[:, :-1].mul_(self.sqrt_weights[:, None])
        coupling = jacobian.flatten(1, 2) @ basis.mT
        products = jacobian.flatten(2) @ augmented.flatten(2).mT
        projected, coupling = (
            matrix.unflatten(1, (geometry.shape[1], -1)).flatten(2) for matrix in (coupling @ inverse_gram, coupling)
        )
        hessian, negative_gradient = products[..., :-1] - projected @ coupling.mT, products[..., -1]  # Schur complement
        hessian[:, 2, 2] += FIT_CONFIG.blur_prior_weight
        negative_gradient[:, 2] -= FIT_CONFIG.blur_prior_weight * blur_deviation
        hessian[:, 0, 0] += position_weight
        hessian[:, 1, 1] += position_weight
        negative_gradient[:, :2] -= position_weight[:, None] * displacement
        return _State(geometry, levels, cost, hessian, negative_gradient)

    def _take_step(self, state: _State, damping: Tensor) -> Tensor:
        hessian = state.hessian * self.max_step * self.max_step[:, None]
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        diagonal += damping[:, None] * diagonal.mean(1, keepdim=True)
        step = torch.linalg.solve_ex(hessian, state.negative_gradient * self.max_step).result
        return (state.geometry + step.clamp(-1, 1) * self.max_step).clamp_(self.lower_bounds, self.upper_bounds)

    def _is_feasible(self, geometry: Tensor) -> Tensor | bool:
        return not self.model.is_junction or compute_wedge_widths(geometry[:, 3:]).amin(1) >= FIT_CONFIG.min_wedge_width
