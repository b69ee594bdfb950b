import math

import pytest
import torch

from ftorch.ops.inliers import find_inliers

OPTIONS = {"sigmas": 3.0, "min_tolerance": 0.02, "log_ratio_threshold": 0.2}


def make_inputs(height, width):
    """A match that is 60% occluded, a noiseless one, and an undefined one; with random log ratios."""
    fitted = torch.rand(3, height, width)
    patches = (fitted + 0.01 * torch.randn_like(fitted)).where(torch.rand_like(fitted) > 0.6, torch.rand_like(fitted))
    patches[1] = fitted[1] + torch.randint(8, (height, width)).sub(5).clamp(min=0) * 0.015
    patches[0, 1::4, ::3], fitted[0, 2:, 0], fitted[2] = torch.nan, torch.nan, torch.nan
    return patches, fitted, torch.randn_like(fitted) / 10 + 0 * fitted


@pytest.mark.parametrize(("height", "width"), [(1, 1), (3, 4), (20, 20)])
def test_equals_a_loop_over_sorted_errors(height, width):
    patches, fitted, log_ratios = make_inputs(height, width)
    inliers = find_inliers(patches, fitted, log_ratios, **OPTIONS)
    for index, errors in enumerate((patches - fitted).abs()[:2]):
        values = sorted(error for error in errors.flatten().tolist() if not math.isnan(error))
        tolerance = 3 * values[len(values) // 4] / 0.3186
        for _ in range(2):
            tolerance = 3 * values[sum(value <= tolerance for value in values) // 2] / 0.6745
        opaque = fitted[index][fitted[index].isfinite()]
        tolerance = max(tolerance, 0.02 * (opaque.max() - opaque.min()))
        assert torch.equal(inliers[index], (errors <= tolerance) | (log_ratios[index] > 0.2))
    assert not inliers[2].any()


def test_separates_the_visible_half_from_the_occluder():
    fitted = torch.rand(1, 20, 20)
    patches = torch.cat([fitted[:, :10] + 0.01 * torch.randn(1, 10, 20), torch.rand(1, 10, 20)], 1)
    inliers = find_inliers(patches, fitted, torch.zeros_like(fitted), **OPTIONS).float()
    assert inliers[:, :10].mean() > 0.97
    assert inliers[:, 10:].mean() < 0.15
