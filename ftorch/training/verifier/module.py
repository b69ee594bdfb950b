"""The LightningModule of the shipped verifier."""

import math
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from ftorch.matching.pose.evidence import EvidenceScorer
from ftorch.matching.pose.verifier import VerifierNetwork
from ftorch.training.calibration import fit_calibration
from ftorch.training.targets import SAME_OBJECT_DISTANCE
from ftorch.training.verifier.mining import CHANNEL_SCALE

_WARMUP_STEP_COUNT = 100
_RANKING_WEIGHT = 1.0


class VerifierModule(pl.LightningModule):
    """Trains the verifier network and the two evidence scorers. Its state dict is the file of shipped weights.

    Args:
        start_from: A file of weights to fine-tune.
        learning_rate: The network's, which falls to zero along a cosine.
        scorer_learning_rate: The evidence scorers'.
        weight_decay: The network's.
    """

    calibration: Tensor

    def __init__(
        self,
        start_from: str | None = None,
        learning_rate: float = 2e-3,
        scorer_learning_rate: float = 0.02,
        weight_decay: float = 0.05,
    ) -> None:
        super().__init__()
        self.learning_rate, self.scorer_learning_rate, self.weight_decay = (
            learning_rate,
            scorer_learning_rate,
            weight_decay,
        )
        self.scorers = nn.ModuleList(EvidenceScorer(vehicles=vehicles) for vehicles in (False, True))
        self.network = VerifierNetwork()
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self._validated: list[dict[str, Tensor]] = []
        if start_from:
            self.load_state_dict(torch.load(start_from, weights_only=True))

    def configure_optimizers(self) -> Any:
        groups: list[dict[str, Any]] = [
            {"params": self.network.parameters()},
            {"params": self.scorers.parameters(), "weight_decay": 0},
        ]
        return torch.optim.AdamW(groups, weight_decay=self.weight_decay)

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        # Epochs grow as examples are mined, so the schedule follows epochs and not steps.
        progress = (self.current_epoch + index / self.trainer.num_training_batches) / (self.trainer.max_epochs or 1)
        decay, (network, scorers) = (1 + math.cos(math.pi * progress)) / 2, self.trainer.optimizers[0].param_groups
        network["lr"] = self.learning_rate * decay * min(1, (self.global_step + 1) / _WARMUP_STEP_COUNT)
        scorers["lr"] = self.scorer_learning_rate * decay

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        channels = batch["channels"].flip([[], [2], [3], [2, 3]][(index + self.current_epoch) % 4])
        log_odds = self.network(channels / CHANNEL_SCALE, batch["descriptors"])
        count = len(log_odds) - len(batch["worse_rows"])
        loss = binary_cross_entropy_with_logits(log_odds[:count], batch["targets"][:count])
        # Suppression keeps the best pose at each position, so a right pose must also outscore its look-alikes.
        ranking_loss = softplus(log_odds[batch["worse_rows"]] - log_odds[count:]).sum() / count
        self.log("train/loss", loss, on_step=False, on_epoch=True, prog_bar=True, batch_size=count)
        return loss + _RANKING_WEIGHT * ranking_loss + self._compute_scorer_loss(batch)

    def validation_step(self, batch: dict[str, Tensor], index: int) -> None:
        log_odds = self.network(batch["channels"] / CHANNEL_SCALE, batch["descriptors"]).float()
        self.log("val/loss", binary_cross_entropy_with_logits(log_odds, batch["targets"]), prog_bar=True)
        self.log("val/scorer_loss", self._compute_scorer_loss(batch), prog_bar=True)
        columns = {name: batch[name] for name in ("scenes", "centers", "targets")} | {"log_odds": log_odds}
        self._validated.append({name: column[~batch["is_seeded"]] for name, column in columns.items()})

    def on_validation_epoch_end(self) -> None:
        """Calibrate on the best hypothesis at each position, since only those survive suppression."""
        rows, self._validated = (
            {name: torch.cat([part[name] for part in self._validated]) for name in self._validated[0]},
            [],
        )
        is_best = torch.zeros_like(rows["scenes"], dtype=torch.bool)
        for scene in rows["scenes"].unique():
            centers, log_odds = (rows[name][rows["scenes"] == scene] for name in ("centers", "log_odds"))
            is_beaten = (torch.cdist(centers, centers) < SAME_OBJECT_DISTANCE) & (log_odds > log_odds[:, None])
            is_best[rows["scenes"] == scene] = ~is_beaten.any(1)
        log_odds, is_right = rows["log_odds"][is_best], rows["targets"][is_best] > 0.5
        self.calibration.copy_(fit_calibration(log_odds, is_right.float()))
        is_reported = log_odds * self.calibration[0] + self.calibration[1] > 0
        self.log("val/precision", (is_reported & is_right).sum() / is_reported.sum().clamp(min=1), prog_bar=True)
        self.log("val/recall", (is_reported & is_right).sum() / is_right.sum().clamp(min=1), prog_bar=True)

    def _compute_scorer_loss(self, batch: dict[str, Tensor]) -> Tensor:
        general, vehicles = (scorer(batch["features"]) for scorer in self.scorers)
        return binary_cross_entropy_with_logits(
            vehicles.where(batch["descriptors"][:, -1:] > 0, general), batch["feature_targets"]
        )
