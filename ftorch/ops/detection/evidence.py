"""The 19 statistics of a pose's residuals that tell whether it is right."""

from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.detection.images import DepthImages, can_project_in_kernels
from ftorch.ops.detection.objects import RELIEF_PIXEL, SILHOUETTE_PIXELS, ObjectModels, ScoredPoses
from ftorch.ops.detection.residuals import RESIDUAL_CONSTANTS, Residuals, compute_residuals, sample_rays
from ftorch.ops.record_ops import register_record_op
from ftorch.ops.render import find_nearest_maps

# Each feature has two initial weights, in log-odds: for objects in general, and for vehicles. Vehicles stand on the
# ground, and rays pass through their windows or are absorbed there. Stored weights follow this order.
_FRACTIONS = {  # of a region's rays, those with an outcome
    ("object", "tight_inlier"): (4.0, 4.0),
    ("object", "inlier"): (5.0, 4.5),
    ("object", "loose_inlier"): (-3.0, -2.0),
    ("object", "free_space_violation"): (-10.0, -7.0),
    ("object", "occluded"): (4.5, 2.0),
    ("object", "no_return"): (1.0, -1.0),
    ("object", "background_plane"): (-14.0, -6.0),
    ("upper_half", "inlier"): (3.0, 1.5),
    ("upper_half", "free_space_violation"): (-3.0, 5.5),
    ("upper_half", "no_return"): (0.0, 4.5),
    ("ring", "behind"): (2.5, 2.0),
    ("ring", "no_return"): (3.0, 1.5),
    ("ring", "continuous_depth"): (-8.0, -13.0),
    ("upper_ring", "continuous_depth"): (-5.0, 0.0),
    ("beneath", "at_base"): (0.0, 2.0),
    ("beneath", "below_base"): (0.0, -3.0),
}
_SCALARS = {
    "out_of_view": (-4.0, -5.0),  # the fraction of the object outside the sensor's view
    "sparsity": (-5.0, -20.0),  # one over the root of the number of inlier pixels, or over the square of the beams
    "log_inlier_area": (0.5, 0.3),  # in typical silhouettes
}
INITIAL_WEIGHTS = [*_FRACTIONS.values(), *_SCALARS.values()]
FEATURE_COUNT = len(INITIAL_WEIGHTS)


class EvidenceConstants(NamedTuple):
    """The thresholds by which rays are assigned to regions."""

    min_raised_fraction: float = 0.4  # of the object's rays
    plane_fit_count: int = 3
    min_planar_fraction: float = 0.45  # of the ring's rays
    full_planar_fraction: float = 0.7


EVIDENCE_CONSTANTS = EvidenceConstants()


class Evidence(NamedTuple):
    """`(N, FEATURE_COUNT)` features, and the `(N,)` fraction of each pose's inliers that lie in the search mask."""

    features: Tensor
    search_fractions: Tensor


def _allocate_evidence(images: DepthImages, models: ObjectModels, rows: ScoredPoses, ray_count: int) -> Evidence:
    return Evidence(rows.poses.new_empty(len(rows), FEATURE_COUNT), rows.poses.new_empty(len(rows)))


@register_record_op(_allocate_evidence)
def sample_evidence(images: DepthImages, models: ObjectModels, rows: ScoredPoses, ray_count: int) -> Evidence:
    """The evidence of `ray_count` rays on and around each pose's silhouette."""
    if can_project_in_kernels(images.depth, images.sensor):
        from ftorch.kernels.detection import evidence as kernels

        evidence = _allocate_evidence(images, models, rows, ray_count)
        kernels.sample_evidence(images, models, rows, ray_count, evidence, RESIDUAL_CONSTANTS, EVIDENCE_CONSTANTS)
        return evidence
    residuals = compute_residuals(images, models, rows, sample_rays(images, models, rows, ray_count))
    areas = models.areas[find_nearest_maps(models.maps, rows.poses, rows.labels)]
    is_inlier = (residuals.hits.signed_distances < 0) & (residuals.errors.abs() < 1)
    search_fractions = (is_inlier & residuals.rays.is_searched).sum(1) / is_inlier.sum(1).clamp(min=1)
    return Evidence(compute_evidence(residuals, areas, models), search_fractions)


def compute_evidence(residuals: Residuals, silhouette_areas: Tensor, models: ObjectModels) -> Tensor:
    """The `(N, FEATURE_COUNT)` features of poses whose silhouettes have `(N,)` areas, in square object radii."""
    outcomes, scales = _classify_rays(residuals), residuals.scales
    regions, outcomes["background_plane"] = _assign_regions(residuals, outcomes["behind"], models)
    weights = torch.stack(list(regions.values()), 1)
    object_counts = weights[:, 0].sum(1) + 1
    weights *= residuals.rays.in_view[:, None]
    in_view_counts = weights.sum(2, keepdim=True) + 1
    table = weights @ torch.stack(list(outcomes.values()), 1).mT / in_view_counts
    fractions = {pair: table[:, list(regions).index(pair[0]), list(outcomes).index(pair[1])] for pair in _FRACTIONS}
    in_view_fractions = in_view_counts[:, 0, 0] / object_counts
    typical_areas = SILHOUETTE_PIXELS * scales.template_pixels.square()
    inlier_areas = (fractions["object", "inlier"] * in_view_fractions * silhouette_areas).maximum(0.01 * typical_areas)
    # One or two beams show no shape, however many pixels lie along them: a ring on the ground would pass for a car.
    sparsity = (scales.footprints / inlier_areas.sqrt()).maximum(scales.beam_gaps.square() / inlier_areas).clamp(max=1)
    return torch.stack([*fractions.values(), 1 - in_view_fractions, sparsity, (inlier_areas / typical_areas).log()], 1)


