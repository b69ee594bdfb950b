"""The default search, and its operator counts on the GPU path."""

import pytest
import torch
from torch.nn.functional import avg_pool2d

from ftorch import MatchingPursuit, matching_pursuit
from ftorch.ops import contrast_correlation, lp_fit, use_backend
from ftorch.ops.contrast_correlation import ScoreMaps
from ftorch.pursuit import PursuitConfig, search
from tests.kernels.harness import DEVICE, get_kernel_names, record_launches
from tests.operator_counts import count_operators
from tests.pursuit.scene_fixtures import list_placements, make_stacked_scene, make_textures

ONE_CANDIDATE = PursuitConfig(max_candidate_count=1)


def make_fine_texture_scene():
    """Only the fine texture is preserved: the template lies on a strong ramp."""
    image, template = make_textures(1, 64, 64)[None], 0.5 + 0.1 * torch.rand(1, 12, 12)
    image[..., 30:42, 20:32] = template + torch.arange(12.0)[:, None] ** 2 / 400 + torch.arange(12.0) ** 2 / 400
    return image, template


def make_noisy_scene():
    """Only the coarse structure is preserved: there is heavy noise, and a brightness offset."""
    image = avg_pool2d(torch.randn(1, 1, 68, 68), 5, 1)
    template = image[0, :, 30:46, 20:36] + 1
    return image + 0.3 * torch.randn_like(image) + 30, template


def make_contrast_scene():
    """Only the contrast is distinctive: a copy with an offset has the same signs."""
    template, image = 0.5 + 0.5 * torch.rand(1, 12, 12), torch.ones(1, 1, 64, 64)
    image[..., 2:14, 2:14], image[..., 30:42, 20:32] = 0.3 * template + 0.6, template
    return image, template


@pytest.mark.parametrize(
    ("feature_set", "make_scene"), list(enumerate([make_fine_texture_scene, make_noisy_scene, make_contrast_scene]))
)
def test_each_feature_set_finds_a_match_that_the_others_miss(feature_set, make_scene, monkeypatch):
    image, template = make_scene()
    options = {"steps": 1, "offset": feature_set < 2, "config": ONE_CANDIDATE}
    assert list_placements(matching_pursuit(image, template, **options).atoms) == [(0, 20, 30)]
    encode_images = contrast_correlation._encode_images
    monkeypatch.setattr(
        contrast_correlation,
        "_encode_images",
        lambda *args: [features * (index != feature_set) for index, features in enumerate(encode_images(*args))],
    )
    assert list_placements(matching_pursuit(image, template, **options).atoms) != [(0, 20, 30)]


def test_default_equals_the_exhaustive_search_without_running_it(monkeypatch):
    scene = make_stacked_scene()
    expected = matching_pursuit(*scene, exhaustive=True).atoms
    monkeypatch.delattr(search.ExactSearch, "find_best")
    torch.testing.assert_close(matching_pursuit(*scene).atoms.columns(), expected.columns(), equal_nan=True)


def test_finds_more_instances_than_there_are_candidates():
    template = make_textures(1, 10, 10)
    atoms = matching_pursuit(template.repeat(1, 3, 4)[None], template, config=ONE_CANDIDATE).atoms
    assert list_placements(atoms) == [(0, x, y) for x in range(0, 40, 10) for y in range(0, 30, 10)]


def test_finds_templates_of_different_size_classes():
    image = make_textures(1, 70, 90)[None]
    boxes = [(2, 3, 40, 40), (50, 5, 12, 9), (50, 30, 9, 14), (70, 60, 5, 6)]
    templates = [2 * image[0, 0, y : y + height, x : x + width] for x, y, height, width in boxes]
    atoms = matching_pursuit(image, templates, config=ONE_CANDIDATE).atoms
    assert list_placements(atoms) == [(index, x, y) for index, (x, y, _, _) in enumerate(boxes)]


def test_a_tiny_template_gets_the_exact_search():
    image = torch.rand(1, 1, 60, 60)
    atoms = matching_pursuit(image, image[0, :, 40:42, 30:32], steps=1, config=ONE_CANDIDATE).atoms
    assert list_placements(atoms) == [(0, 30, 40)]


def test_a_subsampled_candidate_is_fitted_again_on_all_pixels():
    image = make_textures(1, 40, 40)[None]
    patch = image[0, :, 5:29, 7:31]
    template = patch + 0.01 * torch.randn_like(patch)
    atoms = matching_pursuit(image, template, config=PursuitConfig(max_fit_pixel_count=100)).atoms
    gains, costs = lp_fit(patch, template)
    torch.testing.assert_close((atoms.gains, atoms.costs), (gains[0], costs[0]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter divides by zero in NumPy
def test_pursuit_through_the_kernels():
    image, templates = torch.rand(1, 1, 9, 14, device=DEVICE), torch.rand(2, 8, 8, device=DEVICE)
    image[..., :8, :8], image[..., 1:, 5:13] = templates[0], 0.5 * templates[1]
    image += torch.rand_like(image) / 100
    module = MatchingPursuit(templates, steps=2, config=ONE_CANDIDATE)
    with record_launches() as recorded_launches:
        actual = module(image).atoms
    with use_backend("torch"):
        expected = module(image).atoms
    assert len(get_kernel_names(recorded_launches)) == 5
    assert list_placements(actual) == [(0, 0, 0), (1, 5, 1)]
    torch.testing.assert_close(actual.columns(), expected.columns(), rtol=1e-3, atol=1e-5, equal_nan=True)


def make_initialized_maps(images, make_maps=ScoreMaps.from_images):
    """Maps whose first positions rank highest, so that indices are in range even if no kernel runs."""
    maps = make_maps(images)
    maps.keys[:, :, :8, :8] += 1
    return maps


@pytest.mark.parametrize(("batch_size", "side"), [(1, 16), (3, 32)])
def test_ten_steps_issue_few_operators_and_synchronizations(batch_size, side, monkeypatch):
    monkeypatch.setattr(ScoreMaps, "from_images", make_initialized_maps)
    images = torch.rand(batch_size, 1, 48, 64, device=DEVICE)
    module = MatchingPursuit(torch.rand(16, side, side, device=DEVICE), steps=10)
    with record_launches(run=DEVICE == "cuda"):  # shapes are static, so the counts do not depend on the results
        module(images)
        with count_operators() as counts:
            module(images)
    assert counts.operators["topk"] == 10
    assert counts.operator_count <= 400, counts.operators
    assert counts.synchronization_count <= 3, counts.synchronizations


def test_no_kernel_is_specialized_on_a_size_or_a_count(monkeypatch):
    monkeypatch.setattr(ScoreMaps, "from_images", make_initialized_maps)
    with record_launches(run=False) as recorded_launches:
        for batch_size, image_side, template_count, side in ((1, 24, 1, 16), (2, 33, 17, 9), (3, 48, 32, 32)):
            images = torch.rand(batch_size, 1, image_side, image_side, device=DEVICE)
            matching_pursuit(images, torch.rand(template_count, side, side, device=DEVICE), steps=2)
    values_by_parameter = {}
    for kernel, _, arguments in recorded_launches:
        unspecialized = kernel.do_not_specialize if DEVICE == "cuda" else kernel.kwargs["do_not_specialize"]
        for name, value in arguments.items():
            if isinstance(value, int) and name not in unspecialized:
                values_by_parameter.setdefault((kernel.fn.__name__, name), set()).add(value)
    assert len(get_kernel_names(recorded_launches)) == 5
    assert not {parameter: values for parameter, values in values_by_parameter.items() if len(values) > 1}
