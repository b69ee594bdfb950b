from functools import partial

import pytest
import torch
from torch.nn import functional as F

from ftorch.ops.levels import Levels
from ftorch.ops.sparse_correlation import max_sparse_correlation
from tests.kernels.harness import DEVICE
from tests.ops.parity import assert_kernel_equals_reference

WINDOW_SIZE = 3


def make_inputs(shapes, device="cpu"):
    """Maps of 3 channels with windows at these shapes, and 2 groups of 5 templates of 6 taps."""
    maps = Levels.from_images([torch.randn(2, 3, height + 2, width + 2).to(device) for height, width in shapes])
    return maps, torch.randint(27, (2, 5, 6)).int().to(device), torch.randn(2, 5, 6).to(device)


def test_equals_the_maximum_of_dense_correlations(monkeypatch):
    monkeypatch.setattr("ftorch.ops.sparse_correlation._CPU_CHUNK_ELEMENTS", 2000)
    maps, taps, weights = make_inputs([(7, 70), (1, 1)])
    filters = torch.zeros(2, 5, 27).scatter_add_(2, taps.long(), weights).view(10, 3, 3, 3).permute(0, 3, 1, 2)
    expected = maps.map(lambda level: F.conv2d(level, filters).unflatten(1, (2, 5)).amax(2))
    torch.testing.assert_close(max_sparse_correlation(maps, taps, weights, WINDOW_SIZE), expected)


@pytest.mark.parametrize(("shapes", "program_count"), [([(1, 1)], 2048), ([(17, 33), (3, 4)], 8)])
def test_kernel_equals_the_reference(shapes, program_count, monkeypatch):
    monkeypatch.setattr("ftorch.kernels.sparse_correlation._MIN_PROGRAM_COUNT", program_count)
    assert_kernel_equals_reference(partial(max_sparse_correlation, *make_inputs(shapes, DEVICE), WINDOW_SIZE))
