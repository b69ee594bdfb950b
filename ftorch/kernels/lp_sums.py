"""The minimal sum of `|x - c y|^p` over c, for every pair of rows. One warp solves one pair, a lane for each trial c.

The powers dominate the run time, so the kernel prunes them: the sums at 32 edges bound every interval between edges,
and only the ratios in unpruned intervals are evaluated. Only the two results are written to memory.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

_LANE_COUNT = 32
_SQRT_COUNTS = {1: 0, 0.5: 1, 0.25: 2}  # the exponents that repeated square roots compute
_BOUND_SHRINKAGE = 0.9995  # shrinks the bounds by more than their rounding


def minimize_lp_residual(
    values: Tensor, bases: Tensor, upper_bounds: Tensor | None, *, p: float, min_factor: float
) -> tuple[Tensor, Tensor]:
    """The kernel of `ftorch.ops.lp_sums.minimize_lp_residual`, for c >= `min_factor`."""
    factors, sums = (values.new_empty(len(values), len(bases)) for _ in range(2))
    if sums.numel():
        with torch.cuda.device_of(values):
            _minimize_lp_residual_kernel[(sums.numel(),)](
                values=values.contiguous(),
                bases=bases.contiguous(),
                upper_bounds=None if upper_bounds is None else upper_bounds.contiguous(),
                edges=_make_edges(values.device),
                factors=factors,
                sums=sums,
                basis_count=len(bases),
                length=values.shape[1],
                p=float(p),
                min_factor=min_factor,
                shrinkage=_BOUND_SHRINKAGE,
                SQRT_COUNT=_SQRT_COUNTS.get(p, -1),
                LANES=_LANE_COUNT,
                num_warps=1,
            )
    return factors, sums


def fit_lp_pairs(patches: Tensor, templates: Tensor, *, p: float, min_visible_fraction: float) -> Tensor:
    """The kernel of `ftorch.ops.lp_sums.fit_lp_pairs`."""
    fits = patches.new_empty(len(patches), 3)
    if len(patches):
        templates = templates.contiguous()
        with torch.cuda.device_of(patches):
            _fit_lp_pairs_kernel[(len(patches),)](
                patches=patches.contiguous(),
                templates=templates,
                supports=templates.clamp(1, 1),  # 1, or NaN where the template is
                edges=_make_edges(patches.device),
                fits=fits,
                length=patches.shape[1],
                p=float(p),
                min_visible_fraction=float(min_visible_fraction),
                shrinkage=_BOUND_SHRINKAGE,
                SQRT_COUNT=_SQRT_COUNTS.get(p, -1),
                LANES=_LANE_COUNT,
                num_warps=1,
            )
    return fits


@cache
def _make_edges(device: torch.device) -> Tensor:
    """From -inf to inf, in spreads from the least-squares factor, and densest where the minimum tends to be."""
    fractions = torch.linspace(-1, 1, _LANE_COUNT + 2, dtype=torch.float64, device=device)
    return (0.6 * fractions / (1 - fractions.abs())).float()


@triton.jit(do_not_specialize=["basis_count", "length"])
def _minimize_lp_residual_kernel(
    values: tl.tensor,
    bases: tl.tensor,
    upper_bounds: tl.tensor,
    edges: tl.tensor,
    factors: tl.tensor,
    sums: tl.tensor,
    basis_count: int,
    length: int,
    p: float,
    min_factor: float,
    shrinkage: float,
    SQRT_COUNT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    x, y = values + (pair // basis_count).to(tl.int64) * length, bases + (pair % basis_count).to(tl.int64) * length
    upper_bound = float("inf") if upper_bounds is None else tl.load(upper_bounds + pair)
    factor, min_sum = _minimize_pair(x, y, edges, length, p, min_factor, upper_bound, shrinkage, SQRT_COUNT, LANES)
    tl.store(factors + pair, factor)
    tl.store(sums + pair, min_sum)


@triton.jit(do_not_specialize=["length"])
def _fit_lp_pairs_kernel(
    patches: tl.tensor,
    templates: tl.tensor,
    supports: tl.tensor,
    edges: tl.tensor,
    fits: tl.tensor,
    length: int,
    p: float,
    min_visible_fraction: float,
    shrinkage: float,
    SQRT_COUNT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    x, y, support = patches + pair * length, templates + pair * length, supports + pair * length
    gain, min_sum = _minimize_pair(x, y, edges, length, p, 0.0, float("inf"), shrinkage, SQRT_COUNT, LANES)
    scale = _minimize_pair(x, support, edges, length, p, -float("inf"), float("inf"), shrinkage, SQRT_COUNT, LANES)[1]
    opaque_counts, visible_counts, entry = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32), 0
    while entry < length:
        entries = entry + tl.arange(0, LANES)
        is_opaque = tl.load(support + entries, entries < length, other=0.0) == 1
        value = tl.load(x + entries, is_opaque, other=float("nan"))
        opaque_counts += tl.where(is_opaque, 1.0, 0.0)
        visible_counts += tl.where(value == value, 1.0, 0.0)
        entry += LANES
    cost = tl.div_rn(min_sum, scale)
    is_defined = (cost < float("inf")) & (tl.sum(visible_counts) >= min_visible_fraction * tl.sum(opaque_counts))
    tl.store(fits + 3 * pair, tl.where(is_defined, cost, float("inf")))
    tl.store(fits + 3 * pair + 1, tl.where(is_defined, gain, float("nan")))
    tl.store(fits + 3 * pair + 2, 0.0)


@triton.jit
def _minimize_pair(
    x: tl.tensor,
    y: tl.tensor,
    edges: tl.tensor,
    length: int,
    p: float,
    min_factor: float,
    upper_bound: float,
    shrinkage: float,
    SQRT_COUNT: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple:
    """The optimal factor and its sum; or NaN and a lower bound, if that exceeds `upper_bound`."""
    lanes = tl.arange(0, LANES)
    center, spread, constant, first_zero = _compute_ratio_statistics(x, y, length, p, min_factor, SQRT_COUNT, LANES)
    low = center + spread * tl.load(edges + lanes)
    edge = center + spread * tl.load(edges + lanes + 1)
    high = center + spread * tl.load(edges + lanes + 2)
    total, below, above = _sum_at_edges(x, y, length, low, edge, high, p, SQRT_COUNT, LANES)
    below, above = tl.where(edge >= min_factor, below, float("inf")), tl.where(high >= min_factor, above, float("inf"))
    factor, min_sum = tl.full((), float("nan"), tl.float32), shrinkage * (tl.min(tl.minimum(below, above)) + constant)
    if min_sum <= upper_bound:
        incumbent = tl.min(tl.where(edge >= min_factor, total, float("inf")))
        left, right = shrinkage * below <= incumbent, shrinkage * above <= incumbent
        start = tl.min(tl.where(left, low, tl.where(right, edge, float("inf"))))
        end = tl.max(tl.where(right, high, tl.where(left, edge, -float("inf"))))
        factor, min_sum = _minimize_in_interval(x, y, length, start, end, first_zero, p, min_factor, SQRT_COUNT, LANES)
        min_sum += constant
    return factor, min_sum


@triton.jit
def _compute_ratio_statistics(
    x: tl.tensor, y: tl.tensor, length: int, p: float, min_factor: float, SQRT_COUNT: tl.constexpr, LANES: tl.constexpr
) -> tuple:
    """The ratios' center and spread, the terms independent of c, and the first entry whose candidate is zero."""
    xx, xy, yy = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    constant, first_zero, entry = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32) + length, 0
    while entry < length:
        entries = entry + tl.arange(0, LANES)
        ratios, denominators, constant_terms = _load_ratios(x, y, entries, length)
        numerators = ratios * denominators
        xx, xy, yy = xx + numerators * numerators, xy + numerators * denominators, yy + denominators * denominators
        constant += _abs_pow(constant_terms, p, SQRT_COUNT)
        first_zero = tl.minimum(first_zero, tl.where(tl.maximum(ratios, min_factor) == 0, entries, length))
        entry += LANES
    energy = tl.maximum(tl.sum(yy), 1e-37)
    center = tl.sum(xy) / energy
    spread = tl.sqrt(tl.maximum(tl.sum(xx) / energy - center * center, 1e-6 * center * center + 1e-37))
    finite = tl.abs(center) + spread < 1e30
    return tl.where(finite, center, 0.0), tl.where(finite, spread, 1.0), tl.sum(constant), tl.min(first_zero)


