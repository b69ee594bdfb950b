"""The Lightning module that fits the shape verifier."""

from collections.abc import Sequence

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.classification import BinaryAveragePrecision

from ftorch.ops.contour_features import ContourFeatures
from ftorch.shapes.verifier import ShapeVerifier
from ftorch.training.shapes.mining import Examples


class ShapeVerifierModule(pl.LightningModule):
    """Fits a `ShapeVerifier` by cross-entropy, which calibrates it.

    Args:
        learning_rate: The peak of a one-cycle schedule.
        weight_decay: AdamW's.
    """

    def __init__(self, learning_rate: float = 6e-3, weight_decay: float = 0.02) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.verifier, self.average_precision = ShapeVerifier(), BinaryAveragePrecision()

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss, _ = self._shared_step(Examples(*batch))
        self.log("train/loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        examples = Examples(*batch)
        loss, log_odds = self._shared_step(examples)
        self.average_precision.update(log_odds.sigmoid(), examples.targets >= 0.5)
        self.log("val/loss", loss, prog_bar=True, sync_dist=True)
        self.log("val/average_precision", self.average_precision, prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=self.weight_decay)
        step_count = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.learning_rate, step_count, pct_start=0.15)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _shared_step(self, examples: Examples) -> tuple[Tensor, Tensor]:
        features = ContourFeatures(**{name: getattr(examples, name).float() for name in ContourFeatures._fields})
        log_odds = self.verifier(features)
        return F.binary_cross_entropy_with_logits(log_odds, examples.targets, examples.weights), log_odds
