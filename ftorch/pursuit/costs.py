"""The cost of a template on a patch, for each combination of `p`, `norm` and `offset`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.core.checks import check_choice
from ftorch.ops.lp import NORMS, compute_paper_scales, compute_patch_scales, normalize_sums
from ftorch.ops.lp_bounds import abs_pow_, indicate_finite
from ftorch.ops.lp_sums import fit_lp_pairs, get_chunk_size, minimize_lp_residual, normalize_pair_fits
from ftorch.pursuit.dictionary import TemplateGroup

COST, GAIN, OFFSET = range(3)
"""The columns of a fit."""

_ROUNDING_MARGIN = 1.0001  # exceeds the relative rounding error of any sum or quotient here
_MEDIAN_SAMPLE_SIZE = 40
_PIXEL_PAIR_COUNT = 32
_PAIR_STRIDE = 13  # coprime to the pair count, so it permutes the bright pixels


class Fits(NamedTuple):
    """Each `(N, T)`. Where the gain is NaN, the cost is only a lower bound."""

    costs: Tensor
    gains: Tensor
    offsets: Tensor


@dataclass(frozen=True, kw_only=True)
class CostFunction:
    """The cost that a pursuit minimizes.

    Attributes:
        p: The exponent: in (0, 1], or 2.
        norm: `"patch"` or `"paper"`.
        offset: Whether a brightness offset is fitted as well as a gain.
        additive: Whether matches are subtracted. With p = 2 the cost is then minus the energy removed.
        min_visible_fraction: The cost is infinite where a smaller fraction of the template covers valid pixels.
        speculative: Whether to solve more fits than needed, in fewer rounds. That suits a GPU; results are the same.
    """

    p: float
    norm: str = "patch"
    offset: bool = False
    additive: bool = False
    min_visible_fraction: float
    speculative: bool = False

    def __post_init__(self) -> None:
        check_choice(self.norm, "norm", NORMS)
        if not (0 < self.p <= 1 or self.p == 2):
            raise ValueError(f"p must be above 0 and at most 1, or else 2, not {self.p}")
        if self.norm == "paper" and (self.offset or self.p == 2):
            raise ValueError('norm="paper" takes neither p=2 nor an offset')

    @property
    def match_threshold(self) -> float:
        """Only a cost below this is a match."""
        if self.norm == "paper":
            return math.inf
        return 0.0 if self.p == 2 and self.additive else 1.0

    @property
    def supports_candidates(self) -> bool:
        """Whether `fit_pairs`, and so the candidate search and reranking, apply."""
        return self.norm == "patch" and self.p != 2

    @property
    def trial_count(self) -> int:
        """The number of fits that are held in memory for each patch and template."""
        return _PIXEL_PAIR_COUNT if self.offset and self.p != 2 else 1

    def fit_group(self, patches: Tensor, group: TemplateGroup, upper_bounds: Tensor | None) -> Fits:
        """Fit every template of `group` to every patch.

        Args:
            patches: `(N, n)`.
            group: The templates.
            upper_bounds: `(N, 1)`. Costs up to these are exact. With None, every cost may be a lower bound.
        """
        if self.p == 2:
            return self._fit_least_squares(patches, group)
        if self.norm == "paper":
            return self._fit_paper_norm(patches, group, upper_bounds)
        return self._fit_patch_norm(patches, group, upper_bounds)

    def fit_pairs(self, patches: Tensor, templates: Tensor) -> Tensor:
        """`(N, 3)`: the fit of each `(N, n)` template to the patch in the same row. See `supports_candidates`."""
        if not self.offset:
            return fit_lp_pairs(patches, templates, p=self.p, min_visible_fraction=self.min_visible_fraction)
        template_indices = torch.arange(len(templates), device=templates.device)[:, None]
        sums, gains, offsets = _fit_through_pixel_pairs(patches, templates, template_indices, self.p)
        return normalize_pair_fits(
            patches,
            templates,
            sums=sums[:, 0],
            gains=gains[:, 0],
            offsets=offsets[:, 0],
            p=self.p,
            min_visible_fraction=self.min_visible_fraction,
        )

    def _fit_patch_norm(self, patches: Tensor, group: TemplateGroup, upper_bounds: Tensor | None) -> Fits:
        """The exact denominator costs as much as a fit, so a CPU computes it only where its bound does not prune."""
        if self.speculative:
            scales = compute_patch_scales(patches, group.supports, self.p)
        else:
            stride = 1 if upper_bounds is not None else patches.shape[1] // _MEDIAN_SAMPLE_SIZE | 1
            scales = _bound_patch_scales(patches, group.supports, self.p, stride)
        visible_counts = self._count_visible_pixels(indicate_finite(patches), group)
        scales = scales.where(scales * visible_counts > 0, torch.nan)[:, group.support_indices]
        max_sums = _scale_upper_bounds(upper_bounds, scales)
        if self.offset:
            template_indices = torch.arange(len(group.rows), device=patches.device).expand(len(patches), -1)
            sums, gains, offsets = _fit_through_pixel_pairs(patches, group.rows, template_indices, self.p)
        else:
            gains, sums = minimize_lp_residual(patches, group.rows, p=self.p, upper_bounds=max_sums)
            offsets = torch.zeros_like(gains)
        if not self.speculative:
            unpruned = (sums <= max_sums).any(1)
            exact_scales = compute_patch_scales(patches[unpruned], group.supports, self.p)[:, group.support_indices]
            scales[unpruned] = exact_scales + 0 * scales[unpruned]  # keeps NaN
            gains[~unpruned] = torch.nan
        return Fits(costs=normalize_sums(sums, scales), gains=gains, offsets=offsets)

    def _fit_paper_norm(self, patches: Tensor, group: TemplateGroup, upper_bounds: Tensor | None) -> Fits:
        """The paper's cost per pixel, so that small and mostly explained templates have no advantage."""
        visible_counts = self._count_visible_pixels(indicate_finite(patches), group)[:, group.support_indices]
        scales = visible_counts * compute_paper_scales(group.rows, self.p)
        max_sums = _scale_upper_bounds(upper_bounds, scales)
        inverse_gains, sums = minimize_lp_residual(group.rows, patches, p=self.p, upper_bounds=max_sums.T)
        costs = normalize_sums(sums.T, scales).masked_fill_(inverse_gains.T == 0, torch.inf)
        return Fits(costs=costs, gains=inverse_gains.T.reciprocal(), offsets=torch.zeros_like(costs))

    def _fit_least_squares(self, patches: Tensor, group: TemplateGroup) -> Fits:
        """The moments are float64, since they cancel badly in float32."""
        valid, x = indicate_finite(patches), patches.nan_to_num().double()
        y, supports = group.rows.nan_to_num().double().T, indicate_finite(group.supports).double().T
        sum_y, yy = (valid.double() @ torch.cat([y, y.square()], 1)).chunk(2, 1)
        xy, sum_x, xx = x @ y, (x @ supports)[:, group.support_indices], (x * x @ supports)[:, group.support_indices]
        visible_counts = self._count_visible_pixels(valid, group)[:, group.support_indices]
        centered_xx = _mask_cancellation(xx - sum_x.square() / visible_counts, xx)
        if self.offset:
            xx, xy = centered_xx, xy - sum_x * sum_y / visible_counts
            yy = _mask_cancellation(yy - sum_y.square() / visible_counts, yy)
        gains = xy / yy if self.additive else (xy / yy).clamp(min=0)
        costs = -gains * xy if self.additive else normalize_sums((xx - gains * xy).clamp(min=0), centered_xx)
        costs = costs.where((xx + visible_counts + costs).isfinite(), torch.inf)
        offsets = (sum_x - gains * sum_y) / visible_counts if self.offset else torch.zeros_like(gains)
        return Fits(costs=costs.to(patches.dtype), gains=gains.to(patches.dtype), offsets=offsets.to(patches.dtype))

    def _count_visible_pixels(self, valid: Tensor, group: TemplateGroup) -> Tensor:
        """`(N, G)`: the valid pixels of each patch in each support, or NaN below `min_visible_fraction`."""
        supports = indicate_finite(group.supports)
        counts = valid @ supports.T
        return counts.where(counts >= self.min_visible_fraction * supports.sum(1), torch.nan)


