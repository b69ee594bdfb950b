"""The LightningModule."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ftorch.core.checks import check_choice
from ftorch.core.files import FORMAT_VERSION, check_version, verify_model_file
from ftorch.core.precision import disable_mixed_precision
from ftorch.geometry.sensors import Sensor
from ftorch.io import RangeBatch
from ftorch.io.writers.detections import predict_records
from ftorch.matching import cooccurrence
from ftorch.matching.cooccurrence import HIDDEN_UNIT_COUNT, PaperMatcher, PaperNetworks
from ftorch.matching.detector import METHODS, RangeDetector
from ftorch.matching.proposals.indexer import IndexerFactory
from ftorch.matching.proposals.preprocessing import RangeImages
from ftorch.matching.results import Detections, make_detections
from ftorch.matching.templates.bank import TemplateBank
from ftorch.matching.transfer import check_contains, transfer_weights
from ftorch.synthesis.templates.render import render_templates
from ftorch.training import optimizers
from ftorch.training.batches import to_range_batches
from ftorch.training.checkpoints import migrate_checkpoint
from ftorch.training.losses import IndexerLoss, PaperLoss, VerifierLoss
from ftorch.training.optimizers import OptimizerFactory, SchedulerFactory
from ftorch.training.predictions import Predictions, compute_paper_predictions, compute_predictions
from ftorch.training.targets import Targets, build_targets, check_truth_names, has_only_unknown_names
from ftorch.training.validation import ValidationMetrics, gather_objects

HYPERPARAMETERS = "views", "method", "learning_rate"  # only primitives, so that no checkpoint names code to run


class IndexerModule(pl.LightningModule):
    """Specializes a detector's indexer and verifier, starting from the SVD and from the shipped weights.

    A batch is an `ftorch.io.RangeBatch`, a dictionary of its fields, or a list or dictionary of those. On images
    without ground truth, exhaustive matching supplies pseudo-labels and only the indexer learns. Validation and tests
    log `loss`, `recall_at_25`, `window_recall`, `rms_error` and, with ground truth, `ap`, `top1`, `recall`,
    `precision` and `threshold_recall`, each with the prefix `val/` or `test/`.

    Args:
        bank: The objects. Without it, they are the data module's meshes or, if it has none, those of `start_from`.
        start_from: A model file or checkpoint to fine-tune. The objects may be more than it knows.
        views: The view preset for the data module's meshes. By default it follows `start_from`, or the scenes.
        classes: The classes of those meshes, as for `ftorch.render_templates`.
        method: `"default"`, or `"paper"` to train the paper's networks.
        hidden_unit_count: The width of new networks for `method="paper"`. The paper's 5 start at random and train with
            its SGD. Any other width starts from the templates' SVD and trains with Adam.
        learning_rate: Scales the optimizer's rates.
        min_score: The lowest score that `predict` keeps. The default is the detector's.
        effort: As for `RangeDetector`.
        indexer_network: As for `RangeDetector`. Give it again to load a checkpoint or `start_from`, as with the next.
        verifier_network: As for `RangeDetector`.
        indexer_loss: Maps each of `Predictions.indexers` to a scalar. By default `IndexerLoss`, or `PaperLoss`.
        verifier_loss: Maps `Predictions.verifier`, and `Predictions.scorer`, to a scalar. By default `VerifierLoss`.
        optimizer: Makes an optimizer from the trainable parameters. By default Adam, with a rate for each tensor.
        scheduler: Makes a scheduler from the optimizer; by default a linear decay. It steps after every batch, except
            that `ReduceLROnPlateau` follows `val/loss` by epoch.

    Attributes:
        detector: The detector that is being trained.
        latest_metrics: Those of the last validation or test, without their prefix.
    """

    detector: RangeDetector

    def __init__(
        self,
        bank: TemplateBank | None = None,
        *,
        start_from: str | os.PathLike | None = None,
        views: str | None = None,
        classes: Sequence[str] | None = None,
        method: str = "default",
        hidden_unit_count: int = HIDDEN_UNIT_COUNT,
        learning_rate: float = 1.0,
        min_score: float | None = None,
        effort: float = 1.0,
        indexer_network: IndexerFactory | None = None,
        verifier_network: nn.Module | None = None,
        indexer_loss: nn.Module | None = None,
        verifier_loss: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
    ) -> None:
        super().__init__()
        check_choice(method, "method", METHODS)
        if hidden_unit_count < 1:
            raise ValueError(f"hidden_unit_count must be at least 1, not {hidden_unit_count}")
        self.save_hyperparameters(*HYPERPARAMETERS)
        self.start_from, self.views, self.classes, self.method = start_from, views, classes, method
        self.hidden_unit_count, self.learning_rate = hidden_unit_count, learning_rate
        self.optimizer_factory, self.scheduler_factory = optimizer, scheduler
        self.latest_metrics: dict[str, float] = {}
        self._options = {"method": method, "min_score": min_score, "effort": effort}
        self._networks: dict[str, Any] = {"indexer_network": indexer_network, "verifier_network": verifier_network}
        self._is_bank_final, self._truth_names, self._metrics = False, set[str](), list[ValidationMetrics]()
        if start_from:
            self._set_detector(RangeDetector.load(start_from, **self._networks))
        if bank is not None:
            self._set_bank(bank)
        self.indexer_loss = indexer_loss or (PaperLoss() if method == "paper" else IndexerLoss())
        self.verifier_loss = verifier_loss or VerifierLoss()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning, but it verifies a local file's checksums, and instantiates no `class_path` that it names."""
        if isinstance(checkpoint_path, str | os.PathLike) and Path(checkpoint_path).is_file():
            verify_model_file(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs, _instantiator=None)

    def to_detector(self) -> RangeDetector:
        """A copy of the detector as it now is, ready to use or to save."""
        return copy.deepcopy(self._require_detector()).eval()

    def forward(self, depth: Tensor, sensor: Sensor, targets: Targets | None = None) -> Predictions:
        """Run the networks with gradients, at the windows and hypotheses that detection would give them.

        Args:
            depth: `(B, 1, H, W)` images in meters.
            sensor: Their sensor.
            targets: From `ftorch.training.targets.build_targets`. By default, pseudo-labels.
        """
        detector = self._require_detector()
        detector.check_input(depth, sensor)
        self._add_paper_networks()
        with disable_mixed_precision(depth.device):
            images = detector.preprocessor(RangeImages(depth, sensor))
        if detector.networks is not None and self.method == "paper":
            return compute_paper_predictions(PaperMatcher(detector.bank), detector.networks, images)
        return compute_predictions(detector, images, targets)

    def compute_loss(self, batch: RangeBatch) -> tuple[Tensor, Predictions]:
        """The total loss of one batch, and the predictions that it follows from."""
        is_labeled = all(target is not None for target in batch.targets)
        predictions = self(batch.depth, batch.sensor, build_targets(batch, self.detector.bank) if is_labeled else None)
        losses = [self.indexer_loss(output) for output in predictions.indexers]
        if is_labeled and predictions.verifier is not None:
            losses += [self.verifier_loss(predictions.scorer), self.verifier_loss(predictions.verifier)]
        return sum(losses, batch.depth.new_zeros(())), predictions

    def fit_calibration(self) -> Tensor:
        """The `(2,)` scale and offset that would calibrate the log-odds of the last validation's first data loader."""
        return self._metrics[0].fit_calibration()

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers without the detector's constants, which `WeightAveraging` must not average."""
        constants = set(self._list_constant_buffers())
        return (buffer for name, buffer in self.named_buffers(recurse=recurse) if name not in constants)

    def configure_callbacks(self) -> list[pl.Callback]:
        # The last hook on every process before the callbacks' `setup`, in which `WeightAveraging` copies the module.
        data: Any = getattr(self.trainer, "datamodule", None)
        if not self._is_bank_final and hasattr(data, "load_meshes") and (meshes := data.load_meshes()):
            initial = self.detector.bank if hasattr(self, "detector") else None
            known_classes = dict(zip(initial.names, initial.classes, strict=True)) if initial else {}
            classes = self.classes or [known_classes.get(mesh.label, mesh.label) for mesh in meshes]
            views = self.views or (initial.views if initial else data.views())
            self._set_bank(render_templates(meshes, views=views, classes=classes))
        if self.trainer.state.fn != "predict":
            self._add_paper_networks()
        return []

    def setup(self, stage: str) -> None:
        if self.trainer.precision in ("16-true", "bf16-true", "64-true"):
            raise ValueError(
                f"precision {self.trainer.precision} is not supported; use 32-true, bf16-mixed or 16-mixed"
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"ftorch_format": FORMAT_VERSION, "bank": self.detector.bank.to_plain()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_version(checkpoint, "the checkpoint")
        bank = TemplateBank.from_plain(checkpoint["bank"])
        if hasattr(self, "detector"):
            check_contains(self.detector.bank, bank)
            if self.detector.names != bank.names:
                raise ValueError("the checkpoint does not fit this bank, which has other meshes; give it as start_from")
        if not self._can_load_in_place(bank, checkpoint["state_dict"]):
            try:
                self._set_detector(RangeDetector.from_plain(checkpoint, **self._networks))
            except RuntimeError as error:
                raise ValueError(
                    "the checkpoint has other networks than this module; give its indexer_network and verifier_network"
                ) from error
        self._is_bank_final = True
        if checkpoint["ftorch_format"] == 1:
            rates = [optimizers.VERIFIER_RATE * self.learning_rate for _ in self.detector.verifier.parameters()]
            migrate_checkpoint(checkpoint, self.state_dict(), rates)

    def configure_optimizers(self) -> Any:
        networks = self._require_detector().networks
        # The detector's come first whenever it was attached, since a checkpoint's optimizer state goes by order.
        ordered = sorted(self.named_parameters(), key=lambda item: not item[0].startswith("detector."))
        parameters = {name: value for name, value in ordered if value.requires_grad}
        is_published = self.method == "paper" and networks and networks.hidden_unit_count == HIDDEN_UNIT_COUNT
        factory = self.optimizer_factory or (optimizers.make_paper_sgd if is_published else None)
        optimizer = factory(parameters.values()) if factory else optimizers.make_adam(parameters)
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * self.learning_rate
        if self.scheduler_factory:
            scheduler = self.scheduler_factory(optimizer)
        elif is_published:
            return optimizer
        else:
            scheduler = optimizers.make_linear_decay(optimizer, self.trainer.estimated_stepping_batches)
        options = {"monitor": "val/loss"} if isinstance(scheduler, ReduceLROnPlateau) else {"interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **options}}

    def training_step(self, batches: Any, index: int) -> Tensor:
        parts = to_range_batches(batches)
        self._truth_names.update(
            name for part in parts for target in part.targets if target for name in target["names"]
        )
        # Every weight takes part, even in a batch without objects, or DDP would wait for its gradient.
        loss = torch.stack([value.flatten()[0] * 0 for value in self.parameters() if value.requires_grad]).sum()
        # Ground truth that has named none of the objects so far would teach that every detection is false.
        if self.method == "paper" or not has_only_unknown_names(self._truth_names, self.detector.bank):
            loss = sum((self.compute_loss(part)[0] for part in parts), loss)
        self.log("train/loss", loss, prog_bar=True, batch_size=sum(len(part.depth) for part in parts))
        return loss

    def on_train_epoch_end(self) -> None:
        check_truth_names(set[str]().union(*gather_objects(self._truth_names)), self.detector.bank)

    def on_validation_epoch_start(self) -> None:
        loaders = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        # The default method's scores are collected as log-odds, in which 0 is its threshold.
        bank, min_score = self._require_detector().bank, cooccurrence.MIN_SCORE if self.method == "paper" else 0.0
        self._metrics = [
            ValidationMetrics(each, bank, min_score=min_score) for each in CombinedLoader(loaders).flattened
        ]

    def validation_step(self, batches: Any, index: int, dataloader_idx: int = 0) -> dict[str, list[Detections]]:
        """Update the metrics, and return each image's `detections` above the default threshold."""
        detector, metrics, detections = self.detector, self._metrics[dataloader_idx], []
        for image in metrics.select_images(batches):
            loss, predictions = self.compute_loss(image)
            with disable_mixed_precision(self.device):
                if self.method == "paper":
                    rows = reported = PaperMatcher(detector.bank, detector.networks)(predictions.images)
                else:
                    rows = detector.find_objects(predictions.images, predictions.first_pass)
                    reported = replace(rows, scores=rows.scores.sigmoid())
                metrics.update(image, predictions, loss, rows)
                reported = reported[rows.scores >= metrics.min_score]
                detections.append(make_detections(reported, detector.bank, image.sensor, image.depth.shape[2:]))
        return {"detections": detections}

    def on_validation_epoch_end(self) -> None:
        """Log the metrics. With several data loaders, each has its own, and the plain names hold their means."""
        for metrics in self._metrics:
            metrics.synchronize()
            if self.trainer.state.fn != "fit":  # which checks its training data, of which this may be a small part
                metrics.check_labels()
        results = [metrics.compute() for metrics in self._metrics]
        names = dict.fromkeys(name for result in results for name in result)
        logged = self.latest_metrics = {name: fmean(each[name] for each in results if name in each) for name in names}
        for index, result in enumerate(results if len(results) > 1 else ()):
            logged = logged | {f"{name}/dataloader_idx_{index}": value for name, value in result.items()}
        stage = "test" if self.trainer.testing else "val"
        for name, value in logged.items():
            self.log(f"{stage}/{name}", value, prog_bar=name == "ap", sync_dist=True, add_dataloader_idx=False)

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batches: Any, index: int, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        """The records that `ftorch detect` would write."""
        return predict_records(self._require_detector(), to_range_batches(batches))

    def _set_bank(self, bank: TemplateBank) -> None:
        if hasattr(self, "detector"):
            self._set_detector(transfer_weights(self.detector, bank, self._networks["indexer_network"]))
        else:
            self._set_detector(RangeDetector(bank, **self._networks))
        self._is_bank_final = True

    def _set_detector(self, detector: RangeDetector) -> None:
        for name, value in self._options.items():
            setattr(detector, name, value)
        for name, parameter in detector.named_parameters():
            if name.startswith("networks.") != (self.method == "paper"):
                parameter.requires_grad_(False)
        self.detector = detector
        self._ddp_params_and_buffers_to_ignore = self._list_constant_buffers()  # or DDP broadcasts them at every step

    def _add_paper_networks(self) -> None:
        if self.method == "paper" and hasattr(self, "detector") and self.detector.networks is None:
            self.detector.networks = PaperNetworks(self.detector.bank, self.hidden_unit_count).to(
                self.detector.bank.device
            )
            if self.hidden_unit_count != HIDDEN_UNIT_COUNT:
                self.detector.networks.start_from_svd(self.detector.bank)
            self._set_detector(self.detector)

    def _can_load_in_place(self, bank: TemplateBank, state_dict: dict[str, Tensor]) -> bool:
        """Whether the detector has this bank and these shapes. It then stays, with any changes of a subclass."""
        return (
            hasattr(self, "detector")
            and {name: value.shape for name, value in self.state_dict().items()}
            == {name: value.shape for name, value in state_dict.items()}
            and all(
                own.cpu().equal(other.cpu())
                for own, other in zip(self.detector.bank.buffers(), bank.buffers(), strict=True)
            )
        )

    def _list_constant_buffers(self) -> list[str]:
        stored = self.state_dict().keys()
        return [name for name, _ in self.named_buffers() if name.startswith("detector.") and name not in stored]

    def _require_detector(self) -> RangeDetector:
        if not hasattr(self, "detector"):
            raise ValueError(
                "there are no objects: give meshes (--data.meshes), a model (--model.start_from) or --ckpt_path"
            )
        return self.detector
