import copy
import pickle

import pytest
import torch
from torch.nn.functional import conv2d

from ftorch import MatchingPursuit, matching_pursuit
from ftorch.pursuit import PursuitConfig, greedy
from tests.pursuit.scene_fixtures import STACKED_PLACEMENTS, list_placements, make_stacked_scene, make_textures


@pytest.fixture
def scene():
    return make_stacked_scene()


@pytest.mark.parametrize(
    "options", [{}, {"p": 0.5}, {"p": 1}, {"p": 2}, {"norm": "paper"}, {"offset": True}, {"exhaustive": True}]
)
def test_recovers_overlapping_opaque_templates_and_stops(scene, options):
    result = matching_pursuit(*scene, **options)
    assert list_placements(result.atoms) == STACKED_PLACEMENTS
    assert (result.atoms.scores >= 1).all()
    torch.testing.assert_close(result.atoms.gains, 0.7 + result.atoms.templates / 10, atol=0.04, rtol=0)
    torch.testing.assert_close(result.reconstruct() + result.residual, scene[0])
    assert result.residual[..., 14:26, 15:27].abs().median() < 0.01
    assert not result.reconstruct(1)[..., :14, :].any()


def test_recovers_added_templates():
    image, templates = 0.01 * torch.randn(1, 1, 30, 32), torch.randn(4, 12, 12)
    for index, x, y in STACKED_PLACEMENTS:
        image[..., y : y + 12, x : x + 12] += templates[index]
    result = matching_pursuit(image, templates, mode="additive")
    assert list_placements(result.atoms) == STACKED_PLACEMENTS
    assert result.residual.std() < 0.015


def test_p_2_is_classical_matching_pursuit():
    image, templates = torch.randn(1, 1, 12, 14).double(), torch.randn(3, 1, 4, 5).double()
    result = matching_pursuit(image, templates, p=2, mode="additive", steps=6)
    norms = templates.square().sum((1, 2, 3), keepdim=True).sqrt()
    for index, (x, y) in zip(result.atoms.templates.tolist(), result.atoms.xy.tolist(), strict=True):
        products = conv2d(image, templates / norms)[0]
        assert products[index, y, x].abs() == products.abs().max()
        image = image.clone()
        image[0, :, y : y + 4, x : x + 5] -= products[index, y, x] * templates[index] / norms[index]
    assert len(result) == 6
    torch.testing.assert_close(result.residual, image)


@pytest.mark.parametrize("p", [0.25, 2])
def test_offset_is_fitted(p):
    image, templates = make_textures(1, 20, 20)[None], make_textures(2, 10, 10)
    image[..., 3:13, 6:16] = 0.5 * templates[1] + 0.3
    atoms = matching_pursuit(image, templates, p=p, offset=True).atoms
    assert list_placements(atoms) == [(1, 6, 3)]
    assert (atoms.gains.item(), atoms.offsets.item()) == pytest.approx((0.5, 0.3), abs=1e-4)


def test_mixed_sizes_and_masks_at_the_image_border():
    image, templates = make_textures(1, 24, 28)[None], [make_textures(1, 14, 9)[0], make_textures(1, 8, 11)]
    masks = [torch.ones(14, 9).triu(-4).bool(), torch.ones(8, 11)]
    image[0, 0, :14, :9][masks[0]] = templates[0][masks[0]]
    image[..., -8:, -11:] = templates[1]
    result = matching_pursuit(image, templates, masks=masks)
    assert list_placements(result.atoms) == [(0, 0, 0), (1, 17, 16)]
    assert sorted(result.atoms.boxes.tolist()) == [[0, 0, 8, 13], [17, 16, 27, 23]]
    assert torch.equal(result.reconstruct()[0, 0, :14, :9] > 0, masks[0])


def test_a_template_at_a_subpixel_position_is_found_once():
    images, templates = make_textures(4, 24, 24)[:, None], make_textures(2, 14, 14)
    images[..., 4:18, 5:19] = templates[1]
    blurred = 0.65 * images + 0.35 * images.roll(1, 3)
    assert list_placements(matching_pursuit(blurred, templates).atoms) == [(1, 5, 4)] * 4


def test_a_mostly_flat_template_is_not_found_in_white_noise():
    template = torch.full((1, 40, 40), 0.5)
    template[:, 17:23, 17:23] = 1
    assert not len(matching_pursuit(0.5 + 0.02 * torch.randn(4, 1, 43, 43), template))


