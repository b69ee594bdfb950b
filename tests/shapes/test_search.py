import copy
import math
import pickle

import pytest
import torch
from torch.nn import functional as F

from ftorch.ops.affine import apply_affine
from ftorch.shapes import Energy, ShapeSearch, search_shapes
from tests.shapes.figures import ARROW, ELL, compute_iou, draw_polygon, make_photo

SIZE = (32, 50)


@pytest.fixture(scope="module")
def search(model):
    return ShapeSearch(model, size=SIZE)


@pytest.mark.parametrize("method", ["beam", "exhaustive", "paper"])
@pytest.mark.parametrize("contrast", [0.4, -0.4])
def test_finds_a_pose_between_views(model, method, contrast):
    mask = draw_polygon(ELL, 37, angle=0.31)
    matches = search_shapes(make_photo(mask, contrast=contrast), model, size=SIZE, method=method)
    assert matches.labels.tolist() == [0]
    assert compute_iou(matches.masks[0], mask) > 0.92
    assert matches.energies[0] < 0.3
    assert torch.allclose(
        apply_affine(matches.transforms, model.decode(matches.weights, matches.labels)), matches.contours, atol=1e-3
    )


def test_finds_several_labels_best_first(search):
    masks = draw_polygon(ELL, 36, (24, 36)), draw_polygon(ARROW, 42, (70, 30))
    matches = search(make_photo(masks[0] | masks[1]))
    assert sorted(matches.labels.tolist()) == [0, 1]
    assert all(compute_iou(mask, masks[label]) > 0.9 for mask, label in zip(matches.masks, matches.labels, strict=True))
    assert matches.scores[0] >= matches.scores[1]


def test_a_tray_full_of_parts_keeps_them_all(search):
    part = draw_polygon(ELL, 40, (24, 24), shape=(48, 48))
    assert search(make_photo(part.repeat(6, 7))).labels.tolist() == [0] * 42


def test_the_odds_fall_with_the_searched_area(search):
    part = draw_polygon(ELL, 40, (48, 48), shape=(96, 96))
    small, large = (search(make_photo(F.pad(part, (0, pad, 0, pad)), noise=0)) for pad in (0, 192))
    log_odds = [float(matches.scores.expm1().log()) for matches in (small, large)]
    assert log_odds[0] - log_odds[1] == pytest.approx(math.log(9), abs=0.8)
    assert torch.allclose(small.probabilities, 1 - (-small.scores).exp())


def test_an_object_cut_by_the_border_keeps_its_whole_contour(model):
    matches = search_shapes(make_photo(draw_polygon(ARROW, 44, (12, 36))), model, size=SIZE, top=1)
    arrow = matches[matches.labels == 1]
    assert arrow.contours[0, :, 0].min() < -6
    assert torch.allclose(arrow.boxes[0], torch.tensor([-0.5, 19, 34.5, 54]), atol=2)


def test_turn_searches_in_plane_rotations(model):
    mask = draw_polygon(ARROW, 42, angle=2.0)
    matches = search_shapes(make_photo(mask), model, size=SIZE, turn=math.pi)
    assert matches.labels[0] == 1
    assert compute_iou(matches.masks[0], mask) > 0.9


def test_a_large_object_is_found_in_a_higher_octave(model):
    mask = draw_polygon(ARROW, 250, (150, 120), shape=(241, 301))
    assert compute_iou(search_shapes(make_photo(mask), model, size=(200, 280)).masks[0], mask) > 0.95


def test_ranges_with_no_background_and_dropouts(search):
    mask = draw_polygon(ARROW)
    ranges = (80 + 0.05 * torch.randn(mask.shape)).where(mask & (torch.rand(mask.shape) > 0.05), torch.nan)
    assert compute_iou(search(ranges[None, None]).masks[0], mask) > 0.9


def test_ranges_on_sloping_ground(search):
    mask, ground = draw_polygon(ELL, 36), 1 / torch.linspace(1 / 200, 1 / 50, 72)[:, None]
    ranges = torch.where(mask, ground[51], ground) + 0.05 * torch.randn(mask.shape)
    assert compute_iou(search(ranges[None, None]).masks[0], mask) > 0.85


@pytest.mark.parametrize(
    ("energy", "x"),
    [
        (Energy(polarity="bright"), 70),
        (Energy(polarity="dark"), 24),
        (Energy("value", expected=0.3, deviation=0.05), 24),
        (Energy("value", expected=1.0, deviation=0.1), 70),
        (Energy("gradient", expected=0.15, deviation=0.05), 24),
        (Energy("gradient", expected=0.45, deviation=0.08), 70),
    ],
)
def test_energies_discriminate_objects(model, energy, x):
    image = 0.5 - 0.2 * draw_polygon(ARROW, 38, (24, 36)) + 0.5 * draw_polygon(ARROW, 38, (70, 36))
    matches = search_shapes((image + 0.01 * torch.randn(image.shape))[None, None], model, size=SIZE, energy=energy)
    assert abs(matches.centers[0, 0] - x) < 3


def test_noise_gives_nothing_unless_top_is_asked_for(model, search):
    noise = torch.rand(2, 1, 72, 96)
    assert len(search(noise)) == 0
    matches = search_shapes(noise, model, size=SIZE, top=2)
    assert (matches.batch * 2 + matches.labels).bincount().tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("shape", [(0, 1, 20, 20), (1, 1, 1, 1), (2, 3, 1, 9), (1, 1, 40, 50)])
@pytest.mark.parametrize("value", [0.3, math.nan])
def test_flat_and_empty_inputs_have_no_matches(model, shape, value):
    matches = search_shapes(torch.full(shape, value), model, top=1)
    assert matches.masks.shape == (0, *shape[2:])
    assert len(matches.to_dicts()) == shape[0]


def test_the_result_is_the_same_however_it_is_run(search, monkeypatch):
    images = torch.cat([make_photo(draw_polygon(ARROW)), make_photo(draw_polygon(ELL))])
    expected = search(images)
    assert expected.labels.tolist() == [1, 0]
    restored = copy.deepcopy(search)
    restored.load_state_dict(search.state_dict())
    results = [restored.half()(images), pickle.loads(pickle.dumps(search))(images), search(images.mT.contiguous().mT)]
    results += [search(images.double() * 1000 + 5e6), search(images.expand(-1, 3, -1, -1))]
    with torch.inference_mode(), torch.autocast("cpu"):
        results.append(search(images))
    monkeypatch.setattr("ftorch.shapes.search._CPU_CHUNK_CELLS", 1)
    for matches in [*results, search(images)]:
        torch.testing.assert_close(matches.columns(), expected.columns(), atol=1e-2, rtol=0)


@pytest.mark.parametrize("options", [{"size": (50, 40)}, {"size": (2, 40)}, {"top": 0}, {"turn": -1}, {"method": "x"}])
def test_refuses_bad_options(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ShapeSearch(model, **options)
