"""The exact search: the lowest cost of any template at any position, by branch and bound."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ftorch.ops.contrast_correlation import list_overlapping
from ftorch.ops.lp_sums import get_chunk_size
from ftorch.pursuit.correlation_bounds import bound_least_squares_costs
from ftorch.pursuit.costs import COST, GAIN, CostFunction
from ftorch.pursuit.dictionary import TemplateGroup
from ftorch.pursuit.residual import Placements, Residual

_TEMPLATE = 3  # the column after those of a fit
_FIRST_ROUND_SIZE, _SPECULATIVE_ROUND_SIZE, _ROUND_GROWTH = 8, 1024, 4  # positions solved in each image


class ExactSearch:
    """For each position of each image, the best template's fit, or only a lower bound on its cost.

    A position is solved only once its bound is as low as the lowest known cost. Memory is six numbers for each
    position, however many templates there are.

    Args:
        residual: The images. After each change to them, call `update_window`.
        groups: The templates.
        cost: The cost to minimize.

    Attributes:
        bounds: `(B, positions)` lower bounds on the costs; infinite where a position is solved.
        costs: `(B, positions)` exact costs; infinite where a position is not.
        fits: `(B, positions, 4)` cost, gain, offset and template index; uninitialized where it is not.
    """

    def __init__(self, residual: Residual, groups: Sequence[TemplateGroup], *, cost: CostFunction) -> None:
        self.residual, self.groups, self.cost = residual, groups, cost
        height, width = residual.image_size
        self.row_count = height + 1 - min(group.size[0] for group in groups)
        self.column_count = width + 1 - min(group.size[1] for group in groups)
        self.position_count = self.row_count * self.column_count
        self.max_size = max(group.size[0] for group in groups), max(group.size[1] for group in groups)
        self.costs = residual.pixels.new_full((len(residual.pixels), self.position_count), torch.inf)
        self.fits = self.costs.new_empty(*self.costs.shape, 4)
        if cost.p == 2:
            images = residual.pixels[:, :height, :width]  # without the padding, since NaN makes the bounds slower
            self.bounds = self._bound_by_correlation(images, self.row_count, self.column_count).flatten(1)
        else:
            self.bounds = torch.empty_like(self.costs)
            indices = torch.arange(self.costs.numel(), device=self.costs.device)
            self._fit_positions(indices, self.costs.new_zeros(len(indices)) if cost.speculative else None)

    def find_best(self) -> Placements:
        """The lowest cost in each image. Ties go to the lowest position, and then to the lowest template index."""
        round_size = _SPECULATIVE_ROUND_SIZE if self.cost.speculative else _FIRST_ROUND_SIZE
        while self._solve_lowest_bounds(min(round_size, self.position_count)):
            round_size *= _ROUND_GROWTH
        costs, best = self.costs.min(1)
        is_match = costs < self.cost.match_threshold
        fits = self.fits[self.residual.batch, best].where(is_match[:, None], torch.nan)
        fits[:, COST] = costs.where(is_match, torch.inf)
        return Placements(
            positions=best // self.column_count * self.residual.row_stride + best % self.column_count,
            template_indices=fits[:, _TEMPLATE].nan_to_num().long(),
            fits=fits[:, :_TEMPLATE],
        )

    def update_window(self, positions: Tensor) -> None:
        """Bound again the positions that overlap the changed window at one of `(B,)` positions in each image."""
        residual, (max_height, max_width) = self.residual, self.max_size
        left, top = residual.convert_to_xy(positions).unbind(1)
        ys = list_overlapping(top, residual.window_size[0], max_height, self.row_count)
        xs = list_overlapping(left, residual.window_size[1], max_width, self.column_count)
        rows = residual.batch[:, None] * self.row_count + ys
        indices = (rows[:, :, None] * self.column_count + xs[:, None]).flatten()
        if self.cost.p == 2:
            crop_size = ys.shape[1] + max_height - 1, xs.shape[1] + max_width - 1
            crops = residual.read_windows(ys[:, :1] * residual.row_stride + xs[:, :1], crop_size)[:, 0]
            self.bounds.view(-1)[indices] = self._bound_by_correlation(crops, ys.shape[1], xs.shape[1]).flatten()
            self.costs.view(-1).index_fill_(0, indices, torch.inf)
        elif self.cost.speculative:
            self._fit_positions(indices, self.fits.new_full(indices.shape, self.cost.match_threshold))
        else:
            self._fit_positions(indices, None)

    def keep_images(self, rows: Tensor) -> None:
        """Drop every image whose index is not in `rows`."""
        self.bounds, self.costs, self.fits = self.bounds[rows], self.costs[rows], self.fits[rows]

    def _bound_by_correlation(self, images: Tensor, row_count: int, column_count: int) -> Tensor:
        """`(B, row_count, column_count)` lower bounds for p = 2, at the top-left positions of `images`."""
        bounds = images.new_full((len(images), row_count, column_count), torch.inf)
        for group in self.groups:
            crops = images[:, : row_count + group.size[0] - 1, : column_count + group.size[1] - 1]
            group_bounds = bound_least_squares_costs(crops, group, self.cost)
            bounds[:, : group_bounds.shape[1], : group_bounds.shape[2]].clamp_(max=group_bounds)
        return bounds

    def _solve_lowest_bounds(self, round_size: int) -> bool:
        """Solve up to `round_size` positions of each image that could still be the best. False if there are none."""
        upper_bounds = self.costs.amin(1).clamp_(max=self.cost.match_threshold)
        bounds, positions = self.bounds.topk(round_size, largest=False, sorted=False)
        batch, ranks = (bounds.isfinite() & (bounds <= upper_bounds[:, None])).nonzero().unbind(1)
        if self.cost.speculative:
            upper_bounds = upper_bounds.clamp(min=min(self.cost.match_threshold, 1))
        self._fit_positions(batch * self.position_count + positions[batch, ranks], upper_bounds[batch])
        return len(batch) > 0

    def _fit_positions(self, indices: Tensor, upper_bounds: Tensor | None) -> None:
        """Fit all templates at flat `indices` into `fits`: exactly, wherever the cost is at most the upper bound."""
        row_size = max(max(group.rows.shape[1], self.cost.trial_count * len(group.rows)) for group in self.groups)
        chunk_size = get_chunk_size(self.fits, row_size if self.cost.speculative else row_size // 8)
        for start in range(0, len(indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_bounds = None if upper_bounds is None else upper_bounds[chunk, None]
            fits = [self._fit_group(group, indices[chunk], chunk_bounds) for group in self.groups]
            self._store_fits(indices[chunk], fits[0] if len(fits) == 1 else _select_lowest(torch.stack(fits, 1)))

    def _store_fits(self, indices: Tensor, fits: Tensor) -> None:
        is_bound = fits[:, GAIN].isnan()
        self.bounds.view(-1)[indices] = fits[:, COST].where(is_bound, torch.inf)
        self.costs.view(-1)[indices] = fits[:, COST].masked_fill(is_bound, torch.inf)
        self.fits.view(-1, 4)[indices] = fits

    def _fit_group(self, group: TemplateGroup, indices: Tensor, upper_bounds: Tensor | None) -> Tensor:
        """`(N, 4)`: the group's best template at each index."""
        costs, gains, offsets = self.cost.fit_group(self._read_patches(indices, group.size), group, upper_bounds)
        fits = torch.stack([costs, gains, offsets, group.indices.to(costs.dtype).expand_as(costs)], 2)
        return _gather_fits(fits, costs.argmin(1))

    def _read_patches(self, indices: Tensor, size: tuple[int, int]) -> Tensor:
        """`(N, height * width)`, all NaN where a patch would extend past the image."""
        (height, width), (image_height, image_width) = size, self.residual.image_size
        batch, positions = indices // self.position_count, indices % self.position_count
        ys, xs = positions // self.column_count, positions % self.column_count
        patches = self.residual.pixels.unfold(1, height, 1).unfold(2, width, 1)[batch, ys, xs].flatten(1)
        if len(self.groups) > 1:
            patches.masked_fill_(((ys > image_height - height) | (xs > image_width - width))[:, None], torch.nan)
        return patches


def _select_lowest(fits: Tensor) -> Tensor:
    """The lowest cost of `(N, groups, 4)` fits. Ties go to the lowest template index."""
    is_lowest = fits[..., COST] == fits[..., COST].amin(1, keepdim=True)
    return _gather_fits(fits, fits[..., _TEMPLATE].where(is_lowest, torch.inf).argmin(1))


def _gather_fits(fits: Tensor, columns: Tensor) -> Tensor:
    return fits.gather(1, columns[:, None, None].expand(-1, 1, 4))[:, 0]
