"""Local features of gray and color images, the decomposition of an image into them, and recognition from them."""

from ftorch.features.config import DetectorConfig, FeatureConfig
from ftorch.features.decomposition import Decomposition, decompose, feature_transform
from ftorch.features.description import describe_junctions
from ftorch.features.detectors import (
    detect_bars,
    detect_blobs,
    detect_edges,
    detect_endstops,
    detect_features,
    detect_junctions,
)
from ftorch.features.energy import junction_energy
from ftorch.features.modules import (
    BarDetector,
    BlobDetector,
    EdgeDetector,
    EndstopDetector,
    FeatureTransform,
    JunctionDetector,
    JunctionEnergy,
)
from ftorch.features.recognition.config import MatcherConfig
from ftorch.features.recognition.matcher import FeatureMatcher, PatternMatches
from ftorch.features.results import Bars, Blobs, Edges, Endstops, Features, Junctions
from ftorch.ops.feature_table import KINDS

__all__ = [
    "KINDS",
    "BarDetector",
    "Bars",
    "BlobDetector",
    "Blobs",
    "Decomposition",
    "DetectorConfig",
    "EdgeDetector",
    "Edges",
    "EndstopDetector",
    "Endstops",
    "FeatureConfig",
    "FeatureMatcher",
    "FeatureTransform",
    "Features",
    "JunctionDetector",
    "JunctionEnergy",
    "Junctions",
    "MatcherConfig",
    "PatternMatches",
    "decompose",
    "describe_junctions",
    "detect_bars",
    "detect_blobs",
    "detect_edges",
    "detect_endstops",
    "detect_features",
    "detect_junctions",
    "feature_transform",
    "junction_energy",
]
