"""The choice among the fitted models of a window, its score, and its conversion to a feature, in one warp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import PI, sincos
from ftorch.kernels.vectors import dot, solve_symmetric, store

_WINDOW_COLUMNS = "values", "weights", "origin", "center", "mean", "valid_fraction", "batch"
SCALAR_COUNT = tl.constexpr(11)  # the columns before a feature's levels


def select_models(
    fits: Tensor, windows: dict[str, Tensor], pixels: Tensor, responses: Tensor | None, unit: Tensor, offset: Tensor, *,
    scale: int, rule: dict[str, float], **constants: float | str,
) -> tuple[dict[str, Tensor], Tensor]:  # fmt: skip
    """The kernel of `ftorch.ops.region_selection.select_models`. In rejected rows, only `batch` is meaningful."""
    row_count, channel_count, pixel_count = windows["values"].shape
    integers = windows["batch"].new_empty(row_count, 3)
    table = fits.new_empty(row_count, SCALAR_COUNT.value + 6 * channel_count)
    with torch.cuda.device_of(fits):
        _select_models[(row_count,)](
            fits, *(windows[name].contiguous() for name in _WINDOW_COLUMNS), pixels, responses, unit, offset, integers,
            table, row_count, channel_count, scale, **{name: float(value) for name, value in rule.items()},
            P=pixel_count, **constants, num_warps=1,
        )  # fmt: skip
    xy, angles, scalars, levels = table.split([2, 4, 5, 6 * channel_count], 1)
    scores, widths, radii, blurs, max_veto_costs = scalars.unbind(1)
    levels, ramps = levels.unflatten(1, (6, channel_count)).split([4, 2], 1)
    columns = {"xy": xy, "scores": scores, "angles": angles, "levels": levels, "ramps": ramps, "blurs": blurs}
    columns |= dict(zip(("batch", "kinds", "scales"), integers.unbind(1), strict=True))
    return columns | {"widths": widths, "radii": radii}, max_veto_costs


def apply_vetoes(batch: Tensor, fits: Tensor, max_costs: Tensor, *, models: list[str], **constants: float) -> None:
    """The kernel of `ftorch.ops.region_selection.apply_vetoes`."""
    with torch.cuda.device_of(fits):
        for model, model_fits in zip(models, fits, strict=True):
            _apply_veto[(len(batch),)](
                batch, model_fits, max_costs, batch.stride(0), max_costs.stride(0), fits.shape[2] - 1, MODEL=model,
                **constants, num_warps=1,
            )  # fmt: skip


@triton.jit
def _is_valid_shape(fit: tl.tensor, channel_count: tl.tensor, MODEL: tl.constexpr, MAX_SIZE: tl.constexpr) -> tl.tensor:
    is_valid = tl.full([], 1, tl.int1)
    if MODEL == "blob":
        is_valid = tl.load(fit + 3) < MAX_SIZE
    elif MODEL == "bar" or MODEL == "endstop":
        is_valid = tl.load(fit + 4) < MAX_SIZE
    if MODEL == "bar":
        product, channel = tl.zeros([], tl.float32), 0
        while channel < channel_count:
            channel += 1
            middle = tl.load(fit + 8 * channel + 1)
            product += (middle - tl.load(fit + 8 * channel)) * (tl.load(fit + 8 * channel + 2) - middle)
        is_valid &= product < 0
    return is_valid


@triton.jit(do_not_specialize=["batch_stride", "cost_stride", "channel_count"])
def _apply_veto(
    batch: tl.tensor, fits: tl.tensor, max_costs: tl.tensor, batch_stride: tl.tensor, cost_stride: tl.tensor,
    channel_count: tl.tensor, MODEL: tl.constexpr, MAX_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if tl.load(batch + row * batch_stride) < 0:
        return
    fit = fits + row * 8 * (1 + channel_count)
    is_better = tl.load(fit + 7) < tl.load(max_costs + row * cost_stride)
    tl.store(batch + row * batch_stride, -1, is_better & _is_valid_shape(fit, channel_count, MODEL, MAX_SIZE))


@triton.jit
def _fit_shading(
    values: tl.tensor, weight: tl.tensor, pixels: tl.tensor, channel_count: tl.tensor, P: tl.constexpr,
    RIDGE: tl.constexpr,
) -> tuple:  # fmt: skip
    """The window's variance, and the part of it that a linear ramp leaves."""
    pixel = tl.arange(0, P)
    x, y = tl.load(pixels + pixel), tl.load(pixels + P + pixel)
    sum_x, sum_y, sum_xy = tl.sum(weight * x), tl.sum(weight * y), tl.sum(weight * x * y)
    diagonal = tl.sum(weight * x * x) + RIDGE, tl.sum(weight * y * y) + RIDGE, tl.sum(weight) + RIDGE
    variance, explained, channel = tl.zeros([], tl.float32), tl.zeros([], tl.float32), 0
    while channel < channel_count:
        value = tl.load(values + channel * P + pixel)
        moments = tl.sum(weight * value * x), tl.sum(weight * value * y), tl.sum(weight * value)
        variance += tl.sum(weight * value * value)
        numerators, determinant = solve_symmetric(diagonal, (sum_xy, sum_x, sum_y), moments)
        explained += dot(moments, numerators) / determinant
        channel += 1
    return variance, variance - explained


