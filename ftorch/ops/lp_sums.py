"""The minimal L^p distance from a row to the multiples of another, by branch and bound.

With ratios `r = x / y` and weights `w = |y|^p`, the sum of `|x - c y|^p` is a constant plus the sum of `w |c - r|^p`.
For p <= 1 that is concave between neighboring ratios, so its minimum lies at one of them.
"""

from itertools import product

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_triton
from ftorch.ops.lp_bounds import (
    BOUND_SHRINKAGE,
    RatioBins,
    abs_pow_,
    compute_candidate_bounds,
    compute_pair_bounds,
    indicate_finite,
)

_COARSE_BIN_COUNT, _FINE_BIN_COUNT, _MAX_BIN_COUNT = 64, 192, 1024
# Up to this row length, or this many terms in total, evaluating every ratio is faster than pruning.
_MAX_ENUMERATED_LENGTH, _MAX_ENUMERATED_TERMS = 100, 2**18


def minimize_lp_residual(
    values: Tensor, bases: Tensor, *, p: float, upper_bounds: Tensor | None = None, signed: bool = False
) -> tuple[Tensor, Tensor]:
    """For every row x of `values` and y of `bases`, minimize the sum of `|x - c y|^p` over the factor c.

    Args:
        values: `(N, n)`. An entry that is NaN in either row is excluded from the sum.
        bases: `(T, n)`, of the same dtype.
        p: The exponent, in (0, 1].
        upper_bounds: `(N, T)`. A pair whose sum exceeds its upper bound may be pruned: its factor is NaN, and its sum
            is a lower bound that exceeds the upper bound too.
        signed: Whether c may be negative.

    Returns:
        `(factors, sums)`, each `(N, T)`. Ties go to the ratio with the lowest index.
    """
    min_factor = -torch.inf if signed else 0.0
    if should_use_triton(values) and values.dtype == torch.float32:
        from ftorch.kernels import lp_sums as kernel

        return kernel.minimize_lp_residual(values, bases, upper_bounds, p=p, min_factor=min_factor)
    with torch.autocast(values.device.type, enabled=False):
        return _minimize_all_pairs(values, bases, upper_bounds, p, min_factor)


def fit_lp_pairs(patches: Tensor, templates: Tensor, *, p: float, min_visible_fraction: float) -> Tensor:
    """Fit each template to the patch in the same row, under the patch norm of `lp_fit`.

    Args:
        patches: `(N, n)`, NaN where invalid.
        templates: `(N, n)`, NaN where transparent.
        p: The exponent, in (0, 1].
        min_visible_fraction: The fraction of a template's pixels that must be valid in the patch.

    Returns:
        `(N, 3)` rows of cost, gain and offset. The offset is 0. For a flat patch, or one with too few valid pixels,
        the cost is infinite and the gain is NaN.
    """
    if should_use_triton(patches) and patches.dtype == torch.float32:
        from ftorch.kernels import lp_sums as kernel

        return kernel.fit_lp_pairs(patches, templates, p=p, min_visible_fraction=min_visible_fraction)
    gains, sums = _minimize_rows(patches, templates, None, p, 0.0)
    return normalize_pair_fits(
        patches, templates, sums, gains, torch.zeros_like(gains), p=p, min_visible_fraction=min_visible_fraction
    )


def normalize_pair_fits(
    patches: Tensor,
    templates: Tensor,
    sums: Tensor,
    gains: Tensor,
    offsets: Tensor,
    *,
    p: float,
    min_visible_fraction: float,
) -> Tensor:
    """The result of `fit_lp_pairs`, given the `(N,)` residual sums of any gains and offsets."""
    masked = patches + 0 * templates
    costs = sums / minimize_lp_residual(masked, masked.new_ones(1, masked.shape[1]), p=p, signed=True)[1][:, 0]
    is_visible = indicate_finite(masked).sum(1) >= min_visible_fraction * indicate_finite(templates).sum(1)
    is_defined = is_visible & (costs < torch.inf)
    return torch.stack([costs.where(is_defined, torch.inf), gains.where(is_defined, torch.nan), offsets], 1)