def _classify_rays(residuals: Residuals) -> dict[str, Tensor]:
    """The `(N, P)` soft membership of each ray in each outcome."""
    hits, errors = residuals.hits, residuals.errors.nan_to_num(-1e3)
    has_return, squares = (residuals.errors == residuals.errors).float(), errors.square()
    inlier, behind = (1 - squares / 9).clamp_(min=0), (errors - 1.5).clamp_(0, 1)
    # The ground's height is less certain far from the object, where a small error in tilt accumulates.
    ground_tolerances = (
        hits.measured_points.square().sum(1).sqrt_().mul_(0.03).add_(residuals.scales.template_pixels[:, None])
    )
    heights = residuals.compute_heights(hits.measured_points).div_(ground_tolerances).nan_to_num_(1e3)
    return {
        "tight_inlier": (squares / -2).clamp_(min=-30).exp_(),
        "inlier": inlier,
        "loose_inlier": squares * inlier,
        "behind": behind,
        "free_space_violation": behind * (hits.signed_distances / -RELIEF_PIXEL - 0.25).clamp_(0, 1),
        "occluded": (-2 - errors).clamp_(0, 1) * has_return,
        "continuous_depth": (errors + 5).clamp_(0, 1) - behind,
        "no_return": 1 - has_return,
        "at_base": (1 - heights.square()).clamp_(min=0),
        "below_base": (-1 - heights).clamp_(0, 1),
    }


def _assign_regions(residuals: Residuals, behind: Tensor, models: ObjectModels) -> tuple[dict[str, Tensor], Tensor]:
    """The soft membership of each ray in each region and in the background plane. The boundary is in no region."""
    depths_inside = residuals.hits.signed_distances / -RELIEF_PIXEL
    heights = residuals.compute_heights(residuals.hits.points)
    inside, ring = (depths_inside + 0.25).clamp_(0, 1), (-0.5 - depths_inside).clamp_(0, 1)
    is_upper, on_plane = heights > residuals.scales.base_offsets[:, None], _fit_background_plane(residuals, ring)
    # There is no depth edge where an object meets its support, so that part of the ring is uninformative.
    free_ring = ring * (1 - on_plane * (1 - behind))
    raised = (heights / residuals.scales.template_pixels[:, None] - 1).clamp_(0, 1)
    regions = {
        "object": inside,
        "upper_half": inside * is_upper,
        "ring": free_ring * raised if models.upright else free_ring,
        "upper_ring": free_ring * is_upper,
        "beneath": ring * (heights < 0),
    }
    if (
        models.upright and not models.grounded
    ):  # a cup's floor may lie in the table, if enough of the cup rises above it
        raised_fractions = (inside * raised).sum(1, keepdim=True) / (inside.sum(1, keepdim=True) + 1)
        on_plane = on_plane * (
            1 - (1 - raised) * (raised_fractions / EVIDENCE_CONSTANTS.min_raised_fraction).clamp_(max=1)
        )
    return regions, on_plane


def _fit_background_plane(residuals: Residuals, ring: Tensor) -> Tensor:
    """The `(N, P)` soft membership of each ray in a plane on which most of the `(N, P)` region `ring` ends."""
    hits, scales = residuals.hits, residuals.scales
    # Divided by their distance from the sensor, a plane's depths are linear in the rays' points at z = 0.
    perspective = (1 / (1 - hits.measured_points[:, 2] / hits.camera_centers[:, 2])).nan_to_num_(0, 0, 0)
    depths = (hits.measured_points[:, 2] * perspective).nan_to_num_(0, 0, 0)
    terms = torch.cat([hits.plane_points, torch.ones_like(depths)[:, None], depths[:, None]], 1)
    tolerances = perspective.square() * (2 * scales.sensor_errors + 0.1 * scales.template_pixels)[:, None] + 1e-9
    weights = prior_weights = ring * (perspective > 0)
    damping = 1e-6 * torch.eye(3, device=depths.device)
    for _ in range(EVIDENCE_CONSTANTS.plane_fit_count):
        moments = (terms[:, :3] * (weights / (weights.sum(1, keepdim=True) + 1e-30))[:, None]) @ terms.mT
        plane = torch.linalg.solve_ex(moments[..., :3] + damping, moments[..., 3]).result
        squares = (((plane[:, None] @ terms[:, :3])[:, 0] - depths) / tolerances).square_().nan_to_num_(1e9, 1e9)
        weights = prior_weights / (1 + squares)
    on_plane = (2 - squares).clamp_(0, 1) * (perspective > 0)
    planar_fractions = (on_plane * ring).sum(1, keepdim=True) / (ring.sum(1, keepdim=True) + 1)
    low, high = EVIDENCE_CONSTANTS.min_planar_fraction, EVIDENCE_CONSTANTS.full_planar_fraction
    return on_plane * ((planar_fractions - low) / (high - low)).clamp_(0, 1)