def test_finds_glyphs_on_black_without_noise():
    glyphs, image = (torch.rand(3, 9, 7) < 0.35).float(), torch.zeros(1, 1, 12, 30)
    image[..., 1:10, 2:9], image[..., 2:11, 20:27] = glyphs[2], 0.5 * glyphs[2]
    assert list_placements(matching_pursuit(image, glyphs).atoms) == [(2, 2, 1), (2, 20, 2)]


@pytest.mark.parametrize("exhaustive", [False, True])
def test_reranking_finds_what_the_cost_misses(exhaustive):
    images, templates = make_textures(6, 26, 26)[:, None], make_textures(3, 14, 14)
    images[..., 5:19, 7:21] = templates[2]
    images[..., 5:19, 13:21] = 0.4
    images += 0.005 * torch.randn_like(images)
    reranked = matching_pursuit(images, templates, steps=1, exhaustive=exhaustive).atoms
    assert list_placements(reranked) == [(2, 7, 5)] * 6
    cheapest = matching_pursuit(images, templates, steps=1, exhaustive=exhaustive, second_look=False).atoms
    assert (2, 7, 5) not in list_placements(cheapest)


def test_subpixel_shifts_raise_the_score_of_an_off_grid_match():
    image, templates = make_textures(1, 24, 24)[None], make_textures(1, 14, 14)
    image[..., 4:18, 5:19] = templates[0]
    blurred = 0.65 * image + 0.35 * image.roll(1, 2)
    on_grid = matching_pursuit(blurred, templates, steps=1, config=PursuitConfig(subpixel_shift=0)).atoms
    assert matching_pursuit(blurred, templates, steps=1).atoms.scores > 2 * on_grid.scores


def test_an_unevenly_lit_template_is_removed_by_its_log_ratios():
    image, templates = make_textures(1, 24, 24)[None], make_textures(1, 16, 16)
    image[..., 4:20, 5:21] = templates[0] + 0.3 * (torch.arange(16) > 9)
    assert list_placements(matching_pursuit(image, templates).atoms) == [(0, 5, 4)]
    assert len(matching_pursuit(image, templates, config=PursuitConfig(inlier_log_ratio=torch.inf))) == 2


@pytest.mark.parametrize(("p", "size"), [(0.25, 6), (0.5, 12), (1, 16), (2, 9)])
@pytest.mark.parametrize("make_images", [make_textures, torch.rand])
def test_absent_templates_rarely_give_an_atom(p, size, make_images):
    atoms = matching_pursuit(make_images(20, size + 6, size + 6)[:, None], make_images(3, size, size), p=p).atoms
    assert len(atoms.batch.unique()) <= 1


def test_scaling_a_template_changes_only_its_gain(scene):
    scales = torch.tensor([255, 1e-3, 7, 1])
    unscaled, scaled = (
        matching_pursuit(*scene).atoms,
        matching_pursuit(scene[0], scene[1] * scales[:, None, None]).atoms,
    )
    expected = unscaled.columns() | {"gains": unscaled.gains / scales[unscaled.templates]}
    torch.testing.assert_close(scaled.columns(), expected, rtol=1e-3, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"mode": "additive"}, {"p": 2, "mode": "additive"}, {"norm": "paper"}])
def test_duplicates_and_too_many_steps_end_cleanly(options):
    template, image = torch.rand(6, 6) + 0.1, torch.zeros(1, 1, 14, 14)
    image[..., 2:8, 3:9] = 0.7 * template
    result = matching_pursuit(image, [template, template], steps=10**9, **options)
    assert list_placements(result.atoms) == [(0, 3, 2)]
    assert result.residual.abs().max() < 1e-6


def test_batch_equals_single_images_that_stop_at_different_steps(scene):
    image, templates = scene
    images = torch.cat([torch.zeros_like(image), image, image.roll(2, 3), torch.nan * image])
    batched = matching_pursuit(images, templates)
    assert batched.atoms.steps.tolist() == [0, 1, 2, 0, 1, 2]
    for one_image, atoms, residual in zip(images, batched.atoms.to_dicts(), batched.residual, strict=True):
        single = matching_pursuit(one_image[None], templates)
        torch.testing.assert_close((single.atoms.to_dicts()[0], single.residual[0]), (atoms, residual), equal_nan=True)


