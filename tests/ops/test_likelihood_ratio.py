import math
from itertools import product

import numpy as np
import pytest
import torch

from ftorch.ops.likelihood_ratio import score_likelihood_ratios
from ftorch.pursuit import PursuitConfig

MODEL = PursuitConfig().likelihood_model


def make_pairs(height, width):
    """A noisy match with invalid pixels, a match at a subpixel shift, a flat template and an undefined one."""
    fitted = torch.rand(4, height, width).cumsum(2)
    patches = fitted + 0.1 * torch.randn_like(fitted)
    patches[0, 1::3, 1::2], fitted[0, 2:, -1] = torch.nan, torch.nan
    patches[1] = 0.65 * fitted[1] + 0.35 * fitted[1].roll(1, 0)
    fitted[2], fitted[3] = 0, torch.nan
    return patches, fitted


def list_differences(signal):
    """By pixel: its differences from the four causal neighbors, of which a missing one is the mean; and their count."""
    padded, differences = np.pad(signal, 1, constant_values=np.nan), {}
    for y, x in np.ndindex(signal.shape):
        values = signal[y, x] - np.array([padded[y, x], padded[y, x + 1], padded[y, x + 2], padded[y + 1, x]])
        if not np.isnan(values).all():
            differences[y, x] = np.nan_to_num(values, nan=np.nanmean(values)), np.isfinite(values).sum()
    return differences


def compute_log_ratios(patch, fitted):
    residual = (patch - fitted) / np.nanstd(fitted)
    null, alternative = list_differences((patch + 0 * fitted) / np.nanstd(fitted)), list_differences(residual)

    def list_window(y, x, radius):
        return [pixel for pixel in null if max(abs(pixel[0] - y), abs(pixel[1] - x)) <= radius]

    errors, log_ratios = {}, np.full(patch.shape, np.nan)
    for pixel in null:
        matrix = sum(np.outer(null[other][0], null[other][0]) for other in list_window(*pixel, 2)) / 25
        matrix += np.eye(4) * (MODEL.predictor_ridge * matrix.trace() / 4 + MODEL.noise_floor**2)
        weights = np.linalg.solve(matrix, np.ones(4))
        weights /= weights.sum()
        errors[pixel] = np.array([weights @ null[pixel][0], weights @ alternative[pixel][0], residual[pixel]]) ** 2
    for pixel in null:
        variances = np.mean([errors[other] for other in list_window(*pixel, 1)], 0) + MODEL.noise_floor**2
        ratio = variances[0] / min(variances[1], MODEL.noise_gain * variances[2])
        log_ratios[pixel] = 0.5 * null[pixel][1] / 4 * math.log(ratio)
    return log_ratios


@pytest.mark.parametrize(("height", "width"), list(product((1, 7), (2, 8))))
def test_equals_a_loop_over_pixels(height, width):
    patches, fitted = (images.double() for images in make_pairs(height, width))
    scores, log_ratios = score_likelihood_ratios(patches, fitted, MODEL, threshold=10)
    for index in range(2):
        expected = torch.from_numpy(compute_log_ratios(patches[index].numpy(), fitted[index].numpy()))
        torch.testing.assert_close(log_ratios[index], expected, equal_nan=True)
        total = (expected.clamp(min=MODEL.min_log_ratio) - MODEL.pixel_penalty).nansum()
        assert scores[index] == pytest.approx(float(total) / (10 + 0.5 * math.log(expected.isfinite().sum())))
    assert scores[2:].tolist() == [0, 0]


def test_subpixel_shifts_include_zero_and_ignore_the_units():
    patches, fitted = make_pairs(9, 9)
    unshifted = score_likelihood_ratios(patches, fitted, MODEL, threshold=10)[0]
    shifted = score_likelihood_ratios(255 * patches + 7, 255 * fitted + 7, MODEL, threshold=10, subpixel_shift=0.35)[0]
    assert shifted[0] == pytest.approx(float(unshifted[0]), rel=1e-3)
    assert shifted[1] > 3 * unshifted[1] > 0