@triton.jit
def _load_wedge_widths(fit: tl.tensor, ray_count: tl.tensor) -> tl.tensor:
    """The width of each wedge; the last one repeats."""
    ray = tl.minimum(tl.arange(0, 4), ray_count - 1)
    return (
        tl.load(fit + 3 + (ray + 1) % ray_count) - tl.load(fit + 3 + ray) + tl.where(ray == ray_count - 1, 2 * PI, 0.0)
    )


@triton.jit
def _canonicalize_fit(
    fit: tl.tensor, center_x: tl.tensor, center_y: tl.tensor, region_count: tl.tensor, MODEL: tl.constexpr
) -> tuple:
    """The position, the angles, the index to which each region moves, the width and the radius."""
    slot, missing = tl.arange(0, 4), tl.full([], float("nan"), tl.float32)
    x, y, angles, targets, width, radius = (
        tl.load(fit),
        tl.load(fit + 1),
        tl.load(fit + 3 + slot),
        slot,
        missing,
        missing,
    )
    angles -= tl.floor(angles / (2 * PI)) * (2 * PI)
    if MODEL == "wedges":
        keys = tl.where(angles == angles, angles, float("inf"))
        is_tied = (keys[None, :] == keys[:, None]) & (slot[None, :] < slot[:, None])
        targets = tl.sum(((keys[None, :] < keys[:, None]) | is_tied).to(tl.int32), 1)
    elif MODEL == "blob":
        angles, radius = tl.full([4], float("nan"), tl.float32), tl.load(fit + 3)
    else:
        angle, width = tl.sum(tl.where(slot == 0, angles, 0.0)), tl.load(fit + 4)  # an edge's is NaN
        if MODEL != "endstop":
            sin, cos = sincos(angle)
            shift = (center_x - x) * cos + (center_y - y) * sin
            x, y = x + shift * cos, y + shift * sin
            targets = tl.where(slot < tl.where(angle >= PI, region_count, 0), region_count - 1 - slot, slot)
            angle -= tl.where(angle >= PI, PI, 0.0)
        angles = tl.where(slot == 0, angle, float("nan"))
    return x, y, angles, targets, width, radius


