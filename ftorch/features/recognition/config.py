"""The tuned values of `FeatureMatcher`. Lengths are pixels of the pyramid level that is searched."""

import math
from dataclasses import dataclass

from ftorch.features.config import DetectorConfig, FeatureConfig

# A keypoint that two detectors both report only adds hypotheses, so the tests that separate their kinds are skipped.
# Alignment makes up for the fewer iterations, and three wedges of an X junction for the fourth.
_KEYPOINT_CONFIG = FeatureConfig(
    detectors=(
        DetectorConfig(proposal="corner", models=("wedges2", "wedges3"), excess_cost_weight=0, iterations=2),
        DetectorConfig(proposal="blob", models=("blob",), excess_cost_weight=1.5, variance_weight=0.2, iterations=1),
        DetectorConfig(
            proposal="corner", models=("endstop",), excess_cost_weight=1.5, variance_weight=0.2, iterations=1
        ),
    )
)


@dataclass(frozen=True, kw_only=True)
class MatcherConfig:
    """The tuned values of each stage."""

    # Patterns
    min_diameter: float = 24.0  # pixels; a smaller pattern fits in about one feature window
    max_diameter: float = 160.0  # pixels; a larger pattern is searched in a coarser pyramid level
    max_keypoints: int = 48  # the hash table grows with the square of this
    min_edge_fraction: float = 0.15  # of a reference's strongest interior edge; fainter edges may not repeat

    # Features
    features: FeatureConfig = _KEYPOINT_CONFIG
    keypoint_threshold: float = 6.0  # as in `detect_features`; weaker features have unreliable angles
    gradient_sigma: float = 0.8  # pixels; resolves bars 2 pixels wide
    gradient_noise: float = 0.3  # in noise deviations per pixel; a gradient this large has a confidence of one half

    # Hypotheses
    tile_size: int = 32  # pixels
    keypoints_per_tile: int = 12  # bounds the number of pairs in dense texture
    angle_bins: int = 18  # a key tolerates half a bin: 10 degrees in direction
    width_bins: int = 12  # and 15 degrees in a wedge's width
    min_baseline: float = 0.15  # of the diameter; a shorter pair fixes rotation and scale too poorly
    cells_per_diameter: int = 20  # the resolution of edge voting
    min_cell_size: float = 3.2  # pixels; finer cells cost more and are no more selective
    half_vote_gradient: float = 0.45  # noise deviations per pixel; an edge this strong casts half a vote
    neighbor_vote: float = 0.45  # the fraction of its vote that an edge casts in adjacent cells and orientation bins
    chance_weight: float = 1.1  # the multiple of the local mean vote that is subtracted, to discount clutter
    orientation_bins: int = 12  # over 180 degrees
    max_rim_step: float = 1.6  # cells by which one step in rotation moves the rim
    scale_step_ratio: float = 1.1  # the density of the steps in log scale, relative to those in rotation

    # The numbers of hypotheses are per square of the image whose side is the pattern's diameter.
    min_square_count: int = 32  # a smaller image counts as this many squares
    max_square_count: int = 128  # per VGA image, which bounds the time for a small pattern
    hashed_density: float = 2.0  # hypotheses that go on to coarse alignment, from hashing
    voted_density: float = 8.0  # and from edge voting
    aligned_density: float = 1.0  # hypotheses that go on to fine alignment and verification
    hashed_oversampling: int = 8  # this many times more clusters are ranked by their contour energy

    # Alignment
    coarse_points: int = 64  # contour points for voting and coarse alignment
    coarse_radii: tuple[float, ...] = (1.8, 1.2, 0.7, 0.4)  # in cells; the search along each normal, in each iteration
    fine_radii: tuple[float, ...] = (2.5, 2.0, 1.5)  # pixels
    restart_density: float = 0.05  # verified hypotheses, per square, around which alignment starts again
    max_restart_score: float = 3.0  # a hypothesis with a higher score is already aligned
    restart_shift: float = 0.08  # of the diameter; the distance of each new start
    direction_sigma: float = math.radians(15)  # the error of a gradient's direction on a true contour

    # Verification
    search_radius: float = 2.0  # pixels along the normal within which an aligned point looks for its edge
    distance_sigma: float = 0.7  # pixels; the distance from a true contour point to its edge
    level_tolerance: float = 0.1  # of the edges' contrast; the error of a level that still counts as consistent
    max_shared_support: float = 0.4  # a match that shares more of its edges with a better one is a duplicate


DEFAULT_CONFIG = MatcherConfig()
