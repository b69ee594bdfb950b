import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ftorch import matching_pursuit
from ftorch.ops import lp_fit
from ftorch.pursuit import PursuitConfig
from ftorch.pursuit import search as search_module
from ftorch.pursuit.correlation_bounds import bound_least_squares_costs
from ftorch.pursuit.costs import COST, CostFunction
from ftorch.pursuit.dictionary import Dictionary, stack_templates
from ftorch.pursuit.residual import Residual
from ftorch.pursuit.search import ExactSearch

seeds = st.integers(0, 10**6)


def make_search(images, templates, *, p=0.25, **options):
    values, masks, sizes = stack_templates(templates)
    dictionary = Dictionary.from_stack(values, masks, sizes, PursuitConfig().contrast_encoding)
    cost = CostFunction(p=p, min_visible_fraction=0.3, **options)
    return ExactSearch(Residual(images, dictionary), dictionary.groups, cost=cost)


def make_mixed_templates(sizes, dtype):
    templates = [torch.rand(size, dtype=dtype) for size in sizes]
    templates[2][:2, :2] = torch.nan
    return templates


def corrupt_windows(search, positions):
    """Scale the pixels of one window in each image at random, and mask half of them."""
    windows = search.residual.read_windows(positions[:, None], search.residual.window_size)[:, 0]
    windows = (windows * torch.rand_like(windows)).where(torch.rand_like(windows) < 0.5, torch.nan)
    search.residual.write_windows(positions, windows)
    search.update_window(positions)


def find_lowest_cost(image, templates, p, norm):
    """The lowest (cost, y, x, template) of the whole cost map."""
    minima = []
    for index, template in enumerate(templates):
        windows = image.unfold(0, template.shape[0], 1).unfold(1, template.shape[1], 1)
        patches = windows.flatten(0, 1)
        gains, costs = (column[:, 0] for column in lp_fit(patches, template[None], p=p, norm=norm))
        visible_counts = (patches + template).isfinite().sum((1, 2))
        costs = costs / visible_counts if norm == "paper" else costs
        is_match = (gains > 0) & (visible_counts >= 0.3 * template.isfinite().sum())
        cost, position = costs.where(is_match, torch.inf).min(0)
        minima.append((float(cost), *divmod(int(position), windows.shape[1]), index))
    return min(minima)


@settings(max_examples=15)
@given(seeds, st.sampled_from([0.1, 0.25, 0.5, 1]), st.sampled_from(["patch", "paper"]), st.booleans())
def test_pruned_search_equals_the_cost_map_as_the_image_changes(seed, p, norm, speculative):
    torch.manual_seed(seed)
    images = torch.rand(2, 14, 17).double().cumsum(seed % 3)
    templates = make_mixed_templates(((5, 5), (4, 7), (5, 5), (10, 11)), torch.float64)
    search = make_search(images, templates, p=p, norm=norm, speculative=speculative)
    for _ in range(2):
        best = search.find_best()
        for index, (x, y) in enumerate(search.residual.convert_to_xy(best.positions).tolist()):
            cost, *placement = find_lowest_cost(search.residual.pixels[index, :14, :17], templates, p, norm)
            if cost == torch.inf:
                assert best.fits[index, COST] >= search.cost.match_threshold
            else:
                assert [y, x, best.template_indices[index]] == placement
                assert best.fits[index, COST] == pytest.approx(cost)
        corrupt_windows(search, best.positions)


def test_exhaustive_pursuit_takes_the_lowest_cost_where_candidates_miss_it():
    image, templates = torch.rand(30, 30), torch.rand(2, 8, 8) / 4 + 0.4
    cost, y, x, index = find_lowest_cost(image, templates, 0.25, "patch")
    options = {"steps": 1, "second_look": False, "config": PursuitConfig(max_candidate_count=1)}
    atoms = matching_pursuit(image[None, None], templates, exhaustive=True, **options).atoms
    assert (atoms.xy.tolist(), atoms.templates.item(), atoms.costs.item()) == ([[x, y]], index, pytest.approx(cost))
    assert matching_pursuit(image[None, None], templates, **options).atoms.costs > 1.001 * cost


def test_offset_search_is_the_same_lazy_or_speculative_and_in_any_chunks(monkeypatch):
    images, templates = torch.rand(2, 15, 15), torch.rand(3, 6, 6)
    expected = make_search(images, templates, offset=True, speculative=True).find_best()
    monkeypatch.setattr(search_module, "get_chunk_size", lambda *_: 37)
    torch.testing.assert_close(make_search(images, templates, offset=True).find_best(), expected)


def test_few_positions_are_solved_and_only_overlapping_ones_are_updated():
    images, templates = torch.rand(2, 48, 48), torch.rand(4, 8, 8)
    images[:, 20:28, 10:18] = templates[1] + torch.rand(8, 8) / 100
    search = make_search(images, templates)
    positions = search.find_best().positions
    assert search.costs.isfinite().float().mean() < 0.01
    search.bounds.fill_(-1)
    corrupt_windows(search, positions)
    assert (search.bounds != -1).sum(1).tolist() == [15 * 15] * 2


def test_ties_go_to_the_lowest_position_and_template_index():
    template = torch.rand(4, 4)
    best = make_search(template.repeat(2, 3, 3), [torch.rand(3, 3), template, template[:3, :3], template]).find_best()
    assert best.positions.tolist() == [0, 0]
    assert best.template_indices.tolist() == [1, 1]


def compute_cost_map(search, group):
    """The group's lowest exact cost at each of its positions."""
    (height, width), (image_height, image_width) = group.size, search.residual.image_size
    windows = search.residual.pixels[:, :image_height, :image_width].unfold(1, height, 1).unfold(2, width, 1)
    costs = search.cost.fit_group(windows.reshape(-1, height * width), group, None).costs
    return costs.amin(1).view(windows.shape[:3])


@settings(max_examples=15)
@given(seeds, st.booleans(), st.booleans(), st.sampled_from([0, -3, 1000]), st.booleans())
def test_correlation_bounds_hold_and_find_the_lowest_cost(seed, offset, additive, level, double):
    torch.manual_seed(seed)
    images = torch.rand(2, 23, 37, dtype=torch.float64 if double else torch.float32).cumsum(seed % 3) + level
    images[1, 10:, :12] = level
    templates = make_mixed_templates(((5, 5), (1, 7), (5, 5), (10, 11)), images.dtype)
    search = make_search(images, templates, p=2, offset=offset, additive=additive)
    for _ in range(3):  # without NaN at first
        cost_maps = [compute_cost_map(search, group) for group in search.groups]
        for group, costs in zip(search.groups, cost_maps, strict=True):
            assert (bound_least_squares_costs(search.residual.pixels[:, :23, :37], group, search.cost) <= costs).all()
        best, expected = search.find_best(), torch.cat([costs.flatten(1) for costs in cost_maps], 1).amin(1)
        threshold = search.cost.match_threshold
        torch.testing.assert_close(best.fits[:, COST].clamp(max=threshold), expected.clamp(max=threshold))
        corrupt_windows(search, best.positions)


@pytest.mark.parametrize("invalid_fraction", [0, 0.2])
def test_correlation_solves_few_positions_even_beside_a_flat_background(invalid_fraction):
    images, templates = torch.rand(2, 48, 48), torch.rand(4, 8, 8)
    images[torch.rand_like(images) < invalid_fraction] = torch.nan
    images[:, :24] = 1
    search = make_search(images, templates, p=2, offset=True)
    search.find_best()
    assert search.costs.isfinite().float().mean() < 0.03
