from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch.ops import lp_fit, lp_sums
from ftorch.ops.lp_bounds import compute_pair_bounds
from tests.pursuit.equations import compute_fit

NORMS = ["patch", "paper"]
seeds, powers = st.integers(0, 2**31), st.sampled_from([0.05, 0.25, 0.5, 0.8, 1])


def make_edge_cases(seed, count, height, width):
    """Smooth, quantized or signed values, with zeros and NaN."""
    generator = torch.Generator().manual_seed(seed)
    values, uniform = torch.rand(2, count, height, width, generator=generator, dtype=torch.float64)
    values = [values, (values * 4).round() / 4, values - 0.5, 1000 + values][seed % 4]
    if seed % 3 == 0:
        values = values.masked_fill(uniform < 0.2, 0).masked_fill(uniform > 0.9, torch.nan)
    values[:, 0, 0], values[:, 0, 1] = values.nanmean() + 0.1, values.nanmean() + 0.4
    return values


@pytest.mark.parametrize("max_enumerated_length", [2, 100], ids=["pruned", "enumerated"])
@given(seeds, seeds, st.integers(1, 7), st.integers(2, 7), powers, st.sampled_from(NORMS))
def test_equals_enumeration(max_enumerated_length, patch_seed, template_seed, height, width, p, norm):
    patches, templates = make_edge_cases(patch_seed, 3, height, width), make_edge_cases(template_seed, 2, height, width)
    expected = [[compute_fit(patch, template, p, norm)[0] for template in templates] for patch in patches]
    with mock.patch.multiple(lp_sums, _MAX_ENUMERATED_LENGTH=max_enumerated_length, _MAX_ENUMERATED_TERMS=0):
        costs = lp_fit(patches, templates, p=p, norm=norm)[1]
    torch.testing.assert_close(costs, torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
def test_gain_and_cost_under_occlusion(norm, dtype, tolerance):
    templates = torch.rand(3, 12, 12, dtype=dtype)
    patches = 0.7 * templates + 0.01 * torch.randn_like(templates)
    patches[:, :4] = torch.rand(3, 4, 12)
    gains, costs = lp_fit(patches, templates, norm=norm)
    expected = torch.tensor(
        [compute_fit(*pair, 0.25, norm) for pair in zip(patches, templates, strict=True)], dtype=dtype
    )
    torch.testing.assert_close(torch.stack([costs.diag(), gains.diag()], 1), expected, rtol=tolerance, atol=0)
    assert (gains.diag() - 0.7).abs().max() < 0.02


@given(seeds, seeds, powers)
def test_pairs_equal_enumeration(patch_seed, template_seed, p):
    patches, templates = make_edge_cases(patch_seed, 4, 5, 6), make_edge_cases(template_seed, 4, 5, 6)
    patches[2], patches[3, 1:] = 0.5, torch.nan  # flat, and mostly invalid
    fits = lp_sums.fit_lp_pairs(patches.flatten(1), templates.flatten(1), p=p, min_visible_fraction=0.3)
    expected = [compute_fit(patches[index], templates[index], p, "patch")[0] for index in range(2)]
    assert fits[:, 0].tolist() == pytest.approx([*expected, torch.inf, torch.inf])
    assert fits[:, 1].isnan().tolist() == [False, False, True, True]


def test_no_gain_on_a_grid_beats_the_ratios():
    patch, template, gains = torch.rand(25).double(), torch.randn(25).double(), torch.linspace(0, 5, 20001)[:, None]
    min_sum = lp_sums.minimize_lp_residual(patch[None], template[None], p=0.5)[1]
    assert min_sum <= (patch - gains * template).abs().sqrt().sum(1).min() + 1e-12


@given(seeds, seeds, powers, st.sampled_from([1e-6, 1, 255]), st.sampled_from([0, 1e-6, 1e-3, 1]))
def test_bounds_never_exceed_the_sum(patch_seed, template_seed, p, scale, mismatch):
    y = make_edge_cases(patch_seed, 4, 6, 7).flatten(1).float()
    x = scale * (0.7 * y + mismatch * make_edge_cases(template_seed, 4, 6, 7).flatten(1).float())
    assert (compute_pair_bounds(x, y, p, 64) <= lp_sums.minimize_lp_residual(x, y, p=p, signed=True)[1]).all()


def test_bounds_are_tight_and_prune_only_sums_above_the_upper_bound():
    x, y = torch.rand(20, 256), torch.rand(3, 256)
    exact = lp_sums.minimize_lp_residual(x, y, p=0.25)[1]
    factors, sums = lp_sums.minimize_lp_residual(x, y, p=0.25, upper_bounds=exact * torch.tensor([0.9, 0.99, 1.0001]))
    assert factors[:, 0].isnan().all()
    assert ((sums <= exact) & (sums > 0.95 * exact)).all()
    assert torch.equal(sums[:, 2], exact[:, 2])


@pytest.mark.parametrize("norm", NORMS)
def test_no_match_has_gain_zero(norm):
    templates = torch.rand(1, 5, 5) + 0.1
    gains, costs = lp_fit(torch.cat([-templates, 0 * templates, torch.nan * templates]), templates, norm=norm)
    assert gains.tolist() == [[0], [0], [0]]
    assert not costs.isnan().any()


def test_flat_patch_costs_infinity_and_poor_match_has_gain_zero():
    gains, costs = lp_fit(torch.stack([torch.full((6, 6), 0.3), 1 + torch.rand(6, 6) / 100]), torch.rand(1, 6, 6))
    assert costs[0] == torch.inf
    assert 1 < costs[1] < torch.inf
    assert not gains.any()


@pytest.mark.parametrize("norm", NORMS)
def test_scaling_a_template_changes_only_its_gain(norm):
    templates = torch.rand(2, 6, 6).double()
    patches = templates + torch.rand(2, 6, 6) / 20
    (gains, costs), scaled = lp_fit(patches, templates, norm=norm), lp_fit(patches, 255 * templates, norm=norm)
    torch.testing.assert_close(scaled, (gains / 255, costs))


@pytest.mark.parametrize(
    ("templates", "options", "message"),
    [
        (torch.rand(1, 3, 3), {"p": 1.5}, "p must be"),
        (torch.rand(1, 3, 3), {"p": 0}, "p must be"),
        (torch.rand(1, 3, 3), {"p": torch.nan}, "p must be"),
        (torch.rand(1, 3, 3), {"norm": "l2"}, "norm must be"),
        (torch.rand(1, 3, 4), {}, "patches must have shape"),
        (torch.stack([torch.rand(3, 3), torch.zeros(3, 3)]), {}, "template 1 is empty"),
        (torch.full((1, 3, 3), 0.1), {"norm": "paper"}, "template 0 is flat"),
    ],
)
def test_rejects_invalid_arguments(templates, options, message):
    with pytest.raises(ValueError, match=message):
        lp_fit(torch.rand(2, 3, 3), templates, **options)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("patch_count", "template_count"), [(0, 2), (2, 0)])
