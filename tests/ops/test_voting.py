import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch.ops import use_backend
from ftorch.ops.voting import (
    ANGLE_BIN_COUNT,
    BUCKET_CAPACITY,
    INVALID_KEY,
    MODEL_POINT_COUNT,
    build_hash_table,
    hash_point_pairs,
    vote_point_pairs,
)
from tests.kernels.harness import DEVICE, assert_compiles, record_launches


def make_pairs(reference_count, pair_count, key_count):
    """Few distinct keys and angles, so that buckets fill and votes tie."""
    keys = torch.randint(key_count, (reference_count, pair_count), dtype=torch.int32) * 97
    keys[torch.rand(keys.shape) < 0.2] = INVALID_KEY
    return keys, torch.randint(0, 4, keys.shape, dtype=torch.int16) * 9


def vote_in_loops(model_pairs, scene_pairs, peak_count):
    keys, angle_bins = (values.tolist() for values in model_pairs)
    entries = {
        (key, point, angle) for point, row in enumerate(keys) for key, angle in zip(row, angle_bins[point], strict=True)
    }
    rows = []
    for scene_keys, scene_angles in zip(*(values.tolist() for values in scene_pairs), strict=True):
        votes = Counter(
            (point, (scene_angle - angle) % ANGLE_BIN_COUNT)
            for scene_key, scene_angle in zip(scene_keys, scene_angles, strict=True)
            for key, point, angle in entries
            if key == scene_key != INVALID_KEY
        )
        peaks = {}
        for (point, angle), count in sorted(votes.items(), key=lambda item: (-item[1], item[0])):
            peaks.setdefault(point, (count, point, angle))
        rows.append([*peaks.values(), *[(0, 0, 0)] * peak_count][:peak_count])
    return torch.tensor(rows, dtype=torch.long).view(len(rows), peak_count, 3).permute(2, 0, 1)


@given(st.integers(0, 40), st.integers(0, 9), st.integers(1, 4))
def test_votes_equal_a_loop(reference_count, pair_count, peak_count):
    model_pairs, scene_pairs = make_pairs(7, 10, 12), make_pairs(reference_count, pair_count, 14)
    actual = vote_point_pairs(build_hash_table(*model_pairs), *scene_pairs, peak_count)
    assert torch.equal(actual, vote_in_loops(model_pairs, scene_pairs, peak_count))


def test_keys_equal_a_loop():
    offsets, normals = torch.randn(1, 3, 200) * 6, torch.nn.functional.normalize(torch.randn(1, 3, 200), dim=1)
    offsets[0, 0, :5] = math.nan
    keys, angle_bins = hash_point_pairs(offsets, normals, 1.0)
    for key, angle_bin, offset, normal in zip(keys[0], angle_bins[0], offsets[0].T, normals[0].T, strict=True):
        distance = float(offset.norm())
        if not 1 <= distance < 17:
            assert key == INVALID_KEY
            continue
        expected = math.floor(distance) - 1
        for cosine in (offset[2] / distance, offset @ normal / distance, normal[2]):
            expected = 13 * expected + round(math.degrees(math.acos(cosine)) / 15)
        assert key == expected
        assert angle_bin == round(math.atan2(offset[1], offset[0]) / math.tau * ANGLE_BIN_COUNT) % ANGLE_BIN_COUNT


def test_a_full_bucket_keeps_distinct_entries_from_all_over_the_model():
    table = build_hash_table(torch.zeros(500, 1, dtype=torch.int32), torch.zeros(500, 1, dtype=torch.int16))
    assert len(table[0].unique()) == BUCKET_CAPACITY
    assert table[0].max() - table[0].min() > 400
    assert (table[1:] == MODEL_POINT_COUNT - 1).all()


@pytest.mark.parametrize(("reference_count", "pair_count"), [(1, 1), (5, 37)])
def test_kernel_equals_the_reference(reference_count, pair_count):
    table, pairs = build_hash_table(*make_pairs(511, 3, 6)), make_pairs(2 * reference_count, pair_count, 7)
    arguments = table.to(DEVICE), *(values.to(DEVICE)[::2] for values in pairs), 3
    with use_backend("torch"):
        expected = vote_point_pairs(*arguments)
    with record_launches() as launches:
        assert torch.equal(vote_point_pairs(*arguments), expected)
    assert len(launches) == 1


def test_kernel_compiles():
    with record_launches(run=False) as launches:
        vote_point_pairs(
            *(values.to(DEVICE) for values in (build_hash_table(*make_pairs(3, 3, 3)), *make_pairs(2, 128, 3))), 2
        )
    assert_compiles(launches)


def test_opcheck():
    torch.library.opcheck(vote_point_pairs, (build_hash_table(*make_pairs(3, 3, 3)), *make_pairs(2, 5, 3), 2))
