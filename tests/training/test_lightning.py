"""What a Lightning user expects of any module: own data, callbacks, subclasses and components."""

from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import WeightAveraging
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

import ftorch
from ftorch.cli.main import main
from ftorch.io import RangeFolder, collate_ranges
from ftorch.metrics import Evaluation
from ftorch.training import DetectionImageLogger, IndexerModule
from tests.training.fixtures import (
    LinearVerifier,
    ScaledIndexer,
    ZeroLoss,
    assert_same_weights,
    make_data,
    make_loader,
    make_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")


@pytest.fixture
def module(model_file):
    return IndexerModule(start_from=model_file)


def validate(module, loaders):
    return make_trainer().validate(module, loaders, verbose=False)[0]


def test_start_from_gives_a_detector_before_fit(module, detector):
    assert_same_weights(module.to_detector(), detector)


def test_own_data_module_fine_tunes(module, detector, scenes):
    class OwnData(pl.LightningDataModule):
        def train_dataloader(self):
            return make_loader(scenes[:2])

    make_trainer(limit_val_batches=0).fit(module, datamodule=OwnData())
    assert not torch.equal(module.detector.verifier.network.stem.weight, detector.verifier.network.stem.weight)


def test_forward_carries_gradients_to_every_parameter(module, scenes):
    predictions = module(scenes[0].depth[None], scenes[0].sensor)
    (indexer,) = predictions.indexers
    scores = indexer.window_scores, indexer.template_scores, predictions.scorer.scores, predictions.verifier.scores
    sum(values.sum() for values in scores).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in module.parameters())


def test_subclass_trains_its_layer_and_reloads_its_checkpoint(bank, scenes):
    class Subclass(IndexerModule):
        def __init__(self, bank=None, **options):
            super().__init__(bank, **options)
            self.layer, self.scalar = nn.Linear(1, 1), nn.Parameter(torch.ones(1))

        def training_step(self, batch, index):
            return super().training_step(batch, index) + self.layer(self.scalar).square().sum()

    module, trainer = Subclass(bank), make_trainer(limit_val_batches=0)
    trainer.fit(module, make_loader(scenes[:2]))
    trainer.save_checkpoint("run.ckpt")
    assert 0 < abs(module.scalar.item() - 1) < 0.01
    assert_same_weights(Subclass.load_from_checkpoint("run.ckpt"), module)


def test_subclass_that_extends_the_detector_reloads_its_checkpoint(bank, scenes):
    class Subclass(IndexerModule):
        def __init__(self, bank, **options):
            super().__init__(bank, **options)
            self.detector.verifier.network.head.append(nn.Linear(1, 1))

    module, trainer = Subclass(bank), make_trainer(limit_val_batches=0)
    trainer.fit(module, make_loader(scenes[:2]))
    trainer.save_checkpoint("run.ckpt")
    assert_same_weights(Subclass.load_from_checkpoint("run.ckpt", bank=bank), module)


def test_concatenated_data_sets_keep_their_criterion(module, scene_folder, scenes):
    """A shift of 0.6 m is over a pixel, which a range folder's criterion rejects, but within ADD's threshold."""

    def shift_truth(sample):
        poses = sample.target["poses"].clone()
        poses[:, 0, 3] += 0.6
        return sample._replace(target=sample.target | {"poses": poses})

    dataset = RangeFolder(scene_folder, transform=shift_truth)
    wrapped = ConcatDataset([Subset(dataset, [0]), Subset(dataset, [1, 2])])
    evaluation = Evaluation.from_bank(dataset, module.detector.bank)
    for (batch,) in make_loader(wrapped):
        evaluation.update(batch, module.detector(batch.depth, batch.sensor).to_dicts())
    assert validate(module, make_loader(wrapped))["val/ap"] == evaluation.compute()["ap"]
    assert validate(module, make_loader(ConcatDataset([scenes[:1], scenes[1:3]])))["val/ap"] == 1


def test_unknown_labels_in_a_data_loader_are_refused_and_change_nothing(module, detector, scenes):
    loader = make_loader([sample._replace(target=sample.target | {"names": ["M60"]}) for sample in scenes[:2]])
    with pytest.raises(ValueError, match="names M60, but the model's labels are truck, tank"):
        make_trainer(limit_val_batches=0).fit(module, loader)
    assert_same_weights(module.detector, detector)
    with pytest.raises(ValueError, match="names M60"):
        validate(module, loader)


def test_truth_may_name_a_class(module, scenes):
    module.detector.bank.classes = "vehicle", "vehicle"
    samples = [sample._replace(target=sample.target | {"names": ["vehicle"]}) for sample in scenes[:2]]
    assert validate(module, make_loader(samples))["val/ap"] == 1
    verifier = module.compute_loss(collate_ranges(samples)[0])[1].verifier
    is_right = verifier.targets > 0.9
    actual = set(zip(verifier.batch[is_right].tolist(), verifier.labels[is_right].tolist(), strict=True))
    assert actual >= {(image, int(sample.target["labels"])) for image, sample in enumerate(samples)}


def test_weight_averaging_with_a_bank_from_the_data_module():
    history = []
    recorder = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, module, *__: history.append(module.to_detector().verifier.network.stem.weight)
    )
    module = IndexerModule()
    make_trainer(callbacks=[recorder, WeightAveraging()]).fit(module, datamodule=make_data())
    assert not torch.equal(*history)
    torch.testing.assert_close(module.detector.verifier.network.stem.weight, sum(history) / 2, rtol=0, atol=1e-7)


