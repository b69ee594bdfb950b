"""The exact split of a profile into constant runs, by dynamic programming."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_triton
from ftorch.ops.registry import register_op

MAX_BINS = 4096
_MAX_KERNEL_BINS = 128  # longer profiles are too much work for one thread each
_MAX_TABLE_SIZE = {"cpu": 2**19, "cuda": 2**26}  # entries at a time: within a core's cache, or enough to fill a GPU


class Partition(NamedTuple):
    """The `cost`, `cuts` and `levels` that `partition` returns."""

    cost: Tensor
    cuts: Tensor
    levels: Tensor


def partition(
    profiles: Tensor,
    parts: int,
    *,
    circular: bool,
    weights: Tensor | None = None,
    contrast: float = 0.0,
    min_length: int = 1,
    joint: bool = False,
) -> Partition:
    """Split each profile into `parts` constant runs with the least squared error.

    The result is exact, and ties go to the lowest cuts. Time grows as `parts * M**2` for an open profile and as
    `parts * M**3` for a circular one. `cost` and `levels` are differentiable, and NaN for a profile that holds NaN.
    See Bellman, "On the approximation of curves by line segments using dynamic programming", CACM 4, 1961.

    Args:
        profiles: `(..., M)`, with at most 4096 bins.
        parts: The number of runs.
        circular: Whether the last bin is next to the first, so that a run may wrap around.
        weights: `(..., M)` or `(M,)`, not negative: how much each bin counts.
        contrast: The paper's lambda. The cuts minimize the cost minus `contrast` times the squared steps at the cuts.
        min_length: The minimum number of bins in a run.
        joint: Take `profiles` as `(..., C, M)`, with C channels that share their cuts and add their costs.

    Returns:
        `cost` `(...)`, the sum of squared errors, without the contrast term. `cuts`, the first bin of each run,
        ascending: `(..., parts)` if circular, else `(..., parts - 1)`, without bin 0. `levels` `(..., parts)`, or
        `(..., C, parts)` if joint: the mean of each run, from the first cut if circular, else from bin 0.

    >>> partition(torch.tensor([5.0, 1, 2, 5, 5]), 2, circular=True)
    Partition(cost=tensor(0.5000), cuts=tensor([1, 3]), levels=tensor([1.5000, 5.0000]))
    """
    _check_arguments(profiles, parts, min_length, joint)
    values = profiles.to(torch.promote_types(profiles.dtype, torch.float32))
    values = values if joint else values[..., None, :]
    if weights is not None:
        weights = weights.to(values).expand_as(values[..., 0, :])[..., None, :]
    offset = _compute_mean(values, weights).detach()  # a large offset would cause cancellation in the sums of squares
    values = values - offset
    cuts = _find_cuts(values.detach(), weights, parts, circular, contrast, min_length)
    cost, levels = _fit_runs(values, weights, cuts)
    levels = levels + offset
    return Partition(cost, cuts if circular else cuts[..., 1:], levels if joint else levels[..., 0, :])


def _check_arguments(profiles: Tensor, parts: int, min_length: int, joint: bool) -> None:
    if profiles.ndim < 1 + joint:
        raise ValueError(f"profiles must have shape (..., {'C, ' * joint}M), not {tuple(profiles.shape)}")
    bins = profiles.shape[-1]
    if bins > MAX_BINS:
        raise ValueError(f"profiles: {bins:,} bins is more than the limit of {MAX_BINS:,}")
    if parts < 1 or min_length < 1 or parts * min_length > bins:
        raise ValueError(f"cannot split {bins} bins into {parts} parts of at least {min_length}")


def _compute_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return values.mean(-1, keepdim=True)
    return (values * weights).sum(-1, keepdim=True) / _replace_zeros(weights.sum(-1, keepdim=True))


def _replace_zeros(totals: Tensor) -> Tensor:
    return totals.masked_fill(totals == 0, 1)


def _find_cuts(
    values: Tensor, weights: Tensor | None, parts: int, circular: bool, contrast: float, min_length: int
) -> Tensor:
    *batch, channel_count, bins = values.shape
    values = values.reshape(-1, channel_count, bins).nan_to_num(0, 0, 0)
    weights = None if weights is None else weights.detach().reshape(-1, bins)
    rewards = contrast * (values - values.roll(1, -1)).square().sum(1) if contrast else None
    return find_best_cuts(values, weights, rewards, parts, circular, min_length).reshape(*batch, parts)


def _fit_runs(values: Tensor, weights: Tensor | None, cuts: Tensor) -> tuple[Tensor, Tensor]:
    bins = torch.arange(values.shape[-1], device=values.device)
    started_runs = torch.searchsorted(cuts, bins.expand(*cuts.shape[:-1], -1).contiguous(), right=True)
    runs = ((started_runs - 1) % cuts.shape[-1])[..., None, :].expand_as(values)
    weights = values.new_ones(()).expand_as(values) if weights is None else weights.expand_as(values)
    zeros = values.new_zeros(*values.shape[:-1], cuts.shape[-1])
    levels = zeros.scatter_add(-1, runs, values * weights) / _replace_zeros(zeros.scatter_add(-1, runs, weights))
    return ((values - levels.gather(-1, runs)).square() * weights).sum((-2, -1)), levels


def _dispatch_cuts(
    values: Tensor, weights: Tensor | None, rewards: Tensor | None, parts: int, circular: bool, min_length: int
) -> Tensor:
    """The `(N, parts)` first bins of the best runs of `(N, C, M)` values, given `(N, M)` weights and cut rewards."""
    profile_count, channel_count, bins = values.shape
    if profile_count == 0 or parts == 1:
        return values.new_zeros(profile_count, parts, dtype=torch.int64)
    if should_use_triton(values) and values.dtype == torch.float32 and bins <= _MAX_KERNEL_BINS:
        from ftorch.kernels import partitioning

        search, chunk_size = (
            partitioning.search_cuts,
            max(1, _MAX_TABLE_SIZE["cuda"] // (bins * max(channel_count, parts))),
        )
    else:
        search, chunk_size = search_cuts, max(1, _MAX_TABLE_SIZE["cpu" if values.is_cpu else "cuda"] // bins**2)
    cuts = []
    for rows in (slice(start, start + chunk_size) for start in range(0, profile_count, chunk_size)):
        sums, weight_sums = _compute_prefix_sums(values[rows], None if weights is None else weights[rows], circular)
        chunk_rewards = None if rewards is None else rewards[rows].T.contiguous()
        cuts.append(
            search(
                sums,
                weight_sums,
                chunk_rewards,
                bins=bins,
                parts=parts,
                start_count=bins if circular else 1,
                min_length=min_length,
            )
        )
    return torch.cat(cuts) if len(cuts) > 1 else cuts[0]


def _allocate_cuts(
    values: Tensor, weights: Tensor | None, rewards: Tensor | None, parts: int, *options: object
) -> Tensor:
    return values.new_empty(values.shape[0], parts, dtype=torch.int64)


find_best_cuts = register_op("find_best_cuts", _dispatch_cuts, _allocate_cuts)


def _compute_prefix_sums(values: Tensor, weights: Tensor | None, circular: bool) -> tuple[Tensor, Tensor]:
    """Sums from bin 0 of values `(C, L, N)` and of weights `(L, N or 1)`, over two periods if circular."""
    if weights is None:
        weights = torch.ones_like(values[:1, 0])
    else:
        values = values * weights[:, None]
        # Every run keeps a weight that survives rounding, so none divides by zero.
        weights = weights + 4 * torch.finfo(weights.dtype).eps * _replace_zeros(weights.sum(-1, keepdim=True))
    columns = values.permute(1, 2, 0), weights.T
    sums, weight_sums = (
        torch.cat([torch.zeros_like(column[..., :1, :]), *[column] * (1 + circular)], -2).cumsum(-2)
        for column in columns
    )
    return sums.contiguous(), weight_sums.contiguous()


def search_cuts(
    sums: Tensor,
    weight_sums: Tensor,
    rewards: Tensor | None,
    *,
    bins: int,
    parts: int,
    start_count: int,
    min_length: int,
) -> Tensor:
    """The reference implementation of the search, over first cuts below `start_count`.

    Profiles lie along the last axis.
    A run from bin i up to bin j gains (its sum)^2 / (its weight), and the least cost is the greatest total gain.
    `tails[n][a, i]` is the maximum gain of n + 1 runs from bin i around to a first cut at bin a.
    """
    inner = _tabulate_gains(sums, weight_sums, rewards, bins, slice(0, bins), min_length)
    tails = [_tabulate_gains(sums, weight_sums, rewards, bins, slice(bins, bins + start_count), min_length)]
    for _ in range(parts - 2):
        tails.append(_add_run(inner, tails[-1], min_length))
    totals = (inner[:, :start_count].transpose(0, 1) + tails[-1]).amax(1)
    cuts = [totals.max(0).indices]
    profile = torch.arange(sums.shape[-1], device=sums.device)
    for tail in reversed(tails):
        cuts.append((inner[:, cuts[-1], profile].T + tail[cuts[0], :, profile]).argmax(1))
    return torch.stack(cuts, 1)


def _tabulate_gains(
    sums: Tensor, weight_sums: Tensor, rewards: Tensor | None, bins: int, ends: slice, min_length: int
) -> Tensor:
    """The gain of each run, by its end, its first bin and its profile."""
    index = torch.arange(ends.stop, device=sums.device)
    is_too_short = (index[ends, None] - index[:bins] < min_length)[..., None]
    table = reduce(Tensor.add_, ((channel[ends, None] - channel[:bins]).square_() for channel in sums))
    table.div_((weight_sums[ends, None] - weight_sums[:bins]).abs_().add_(is_too_short)).add_(
        torch.where(is_too_short, -torch.inf, 0)
    )
    return table if rewards is None else table.add_(rewards)


def _add_run(inner: Tensor, tail: Tensor, min_length: int) -> Tensor:
    """A max-plus product that visits only cuts in ascending order: a sixth of the cube."""
    extended = torch.full_like(tail, -torch.inf)
    for cut in range(min_length, len(inner) - min_length):
        first_cuts, next_cuts = slice(cut - min_length + 1), slice(cut + min_length, None)
        extended[first_cuts, cut] = (tail[first_cuts, next_cuts] + inner[next_cuts, cut]).amax(1)
    return extended
