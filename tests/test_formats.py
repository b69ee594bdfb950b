"""Every kind of file of every released format opens, whole, and gives the results that its release gave."""

import gzip
import json
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import ftorch
from ftorch.core.files import FORMAT_VERSION
from ftorch.matching.cooccurrence import PaperMatcher
from ftorch.training import IndexerModule
from tests.matching.scene_fixtures import (
    CAMERA,
    assert_pose,
    bracket,
    make_bracket_samples,
    preprocess,
    render_floor_scene,
)
from tests.shapes.figures import ELL, draw_polygon, make_photo

DATA = Path(__file__).parent / "data"
FORMAT_1_RESULTS = json.loads((DATA / "format_1_results.json").read_text())


@pytest.fixture
def unpack(tmp_path):
    def unpack_file(name):
        path = tmp_path / name
        path.write_bytes(gzip.decompress((DATA / f"{name}.gz").read_bytes()))
        return path

    return unpack_file


def assert_equals_recorded(actual, recorded, tolerance=1e-4):
    torch.testing.assert_close(actual, torch.tensor(recorded), atol=tolerance, rtol=0)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_model_file_opens(version, unpack):
    """Each holds three views of the bracket, from 40 degrees up, and the paper's networks."""
    path = unpack(f"format_{version}.pt")
    detector, (depth, poses) = ftorch.RangeDetector.load(path), render_floor_scene([(bracket(), 0, 0, -30)])
    assert detector.describe()["paper_networks"]
    assert_pose(detector(depth, CAMERA).poses[0], poses[0], meters=0.003)
    assert len(ftorch.ShapeModel.load(path)) == len(detector.bank) == 3


def test_format_1_checkpoint_keeps_its_weights_and_accuracy(unpack):
    path = unpack("format_1_checkpoint.ckpt")
    detector = IndexerModule.load_from_checkpoint(path, weights_only=True).to_detector()
    stored = torch.load(path, weights_only=True)["state_dict"]
    assert all(any(torch.equal(value, own) for own in detector.state_dict().values()) for value in stored.values())
    depth, poses = render_floor_scene([(bracket(), 0, 0, -30)])
    detections = detector(depth, CAMERA)
    recorded = torch.tensor(FORMAT_1_RESULTS["checkpoint"]["poses"])
    assert len(detections) == 1
    assert (detections.poses - poses).abs().max() <= (recorded - poses).abs().max()


def test_format_2_checkpoint_and_trained_model_keep_their_own_weights(unpack):
    """Both were written after the same training, from an earlier release of the shipped weights."""
    path = unpack("format_2_checkpoint.ckpt")
    stored = torch.load(path, weights_only=True)["state_dict"]
    expected = {name.removeprefix("detector."): value for name, value in stored.items()}
    depth, poses = render_floor_scene([(bracket(), 0, 0, -30)])
    for detector in (
        IndexerModule.load_from_checkpoint(path).to_detector(),
        ftorch.RangeDetector.load(unpack("format_2_trained.pt")),
    ):
        torch.testing.assert_close(dict(detector.state_dict()), expected, rtol=0, atol=0)
        assert_pose(detector(depth, CAMERA).poses[0], poses[0], meters=0.003)


@pytest.mark.parametrize(("version", "verifier_step_count"), [(1, 2), (2, 4)])
def test_checkpoint_resumes(version, verifier_step_count, unpack):
    """Each checkpoint was saved after one epoch of two steps. Format 1 has no verifier network."""
    loader = DataLoader(make_bracket_samples(), 2, collate_fn=ftorch.io.collate_ranges)
    trainer = pl.Trainer(
        max_epochs=2, limit_val_batches=0, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    path = unpack(f"format_{version}_checkpoint.ckpt")
    trainer.fit(IndexerModule.load_from_checkpoint(path), loader, ckpt_path=path, weights_only=True)
    assert trainer.global_step == 4
    steps = [int(state["step"]) for state in trainer.optimizers[0].state.values()]
    assert steps[:10] == [4] * 10  # the indexer's and the evidence scorer's
    assert set(steps[10:]) == {verifier_step_count}


def test_format_1_paper_networks_keep_their_results(unpack):
    detector = ftorch.RangeDetector.load(unpack("format_1_paper.pt"), method="paper", min_score=0)
    depth, recorded = render_floor_scene([(bracket(), 0, 0, -30)])[0], FORMAT_1_RESULTS["paper"]
    detections = detector(depth, CAMERA)[:3]
    assert_equals_recorded(detections.scores, recorded["scores"])
    assert_equals_recorded(detections.poses, recorded["poses"])
    matcher = PaperMatcher(detector.bank, detector.networks)
    planes, origins = matcher.encode_windows(matcher.rescale_images(preprocess(depth, CAMERA))[0].ranges)
    with torch.no_grad():
        assert_equals_recorded(detector.networks(planes, origins.flatten()).mean(0), recorded["mean_predictions"])


def test_format_1_shape_model_keeps_its_results(unpack):
    model, recorded = ftorch.ShapeModel.load(unpack("format_1_shapes.pt")), FORMAT_1_RESULTS["shapes"]
    assert model.names == ("ell", "arrow")
    assert_equals_recorded(model.variances[0, :2], recorded["variances"])
    matches = ftorch.search_shapes(make_photo(draw_polygon(ELL, 37, angle=0.1), noise=0), model, size=(32, 50))
    assert matches.labels.tolist() == recorded["labels"]
    assert_equals_recorded(matches.boxes, recorded["boxes"], 0.1)
