"""The window filters over concatenated levels."""

import math
from functools import partial
from itertools import product

import pytest
import torch

from ftorch.ops import levels as ops
from ftorch.ops.levels import Levels
from tests.kernels.harness import DEVICE
from tests.ops.parity import assert_kernel_equals_reference

SHAPES, CELL_SHAPES = ((15, 21), (4, 6), (1, 1)), ((5, 7), (2, 3), (1, 1))


def make_levels(channel_count):
    return Levels.from_images([torch.randn(2, channel_count, *shape, device=DEVICE) for shape in SHAPES])


def make_table_inputs():
    indices = Levels.from_images([torch.randint(40, (2, 1, *shape), device=DEVICE).int() for shape in SHAPES])
    return indices, torch.randint(29, (40, 5), device=DEVICE).byte()


def test_derivatives_follow_their_definition():
    levels = make_levels(1)
    image, actual = levels.split()[1][1, 0].tolist(), ops.differentiate_levels(levels, 0.7).split()[1][1]
    taps = {shift: math.exp(-0.5 * (shift / 0.7) ** 2) for shift in range(-2, 3)}

    def blur_pixel(y, x):
        terms = (taps[i] * taps[j] * image[min(max(y + i, 0), 3)][min(max(x + j, 0), 5)] for i in taps for j in taps)
        return sum(terms) / sum(taps.values()) ** 2

    for y, x in product(range(4), range(6)):
        expected = (
            blur_pixel(y, x + 1) - blur_pixel(y, x - 1),
            blur_pixel(y + 1, x) - blur_pixel(y - 1, x),
            blur_pixel(y, x),
        )
        assert actual[:, y, x].tolist() == pytest.approx(expected, abs=1e-5)


def test_pooled_table_rows_follow_their_definition():
    indices, table = make_table_inputs()
    actual = ops.pool_table_rows(indices, table, CELL_SHAPES)
    for image, cells, side in zip(indices.split(), actual.split(), (3, 2, 1), strict=True):
        rows, expected = table[image[1, 0]], torch.zeros_like(cells[1])
        for y, x in product(*map(range, rows.shape[:2])):
            expected[:, y // side, x // side] += rows[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].amax((0, 1))
        torch.testing.assert_close(cells[1], expected / side**2)


@pytest.mark.parametrize(
    ("op", "channel_count"),
    [
        (partial(ops.differentiate_levels, sigma=0.55), 1),
        (partial(ops.average_levels, side=5), 2),
        (ops.dilate_levels, 2),
        (partial(ops.pad_levels, padding=3), 2),
        (partial(ops.pool_levels, shapes=CELL_SHAPES), 2),
    ],
)
def test_filter_kernels_equal_the_references(op, channel_count):
    assert_kernel_equals_reference(partial(op, make_levels(channel_count)))


def test_the_table_kernel_equals_the_reference():
    assert_kernel_equals_reference(partial(ops.pool_table_rows, *make_table_inputs(), CELL_SHAPES))
