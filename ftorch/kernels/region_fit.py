"""The whole Levenberg-Marquardt fit of a window in one warp, which reads the window and writes only the result.

One 16 x 16 product of a model's tile with itself holds all the normal equations, and Gauss-Jordan elimination solves
them. `ftorch.kernels.regions` gives the layout of the 16 slots.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.regions import compute_wedge_width, evaluate_model, set_row
from ftorch.kernels.vectors import eliminate_unknowns, extract_element

_MAX_REGISTERS = 224  # without a limit, the assembler spills to fit in more warps
BLOCK = tl.constexpr(32)


def fit_regions(
    values: Tensor, weights: Tensor, pixels: Tensor, initial_geometry: Tensor, batch: Tensor, limits: Tensor,
    table: Tensor, *, iterations: int, **constants: float | str,
) -> None:  # fmt: skip
    """The kernel of `ftorch.ops.region_fit.fit_regions` for one model, and a pixel count that is a power of two."""
    window_count, channel_count, pixel_count = values.shape
    with torch.cuda.device_of(values):
        _fit_regions[(window_count,)](
            values.contiguous(), weights.contiguous(), pixels.contiguous(), initial_geometry.contiguous(),
            batch.contiguous(), limits, table, channel_count, iterations, STRIDE=initial_geometry.shape[1],
            Q=limits.shape[1], P=pixel_count, **constants, num_warps=1, num_stages=1, maxnreg=_MAX_REGISTERS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["channel_count", "iterations"], do_not_specialize_on_alignment=["initial_geometries"])
def _fit_regions(
    values: tl.tensor, weights: tl.tensor, pixels: tl.tensor, initial_geometries: tl.tensor, batch: tl.tensor,
    limits: tl.tensor, table: tl.tensor, channel_count: tl.tensor, iterations: tl.tensor, STRIDE: tl.constexpr,
    MODEL: tl.constexpr, REGIONS: tl.constexpr, Q: tl.constexpr, P: tl.constexpr, LOGISTIC_SCALE: tl.constexpr,
    MAX_LOGIT: tl.constexpr, BLUR_PRIOR_MEAN: tl.constexpr, BLUR_PRIOR_WEIGHT: tl.constexpr,
    POSITION_PRIOR_WEIGHT: tl.constexpr, LEVEL_RIDGE: tl.constexpr, RAMP_RIDGE: tl.constexpr, NOISE_COST: tl.constexpr,
    MIN_WEDGE_WIDTH: tl.constexpr, INITIAL_DAMPING: tl.constexpr,
) -> None:  # fmt: skip
    window, slot = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    if tl.load(batch + window) < 0:
        return
    is_parameter = (slot >= 6) & (slot < 6 + Q)
    initial = tl.load(initial_geometries + window * STRIDE + slot - 6, is_parameter, 0.0)
    values += window * channel_count * P
    weights += window * P
    table += window * (1 + channel_count) * 8
    total_weight = tl.sum(tl.load(weights + tl.arange(0, P)))
    ridge = tl.where(slot < 6, tl.where(slot < 4, 0.0, total_weight * total_weight * RAMP_RIDGE) + LEVEL_RIDGE, 0.0)
    best, best_cost, best_system = initial, tl.full([], float("inf"), tl.float32), tl.zeros([16, 16], tl.float32)
    trial, damping = initial, tl.full([], INITIAL_DAMPING * 3, tl.float32)
    # If the last step is rejected, one more evaluation stores the levels of the best geometry.
    iteration = 0
    while iteration < iterations + 2:
        cost, system = _linearize(
            values,
            weights,
            pixels,
            table + 8,
            channel_count,
            ridge,
            trial,
            MODEL,
            REGIONS,
            P,
            LOGISTIC_SCALE,
            MAX_LOGIT,
        )
        deviation = tl.where(slot == 8, trial - BLUR_PRIOR_MEAN, trial - initial)
        prior_weights = tl.where(slot == 8, BLUR_PRIOR_WEIGHT, 0.0)
        is_feasible = tl.full([], 1, tl.int1)
        if MODEL == "wedges":
            excess_cost = tl.maximum(
                cost + tl.sum(prior_weights * deviation * deviation) - total_weight * NOISE_COST, 0.0
            )
            prior_weights = tl.where((slot == 6) | (slot == 7), excess_cost * POSITION_PRIOR_WEIGHT, prior_weights)
            for ray in tl.static_range(REGIONS):
                is_feasible &= compute_wedge_width(trial, ray, REGIONS) >= MIN_WEDGE_WIDTH
        cost, system = _add_priors(cost, system, deviation, prior_weights)
        accepted = (iteration == 0) | ((cost < best_cost) & is_feasible)
        best, best_cost = tl.where(accepted, trial, best), tl.where(accepted, cost, best_cost)
        best_system, damping = tl.where(accepted, system, best_system), damping * tl.where(accepted, 1 / 3, 10.0)
        trial = tl.where(iteration < iterations, _take_step(best, best_system, damping, limits, Q), best)
        iteration += 1 + ((iteration == iterations) & accepted).to(tl.int32)
    tl.store(table + slot - 6, best, is_parameter)
    tl.store(table + 7, best_cost)


@triton.jit
def _linearize(
    values: tl.tensor, weights: tl.tensor, pixels: tl.tensor, output_levels: tl.tensor, channel_count: tl.tensor,
    ridge: tl.tensor, geometry: tl.tensor, MODEL: tl.constexpr, REGIONS: tl.constexpr, P: tl.constexpr,
    LOGISTIC_SCALE: tl.constexpr, MAX_LOGIT: tl.constexpr,
) -> tuple:  # fmt: skip
    """The cost at `geometry`, and the normal equations of a step from it. The levels are eliminated and stored."""
    slot = tl.arange(0, 16)
    row, column = slot[:, None], slot[None, :]
    cost, system = tl.zeros([], tl.float32), tl.zeros([16, 16], tl.float32)
    channel = 0
    while channel < channel_count:
        levels, gram = tl.zeros([16], tl.float32), tl.zeros([16, 16], tl.float32)
        # Pass 0 solves for the levels, which pass 1 needs for its Jacobian and its residual.
        for pass_index in range(2):
            gram = tl.where(row == column, ridge[:, None], 0.0)
            for start in range(0, P, BLOCK):
                pixel = start + tl.arange(0, BLOCK)
                x, y = tl.load(pixels + pixel), tl.load(pixels + P + pixel)
                tile, prediction = evaluate_model(geometry, levels, x, y, MODEL, REGIONS, LOGISTIC_SCALE, MAX_LOGIT)
                tile = set_row(tile, 15, tl.load(values + channel * P + pixel) - prediction)
                tile *= tl.sqrt(tl.load(weights + pixel))[None, :]
                gram += tl.dot(tile, tl.trans(tile), input_precision="tf32x3")
            gram = tl.where((row < 6) & (column == 15) & (pass_index == 1), 0.0, gram)
            gram = eliminate_unknowns(eliminate_unknowns(gram, 0, REGIONS), 4, 6)
            levels += tl.where(slot < 6, _extract_last_column(gram), 0.0)
        is_level = (slot < REGIONS) | (slot == 4) | (slot == 5)
        tl.store(output_levels + channel * 8 + slot, levels, is_level)
        cost += extract_element(_extract_last_column(gram), 15) + tl.sum(ridge * levels * levels)
        system += gram
        channel += 1
    return cost, system


@triton.jit
def _add_priors(cost: tl.tensor, system: tl.tensor, deviation: tl.tensor, prior_weights: tl.tensor) -> tuple:
    slot = tl.arange(0, 16)
    system += tl.where(slot[:, None] == slot[None, :], prior_weights[:, None], 0.0)
    system -= tl.where(slot[None, :] == 15, (prior_weights * deviation)[:, None], 0.0)
    return cost + tl.sum(prior_weights * deviation * deviation), system


@triton.jit
def _take_step(
    geometry: tl.tensor, system: tl.tensor, damping: tl.tensor, limits: tl.tensor, Q: tl.constexpr
) -> tl.tensor:
    slot = tl.arange(0, 16)
    is_parameter, is_diagonal = (slot >= 6) & (slot < 6 + Q), slot[:, None] == slot[None, :]
    max_step = tl.load(limits + slot - 6, is_parameter, 1.0)
    system = tl.where(is_parameter[:, None], system * max_step[:, None] * max_step[None, :], 0.0)
    system += tl.where(is_diagonal, damping * tl.sum(tl.where(is_diagonal, system, 0.0)) / Q, 0.0)
    step = tl.minimum(tl.maximum(_extract_last_column(eliminate_unknowns(system, 6, 6 + Q)), -1.0), 1.0)
    geometry += tl.where(is_parameter, step * max_step, 0.0)
    geometry = tl.maximum(geometry, tl.load(limits + Q + slot - 6, is_parameter, 0.0))
    return tl.minimum(geometry, tl.load(limits + 2 * Q + slot - 6, is_parameter, 0.0))


@triton.jit
def _extract_last_column(matrix: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, 16)[None, :] == 15, matrix, 0.0), 1)
