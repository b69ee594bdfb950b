"""Training, fine-tuning and batch prediction with Lightning."""

from ftorch.training.callbacks import BestWeights, DetectionImageLogger, DetectionWriter
from ftorch.training.data import SceneDataModule
from ftorch.training.losses import IndexerLoss, PaperLoss, VerifierLoss
from ftorch.training.module import IndexerModule
from ftorch.training.predictions import IndexerPredictions, PaperPredictions, PosePredictions, Predictions

__all__ = [
    "BestWeights",
    "DetectionImageLogger",
    "DetectionWriter",
    "IndexerLoss",
    "IndexerModule",
    "IndexerPredictions",
    "PaperLoss",
    "PaperPredictions",
    "PosePredictions",
    "Predictions",
    "SceneDataModule",
    "VerifierLoss",
]
