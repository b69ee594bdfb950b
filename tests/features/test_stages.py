"""Each test checks a stage's effect, and that the effect disappears when the configuration disables the stage."""

from dataclasses import replace

import pytest
import torch

import ftorch
from ftorch.features import FeatureConfig
from ftorch.ops.filters import gaussian_blur
from tests.features.scene_fixtures import CENTER, add_noise, render_pattern, render_wedges


def override_detectors(**changes):
    return FeatureConfig(detectors=tuple(replace(detector, **changes) for detector in FeatureConfig().detectors))


def measure_error(features):
    return (features.xy - torch.tensor(CENTER)).norm(dim=1).min().item()


def test_contrast_floor_ignores_faint_structure_in_a_noiseless_image():
    image = (torch.arange(40) >= 36) + 0.002 * render_wedges([40, 110], [1, 0])
    assert not len(ftorch.detect_junctions(image))
    assert ftorch.detect_junctions(image, config=FeatureConfig(contrast_floor=1e-4)).names == ["corner"]


def test_refinement_improves_the_angles():
    image = add_noise(render_wedges([37, 112], [0.8, 0.3]), 0.01)
    assert ftorch.detect_junctions(image).to_json()[0]["angles_deg"] == pytest.approx([37, 112], abs=1.5)
    unrefined = ftorch.detect_junctions(image, config=override_detectors(iterations=0))
    assert unrefined.to_json()[0]["angles_deg"] != pytest.approx([37, 112], abs=1.5)


def test_window_taper_excludes_a_neighboring_edge():
    image = render_wedges([90, 180], [0.8, 0.3]) + 0.5 * (torch.arange(40) > 26)
    assert measure_error(ftorch.detect_junctions(image)) < 0.2
    flat = ftorch.detect_junctions(image, config=FeatureConfig(clean_taper_exponent=0.1))
    assert not len(flat) or measure_error(flat) > 0.2


def test_complexity_penalty_prevents_extra_wedges():
    image = add_noise(render_wedges([40, 110], [0.8, 0.3]))
    config = FeatureConfig(region_penalty=0, region_variance_penalty=0, region_excess_cost_penalty=0)
    assert ftorch.detect_junctions(image).names == ["corner"]
    assert ftorch.detect_junctions(image, config=config).names != ["corner"]


def test_null_models_reject_a_bar_end_as_a_blob():
    image = add_noise(render_pattern(lambda z: 0.5 * ((abs(z.imag) < 2) & (z.real < 0))))
    assert not len(ftorch.detect_blobs(image))
    assert len(ftorch.detect_blobs(image, config=override_detectors(null_models=())))


def test_veto_models_reject_a_bar_end_as_a_junction():
    image = add_noise(render_pattern(lambda z: 0.5 * ((abs(z.imag) < 2) & (z.real < 0))))
    assert not len(ftorch.detect_junctions(image))
    assert len(ftorch.detect_junctions(image, config=override_detectors(veto_models=())))


def test_corner_angle_limit_rejects_a_bend():
    image = render_wedges([10, 178], [0.8, 0.3])
    permissive = FeatureConfig(corner_threshold=0.002, max_corner_angle=3.14, max_rough_corner_angle=3.14)
    assert not len(ftorch.detect_junctions(image, threshold=0.1, config=FeatureConfig(corner_threshold=0.002)))
    assert len(ftorch.detect_junctions(image, threshold=0.1, config=permissive))


def test_valid_fraction_rejects_windows_that_are_mostly_holes():
    image = add_noise(render_wedges([40, 110], [0.8, 0.3]))
    mask = torch.rand_like(image) < 0.45
    assert not len(ftorch.detect_junctions(image, mask, noise=0.02))
    assert len(ftorch.detect_junctions(image, mask, noise=0.02, config=FeatureConfig(min_valid_fraction=0)))


def test_suppression_separates_features():
    image = gaussian_blur(torch.randn(1, 1, 96, 96), 2.0)
    assert torch.pdist(ftorch.detect_junctions(image).xy).min() > 3
    assert torch.pdist(ftorch.detect_junctions(image, config=override_detectors(nms_radius=0.01)).xy).min() < 3


def test_corner_response_contributes_to_the_score():
    image = add_noise(render_wedges([40, 110], [0.8, 0.3]))
    margin, response, default = (
        ftorch.detect_junctions(image, config=config).scores
        for config in (FeatureConfig(response_exponent=0), FeatureConfig(response_exponent=1), FeatureConfig())
    )
    assert not torch.allclose(margin, response)
    torch.testing.assert_close(default, margin**0.15 * response**0.85)


def test_decomposition_suppresses_covered_features():
    image = add_noise(render_wedges([40, 110], [0.8, 0.3]))
    assert torch.pdist(ftorch.feature_transform(image).features.xy).min() > 4
    dense = ftorch.feature_transform(image, config=FeatureConfig(decomposition_nms_radius=0.01))
    assert torch.pdist(dense.features.xy).min() < 3
