from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch.ops import partition, partitioning


def enumerate_cuts(profile, parts, circular, weights, contrast=0.0, min_length=1):
    """The least objective of a (C, M) profile, with its cost, cuts and levels, by trying every set of cuts."""
    profile, weights, bins = profile.double().numpy(), weights.double().numpy(), profile.shape[1]
    options = []
    for cuts in combinations(range(bins), parts):
        runs = [[i % bins for i in range(a, b)] for a, b in zip(cuts, [*cuts[1:], cuts[0] + bins], strict=True)]
        if (cuts[0] and not circular) or min(map(len, runs)) < min_length:
            continue
        levels = [profile[:, run] @ weights[run] / weights[run].sum() for run in runs]
        cost = sum(((profile[:, r] - x[:, None]) ** 2 @ weights[r]).sum() for r, x in zip(runs, levels, strict=True))
        cuts = list(cuts if circular else cuts[1:])
        steps = sum(((profile[:, cut] - profile[:, cut - 1]) ** 2).sum() for cut in cuts)
        options.append((cost - contrast * steps, cost, cuts, [level.tolist() for level in levels]))
    return min(options)


@given(st.integers(0, 999), st.integers(2, 5), st.booleans(), st.sampled_from([0, 0.3]), st.integers(1, 2))
def test_equals_enumeration(seed, parts, circular, contrast, min_length):
    generator = torch.Generator().manual_seed(seed)
    profile = torch.randn(1 + seed % 3, 10 + seed % 2, generator=generator, dtype=torch.float64)
    weights = torch.rand(profile.shape[1], generator=generator, dtype=torch.float64) + 0.1
    options = {"circular": circular, "weights": weights, "contrast": contrast, "min_length": min_length}
    actual = partition(profile, parts, joint=True, **options)
    _, cost, cuts, levels = enumerate_cuts(profile, parts, **options)
    assert actual.cuts.tolist() == cuts
    assert actual.cost.item() == pytest.approx(cost, abs=1e-12)
    torch.testing.assert_close(actual.levels.T, torch.tensor(levels, dtype=torch.float64))


@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize("parts", [2, 3, 4])
def test_float32_is_exact_with_a_large_offset(parts, circular):
    profiles = torch.rand(6, 11) + 1000
    for profile, cost, cuts, _ in zip(profiles, *partition(profiles, parts, circular=circular), strict=True):
        _, min_cost, best, _ = enumerate_cuts(profile[None], parts, circular, torch.ones(11))
        assert cuts.tolist() == best
        assert cost.item() == pytest.approx(min_cost, rel=1e-5)


def test_ties_go_to_the_lowest_cuts():
    assert partition(torch.ones(7), 3, circular=True).cuts.tolist() == [0, 1, 2]
    assert partition(torch.ones(7), 3, circular=False, min_length=2).cuts.tolist() == [2, 4]


@pytest.mark.parametrize("circular", [False, True])
def test_extreme_sizes(circular):
    profiles = torch.rand(2, 3, 5)
    torch.testing.assert_close(partition(profiles, 1, circular=circular).levels, profiles.mean(-1, keepdim=True))
    torch.testing.assert_close(partition(profiles, 5, circular=circular).levels, profiles)
    assert partition(profiles[:0], 2, circular=circular).cuts.shape == (0, 3, 1 + circular)
    assert partition(torch.tensor([3]), 1, circular=circular).levels.tolist() == [3.0]


def test_bins_of_zero_weight_are_ignored():
    actual = partition(torch.tensor([1.0, 90, 1, 4, 4]), 2, circular=False, weights=torch.tensor([1, 0, 1, 1, 1]))
    assert (actual.cost.item(), actual.cuts.tolist(), actual.levels.tolist()) == (0, [3], [1, 4])


def test_nan_affects_only_its_profile():
    profiles = torch.rand(3, 8)
    clean = partition(profiles, 3, circular=True)
    profiles[1, 2] = torch.nan
    actual = partition(profiles, 3, circular=True)
    assert actual.cost[1].isnan()
    assert torch.equal(actual.cost[::2], clean.cost[::2])


def test_invariant_to_chunk_size_and_strides(monkeypatch):
    profiles = torch.rand(9, 20).T
    whole = partition(profiles.contiguous(), 3, circular=True)
    monkeypatch.setitem(partitioning._MAX_TABLE_SIZE, "cpu", 300)
    torch.testing.assert_close(partition(profiles, 3, circular=True), whole)


def test_gradients():
    profiles = torch.rand(2, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: partition(x, 3, circular=True)[::2], profiles)


def test_compiles_and_passes_opcheck():
    profiles = torch.rand(4, 9)
    compiled = torch.compile(partition, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(profiles, 3, circular=True), partition(profiles, 3, circular=True))
    torch.library.opcheck(partitioning.find_best_cuts, (profiles[:, None], profiles, None, 3, True, 1))


@pytest.mark.parametrize(
    ("shape", "parts", "message"),
    [((), 1, "shape"), ((3,), 4, "cannot split"), ((3,), 0, "cannot"), ((5000,), 2, "limit")],
)
def test_invalid_input_raises(shape, parts, message):
    with pytest.raises(ValueError, match=message):
        partition(torch.zeros(shape), parts, circular=False)
