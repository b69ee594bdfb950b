"""Lower bounds on the sum of `|x - c y|^p`, from a weighted histogram of the ratios `x / y`, without sorting.

For c within one bin, the terms of the other bins are concave, so their sum is minimal at one of that bin's two edges.
There each term is at least its weight times the distance to the near end of its own bin: one matrix product in all.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

BOUND_SHRINKAGE = 0.995
"""Bounds are multiplied by this, which covers their rounding even where matrix products have reduced precision."""

_MIN_RELATIVE_SPREAD = 1e-3  # of the center; a smaller spread is lost in float32 rounding
_BIN_OVERLAP = 1e-3  # of a bin; rounding may put a ratio this far into the next bin


def abs_pow_(values: Tensor, p: float) -> Tensor:
    """Compute `|values|^p` in place."""
    values = values.abs_()
    return values.rsqrt_().rsqrt_() if p == 0.25 else values.pow_(p)


def indicate_finite(values: Tensor) -> Tensor:
    """1.0 where a value is finite and 0.0 elsewhere. On a CPU, arithmetic is many times faster than `where`."""
    return (values * 0).add_(1).nan_to_num_()


@dataclass(frozen=True)
class RatioBins:
    """Bins that cover the real line and are narrowest near `centers`. Any centers and spreads give valid bounds."""

    centers: Tensor
    spreads: Tensor
    bin_count: int

    @classmethod
    def from_least_squares(cls, x: Tensor, y: Tensor, bin_count: int) -> "RatioBins":
        """For each pair of rows of `(..., N, n)` and `(..., T, n)`, bins centered on the least-squares factor."""
        filled_x, filled_y = x.nan_to_num(), y.nan_to_num()
        energies = indicate_finite(x) @ filled_y.square().mT
        centers = filled_x @ filled_y.mT / energies
        variances = filled_x.square() @ indicate_finite(y).mT / energies - centers.square()
        spreads = variances.maximum((_MIN_RELATIVE_SPREAD * centers).square()).sqrt()
        return cls(centers[..., None], 0.75 * spreads[..., None], bin_count)

    def bucketize_(self, ratios: Tensor) -> Tensor:
        """The bin index of each ratio, or `bin_count` for NaN. `ratios` is overwritten."""
        offsets = ratios.sub_(self.centers)
        indices = offsets.div_(offsets.abs().add_(self.spreads)).add_(1).mul_(self.bin_count / 2 - _BIN_OVERLAP / 4)
        return indices.nan_to_num_(self.bin_count).int()

    def compute_edge_bounds(self, ratios: Tensor, weights: Tensor, p: float) -> Tensor:
        """`(..., bin_count - 1)`: within a bin, the sum of `w |c - r|^p` is at least the lower value of its edges."""
        histograms = ratios.new_zeros(*ratios.shape[:-1], self.bin_count + 1)
        histograms.scatter_add_(-1, self.bucketize_(ratios), weights.expand_as(ratios))
        bounds = histograms @ _compute_edge_distances(self.bin_count, p, ratios.dtype, ratios.device)
        return bounds.mul_(BOUND_SHRINKAGE * self.spreads.pow(p)).nan_to_num_(posinf=0)


def compute_pair_bounds(x: Tensor, y: Tensor, p: float, bin_count: int) -> Tensor:
    """`(N, T)`: a lower bound on the minimal sum for every row of `(N, n)` with every row of `(T, n)`."""
    bins = RatioBins.from_least_squares(x, y, bin_count)
    edge_bounds = bins.compute_edge_bounds(x[:, None] / y, abs_pow_(y.nan_to_num(), p), p)
    return edge_bounds.amin(-1) + BOUND_SHRINKAGE * abs_pow_(x.nan_to_num(), p) @ (y == 0).to(x.dtype).T


def compute_candidate_bounds(bins: RatioBins, candidates: Tensor, ratios: Tensor, weights: Tensor, p: float) -> Tensor:
    """A lower bound on the sum of `w |c - r|^p` at each candidate c. All tensors are `(..., n)`."""
    edges = bins.compute_edge_bounds(ratios.clone(), weights, p)
    inner_bins = edges[..., 1:].minimum(edges[..., :-1])
    bin_bounds = torch.cat([edges[..., :1], inner_bins, edges[..., -1:], torch.zeros_like(edges[..., :1])], -1)
    return bin_bounds.gather(-1, bins.bucketize_(candidates.clone()))


@lru_cache(maxsize=16)
def _compute_edge_distances(bin_count: int, p: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`(bin_count + 1, bin_count - 1)`: the distance from each bin to each inner edge, in spreads, to the power `p`."""
    indices = torch.arange(bin_count, dtype=torch.float64, device=device)[:, None]
    starts, ends = _locate_edge(indices - _BIN_OVERLAP, bin_count), _locate_edge(indices + 1 + _BIN_OVERLAP, bin_count)
    distances = torch.maximum(starts - ends[:-1].T, starts[1:].T - ends).clamp(min=0)
    return torch.cat([distances**p, distances.new_zeros(1, bin_count - 1)]).to(dtype)


def _locate_edge(index: Tensor, bin_count: int) -> Tensor:
    """The offset from the center, in spreads, at a fractional bin index: the inverse of `bucketize_`."""
    fraction = (2 * index / bin_count - 1).clamp(-1, 1)
    return fraction / (1 - fraction.abs())
