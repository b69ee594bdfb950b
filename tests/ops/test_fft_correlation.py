from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv2d

from ftorch.ops import fft_correlation

filter_sides, margins = st.integers(1, 13), st.integers(0, 90)


@given(filter_sides, filter_sides, margins, margins, st.integers(1, 3), st.integers(1, 4))
def test_equals_direct_correlation(height, width, margin_y, margin_x, channel_count, chunk_size):
    images = torch.randn(2, channel_count, height + margin_y, width + margin_x, dtype=torch.float64)
    filters = torch.randn(3, channel_count, height, width, dtype=torch.float64)
    expected = conv2d(images, filters)
    actual = torch.full_like(expected, torch.nan)
    with mock.patch.object(fft_correlation, "get_chunk_size", return_value=chunk_size):
        for chunk, correlations in fft_correlation.correlate_fft(images, filters):
            actual[:, chunk] = correlations
    torch.testing.assert_close(actual, expected)
