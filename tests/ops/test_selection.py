import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch.ops.sampling import sample_farthest_points
from ftorch.ops.topk import stable_topk


@given(
    st.lists(st.sampled_from([-math.inf, -2.5, -1e-3, 0.0, 1e-3, 7.0]), max_size=20),
    st.integers(0, 25),
    st.integers(1, 300),
)
def test_topk_equals_a_stable_sort(values, count, repeats):
    values = torch.tensor(values * repeats)[torch.randperm(len(values) * repeats)].tolist()
    expected = sorted(range(len(values)), key=lambda index: -values[index])[:count]
    assert stable_topk(torch.tensor(values), count).tolist() == expected


@given(st.integers(1, 12), st.integers(1, 6))
def test_farthest_points_equal_a_loop(point_count, count):
    points, expected = torch.randn(point_count, 3), [0]
    while len(expected) < count:
        expected.append(max(range(point_count), key=lambda index: (points[expected] - points[index]).norm(dim=1).min()))
    assert sample_farthest_points(points[None], count)[0].tolist() == expected