def get_chunk_size(reference: Tensor, row_size: int) -> int:
    """The number of rows that fit a CPU's cache or saturate a GPU, on the device of `reference`."""
    return max(1, (2**25 if reference.is_cuda else 2**17) // max(1, row_size))


def _minimize_all_pairs(
    x: Tensor, y: Tensor, upper_bounds: Tensor | None, p: float, min_factor: float
) -> tuple[Tensor, Tensor]:
    if upper_bounds is None and len(x) * y.numel() <= get_chunk_size(x, 1):
        rows, columns = (side.flatten(0, 1) for side in torch.broadcast_tensors(x[:, None], y))
        factors, sums = _minimize_rows(rows, columns, None, p, min_factor)
        return factors.view(len(x), len(y)), sums.view(len(x), len(y))
    factors = x.new_full((len(x), len(y)), torch.nan)
    if upper_bounds is None:
        sums, upper_bounds = torch.zeros_like(factors), torch.full_like(factors, torch.inf)
    else:  # a search first passes negative upper bounds at every position, and then real ones at a few
        sums = _compute_all_bounds(x, y, p, _FINE_BIN_COUNT if (upper_bounds >= 0).any() else _COARSE_BIN_COUNT)
    unpruned = (sums <= upper_bounds).nonzero()
    for chunk in unpruned.split(get_chunk_size(x, x.shape[1])) if len(unpruned) else ():
        rows, columns = pairs = chunk.unbind(1)
        factors[pairs], sums[pairs] = _minimize_rows(x[rows], y[columns], upper_bounds[pairs], p, min_factor)
    return factors, sums


def _minimize_rows(
    x: Tensor, y: Tensor, upper_bounds: Tensor | None, p: float, min_factor: float
) -> tuple[Tensor, Tensor]:
    """`(N,)` factors and sums for corresponding rows of `x` and `y`."""
    if x.shape[1] <= _MAX_ENUMERATED_LENGTH or x.numel() * x.shape[1] <= _MAX_ENUMERATED_TERMS:
        return _minimize_by_enumeration(x, y, p, min_factor)
    return _minimize_by_pruning(x, y, upper_bounds, p, min_factor)


def _compute_all_bounds(x: Tensor, y: Tensor, p: float, bin_count: int) -> Tensor:
    bounds = x.new_empty(len(x), len(y))
    pair_count = 2 * get_chunk_size(x, max(x.shape[1], bin_count))
    tile_width = max(1, min(len(y), int(pair_count**0.5)))
    tile_height = pair_count // tile_width
    for top, left in product(range(0, len(x), tile_height), range(0, len(y), tile_width)):
        rows, columns = slice(top, top + tile_height), slice(left, left + tile_width)
        bounds[rows, columns] = compute_pair_bounds(x[rows], y[columns], p, bin_count)
    return bounds


def _minimize_by_enumeration(x: Tensor, y: Tensor, p: float, min_factor: float) -> tuple[Tensor, Tensor]:
    """Evaluate every ratio."""
    ratios, weights, constant = _decompose_terms(x, y, p)
    candidates, chunk_size = ratios.clamp(min=min_factor), get_chunk_size(x, x.shape[1] ** 2)
    chunks = (rows.split(chunk_size) for rows in (candidates[..., None], ratios[:, None], weights[:, None]))
    sums, best = torch.cat([_evaluate_sums(c, r, w, p) for c, r, w in zip(*chunks, strict=True)]).min(1, keepdim=True)
    return candidates.gather(1, best)[:, 0], sums[:, 0] + constant


def _minimize_by_pruning(
    x: Tensor, y: Tensor, upper_bounds: Tensor | None, p: float, min_factor: float
) -> tuple[Tensor, Tensor]:
    """Evaluate the ratio with the lowest bound, then every ratio that this does not prune."""
    ratios, weights, constant = _decompose_terms(x, y, p)
    candidates = ratios.clamp(min=min_factor)
    bins = RatioBins.from_least_squares(x[:, None], y[:, None], min(x.shape[1], _MAX_BIN_COUNT))
    bounds = compute_candidate_bounds(bins, candidates[:, None, None], ratios[:, None, None], weights[:, None, None], p)
    bounds = bounds[:, 0, 0]
    incumbent = _evaluate_sums(candidates.gather(1, bounds.argmin(1, keepdim=True)), ratios, weights, p)
    bounds = bounds.add_(BOUND_SHRINKAGE * constant[:, None]).masked_fill_(_is_repeated_zero(candidates), torch.inf)
    incumbent = incumbent.add_(constant) if upper_bounds is None else upper_bounds.minimum(incumbent + constant)
    unpruned = bounds <= incumbent[:, None]
    for chunk in unpruned.nonzero().split(2 * get_chunk_size(x, x.shape[1])):
        rows, _ = entries = chunk.unbind(1)
        factors = candidates[entries][:, None]
        sums = _evaluate_sums(factors, ratios.index_select(0, rows), weights.index_select(0, rows), p)
        bounds[entries] = sums + constant[rows]
    sums, best = bounds.min(1, keepdim=True)
    return candidates.gather(1, best).where(unpruned.gather(1, best), torch.nan)[:, 0], sums[:, 0]


def _is_repeated_zero(candidates: Tensor) -> Tensor:
    """Zero replaces every negative or undefined ratio, and needs only one evaluation."""
    zeros = candidates == 0
    return zeros & (zeros.cumsum(1) > 1)


def _decompose_terms(x: Tensor, y: Tensor, p: float) -> tuple[Tensor, Tensor, Tensor]:
    """The ratios, their weights, and the sum of the terms independent of c. An undefined ratio is 0, of weight 0."""
    ratios = x / y
    defined = indicate_finite(ratios)
    constant = abs_pow_(x * (1 - defined) + y * 0, p).nansum(1)
    return ratios.nan_to_num_(0, 0, 0), abs_pow_(y.nan_to_num().mul_(defined), p), constant


def _evaluate_sums(factors: Tensor, ratios: Tensor, weights: Tensor, p: float) -> Tensor:
    """The sum of `w |c - r|^p` for each row. In this form a ratio's own term is exactly zero."""
    return abs_pow_(ratios - factors, p).mul_(weights).sum(-1)
