"""The inliers of one patch in one program. Order statistics come from a bisection on the bits, without sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 512


def find_inliers(
    patches: Tensor,
    fitted: Tensor,
    log_ratios: Tensor,
    *,
    quartile_factor: float,
    median_factor: float,
    refinement_count: int,
    min_tolerance: float,
    log_ratio_threshold: float,
) -> Tensor:
    """The kernel of `ftorch.ops.inliers.find_inliers`."""
    inliers = patches.new_empty(patches.shape, dtype=torch.bool)
    if len(patches):
        with torch.cuda.device_of(patches):
            _find_inliers_kernel[(len(patches),)](
                patches=patches.contiguous(),
                fitted=fitted.contiguous(),
                log_ratios=log_ratios.contiguous(),
                inliers=inliers,
                area=patches.shape[1] * patches.shape[2],
                quartile_factor=quartile_factor,
                median_factor=median_factor,
                min_tolerance=float(min_tolerance),
                log_ratio_threshold=float(log_ratio_threshold),
                REFINEMENT_COUNT=refinement_count,
                BLOCK=_BLOCK,
            )
    return inliers


@triton.jit(do_not_specialize=["area"])
def _find_inliers_kernel(
    patches: tl.tensor,
    fitted: tl.tensor,
    log_ratios: tl.tensor,
    inliers: tl.tensor,
    area: int,
    quartile_factor: float,
    median_factor: float,
    min_tolerance: float,
    log_ratio_threshold: float,
    REFINEMENT_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * area
    patch, template = patches + offset, fitted + offset
    valid_count = _count_errors(patch, template, area, float("inf"), BLOCK)
    tolerance = _select_error(patch, template, area, valid_count // 4, BLOCK) * quartile_factor
    for _ in range(REFINEMENT_COUNT):
        inlier_count = _count_errors(patch, template, area, tolerance, BLOCK)
        tolerance = _select_error(patch, template, area, inlier_count // 2, BLOCK) * median_factor
    tolerance = tl.maximum(tolerance, min_tolerance * _compute_range(template, area, BLOCK))
    start = 0
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        has_high_ratio = tl.load(log_ratios + offset + pixels, pixels < area, float("nan")) > log_ratio_threshold
        is_inlier = (_load_errors(patch, template, pixels, area) <= tolerance) | has_high_ratio
        tl.store(inliers + offset + pixels, is_inlier, pixels < area)
        start += BLOCK


@triton.jit
def _select_error(patch: tl.tensor, template: tl.tensor, area: int, rank: int, BLOCK: tl.constexpr) -> tl.tensor:
    """The error of this rank, from 0. Non-negative floats have the same order as their bits."""
    bits = tl.zeros((), tl.int32)
    for index in range(31):
        bit = 1 << (30 - index)
        largest_without_bit = tl.minimum(bits + (bit - 1), 0x7F800000).to(tl.float32, bitcast=True)  # at most infinity
        bits += tl.where(_count_errors(patch, template, area, largest_without_bit, BLOCK) <= rank, bit, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _count_errors(patch: tl.tensor, template: tl.tensor, area: int, max_error: float, BLOCK: tl.constexpr) -> tl.tensor:
    counts, start = tl.zeros((BLOCK,), tl.int32), 0
    while start < area:
        counts += (_load_errors(patch, template, start + tl.arange(0, BLOCK), area) <= max_error).to(tl.int32)
        start += BLOCK
    return tl.sum(counts)


@triton.jit
def _compute_range(template: tl.tensor, area: int, BLOCK: tl.constexpr) -> tl.tensor:
    minima, maxima, start = tl.full((BLOCK,), float("inf"), tl.float32), tl.full((BLOCK,), -float("inf"), tl.float32), 0
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        values = tl.load(template + pixels, pixels < area, float("nan"))
        minima, maxima = tl.where(values < minima, values, minima), tl.where(values > maxima, values, maxima)
        start += BLOCK
    return tl.max(maxima) - tl.min(minima)


@triton.jit
def _load_errors(patch: tl.tensor, template: tl.tensor, pixels: tl.tensor, area: int) -> tl.tensor:
    return tl.abs(tl.load(patch + pixels, pixels < area, float("nan")) - tl.load(template + pixels, pixels < area, 0.0))