@triton.jit
def _sum_at_edges(
    x: tl.tensor,
    y: tl.tensor,
    length: int,
    low: tl.tensor,
    edge: tl.tensor,
    high: tl.tensor,
    p: float,
    SQRT_COUNT: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple:
    """At each edge: the total, the sum without the ratios in the interval below, and without those above."""
    total, below, above = tl.zeros_like(edge), tl.zeros_like(edge), tl.zeros_like(edge)
    entry = 0
    while entry < length:
        ratios, terms = _evaluate_terms(x, y, entry, length, edge, p, SQRT_COUNT, LANES)
        lower = ratios < edge[None, :]
        total += tl.sum(terms, 0)
        below += tl.sum(tl.where(lower & (ratios > low[None, :]), 0.0, terms), 0)
        above += tl.sum(tl.where(lower | (ratios >= high[None, :]), terms, 0.0), 0)
        entry += LANES
    return total, below, above


@triton.jit
def _minimize_in_interval(
    x: tl.tensor,
    y: tl.tensor,
    length: int,
    start: float,
    end: float,
    first_zero: int,
    p: float,
    min_factor: float,
    SQRT_COUNT: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple:
    """The best candidate from `start` to `end` and its sum, evaluating `LANES` candidates at a time in index order."""
    factor, min_sum = tl.zeros((), tl.float32), tl.full((), float("inf"), tl.float32)
    evaluated_count, candidate_count = 0, 1
    while evaluated_count < candidate_count:
        slots, trial_factors = evaluated_count + tl.arange(0, LANES), tl.zeros((LANES,), tl.float32)
        candidate_count, entry = 0, 0
        while entry < length:
            entries = entry + tl.arange(0, LANES)
            candidates = tl.maximum(_load_ratios(x, y, entries, length)[0], min_factor)
            is_candidate = (candidates >= start) & (candidates <= end) & ((candidates != 0) | (entries == first_zero))
            destinations = tl.where(is_candidate, candidate_count + tl.cumsum(is_candidate.to(tl.int32)) - 1, -1)
            trial_factors += tl.sum(tl.where(destinations[:, None] == slots[None, :], candidates[:, None], 0.0), 0)
            candidate_count, entry = candidate_count + tl.sum(is_candidate.to(tl.int32)), entry + LANES
        totals, entry = tl.where(slots < candidate_count, 0.0, float("inf")), 0
        while entry < length:
            totals += tl.sum(_evaluate_terms(x, y, entry, length, trial_factors, p, SQRT_COUNT, LANES)[1], 0)
            entry += LANES
        round_min, lane = tl.min(totals, 0, return_indices=True)
        factor = tl.where(
            round_min < min_sum, tl.sum(tl.where(slots == evaluated_count + lane, trial_factors, 0.0)), factor
        )
        min_sum, evaluated_count = tl.minimum(min_sum, round_min), evaluated_count + LANES
    return factor, min_sum


@triton.jit
def _evaluate_terms(
    x: tl.tensor,
    y: tl.tensor,
    entry: int,
    length: int,
    trial_factors: tl.tensor,
    p: float,
    SQRT_COUNT: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple:
    """A column of the ratios from index `entry` on, and their terms `w |c - r|^p` at each trial c."""
    ratios, denominators, _ = _load_ratios(x, y, entry + tl.arange(0, LANES), length)
    weights = _abs_pow(denominators, p, SQRT_COUNT)[:, None]
    return ratios[:, None], weights * _abs_pow(ratios[:, None] - trial_factors[None, :], p, SQRT_COUNT)


@triton.jit
def _load_ratios(x: tl.tensor, y: tl.tensor, entries: tl.tensor, length: int) -> tuple:
    """The ratios `x / y` and y, both 0 where the ratio is undefined; and x where that leaves a constant term."""
    numerators = tl.load(x + entries, entries < length, other=float("nan"))
    denominators = tl.load(y + entries, entries < length, other=float("nan"))
    ratios = tl.div_rn(numerators, denominators)
    defined, valid = tl.abs(ratios) < float("inf"), (numerators == numerators) & (denominators == denominators)
    return (
        tl.where(defined, ratios, 0.0),
        tl.where(defined, denominators, 0.0),
        tl.where(valid & ~defined, numerators, 0.0),
    )


@triton.jit
def _abs_pow(values: tl.tensor, p: float, SQRT_COUNT: tl.constexpr) -> tl.tensor:
    values = tl.abs(values)
    if SQRT_COUNT < 0:
        values = tl.exp2(p * tl.log2(values))
    else:
        for _ in tl.static_range(SQRT_COUNT):
            values = tl.sqrt(values)
    return values
