"""The pixels of a patch that a fitted template explains, with a noise estimate that tolerates heavy occlusion."""

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_triton

_HALF_NORMAL_QUARTILE, _HALF_NORMAL_MEDIAN = 0.3186, 0.6745
_REFINEMENT_COUNT = 2


def find_inliers(
    patches: Tensor,
    fitted: Tensor,
    log_ratios: Tensor,
    *,
    sigmas: float,
    min_tolerance: float,
    log_ratio_threshold: float,
) -> Tensor:
    """The mask of the pixels with a small residual or a high log-likelihood ratio.

    The noise is first estimated from the lower quartile of the absolute residuals, and then twice from the median of
    those within the tolerance.

    Args:
        patches: `(N, h, w)`, NaN where invalid.
        fitted: `(N, h, w)` the templates times their gains, NaN where transparent.
        log_ratios: `(N, h, w)` from `score_likelihood_ratios`.
        sigmas: The tolerance, in standard deviations of the noise.
        min_tolerance: Its lower limit, as a fraction of the range of `fitted`.
        log_ratio_threshold: A pixel whose log ratio is above this is an inlier, whatever its residual.
    """
    quartile_factor, median_factor = sigmas / _HALF_NORMAL_QUARTILE, sigmas / _HALF_NORMAL_MEDIAN
    if should_use_triton(patches) and patches.dtype == torch.float32:
        from ftorch.kernels import inliers as kernel

        return kernel.find_inliers(
            patches,
            fitted,
            log_ratios,
            quartile_factor=quartile_factor,
            median_factor=median_factor,
            refinement_count=_REFINEMENT_COUNT,
            min_tolerance=min_tolerance,
            log_ratio_threshold=log_ratio_threshold,
        )
    errors, rows = (patches - fitted).abs(), fitted.flatten(1)
    sorted_errors = errors.flatten(1).nan_to_num(torch.inf, torch.inf).sort(1).values
    tolerances = sorted_errors.gather(1, sorted_errors.isfinite().sum(1, keepdim=True) // 4) * quartile_factor
    for _ in range(_REFINEMENT_COUNT):
        inlier_counts = torch.searchsorted(sorted_errors, tolerances, right=True)
        tolerances = sorted_errors.gather(1, inlier_counts // 2) * median_factor
    ranges = rows.nan_to_num(-torch.inf).amax(1, keepdim=True) - rows.nan_to_num(torch.inf).amin(1, keepdim=True)
    return (errors <= tolerances.maximum(min_tolerance * ranges)[..., None]) | (log_ratios > log_ratio_threshold)
