"""Lower bounds on the least-squares cost at every position at once, by FFT. The search then solves only the lowest."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ftorch.ops.fft_correlation import correlate_fft
from ftorch.ops.filters import box_sum
from ftorch.ops.lp_bounds import indicate_finite
from ftorch.pursuit.costs import CostFunction
from ftorch.pursuit.dictionary import TemplateGroup

# The error of a sum, here and in the exact fit, as a fraction of the same sum over the whole image.
_RELATIVE_ERRORS = {torch.float32: 5e-7, torch.float64: 1e-13}
_MAX_ZERO_BOUND_COUNT = 64  # solving this many positions is faster than finding the flat windows


def bound_least_squares_costs(images: Tensor, group: TemplateGroup, cost: CostFunction) -> Tensor:
    """`(B, H - h + 1, W - w + 1)`: lower bounds on the group's lowest p = 2 cost in `(B, H, W)` images."""
    is_complete = not images.sum().isnan()
    levels = (images.mean((1, 2), keepdim=True) if is_complete else images.nanmean((1, 2), keepdim=True)).nan_to_num_()
    centered = images.double() - levels
    if not is_complete:
        centered.nan_to_num_()
    moments, levels = torch.stack([centered, centered.square()], 1), levels.double()
    energies = moments[:, 1].sum((1, 2), keepdim=True) + levels.square() * group.rows.shape[1]
    margins = _RELATIVE_ERRORS[torch.float64] * energies
    templates = group.rows.double()
    if cost.offset:
        templates = templates - templates.nanmean(1, keepdim=True)
    unit_templates = normalize(templates.nan_to_num(), eps=0).unflatten(1, group.size)

    bounds_by_support = []
    for index, support in enumerate(indicate_finite(group.supports).double().unflatten(1, group.size)):
        members = unit_templates[group.support_indices == index]
        sums, squares = _sum_over_support(moments, support).unbind(1)
        if is_complete:
            counts = support.sum()
            explained = _bound_explained_energy(centered.to(images.dtype), levels, energies, members, cost)
        else:
            valid = indicate_finite(images).double()
            counts = _sum_over_support(valid[:, None], support)[:, 0].round_()
            explained = _bound_masked_energy(centered, valid, levels, energies, sums / counts, counts, members, cost)
        if cost.additive:
            bounds = explained.neg_()
        else:
            variations = squares.addcmul(sums, sums / counts, value=-1)
            totals = variations if cost.offset else squares + levels * (2 * sums + levels * counts)
            bounds = (totals - margins).sub_(explained).clamp_(min=0).div_(variations.add_(margins)).nan_to_num_()
        if not is_complete:  # with a margin, since the exact fit compares in the images' dtype
            bounds.masked_fill_(counts + 0.5 < cost.min_visible_fraction * support.sum(), torch.inf)
        bounds_by_support.append(bounds.to(images.dtype))
    lowest = reduce(torch.minimum, bounds_by_support)
    # A flat patch has an infinite cost but the lowest possible bound, so a flat background would be solved everywhere.
    may_be_flat = cost.offset if cost.additive else lowest.numel() - lowest.count_nonzero() > _MAX_ZERO_BOUND_COUNT
    if may_be_flat:
        lowest.masked_fill_(_is_flat_window(images, group.size), torch.inf)
    return lowest


def _bound_explained_energy(
    centered: Tensor, levels: Tensor, energies: Tensor, unit_templates: Tensor, cost: CostFunction
) -> Tensor:
    """An upper bound on the energy that the best template explains at each position, in images without NaN."""
    best = centered.new_zeros(())
    for chunk, products in correlate_fft(centered[:, None], unit_templates[:, None]):
        if not cost.offset:
            products += (levels[..., None] * unit_templates[chunk].sum((1, 2), keepdim=True)).to(best.dtype)
        products = products.abs_() if cost.additive else products
        best = best.maximum(products.amax(1) if products.shape[1] > 1 else products[:, 0])
    return best.double().add_(_RELATIVE_ERRORS[centered.dtype] * energies.sqrt()).square_()


def _bound_masked_energy(
    centered: Tensor,
    valid: Tensor,
    levels: Tensor,
    energies: Tensor,
    patch_means: Tensor,
    counts: Tensor,
    unit_templates: Tensor,
    cost: CostFunction,
) -> Tensor:
    """The same with invalid pixels, where each template's sum and energy depend on the position too."""
    best, filters, batch_size = centered.new_zeros(()), unit_templates[:, None], len(valid)
    inputs = torch.cat([centered, valid])[:, None]
    margin = _RELATIVE_ERRORS[torch.float64] * valid[0].numel()
    product_margins = margin * energies.sqrt()[..., None]
    # The second input is doubled too, so that both generators split the filters equally.
    correlations = zip(correlate_fft(inputs, filters), correlate_fft(inputs, filters.square()), strict=True)
    for (_, linear), (_, quadratic) in correlations:
        products, template_sums, template_energies = linear[:batch_size], linear[batch_size:], quadratic[batch_size:]
        if cost.offset:
            products = products - patch_means[:, None] * template_sums
            template_energies = template_energies - template_sums.square() / counts[:, None]
        else:
            products = products + levels[..., None] * template_sums
        products = (products.abs_() if cost.additive else products.clamp_(min=0)).add_(product_margins)
        explained = products.square_().div_((template_energies - margin).clamp_(min=margin**2))
        best = best.maximum(explained.nan_to_num_().amax(1))
    return best


def _sum_over_support(images: Tensor, support: Tensor) -> Tensor:
    """The sum of `(B, C, H, W)` images over a `(h, w)` mask at each position."""
    if support.all():
        return box_sum(images, support.shape, padding="valid")
    [(_, sums)] = correlate_fft(images.flatten(0, 1)[:, None], support[None, None])
    return sums[:, 0].unflatten(0, images.shape[:2])


def _is_flat_window(images: Tensor, size: tuple[int, int]) -> Tensor:
    height, width = size
    changes_x, changes_y = images[..., 1:] != images[..., :-1], images[:, 1:] != images[:, :-1]
    counts_x = box_sum(changes_x.byte(), (height, width - 1), padding="valid", max_value=1)
    return counts_x + box_sum(changes_y.byte(), (height - 1, width), padding="valid", max_value=1) == 0
