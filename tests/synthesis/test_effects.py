import math

import pytest
import torch

from ftorch import PinholeSensor
from ftorch.synthesis import SensorEffects, add_sensor_effects

SENSOR = PinholeSensor(200, 200, 99.5, 99.5)
ALL_EFFECTS = SensorEffects(
    noise=0.01,
    quantum=0.01,
    dropout=0.1,
    patches=0.1,
    outliers=0.1,
    grazing_deg=5,
    mixed=0.5,
    jitter=1,
    baseline=0.1,
    blur=1.5,
    dilation=1,
    waviness=1,
    edge_dropout=2,
    bias=0.01,
    ripple=0.01,
)


def make_wall(distance=2.0):
    return torch.full((1, 1, 200, 200), distance)


def make_post():
    depth = make_wall()
    depth[..., 80:120] = 1
    return depth


def degrade(depth, **effects):
    return add_sensor_effects(depth, SENSOR, SensorEffects(**effects))[0, 0]


def test_the_defaults_change_nothing():
    depth = torch.rand(2, 1, 5, 7, dtype=torch.float64) + 1
    assert torch.equal(add_sensor_effects(depth, SENSOR, SensorEffects()), depth)


@pytest.mark.parametrize(("triangulated", "expected"), [(False, 0.002), (True, 0.008)])
def test_noise_grows_with_range_only_when_triangulated(triangulated, expected):
    depth = degrade(make_wall(4.0), noise=0.002, reference=2, triangulated=triangulated)
    assert depth.std().item() == pytest.approx(expected, rel=0.1)
    assert depth.mean().item() == pytest.approx(4, abs=1e-3)


def test_triangulation_rounds_disparity():
    disparity = 1 / degrade(torch.rand(1, 1, 9, 9) + 1, quantum=0.01, triangulated=True)
    torch.testing.assert_close(disparity, disparity.round(decimals=2))


def test_dropouts_are_single_and_patches_are_not():
    single, patches = degrade(make_wall(), dropout=0.2).isnan(), degrade(make_wall(), patches=0.2).isnan()
    assert single.float().mean().item() == pytest.approx(0.2, abs=0.01)
    assert patches.float().mean().item() == pytest.approx(0.2, abs=0.1)
    assert single[1:][single[:-1]].float().mean() < 0.25
    assert patches[1:][patches[:-1]].float().mean() > 0.85


def test_outliers_and_the_range_limit():
    assert (degrade(make_wall(), outliers=0.05) != 2).float().mean().item() == pytest.approx(0.05, abs=0.01)
    assert torch.equal(degrade(make_post(), max_range=1.5).isnan(), make_post()[0, 0] == 2)


@pytest.mark.parametrize(("baseline", "columns"), [(0.1, range(71, 80)), (-0.1, range(120, 129))])
def test_a_shadow_falls_away_from_the_emitter_as_wide_as_the_parallax(baseline, columns):
    # The parallax is 200 * 0.1 * (1 / 1 - 1 / 2) = 10 pixels, of which the last is on the shadow's edge.
    assert degrade(make_post(), baseline=baseline)[0].isnan().nonzero().flatten().tolist() == list(columns)


def test_grazing_surfaces_are_lost_and_edges_are_not():
    floor = (1 / SENSOR.ray_grid((200, 200))[100:, :, 1])[None, None]
    lost = add_sensor_effects(floor, SENSOR, SensorEffects(grazing_deg=10))[0, 0].isnan()
    assert lost[1:20].all()  # under 6 degrees
    assert not lost[75:].any()  # over 20
    assert not degrade(make_post(), grazing_deg=10).isnan().any()


def test_mixed_pixels_lie_between_the_surfaces_at_edges():
    depth = degrade(make_post(), mixed=0.5)
    rows, columns = (depth != make_post()[0, 0]).nonzero().T
    assert set(columns.tolist()) == {79, 80, 119, 120}
    assert len(rows) == pytest.approx(200, abs=40)
    assert ((depth >= 1) & (depth <= 2)).all()


def test_jitter_moves_outlines_and_adds_no_new_range():
    depth = degrade(make_post(), jitter=1)
    assert depth.unique().tolist() == [1, 2]
    assert 0.5 < (depth[:, :100] == 2).sum(1).float().std() < 1.5


def test_blur_smooths_small_steps_and_rounds_the_corners_of_large_ones():
    depth = make_wall()
    depth[..., 20:60, 20:60], depth[..., 120:160, 120:160] = 1, 1.98
    blurred = degrade(depth, blur=2)
    assert blurred[:80].sub(1.5).abs().min() > 0.499
    assert (blurred[20, 20].item(), blurred[20, 40].item()) == pytest.approx((2, 1))
    assert ((blurred[140] > 1.981) & (blurred[140] < 1.999)).sum() >= 12


def test_dilation_grows_the_foreground_and_keeps_slanted_planes():
    assert (degrade(make_post(), dilation=2)[0] == 1).nonzero().flatten().tolist() == list(range(78, 122))
    slanted = make_wall() + torch.linspace(0, 1, 200)
    torch.testing.assert_close(degrade(slanted, dilation=2), slanted[0, 0])


def test_waviness_displaces_outlines_smoothly():
    outline = (degrade(make_post(), waviness=1.5)[:, :100] == 2).sum(1).float()
    assert 1 < outline.std() < 2
    assert outline.diff().std() < 0.6 * outline.std()


def test_edge_dropout_is_a_band_along_steps():
    missing = degrade(make_post(), edge_dropout=6).isnan()
    assert missing.sum().item() / 400 == pytest.approx(6, abs=2)
    assert not missing[:, :65].any()


def test_bias_varies_slowly():
    error = degrade(make_wall(), bias=0.01) - 2
    assert 0.005 < error.std() < 0.015
    assert error.diff().std() < 0.001


def test_ripple_is_correlated_over_a_few_pixels_only():
    error = degrade(make_wall(), ripple=0.01) - 2
    assert 0.007 < error.std() < 0.013
    assert error.diff().std() < 0.003
    assert (error[:, 40:] - error[:, :-40]).std() > 0.01


@pytest.mark.parametrize("shape", [(0, 1, 4, 4), (1, 1, 1, 1), (2, 1, 2, 9), (1, 1, 9, 1)])
def test_any_size_and_layout_repeats_with_its_generator(shape):
    depth = (torch.rand(shape) * 3 - 0.5).mT
    before = depth.clone()
    first, second = (
        add_sensor_effects(each, SENSOR, ALL_EFFECTS, generator=torch.Generator().manual_seed(3))
        for each in (depth, depth.contiguous())
    )
    torch.testing.assert_close(first, second, equal_nan=True, rtol=0, atol=0)
    assert first.shape == depth.shape
    assert not (first <= 0).any()
    assert torch.equal(depth, before)


@pytest.mark.parametrize("bad", [{"dropout": 5}, {"noise": -1}, {"noise": math.nan}, {"reference": 0}])
def test_impossible_effects_are_rejected(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        SensorEffects(**bad)
