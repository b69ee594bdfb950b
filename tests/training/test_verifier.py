"""Training of the shipped verifier weights."""

import sys
from pathlib import Path

import pytest
import torch

from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.weights import SHIPPED_WEIGHTS
from ftorch.synthesis.templates.render import render_bank
from ftorch.training.calibration import fit_calibration
from ftorch.training.targets import compute_pose_targets
from ftorch.training.verifier import __main__ as command
from ftorch.training.verifier import mining, scenes


def test_calibration_recovers_a_scale_and_an_offset():
    log_odds = 4 * torch.randn(20_000)
    labels = torch.bernoulli((0.6 * log_odds - 1).sigmoid())
    torch.testing.assert_close(fit_calibration(log_odds, labels), torch.tensor([0.6, -1]), atol=0.06, rtol=0)


def test_targets_fall_with_the_pose_error(bracket_detector):
    zeros = torch.zeros(4, dtype=torch.long)
    rotations = axis_angle_to_matrix(torch.tensor([[0, 0, angle] for angle in (0, 0.1, 0.8, 3.14)]))
    rows = ScoredPoses(
        batch=zeros,
        batch_size=1,
        labels=zeros,
        poses=make_poses(rotations, torch.tensor([0, 0, 1.0])),
        scores=zeros.float(),
    )
    exact, close, far, flipped = compute_pose_targets(rows, rows[:1], bracket_detector.bank)
    assert exact > 0.99 > close > 0.9
    assert max(far, flipped) < 0.01


@pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")
def test_the_shipped_configs_train_weights_of_the_shipped_layout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        scenes, "_SMALL_OBJECT_SCENES", {"basic": ("bin", "kinect"), "household": ("kinect", "isolated")}
    )
    monkeypatch.setattr(scenes, "_VEHICLE_SCENE_COUNT", 3)
    monkeypatch.setattr(mining, "render_bank", lambda meshes, _, **options: render_bank(meshes, "ground", **options))
    options = "--data.task_counts=[2]", "--data.num_workers=0", "--trainer.max_epochs=2", "--trainer.logger=false"
    monkeypatch.setattr(sys, "argv", ["verifier", "-o", "weights.pth", *options])
    command.main()
    trained, shipped = torch.load("weights.pth"), torch.load(SHIPPED_WEIGHTS)
    assert {name: value.shape for name, value in trained.items()} == {
        name: value.shape for name, value in shipped.items()
    }
    assert trained["scorers.1.output"].any()
    assert trained["calibration"].tolist() != [1, 0]
    examples = torch.load("out/verifier_examples/basic_00001.pt")
    assert 0.02 < (examples["targets"] > 0.5).float().mean() < 0.7
    assert SHIPPED_WEIGHTS.stat().st_size < 2_000_000

    config = Path(command.__file__).with_name("finetune.yaml")
    options = "--model.start_from=weights.pth", "--data.extra_tasks={household: [400, 401]}", *options[:2], options[3]
    monkeypatch.setattr(sys, "argv", ["verifier", "-o", "tuned.pth", f"--config={config}", *options])
    command.main()
    assert Path("out/verifier_examples/household_00400.pt").exists()
    changes = torch.load("tuned.pth")["network.stem.weight"] - trained["network.stem.weight"]
    assert 0 < changes.abs().max() < 1e-3
