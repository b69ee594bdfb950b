import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ftorch
from benchmarks.features_accuracy import score_bars, score_points
from benchmarks.features_scenes import make_junction_scene, make_stroke_scene, stack_with_noise
from ftorch.features import detect_features, pipeline
from ftorch.features.detectors import JUNCTION_KINDS
from tests.features.scene_fixtures import (
    CENTER,
    add_noise,
    assert_same_features,
    render_pattern,
    render_wedges,
    rotate_offsets,
)

T_JUNCTION = ([30, 120, 210], [0.2, 0.8, 0.5])


@pytest.mark.parametrize(
    ("kind", "degrees", "levels"),
    [
        ("corner", [40, 110], [0.8, 0.3]),
        ("corner", [20, 310], [0.8, 0.3]),
        ("T", *T_JUNCTION),
        ("Y", [10, 140, 250], [0.2, 0.8, 0.5]),
        ("arrow", [100, 160, 230], [0.2, 0.8, 0.5]),
        ("X", [15, 100, 195, 280], [0.2, 0.8, 0.2, 0.8]),
    ],
)
def test_junction_position_kind_angles_and_levels(kind, degrees, levels):
    (actual,) = ftorch.detect_junctions(add_noise(render_wedges(degrees, levels), 0.01)).to_json()
    assert actual["kind"] == kind
    assert actual["xy"] == pytest.approx(CENTER, abs=0.25)
    assert actual["angles_deg"] == pytest.approx(degrees, abs=2)
    assert actual["levels"] == pytest.approx(levels, abs=0.03)


@given(st.integers(5, 355).filter(lambda degrees: abs(degrees - 180) > 4))
def test_an_edge_at_any_angle_is_only_an_edge(degrees):
    actual = detect_features(render_pattern(lambda z: 0.2 + 0.5 * (rotate_offsets(z, degrees).imag > 0)))
    assert set(actual.names) == {"edge"}
    assert len(actual) > 10
    actual = actual[(actual.xy - 20).norm(dim=1) < 12]
    assert np.abs(rotate_offsets((actual.xy.numpy() - CENTER) @ [1, 1j], degrees).imag).max() < 0.1
    assert (actual.angles[:, 0].rad2deg() - degrees % 180).abs().max() < 1.5
    assert actual.levels[0, :2, 0].tolist() == pytest.approx([0.7, 0.2] if degrees < 180 else [0.2, 0.7], abs=0.02)


def test_bar_and_endstop_parameters():
    image = add_noise(
        render_pattern(
            lambda z: 0.7 - 0.4 * ((abs(rotate_offsets(z, 230).imag) < 1.5) & (rotate_offsets(z, 230).real < 0))
        )
    )
    (end,), bar = ftorch.detect_endstops(image).to_json(), ftorch.detect_bars(image).to_json()[0]
    assert [*end["xy"], end["width"], bar["width"]] == pytest.approx([*CENTER, 3, 3], abs=0.3)
    assert end["angles_deg"] + bar["angles_deg"] == pytest.approx([230, 50], abs=2)
    assert end["levels"] + bar["levels"] == pytest.approx([0.3, 0.7, 0.7, 0.3, 0.7], abs=0.05)
    assert not len(ftorch.detect_junctions(image))


def test_aliased_edges_produce_no_corners():
    image, corners = np.zeros((200, 200), np.uint8), np.array([[20, 20], [140, 32], [120, 150], [30, 180]])
    actual = ftorch.detect_junctions(torch.from_numpy(cv2.fillPoly(image, [corners], 200))[None, None])
    assert actual.names == ["corner"] * 4
    assert torch.cdist(actual.xy, torch.tensor(corners).float()).amin(1).max() < 1.5


def test_monotonic_staircase_is_not_a_bar():
    assert not len(ftorch.detect_bars(add_noise(render_pattern(lambda z: 0.3 * (z.real > 0) + 0.3 * (z.real > 4)))))


@pytest.mark.parametrize(("radius", "scale"), [(2.5, 1), (5, 1), (11, 2), (18, 4)])
def test_a_blob_is_found_once_at_the_finest_scale_that_holds_it(radius, scale):
    image = add_noise(render_pattern(lambda z: 0.3 + 0.3 * (abs(z) < radius), size=75, center=(36.3, 38.6)))
    (actual,) = ftorch.detect_blobs(image, scales=(1, 2, 4)).to_json()
    assert [*actual["xy"], actual["radius"], actual["scale"]] == pytest.approx([36.3, 38.6, radius, scale], abs=0.3)
    assert actual["levels"] == pytest.approx([0.6, 0.3], abs=0.04)


def test_accuracy_on_scenes():
    scenes, strokes = (
        [make_junction_scene(seed) for seed in range(500, 512)],
        [make_stroke_scene(s) for s in range(500, 504)],
    )
    junctions, images = (
        score_points(scenes, JUNCTION_KINDS, ftorch.detect_junctions(stack_with_noise(scenes, 0.05))),
        stack_with_noise(strokes, 0.05),
    )
    assert junctions.f > 0.97
    assert junctions.kind > 0.93
    assert junctions.pixels < 0.25
    assert junctions.degrees < 2
    assert score_points(strokes, ["blob"], ftorch.detect_blobs(images)).f > 0.95
    assert score_points(strokes, ["endstop"], ftorch.detect_endstops(images)).f > 0.93
    assert score_bars(strokes, ftorch.detect_bars(images)).f > 0.95