def test_empty_inputs(norm, patch_count, template_count):
    gains, costs = lp_fit(torch.rand(patch_count, 2, 2), torch.rand(template_count, 2, 2), norm=norm)
    assert gains.shape == costs.shape == (patch_count, template_count)


def test_one_pixel_and_integers():
    assert lp_fit(torch.ones(1, 1, 1), torch.ones(1, 1, 1))[1] == torch.inf
    template = torch.tensor([[[10, 20, 70]]], dtype=torch.uint8)
    assert [value.item() for value in lp_fit(2 * template, template)] == [2, 0]


def test_same_for_any_chunk_layout_and_precision_setting(monkeypatch):
    patches, templates = torch.rand(9, 11, 11), torch.rand(3, 11, 11)
    expected = lp_fit(patches, templates)
    monkeypatch.setattr(lp_sums, "get_chunk_size", lambda *_: 5)
    with torch.autocast("cpu"):
        torch.testing.assert_close(lp_fit(patches.mT.contiguous().mT, templates), expected, rtol=0, atol=0)


@pytest.mark.parametrize("norm", NORMS)
def test_opcheck_and_compile(norm):
    patches, templates = torch.rand(3, 4, 4), torch.rand(2, 4, 4, requires_grad=True)
    torch.library.opcheck(torch.ops.ftorch.lp_factors, (patches[0], patches[1, :2], 0.5, norm))
    compiled = torch.compile(lp_fit, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(patches, templates, norm=norm), lp_fit(patches, templates, norm=norm))
