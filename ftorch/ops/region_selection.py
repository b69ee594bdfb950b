"""Model selection: fit competing models in the same windows, choose one, and score it against the null models."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.feature_table import KINDS, MODEL_BY_KIND, REJECTED, FeatureTable
from ftorch.ops.feature_windows import Windows
from ftorch.ops.region_fit import FIT_CONFIG, RegionFits, fit_regions
from ftorch.ops.region_initialization import estimate_geometries
from ftorch.ops.regions import MODELS, compute_wedge_widths


class SelectionRule(NamedTuple):
    """The fields of `ftorch.features.FeatureConfig` and `DetectorConfig` that selection reads, and the threshold."""

    region_penalty: float
    region_variance_penalty: float
    region_excess_cost_penalty: float
    excess_cost_weight: float
    variance_weight: float
    unit_margin: float
    max_corner_angle: float
    max_rough_corner_angle: float
    straight_tolerance: float
    veto_excess_cost_fraction: float
    max_displacement: float
    min_valid_fraction: float
    min_score: float
    response_exponent: float


def fit_models(windows: Windows, iterations: dict[str, int]) -> RegionFits:
    """Initialize and fit each model, by its number of iterations. Rejected windows cost nothing, and give NaN."""
    rows = None if should_use_float32_kernel(windows.values) else (windows.batch != REJECTED).nonzero()[:, 0]
    if rows is not None and len(rows) < len(windows):
        fitted = fit_models(windows[rows], iterations).table
        return RegionFits(
            fitted.new_full((len(fitted), len(windows), *fitted.shape[2:]), torch.nan).index_copy_(1, rows, fitted)
        )
    models, counts = list(iterations), list(iterations.values())
    initial = estimate_geometries(windows, models)
    return fit_regions(
        windows.values, windows.weights, windows.pixels, initial, windows.batch, models=models, iterations=counts
    )


def select_models(
    windows: Windows,
    fits: RegionFits,
    models: Sequence[str],
    rule: SelectionRule,
    *,
    responses: Tensor | None,
    unit: Tensor,
    offset: Tensor,
    scale: int,
) -> tuple[FeatureTable, Tensor]:
    """Choose among `models` by penalized cost, and score the choice against the null models and linear shading.

    Args:
        windows: K windows, from `extract_windows`.
        fits: Those of `models`, then those of the null models.
        models: Keys of `MODELS`, each with one more region than the last.
        rule: The penalties and limits.
        responses: `(K,)` corner responses to blend into the scores.
        unit: `(B,)` the factor from the windows' values to the original images'.
        offset: `(B, C)` the term that is then added.
        scale: The side of the windows' pixels, in pixels of the original images.

    Returns:
        One feature for each window, with a `batch` of `REJECTED` if it fails a test; and the `(K,)` cost that a veto
        model must be below.
    """
    simplest, is_junction = models[0], MODELS[models[0]].is_junction
    if should_use_float32_kernel(windows.values):
        from ftorch.kernels import region_selection

        columns, max_veto_costs = region_selection.select_models(
            fits.table,
            windows.columns(),
            windows.pixels,
            responses,
            unit,
            offset,
            scale=scale,
            rule=rule._asdict(),
            MODEL="wedges" if is_junction else simplest,
            MODEL_COUNT=len(models),
            FIT_COUNT=len(fits.table),
            KIND=list(MODEL_BY_KIND.values()).index(simplest),
            REGIONS=MODELS[simplest].region_count,
            NOISE_COST=FIT_CONFIG.noise_cost,
            LEVEL_RIDGE=FIT_CONFIG.level_ridge,
            MAX_SIZE=FIT_CONFIG.max_size,
            **{kind.upper(): KINDS.index(kind) for kind in ("X", "T", "Y", "arrow", "corner")},
        )
        return FeatureTable(batch_size=windows.batch_size, **columns), max_veto_costs
    noise_cost = FIT_CONFIG.noise_cost * windows.weights.sum(1)
    variance = (windows.values.square().sum(1) * windows.weights).sum(1)
    costs, null_costs = fits.cost[: len(models)], fits.cost[len(models) :]
    penalty = rule.region_penalty + rule.region_variance_penalty * variance
    penalty += rule.region_excess_cost_penalty * (costs.amin(0) - noise_cost).relu()
    penalties = penalty * torch.arange(len(models), device=costs.device)[:, None]
    # Unlike the chosen model's cost, this is continuous where the choice changes.
    cost, choice = (costs + penalties / 2).amin(0), (costs + penalties).argmin(0)
    null_cost = torch.cat([null_costs, (variance - _explain_by_shading(windows))[None]]).amin(0)
    excess_cost = (cost - noise_cost).relu()
    margin = null_cost - cost - rule.excess_cost_weight * excess_cost - rule.variance_weight * variance
    scores = margin / rule.unit_margin
    fit = RegionFits(fits.table[choice, torch.arange(len(choice), device=choice.device)])

    is_valid = _is_valid_shape(simplest, fit)
    if is_junction:
        corner_angle = compute_wedge_widths(fits.geometry[0, :, 3 : MODELS[simplest].parameter_count]).amin(1)
        is_valid = (choice > 0) | (
            corner_angle < torch.where(margin > excess_cost, rule.max_corner_angle, rule.max_rough_corner_angle)
        )
    model = "wedges4" if is_junction else simplest
    xy, angles, levels = _canonicalize_fit(
        model, fit.geometry, fit.levels.mT[:, : MODELS[model].region_count], windows.center
    )
    is_valid &= (xy - windows.center).norm(dim=1) <= rule.max_displacement
    is_valid &= (windows.valid_fraction >= rule.min_valid_fraction) & (scores >= rule.min_score)
    if responses is not None:
        scores = scores ** (1 - rule.response_exponent) * responses**rule.response_exponent

    units, ramps = unit[windows.batch, None, None], fit.ramps.mT
    levels = (levels + windows.mean[:, None] + xy[:, None] @ ramps) * units + offset[windows.batch, None]
    sizes, missing = fit.geometry[:, MODELS[model].parameter_count - 1] * scale, torch.full_like(scores, torch.nan)
    features = FeatureTable(
        batch=windows.batch.where(is_valid, REJECTED),
        batch_size=windows.batch_size,
        kinds=_classify_kinds(model, angles, rule.straight_tolerance),
        xy=(windows.origin + xy + 0.5) * scale - 0.5,
        scores=scores,
        angles=F.pad(angles, (0, 4 - angles.shape[1]), value=torch.nan),
        levels=F.pad(levels, (0, 0, 0, 4 - levels.shape[1]), value=torch.nan),
        ramps=ramps * (units / scale),
        widths=sizes if model in ("bar", "endstop") else missing,
        radii=sizes if model == "blob" else missing,
        blurs=fit.geometry[:, 2] * scale,
        scales=torch.full_like(windows.batch, scale),
    )
    return features, cost - rule.veto_excess_cost_fraction * excess_cost


def apply_vetoes(batch: Tensor, fits: RegionFits, models: Sequence[str], max_costs: Tensor) -> None:
    """Set `(K,)` `batch` to `REJECTED` where one of `models` has a valid shape and a cost below `max_costs`."""
    if should_use_float32_kernel(fits.table):
        from ftorch.kernels import region_selection

        region_selection.apply_vetoes(batch, fits.table, max_costs, models=list(models), MAX_SIZE=FIT_CONFIG.max_size)
        return
    for model, fit in zip(models, map(RegionFits, fits.table), strict=True):
        batch.masked_fill_(_is_valid_shape(model, fit) & (fit.cost < max_costs), REJECTED)


def _explain_by_shading(windows: Windows) -> Tensor:
    """The variance that a linear ramp, the null model of every detector, explains."""
    pixels, weights = windows.pixels, windows.weights
    gram = (weights @ (pixels[:, None] * pixels).flatten(0, 1).T).unflatten(1, (3, 3))
    gram.diagonal(dim1=1, dim2=2).add_(FIT_CONFIG.level_ridge)
    moments = (windows.values * weights[:, None]) @ pixels.T
    return (moments @ torch.linalg.inv_ex(gram).inverse * moments).sum((1, 2))


def _is_valid_shape(model: str, fit: RegionFits) -> Tensor:
    """A size must be below its upper bound, and a bar must be brighter or darker than both of its sides."""
    size = fit.geometry[:, MODELS[model].parameter_count - 1]
    is_valid = size < (FIT_CONFIG.max_size if MODELS[model].has_size else torch.inf)
    return is_valid & (fit.levels[..., :3].diff().prod(2).sum(1) < 0) if model == "bar" else is_valid


def _canonicalize_fit(model: str, geometry: Tensor, levels: Tensor, center: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The position, angles and levels in the conventions of `Features`, out of a fit's equivalent parameterizations."""
    xy, angles = geometry[:, :2], geometry[:, 3 : 3 + MODELS[model].angle_count] % math.tau
    if model in ("edge", "bar"):
        tangent = torch.cat([angles.cos(), angles.sin()], 1)
        xy = xy + tangent * ((center - xy) * tangent).sum(1, keepdim=True)
        return xy, angles % math.pi, levels.where(angles[..., None] < math.pi, levels.flip(1))
    if MODELS[model].is_junction:
        angles, order = angles.sort(1)
        levels = levels.take_along_dim(order[..., None], 1)
    return xy, angles, levels


def _classify_kinds(model: str, angles: Tensor, straight_tolerance: float) -> Tensor:
    kinds = angles.new_full(angles.shape[:1], list(MODEL_BY_KIND.values()).index(model), dtype=torch.int64)
    if not MODELS[model].is_junction:
        return kinds
    is_missing, excess = angles.isnan(), compute_wedge_widths(angles[:, :3]).amax(1) - math.pi
    three_way = torch.where(excess < -straight_tolerance, KINDS.index("Y"), KINDS.index("T"))
    three_way.masked_fill_(excess > straight_tolerance, KINDS.index("arrow"))
    return three_way.where(is_missing[:, 3], kinds).masked_fill_(is_missing[:, 2], KINDS.index("corner"))