def test_two_validation_loaders(module, scenes):
    loaders = make_loader(scenes[:1]), make_loader(scenes[1:3])
    metrics, losses = validate(module, list(loaders)), [validate(module, loader)["val/loss"] for loader in loaders]
    assert [metrics[f"val/loss/dataloader_idx_{index}"] for index in (0, 1)] == pytest.approx(losses)
    assert metrics["val/loss"] == pytest.approx(sum(losses) / 2)


def test_dictionary_batches_train_as_lists_do(model_file, scenes):
    def collate_fields(samples):
        depth = torch.stack([sample.depth for sample in samples])
        return {"depth": depth, "sensor": samples[0].sensor, "targets": [sample.target for sample in samples]}

    modules = [IndexerModule(start_from=model_file) for _ in range(3)]
    loaders = (
        make_loader(scenes[:2]),
        DataLoader(scenes[:2], 2, collate_fn=collate_fields),
        {"real": make_loader(scenes[:2])},
    )
    for module, loader in zip(modules, loaders, strict=True):
        make_trainer(limit_val_batches=0).fit(module, loader)
        assert_same_weights(module, modules[0])
    with pytest.raises(TypeError, match="collate_fn"):
        make_trainer().predict(modules[0], DataLoader(torch.ones(2, 1, 8, 8)))


def test_custom_networks_train_save_and_load(bank, scenes):
    def make_networks():
        return {"indexer_network": ScaledIndexer, "verifier_network": LinearVerifier()}

    module, trainer = IndexerModule(bank, **make_networks()), make_trainer(limit_val_batches=0)
    trainer.fit(module, make_loader(scenes[:2]))
    assert 0 < abs(module.detector.proposer.templates.indexers[0].gain.item() - 1) < 0.1
    trainer.save_checkpoint("run.ckpt")
    module.to_detector().save("model.pt")
    assert_same_weights(ftorch.RangeDetector.load("model.pt", **make_networks()), module.detector)
    assert_same_weights(IndexerModule.load_from_checkpoint("run.ckpt", **make_networks()), module)
    with pytest.raises(ValueError, match="custom network"):
        ftorch.RangeDetector.load("model.pt")
    with pytest.raises(ValueError, match="indexer_network and verifier_network"):
        IndexerModule.load_from_checkpoint("run.ckpt")


def test_custom_loss_optimizer_and_scheduler(model_file, detector, scenes):
    module = IndexerModule(
        start_from=model_file,
        learning_rate=0.5,
        indexer_loss=ZeroLoss(),
        optimizer=partial(torch.optim.SGD, lr=1e-3),
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.1),
    )
    trainer = make_trainer(limit_val_batches=0)
    trainer.fit(module, make_loader(scenes[:2], 1))
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [pytest.approx(5e-6)]
    assert_same_weights(module.detector.proposer, detector.proposer)
    assert not torch.equal(module.detector.verifier.network.stem.weight, detector.verifier.network.stem.weight)


def test_components_by_class_path():
    Path("own.yaml").write_text(
        """
model:
  indexer_network: {class_path: tests.training.fixtures.ScaledIndexer}
  verifier_network: {class_path: tests.training.fixtures.LinearVerifier}
  indexer_loss: {class_path: ftorch.training.IndexerLoss, init_args: {window_temperature: 0.1}}
  verifier_loss: {class_path: tests.training.fixtures.ZeroLoss}
  optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.002}}
  scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 1, gamma: 0.5}}
trainer: {max_steps: 1, limit_val_batches: 0, logger: false}
"""
    )
    assert main(["fit", "--config", "smoke", "--config", "own.yaml"]) == 0
    checkpoint = torch.load(next(Path("checkpoints").iterdir()), weights_only=True)
    assert [group["lr"] for group in checkpoint["optimizer_states"][0]["param_groups"]] == [0.001]
    ftorch.RangeDetector.load("smoke.pt", indexer_network=ScaledIndexer, verifier_network=LinearVerifier())


def test_a_checkpoint_cannot_name_a_component(module, scenes, capsys):
    trainer = make_trainer()
    trainer.validate(module, make_loader(scenes[:1]), verbose=False)
    trainer.save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt", weights_only=True)
    checkpoint["hyper_parameters"] |= {
        "_instantiator": "pytorch_lightning.cli.instantiate_module",
        "verifier_loss": {"class_path": "tests.training.fixtures.ZeroLoss"},
    }
    torch.save(checkpoint, "run.ckpt")
    assert not isinstance(IndexerModule.load_from_checkpoint("run.ckpt").verifier_loss, ZeroLoss)
    assert main(["validate", "--ckpt_path=run.ckpt"]) == 1
    assert "verifier_loss" in capsys.readouterr().err


def test_logs_images_of_detections(module, scenes):
    logger = TensorBoardLogger(".")
    make_trainer(logger=logger, callbacks=[DetectionImageLogger(3)]).validate(module, make_loader(scenes[:4]))
    tags = EventAccumulator(logger.log_dir).Reload().Tags()["images"]
    assert tags == [f"val/detections/0/{index}" for index in range(3)]
