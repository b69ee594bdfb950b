import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from ftorch.ops.filters import box_mean, box_sum, find_peaks, gaussian_blur, max_filter

LENGTHS = st.integers(1, 12)
ODD_SIDES = st.integers(0, 8).map(lambda radius: 2 * radius + 1)


@given(LENGTHS, LENGTHS, st.floats(0.3, 3))
def test_gaussian_blur_matches_scipy(height, width, sigma):
    image = torch.randn(height, width, dtype=torch.float64)
    expected = ndimage.gaussian_filter(image.numpy(), sigma, mode="constant", radius=round(3 * sigma))
    np.testing.assert_allclose(gaussian_blur(image, sigma), expected, atol=1e-12)


@given(st.integers(0, 12), st.integers(0, 14))
def test_valid_box_sum_matches_a_loop(height, width):
    image = torch.rand(12, 14) > 0.5
    expected = [[image[y : y + height, x : x + width].sum() for x in range(15 - width)] for y in range(13 - height)]
    assert torch.equal(box_sum(image, (height, width), padding="valid"), torch.tensor(expected))


@given(LENGTHS, ODD_SIDES, ODD_SIDES)
def test_byte_box_sum_saturates_instead_of_overflowing(length, height, width):
    cells = torch.randint(0, 9, (length, 20, 2), dtype=torch.uint8)
    expected = ndimage.correlate(cells.long().numpy(), np.ones((height, width, 1)), mode="constant").clip(max=100)
    actual = box_sum(cells, (height, width), dims=(0, 1), max_value=100)
    assert actual.dtype == torch.uint8
    np.testing.assert_array_equal(actual, expected)


def test_centered_box_sum_rejects_even_sides():
    with pytest.raises(ValueError, match="size must be odd"):
        box_sum(torch.ones(4, 4), (3, 2))


@given(LENGTHS, LENGTHS, ODD_SIDES)
def test_box_mean_ignores_pixels_outside_the_image(height, width, side):
    image = torch.randn(height, width, dtype=torch.float64)
    expected = ndimage.generic_filter(image.numpy(), np.nanmean, side, mode="constant", cval=np.nan)
    np.testing.assert_allclose(box_mean(image, side), expected, atol=1e-12)


@given(LENGTHS, LENGTHS, ODD_SIDES, ODD_SIDES)
def test_max_filter_and_peaks_match_scipy(height, width, window_height, window_width):
    scores, size = torch.randint(-5, 5, (2, height, width)).float(), (window_height, window_width)
    expected = torch.from_numpy(ndimage.maximum_filter(scores.numpy(), (1, *size), mode="nearest"))
    assert torch.equal(max_filter(scores, size), expected)
    assert torch.equal(find_peaks(scores, size, threshold=1), (scores == expected) & (scores >= 1))
