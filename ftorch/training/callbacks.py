"""Callbacks that keep the best weights, log images of detections, and write predictions."""

import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, cast

import pytorch_lightning as pl
from pytorch_lightning.callbacks import BasePredictionWriter
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor

from ftorch.core.files import PathLike, open_json_lines
from ftorch.draw.detections import draw_detections
from ftorch.matching.results import Detections
from ftorch.training.batches import iterate_images, to_range_batches
from ftorch.training.module import IndexerModule
from ftorch.training.validation import gather_objects


class BestWeights(pl.Callback):
    """Validates before the first step, and ends `fit` with the weights that validated best, which may be the initial.

    The best weights have the highest `val/ap`. Ties, data without ground truth and the paper's method go by
    `val/loss`. If they are trained ones, their scores are recalibrated on the validation data. Checkpoints hold this
    callback's state, so a resumed run selects among all of its epochs.

    Attributes:
        initial: The `metrics` and the `weights` before training. It is empty if those were not validated.
        best: The same for the best weights, and their `step`.
    """

    def __init__(self) -> None:
        self.initial: dict[str, Any] = {}
        self.best: dict[str, Any] = {}
        self._validated_weights: dict[str, Tensor] = {}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_step == 0 and not trainer.ckpt_path:
            self.initial, self.best = {}, {}
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.num_sanity_val_steps = 0 if self.best else math.inf

    def on_validation_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any) -> None:
        # Here and not at the end, since `WeightAveraging` swaps its weights in only for the batches.
        if trainer.state.fn == "fit" and not self._validated_weights:
            self._validated_weights = {name: value.cpu().clone() for name, value in pl_module.state_dict().items()}

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        module, weights, self._validated_weights = cast(IndexerModule, pl_module), self._validated_weights, {}
        if not weights:
            return
        record = {"metrics": module.latest_metrics, "weights": weights, "step": trainer.global_step}
        if trainer.sanity_checking:
            self.initial = record
        elif module.method == "default":
            (scale, offset), calibration = module.fit_calibration(), weights["detector.verifier.calibration"]
            calibration.mul_(scale)[1] += offset
        if not self.best or is_better(module.latest_metrics, self.best["metrics"], method=module.method):
            self.best = record

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.best:
            pl_module.load_state_dict(self.best["weights"])

    def state_dict(self) -> dict[str, Any]:
        return {"initial": self.initial, "best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.initial, self.best = state_dict["initial"], state_dict["best"]


def is_better(metrics: Mapping[str, float], reference: Mapping[str, float], *, method: str) -> bool:
    """Whether `metrics` beats `reference` by the rule of `BestWeights`. A loss that is not finite never does.

    >>> is_better({"ap": 0.9, "loss": 2.0}, {"ap": 0.8, "loss": 1.0}, method="default")
    True
    """
    own, other = ((each.get("ap", 0) if method == "default" else 0, -each["loss"]) for each in (metrics, reference))
    return math.isfinite(metrics["loss"]) and own > other


class DetectionImageLogger(pl.Callback):
    """Logs the first validation images with their detections, to TensorBoard or to any logger with `log_image`.

    Args:
        image_count: The number of images of each data loader.
    """

    def __init__(self, image_count: int = 4) -> None:
        self.image_count, self._logged_count = image_count, 0

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._logged_count *= batch_idx > 0
        detections: list[Detections] = outputs["detections"] if trainer.is_global_zero and trainer.loggers else []
        bank = cast(IndexerModule, pl_module).detector.bank
        for image, rows in zip(
            iterate_images(batch), detections[: self.image_count - self._logged_count], strict=False
        ):
            picture = draw_detections(image.depth[0], image.sensor, rows, bank)
            key = f"val/detections/{dataloader_idx}/{self._logged_count}"
            self._logged_count += 1
            for logger in trainer.loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_image(key, picture, trainer.global_step, dataformats="HWC")
                elif hasattr(logger, "log_image"):
                    logger.log_image(key, [picture], step=trainer.global_step)


class DetectionWriter(BasePredictionWriter):
    """Gathers every process's detections, and writes them from the first as JSON Lines, in order of image.

    Args:
        path: The file, or None for stdout.

    Attributes:
        skipped: The number of images that could not be read or did not fit in memory, in all the processes.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        super().__init__("batch")
        self.path, self.skipped = path, 0
        self._records: list[dict[str, Any]] = []

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._records, self.skipped = [], 0

    def write_on_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        self._records += prediction
        image_count = getattr(prediction, "image_count", sum(len(part.paths) for part in to_range_batches(batch)))
        self.skipped += max(0, len(batch_indices or ()) - image_count)

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        outputs = gather_objects((self._records, self.skipped))
        self.skipped = sum(skipped for _, skipped in outputs)
        if trainer.is_global_zero:
            with open_json_lines(self.path) as write_records:
                write_records(sorted((record for records, _ in outputs for record in records), key=itemgetter("image")))