def test_color_separates_regions_of_equal_brightness():
    image = torch.cat([render_wedges(T_JUNCTION[0], levels) for levels in np.eye(3)], 1)
    (actual,) = ftorch.detect_junctions(add_noise(image)).to_json()
    assert actual["kind"] == "T"
    np.testing.assert_allclose(actual["levels"], np.eye(3), atol=0.05)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.byte(),
        lambda x: (x * 257).to(torch.uint16),
        lambda x: x + 30000,
        lambda x: x * 1e-6,
        lambda x: -x,
        lambda x: x.double(),
        lambda x: x.half(),
        lambda x: x.expand(1, 3, -1, -1),
    ],
)
def test_invariant_to_gain_offset_and_dtype(change):
    image = (add_noise(render_wedges(*T_JUNCTION)) * 255).round()
    assert_same_features(detect_features(change(image)), detect_features(image), 0.02)


@pytest.mark.parametrize("value", [0.0, 0.1, 65535.0, torch.nan, torch.inf])
def test_a_flat_image_has_no_features(value):
    assert not len(detect_features(torch.full((1, 1, 30, 30), value), scales=(1, 3)))


def test_shading_and_noise_produce_no_features():
    ramp = torch.linspace(0, 1, 64) + torch.linspace(0, 0.3, 64)[:, None]
    assert not len(detect_features(torch.stack([ramp, (ramp * 100).round(), torch.randn(64, 64)])[:, None]))


def test_corner_is_detected_on_a_ramp():
    (actual,) = ftorch.detect_junctions(
        add_noise(render_wedges([40, 110], [0.8, 0.3])) + 0.02 * torch.arange(40)
    ).to_json()
    assert (actual["kind"], actual["xy"]) == ("corner", pytest.approx(CENTER, abs=0.4))


def test_holes_neither_add_nor_remove_features():
    image = add_noise(render_wedges(*T_JUNCTION))
    mask = torch.rand_like(image) > 0.1
    mask[..., 2:9, 26:36] = False
    actual = ftorch.detect_junctions(image.where(mask, 99), mask)
    assert (actual.names, actual.xy[0].tolist()) == (["T"], pytest.approx(CENTER, abs=0.3))
    assert_same_features(ftorch.detect_junctions(image.where(mask, torch.nan)), actual)


def test_nan_affects_only_its_windows():
    image = stack_with_noise([make_junction_scene(0)], 0.02)
    clean = ftorch.detect_junctions(image)
    image[..., 0, 0], image[..., 47, 48] = torch.inf, torch.nan
    assert_same_features(ftorch.detect_junctions(image), clean, 0.01)


def test_invariant_to_batching_and_chunk_size(monkeypatch):
    images = torch.cat(
        [
            add_noise(render_wedges(*T_JUNCTION)),
            torch.zeros(1, 1, 40, 40),
            50 * add_noise(render_wedges([9, 99], [0, 1]), 0.1),
        ]
    )
    first, last = detect_features(images[:1]), detect_features(images[2:])
    monkeypatch.setitem(pipeline._CHUNK_SIZE, "cpu", 16)
    together = detect_features(images).split()
    assert_same_features(together[0], first)
    assert_same_features(together[2], last)
    assert not len(together[1])


def test_options_select_and_rank():
    images = stack_with_noise([make_junction_scene(0), make_junction_scene(1)], 0.02)
    unlimited, best = ftorch.detect_junctions(images), ftorch.detect_junctions(images, max_features=2)
    assert all((one.scores.diff() <= 0).all() for one in unlimited.split())
    assert torch.equal(best.xy, torch.cat([one.xy[:2] for one in unlimited.split()]))
    assert set(detect_features(images, kinds="T").names) == {"T"}
    assert 0 < len(ftorch.detect_junctions(images, threshold=60)) < len(unlimited)
    assert not len(ftorch.detect_junctions(images, noise=2.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": torch.zeros(9, 9)}, "shape"),
        ({"images": torch.zeros(1, 1, 0, 9)}, "one pixel"),
        ({"images": torch.zeros(1).expand(1, 1, 20000, 20000)}, "limit"),
        ({"images": torch.zeros(1, 48, 64, 3)}, "channels"),
        ({"mask": torch.ones(1, 1, 8, 9)}, "mask"),
        ({"kinds": ["L"]}, "kinds"),
        ({"kinds": []}, "kinds"),
        ({"scales": [1.5]}, "scales"),
        ({"threshold": 0}, "threshold"),
        ({"noise": -1}, "noise"),
        ({"max_features": -1}, "max_features"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        detect_features(**{"images": torch.zeros(1, 1, 9, 9), **options})
