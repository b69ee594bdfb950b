"""The tuned values of the feature detectors and the feature transform.

Lengths are pixels of the scale that is searched. A cost is a weighted sum of squared errors, in noise variances, and a
model's excess cost is the part of its cost that noise does not explain.
"""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class DetectorConfig:
    """The models that one detector fits, and the tests that they must pass.

    Attributes:
        proposal: The dense response whose maxima are the candidate positions.
        models: The keys of `ftorch.ops.regions.MODELS` that it reports, each with one more region than the last.
        null_models: The models that it must beat, besides linear shading. Its margin over the best one is its score.
        veto_models: Models that can imitate it, and so leave its score alone, but reject it if they fit better.
        excess_cost_weight: The margin that each unit of excess cost cancels.
        variance_weight: The fraction of the window's variance that is taken off the margin, since halos and blur
            alone give that much.
        veto_excess_cost_fraction: The fraction of the excess cost that a veto model must remove.
        max_displacement: The largest distance from a proposal to its fit, in pixels.
        nms_radius: The smallest distance between two features, in pixels.
        iterations: The number of Levenberg-Marquardt steps for `models`.
    """

    proposal: Literal["corner", "edge", "bar", "blob"]
    models: tuple[str, ...]
    null_models: tuple[str, ...] = ()
    veto_models: tuple[str, ...] = ()
    excess_cost_weight: float = 0.25
    variance_weight: float = 0.005
    veto_excess_cost_fraction: float = 0.0
    max_displacement: float = 4.0
    nms_radius: float = 3.0
    iterations: int = 4


_DETECTORS = (
    DetectorConfig(
        proposal="corner",
        models=("wedges2", "wedges3", "wedges4"),
        null_models=("edge",),
        veto_models=("bar", "endstop", "blob"),
        excess_cost_weight=0,  # few junctions in photos are ideal wedges, and a penalty would make them less repeatable
        veto_excess_cost_fraction=0.8,
    ),
    DetectorConfig(
        proposal="blob",
        models=("blob",),
        null_models=("edge", "bar", "endstop", "wedges2"),
        excess_cost_weight=0.75,
        variance_weight=0.05,
        iterations=6,
    ),
    DetectorConfig(
        proposal="corner",
        models=("endstop",),
        null_models=("edge", "bar", "blob"),
        veto_models=("wedges2",),
        excess_cost_weight=0.5,
        variance_weight=0.03,
        nms_radius=4,
    ),
    DetectorConfig(
        proposal="bar",
        models=("bar",),
        null_models=("edge",),
        veto_models=("endstop", "blob"),
        variance_weight=0.05,
        max_displacement=1.5,
        nms_radius=1,
        iterations=2,
    ),
    DetectorConfig(
        proposal="edge",
        models=("edge",),
        veto_models=("bar",),
        excess_cost_weight=0.1,
        veto_excess_cost_fraction=0.8,
        max_displacement=1.5,
        nms_radius=1,
        iterations=2,
    ),
)


@dataclass(frozen=True, kw_only=True)
class FeatureConfig:
    """The tuned values of each stage. `ftorch.ops.region_fit.RegionFitConfig` holds those of the least-squares fit."""

    detectors: tuple[DetectorConfig, ...] = _DETECTORS

    # Normalization
    contrast_floor: float = 0.1  # of the image's mean absolute deviation; fainter structure counts as noise

    # Proposals. The thresholds are in units of the noise, and pass nearly everything that model selection accepts.
    corner_threshold: float = 0.0145  # on the structure tensor's determinant over its trace
    edge_threshold: float = 0.4  # on the gradient's magnitude
    bar_threshold: float = 0.15  # on the larger principal curvature
    blob_threshold: float = 0.07  # on the smaller principal curvature
    corner_sigma: float = 1.3  # pixels; each sigma trades noise against the smallest feature that it resolves
    edge_sigma: float = 1.2  # pixels
    bar_sigma: float = 1.6  # pixels
    blob_sigma: float = 2.0  # pixels
    integration_sigma: float = 2.2  # pixels; the window of the structure tensor
    vertex_step_gain: float = 1.5  # Förstner's step falls short, since an off-center window sees part of the vertex
    bar_gradient_weight: float = 0.7  # per squared pixel; rejects the flanks of edges, where the gradient is large
    ridge_spacing: int = 2  # pixels between the proposals along an edge or a bar

    # The rows of the kernels' proposal buffers, per pixel. If one overflows, the call repeats with exact sizes.
    point_capacity: float = 1 / 40  # for corners and blobs
    ridge_capacity: float = 1 / 6  # for edges and bars

    # Windows. The weights are (1 - r^2 / R^2) ^ exponent.
    noisy_taper_exponent: float = 0.1  # nearly flat, to average the noise over every pixel
    clean_taper_exponent: float = 3.5  # narrow, to exclude neighboring features
    min_valid_fraction: float = 0.55  # of a window's weight; at a border or a large hole a fit is unconstrained

    # Model selection
    null_iterations: int = 2  # for null and veto models, whose cost matters but not their geometry
    unit_margin: float = 12.0  # the cost margin that scores 1; noise alone hardly ever reaches it
    region_penalty: float = 7.0  # the cost that each extra region must save, since it always fits some noise
    region_variance_penalty: float = 0.017  # in addition, this fraction of the window's variance
    region_excess_cost_penalty: float = 0.15  # and this fraction of the excess cost
    straight_tolerance: float = math.radians(10)  # a T junction has a wedge this close to 180 degrees
    max_corner_angle: float = math.radians(165)  # a wider corner is a bend in an edge
    max_rough_corner_angle: float = math.radians(
        155
    )  # the same where excess cost exceeds the margin, as on jagged edges
    response_exponent: float = 0.85  # the corner response's weight in a score; it is more repeatable than the margin

    # Suppression
    min_cross_scale_radius: float = 2.0  # pixels of the coarser scale, whose positions are that much less certain

    # Decomposition
    decomposition_nms_radius: float = 4.0  # image pixels; a later feature this close would be almost fully covered
    opaque_radius: float = 3.5  # pixels within which a feature's model is trusted fully
    transparent_radius: float = 7.5  # pixels at which it has faded out, near the edge of its window
    background_sigma: float = 2.0  # image pixels; removes noise and keeps shading


DEFAULT_CONFIG = FeatureConfig()
