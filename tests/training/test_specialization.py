"""Model selection, recalibration, and scenes that follow the user's frames."""

import pytest
import pytorch_lightning as pl
import torch

import ftorch
from ftorch.cli.main import main
from ftorch.io import collate_ranges, write_range_folder
from ftorch.matching.cooccurrence import PaperNetworks
from ftorch.synthesis import Scenes
from ftorch.training import BestWeights, IndexerModule, SceneDataModule
from tests.conftest import VEHICLES
from tests.training.fixtures import assert_same_weights, make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")


def test_keeps_the_best_epoch_and_recalibrates_it(model_file, scenes):
    """The start calls everything an object, the first epoch undoes that, and the second does it again."""
    module, selector = IndexerModule(start_from=model_file, learning_rate=0), BestWeights()
    bias, calibration = module.detector.verifier.network.head[-1].bias.data, module.detector.verifier.calibration
    initial_bias, initial_calibration = bias.clone(), calibration.clone()
    bias += 30
    editor = pl.callbacks.LambdaCallback(
        on_train_epoch_start=lambda trainer, _: bias.copy_(initial_bias + 30 * trainer.current_epoch)
    )
    make_trainer(max_epochs=2, callbacks=[editor, selector]).fit(
        module, make_loader(scenes[:1]), make_loader(scenes[1:4])
    )
    assert selector.best["step"] == 1
    assert selector.best["metrics"]["loss"] < selector.initial["metrics"]["loss"]
    assert torch.equal(bias, initial_bias)
    assert not torch.equal(calibration, initial_calibration)


def test_calibration_lowers_scores_that_are_too_high(model_file, scenes):
    module = IndexerModule(start_from=model_file)
    module.detector.verifier.calibration[1] += 10
    metrics = make_trainer().validate(module, make_loader(scenes), verbose=False)[0]
    assert metrics["val/precision"] < 1
    assert module.fit_calibration()[1] < -0.3


@pytest.mark.parametrize("learning_rate", [0.1, 300])
def test_fit_writes_no_model_that_validates_worse(model_file, scene_folder, learning_rate, capsys):
    options = (
        f"--model.start_from={model_file}",
        f"--model.learning_rate={learning_rate}",
        f"--data.folder={scene_folder}",
    )
    assert main(["fit", *options, "--trainer.max_epochs=1", "--trainer.logger=false"]) == 0
    report = capsys.readouterr().err.split("Validation ")[-1]
    table = {name: (float(before), float(after)) for name, before, after in map(str.split, report.splitlines()[1:-2])}
    assert (table["ap"][1], -table["loss"][1]) >= (table["ap"][0], -table["loss"][0])
    data = SceneDataModule(folder=scene_folder)
    data.train_dataloader()  # selects the split of fitting
    metrics = make_trainer().validate(IndexerModule(start_from="model.pt"), data, verbose=False)[0]
    assert metrics["val/loss"] == pytest.approx(table["loss"][1], abs=1e-3)
    if learning_rate > 1:
        assert "keeping the initial weights" in report
        assert_same_weights(ftorch.RangeDetector.load("model.pt"), ftorch.RangeDetector.load(model_file))


def test_scenes_take_the_sensor_of_the_backgrounds():
    settings = {"size": (48, 120), "pixel_angles": (0.004, 0.004), "look_down_deg": 15, "objects": 0, "clutter": 2}
    frames = Scenes(VEHICLES, settings, count=2)
    write_range_folder("frames", [frames[0], frames[1]])
    data = SceneDataModule(VEHICLES, scene=[{"objects": 1}, "street"], backgrounds="frames", val_scenes=16)
    synthetic, composite = (data.val_dataloader().dataset[index] for index in (0, 8))
    for sample in synthetic, composite:
        assert sample.depth.shape == (1, 48, 120)
        assert sample.sensor.pixel_angles == pytest.approx((0.004, 0.004))
        assert len(sample.target["names"]) <= 1
    assert "rendered" in composite.target.keys() - synthetic.target.keys()


def test_unlabeled_objects_outside_the_rendered_pixels_are_not_false(model_file, scenes):
    module, sample = IndexerModule(start_from=model_file), scenes[0]
    no_objects = {name: value[:0] for name, value in sample.target.items()}
    for is_rendered in (True, False):
        target = no_objects | {"rendered": torch.full(sample.depth.shape[1:], is_rendered)}
        samples = [sample._replace(target=target), scenes[1]]
        predictions = module.compute_loss(collate_ranges(samples)[0])[1].verifier
        assert bool(predictions.weights[predictions.batch == 0].any()) == is_rendered
        precision = make_trainer().validate(module, make_loader(samples), verbose=False)[0]["val/precision"]
        assert precision == (0.5 if is_rendered else 1)


def test_wide_paper_networks_index_well_and_load_with_their_width(bank, scenes):
    recalls = {}
    for width in (5, 128):
        module = IndexerModule(bank, method="paper", hidden_unit_count=width)
        recalls[width] = make_trainer().validate(module, make_loader(scenes[:1]), verbose=False)[0]["val/recall_at_25"]
    assert recalls[5] < 0.3 < 0.7 < recalls[128]
    module.to_detector().save("model.pt")
    networks = ftorch.RangeDetector.load("model.pt").networks
    assert isinstance(networks, PaperNetworks)
    assert_same_weights(networks, module.detector.networks)