def test_batch_is_the_same_in_any_chunks_and_step_groups(scene, monkeypatch):
    images = torch.cat([scene[0], torch.rand_like(scene[0]), scene[0].roll(2, 3)])
    module = MatchingPursuit(scene[1], config=PursuitConfig(max_candidate_count=2))
    expected = module(images).atoms
    monkeypatch.setattr(greedy, "_count_chunk_images", lambda *_: 2)
    monkeypatch.setattr(greedy, "should_use_triton", lambda _: True)
    torch.testing.assert_close(module(images).atoms.columns(), expected.columns(), equal_nan=True)
    assert expected.batch[-3:].tolist() == [2] * 3


def test_module_uses_templates_that_were_modified_in_place(scene):
    module = MatchingPursuit(scene[1].clone(), steps=1)
    assert module(scene[0]).atoms.templates.tolist() == [2]
    module.templates.data[:] = scene[1].roll(1, 0)
    assert module(scene[0]).atoms.templates.tolist() == [3]
    module.templates[1] = 0.5
    with pytest.raises(ValueError, match="template 1 is flat"):
        module(scene[0])


def test_empty_batch_no_steps_and_tiny_images(scene):
    assert matching_pursuit(scene[0][:0], scene[1]).reconstruct().shape == (0, 1, 30, 32)
    assert torch.equal(matching_pursuit(*scene, steps=0).residual, scene[0])
    pair = torch.tensor([[[1.0, 3.0]]])
    assert matching_pursuit(2 * pair[None], pair, steps=5).atoms.gains.tolist() == [2]


def test_module_in_pipelines(scene):
    image, templates = scene
    module = MatchingPursuit(templates, steps=1)
    expected = module(image).residual
    loaded = MatchingPursuit(torch.rand(4, 12, 12), steps=1)
    loaded.load_state_dict(module.state_dict())
    for other in (
        loaded,
        pickle.loads(pickle.dumps(module)),
        copy.deepcopy(module),
        torch.compile(module, backend="aot_eager"),
    ):
        assert torch.equal(other(image).residual, expected)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(module(image.mT.contiguous().mT).residual, expected)
    torch.testing.assert_close(module(image.expand(1, 3, -1, -1)).residual, expected)
    assert copy.deepcopy(module).half()(image.half()).residual.dtype == torch.float32
    assert module.to(torch.float64)(image).atoms.costs.dtype == torch.float64


@pytest.mark.parametrize("options", [{}, {"p": 2, "mode": "additive"}, {"offset": True}, {"norm": "paper"}])
def test_makes_every_tensor_on_the_device_of_its_input(scene, options):
    templates = [scene[1][0], scene[1][1].where(torch.rand(12, 12) < 0.9, torch.nan), scene[1][2, 1:]]
    with torch.device("meta"):
        assert matching_pursuit(scene[0], templates, steps=4, **options).reconstruct().is_cpu


def test_templates_can_be_a_parameter(scene):
    templates = torch.nn.Parameter(scene[1])
    module = MatchingPursuit(templates, steps=1)
    assert next(module.parameters()) is templates
    assert not module(scene[0].requires_grad_()).residual.requires_grad


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (torch.full((3, 3), 0.3), {}, "template bad is flat"),
        (torch.zeros(3, 3), {}, "template bad is empty"),
        (torch.zeros(0, 3), {}, "template bad is empty"),
        (torch.rand(3, 3), {"masks": [torch.ones(2, 2), torch.zeros(3, 3)]}, "template bad is empty"),
        (torch.rand(3, 3), {"masks": [torch.ones(2, 2)]}, "one mask for each"),
        (torch.rand(3, 9), {}, "template bad is 9x3 pixels, larger than the 8x6 image"),
        (torch.rand(4, 3, 3), {}, "template 1 must have 1 or 3 channels"),
        (torch.rand(3, 3), {"p": 1.5}, "p must be"),
        (torch.rand(3, 3), {"p": 0}, "p must be"),
        (torch.rand(3, 3), {"mode": "clear"}, "mode must be"),
        (torch.rand(3, 3), {"steps": -1}, "steps must be"),
        (torch.rand(3, 3), {"norm": "paper", "offset": True}, "takes neither"),
    ],
)
def test_rejects_invalid_arguments_by_name(template, options, message):
    with pytest.raises(ValueError, match=message):
        matching_pursuit(torch.rand(1, 1, 6, 8), [torch.rand(2, 2), template], names=["good", "bad"], **options)


def test_rejects_no_templates_and_oversized_ones():
    with pytest.raises(ValueError, match="at least one"):
        MatchingPursuit([])
    with pytest.raises(ValueError, match="template 0 is 513x513 pixels, larger than the limit"):
        matching_pursuit(torch.rand(1, 1, 513, 513), torch.rand(1, 513, 513))
