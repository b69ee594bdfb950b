from itertools import islice

import numpy as np
import pytest
import torch

from ftorch.core.files import load_model
from ftorch.ops.contour_features import ContourFeatures
from ftorch.shapes import ShapeVerifier
from ftorch.training.shapes import scenes
from ftorch.training.shapes.__main__ import main
from ftorch.training.shapes.mining import compute_mask_ious


@pytest.fixture(autouse=True)
def small_clutter_library(monkeypatch):
    monkeypatch.setattr(scenes, "_DISTRACTOR_MESHES", 3)
    monkeypatch.setattr(scenes, "_TEXTURE_COUNT", 12)


def test_scenes_follow_from_the_seed_and_cover_every_modality(monkeypatch):
    monkeypatch.setattr(scenes, "_VEHICLE_MODALITIES", (0.25,) * 4)
    mesh = scenes.make_training_mesh(3, seed=5)
    first, second = (list(islice(scenes.generate_scenes(mesh, np.random.default_rng(0), seed=5), n)) for n in (12, 2))
    assert all(torch.equal(one.image, other.image) for one, other in zip(first, second, strict=False))
    assert all(scene.image.isfinite().all() and scene.masks.any((1, 2)).all() for scene in first)
    assert len({scene.modality for scene in first}) == 4


def test_mask_ious_take_the_best_instance():
    masks = torch.zeros(2, 8, 8, dtype=torch.bool)
    masks[0, :4, :2] = masks[1, 6:, 6:] = True
    square = torch.tensor([[[0.0, 0], [4, 0], [4, 4], [0, 4]]]) - 0.5
    assert compute_mask_ious(square, masks).tolist() == [0.5]
    assert compute_mask_ious(square, masks[:0]).tolist() == [0]


def test_the_shipped_config_trains_a_verifier_that_fits_its_examples(tmp_path):
    options = {
        "output": tmp_path / "verifier.pt",
        "data.cache_directory": tmp_path,
        "data.train_meshes": 1,
        "data.val_meshes": 1,
        "data.scenes_per_mesh": 3,
        "data.batch_size": 32,
        "data.seed": 5,
    }
    main([f"--{name}={value}" for name, value in options.items()])
    examples = load_model(next(tmp_path.glob("*mesh1.pt")))["examples"]
    features = ContourFeatures(*(examples[name].float() for name in ContourFeatures._fields))
    log_odds, is_true = ShapeVerifier.load(tmp_path / "verifier.pt")(features), examples["targets"] > 0.5
    assert log_odds[is_true].mean() > log_odds[~is_true].mean() + 1
