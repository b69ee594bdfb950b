"""torchmetrics metrics for detections with poses, and the evaluation of whole data sets."""

from ftorch.metrics.bop import BopAverageRecall
from ftorch.metrics.criteria import Criterion, GroundDistance, Judgement, PixelDistance, SurfaceDistance, add_error
from ftorch.metrics.evaluation import Evaluation
from ftorch.metrics.kitti import KittiAveragePrecision
from ftorch.metrics.scores import PoseAveragePrecision, PoseError, PoseRecall, PoseScores, PoseTop1
from ftorch.metrics.statistics import average_precision

__all__ = [
    "BopAverageRecall",
    "Criterion",
    "Evaluation",
    "GroundDistance",
    "Judgement",
    "KittiAveragePrecision",
    "PixelDistance",
    "PoseAveragePrecision",
    "PoseError",
    "PoseRecall",
    "PoseScores",
    "PoseTop1",
    "SurfaceDistance",
    "add_error",
    "average_precision",
]
