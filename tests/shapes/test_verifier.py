import math

import numpy as np
import pytest
import torch

from ftorch.core.files import save_model
from ftorch.shapes import Energy, ShapeSearch, ShapeSearchConfig, ShapeVerifier
from ftorch.shapes.gradients import GradientPyramid
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.verifier import extract_features
from ftorch.synthesis.vehicles import vehicle
from ftorch.training.shapes.textures import make_texture
from tests.shapes.figures import make_mesh_model


@pytest.fixture(scope="module")
def truck():
    return make_mesh_model(vehicle("truck"), directions=[[0.7, 0.6], [2.4, 0.6], [0.0, 0.2], [1.5, 1.4]], rolls=[0.0])


def compute_features(model, gray, transform):
    config = ShapeSearchConfig(texture_factor=0, noise_factor=0, min_relative_gradient=0.1)  # a floor without a grid
    hypotheses = Hypotheses(
        torch.zeros(1, 1, 1).long(), torch.tensor(transform).view(1, 1, 1, 2, 3), torch.ones(1, 1, 1)
    )
    pyramid = GradientPyramid(gray, max_size=64, energy=Energy(), config=config)
    return extract_features(hypotheses, ShapeSearch(model).samples, pyramid)


def test_features_are_invariant_to_rotation_gain_and_offset(truck):
    gray = torch.rand(1, 1, 81, 81)
    expected = compute_features(truck, gray, [[40.0, 0, 40], [0, 40, 40]])
    actual = compute_features(truck, 7 * gray.rot90(-1, (2, 3)) + 3, [[0, -40.0, 40], [40, 0, 40]])
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_features_outside_the_image_are_finite(truck):
    features = compute_features(truck, torch.rand(1, 1, 20, 20), [[40.0, 0, -900], [0, 40, 40]])
    assert all(column.isfinite().all() for column in features)


def test_the_verifier_rejects_textures_that_the_hand_crafted_score_accepts(truck, monkeypatch):
    rng = np.random.default_rng(7)
    images = torch.from_numpy(np.stack([make_texture(rng)[None, :120, :120] for _ in range(12)])).float()
    search = ShapeSearch(truck, size=(40, 56), turn=0.5, config=ShapeSearchConfig(beam_score=math.inf))
    assert len(search(images)) == 0
    monkeypatch.setattr(ShapeSearch, "verify_hypotheses", lambda _, hypotheses, **__: hypotheses)
    assert len(search(images).batch.unique()) >= 3


def test_loading_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    ShapeVerifier.load()
    assert torch.equal(torch.get_rng_state(), state)


def test_another_model_file_is_refused(tmp_path):
    save_model(tmp_path / "other.pt", bank={})
    with pytest.raises(ValueError, match=r"other\.pt: holds no shape verifier"):
        ShapeVerifier.load(tmp_path / "other.pt")
