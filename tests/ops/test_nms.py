import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch.ops.nms import apply_nms
from ftorch.ops.point_suppression import suppress_points


def apply_sequential_nms(conflicts, max_conflicts=0):
    kept = []
    for row in range(len(conflicts)):
        kept.append(sum(kept[other] and bool(conflicts[other, row]) for other in range(row)) <= max_conflicts)
    return kept


def test_chain_of_eight_rows_keeps_four():
    assert apply_nms(8, torch.arange(7), torch.arange(1, 8)).tolist() == [True, False] * 4


@pytest.mark.parametrize("max_conflicts", [0, 1, 3])
@given(st.integers(0, 40), st.floats(0, 1))
def test_nms_matches_the_sequential_algorithm(max_conflicts, row_count, density):
    conflicts = (torch.rand(row_count, row_count) < density).triu(1)
    earlier, later = conflicts.nonzero().T
    actual = apply_nms(row_count, earlier, later, max_conflicts=max_conflicts)
    assert actual.tolist() == apply_sequential_nms(conflicts, max_conflicts)


def test_cyclic_pairs_are_rejected():
    with pytest.raises(ValueError, match="cycle"):
        apply_nms(2, torch.tensor([0, 1]), torch.tensor([1, 0]))


@given(st.integers(0, 60))
def test_point_suppression_matches_a_loop_with_one_point_in_each_cell(point_count):
    cells = torch.randperm(100)[:point_count]
    xy = 2 * (torch.stack([cells % 10, cells // 10], 1) - 5 + 0.9 * torch.rand(point_count, 2))
    batch = torch.randint(2, (point_count,))
    conflicts = (((xy[:, None] - xy).norm(dim=2) <= 4) & (batch[:, None] == batch)).triu(1)
    assert suppress_points(batch, xy, 4).tolist() == apply_sequential_nms(conflicts)
    assert torch.equal(suppress_points(batch, xy, 4, greedy=False), ~conflicts.any(0))