@triton.jit(do_not_specialize=["row_count", "channel_count", "scale"])
def _select_models(
    fits: tl.tensor, values: tl.tensor, weights: tl.tensor, origins: tl.tensor, centers: tl.tensor, means: tl.tensor,
    valid_fractions: tl.tensor, batch: tl.tensor, pixels: tl.tensor, responses: tl.tensor, units: tl.tensor,
    offsets: tl.tensor, integers: tl.tensor, table: tl.tensor, row_count: tl.tensor, channel_count: tl.tensor,
    scale: tl.tensor, region_penalty: tl.tensor, region_variance_penalty: tl.tensor,
    region_excess_cost_penalty: tl.tensor, excess_cost_weight: tl.tensor, variance_weight: tl.tensor,
    unit_margin: tl.tensor, max_corner_angle: tl.tensor, max_rough_corner_angle: tl.tensor,
    straight_tolerance: tl.tensor, veto_excess_cost_fraction: tl.tensor, max_displacement: tl.tensor,
    min_valid_fraction: tl.tensor, min_score: tl.tensor, response_exponent: tl.tensor, P: tl.constexpr,
    MODEL: tl.constexpr, MODEL_COUNT: tl.constexpr, FIT_COUNT: tl.constexpr, KIND: tl.constexpr, REGIONS: tl.constexpr,
    X: tl.constexpr, T: tl.constexpr, Y: tl.constexpr, ARROW: tl.constexpr, CORNER: tl.constexpr,
    NOISE_COST: tl.constexpr, LEVEL_RIDGE: tl.constexpr, MAX_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, 4)
    image = tl.load(batch + row)
    if image < 0:
        tl.store(integers + 3 * row, image)
        return
    fits += row * 8 * (1 + channel_count)
    fit_stride, index = row_count.to(tl.int64) * 8 * (1 + channel_count), tl.arange(0, 8)
    weight = tl.load(weights + row * P + tl.arange(0, P))
    values += row * channel_count * P
    variance, shading_cost = _fit_shading(values, weight, pixels, channel_count, P, LEVEL_RIDGE)
    noise_cost = NOISE_COST * tl.sum(weight)
    all_costs = tl.load(fits + index * fit_stride + 7, index < FIT_COUNT, float("inf"))
    costs = tl.where(index < MODEL_COUNT, all_costs, float("inf"))
    null_cost = tl.minimum(tl.min(tl.where(index < MODEL_COUNT, float("inf"), all_costs)), shading_cost)
    penalty = region_penalty + region_variance_penalty * variance
    penalty += region_excess_cost_penalty * tl.maximum(tl.min(costs) - noise_cost, 0.0)
    cost = tl.min(costs + penalty * index / 2)
    choice = tl.minimum(tl.argmin(costs + penalty * index, 0), MODEL_COUNT - 1)
    excess_cost = tl.maximum(cost - noise_cost, 0.0)
    margin = null_cost - cost - excess_cost_weight * excess_cost - variance_weight * variance
    score, fit, region_count = margin / unit_margin, fits + choice * fit_stride, REGIONS + choice

    is_valid, kind = _is_valid_shape(fit, channel_count, MODEL, MAX_SIZE), tl.full([], KIND, tl.int32)
    if MODEL == "wedges":
        max_angle = tl.where(margin > excess_cost, max_corner_angle, max_rough_corner_angle)
        is_valid = (choice > 0) | (tl.min(_load_wedge_widths(fits, REGIONS)) < max_angle)
        excess = tl.max(_load_wedge_widths(fit, region_count)) - PI
        kind = tl.where(excess < -straight_tolerance, Y, tl.where(excess > straight_tolerance, ARROW, T))
        kind = tl.where(region_count == 2, CORNER, tl.where(region_count == 3, kind, X))
    center_x, center_y = tl.load(centers + 2 * row), tl.load(centers + 2 * row + 1)
    x, y, angles, targets, width, radius = _canonicalize_fit(fit, center_x, center_y, region_count, MODEL)
    is_valid &= tl.sqrt((x - center_x) * (x - center_x) + (y - center_y) * (y - center_y)) <= max_displacement
    is_valid &= (tl.load(valid_fractions + row) >= min_valid_fraction) & (score >= min_score)
    if responses is not None:
        log_response = tl.log(tl.maximum(tl.load(responses + row), 1e-30))
        score = tl.exp((1 - response_exponent) * tl.log(tl.maximum(score, 1e-30)) + response_exponent * log_response)

    store(integers + 3 * row, 1, (tl.where(is_valid, image, -1), kind.to(tl.int64), scale.to(tl.int64)), True)
    table += row * (SCALAR_COUNT + 6 * channel_count)
    tl.store(table, (tl.load(origins + 2 * row) + x + 0.5) * scale - 0.5)
    tl.store(table + 1, (tl.load(origins + 2 * row + 1) + y + 0.5) * scale - 0.5)
    tl.store(table + 2 + (targets if MODEL == "wedges" else slot), angles)
    max_veto_cost = cost - veto_excess_cost_fraction * excess_cost
    store(table + 6, 1, (score, width * scale, radius * scale, tl.load(fit + 2) * scale, max_veto_cost), True)
    unit, channel = tl.load(units + image), 0
    while channel < channel_count:
        levels, output = fit + 8 * (channel + 1), table + SCALAR_COUNT + channel
        ramp_x, ramp_y = tl.load(levels + 4), tl.load(levels + 5)
        level = tl.load(levels + slot) + tl.load(means + row * channel_count + channel) + (x * ramp_x + y * ramp_y)
        tl.store(output + targets * channel_count, level * unit + tl.load(offsets + image * channel_count + channel))
        store(output + 4 * channel_count, channel_count, (ramp_x * unit / scale, ramp_y * unit / scale), True)
        channel += 1