def _mask_cancellation(difference: Tensor, total: Tensor) -> Tensor:
    """NaN where `difference` is within the float64 rounding error of `total`."""
    return difference.where(difference > 1e-13 * total, torch.nan)


def _scale_upper_bounds(upper_bounds: Tensor | None, scales: Tensor) -> Tensor:
    """Convert upper bounds on costs to upper bounds on sums. None gives negative bounds, which prune every pair."""
    return scales * (-1 if upper_bounds is None else upper_bounds * _ROUNDING_MARGIN)


def _bound_patch_scales(patches: Tensor, supports: Tensor, p: float, stride: int) -> Tensor:
    """An upper bound on `compute_patch_scales`: the residual about the median of every `stride`-th pixel."""
    scales = []
    for chunk in patches.split(get_chunk_size(patches, supports.numel())):
        masked = chunk[:, None] * supports
        medians = masked[..., ::stride].nanmedian(2, keepdim=True).values.nan_to_num_()
        scales.append(abs_pow_(masked.sub_(medians), p).nansum(2))
    return torch.cat(scales) * _ROUNDING_MARGIN


def _fit_through_pixel_pairs(x: Tensor, y: Tensor, template_indices: Tensor, p: float) -> tuple[Tensor, Tensor, Tensor]:
    """The best fit `c y + b`, with c > 0, that passes through one dark and one bright pixel of the template.

    Returns:
        `(sums, gains, offsets)` for each row of `x` with each of its `(N, K)` `template_indices` into `y`.
    """
    dark, bright = _select_pixel_pairs(y)
    x_dark, x_bright = (x[:, None].take_along_dim(pixels[template_indices], 2) for pixels in (dark, bright))
    y_dark, y_bright = (y.gather(1, pixels)[template_indices] for pixels in (dark, bright))
    gains = (x_bright - x_dark) / (y_bright - y_dark)
    offsets = x_dark - gains * y_dark
    sums = torch.full_like(gains, torch.inf)
    for chunk in (gains > 0).nonzero().split(2 * get_chunk_size(x, x.shape[1])):
        rows, columns, _ = trials = chunk.unbind(1)
        fitted = y.index_select(0, template_indices[rows, columns])
        residuals = fitted.mul_(gains[trials][:, None]).add_(offsets[trials][:, None]).sub_(x.index_select(0, rows))
        sums[trials] = abs_pow_(residuals, p).nansum(1)
    sums, best = sums.min(2, keepdim=True)
    return sums[..., 0], gains.gather(2, best)[..., 0], offsets.gather(2, best)[..., 0]


def _select_pixel_pairs(templates: Tensor) -> tuple[Tensor, Tensor]:
    """Two `(T, pairs)` indices: the darkest two thirds of the pixels below the mean, and the brightest above it."""
    order = templates.argsort(dim=1, stable=True)  # NaN sorts last
    pixel_counts = templates.isfinite().sum(1, keepdim=True)
    dark_counts = (templates < templates.nanmean(1, keepdim=True)).sum(1, keepdim=True).clamp(min=1)
    pair_indices = torch.arange(_PIXEL_PAIR_COUNT, device=templates.device)
    permuted_indices = pair_indices * _PAIR_STRIDE % _PIXEL_PAIR_COUNT
    dark_ranks = 2 * pair_indices * dark_counts // (3 * _PIXEL_PAIR_COUNT)
    bright_ranks = pixel_counts - 1 - 2 * permuted_indices * (pixel_counts - dark_counts) // (3 * _PIXEL_PAIR_COUNT)
    return order.gather(1, dark_ranks), order.gather(1, bright_ranks)
