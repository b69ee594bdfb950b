"""The evidence features of one pose in one program, which holds all of its rays."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ftorch.kernels.detection.residuals import Hits, Pose, Rays, cast_rays, load_row, sample_rays
from ftorch.kernels.elementary import INF, clamp, count_true, fill_nan, fill_nonfinite, square
from ftorch.kernels.launch import launch
from ftorch.kernels.vectors import dot, scale_vector, solve_symmetric, store

if TYPE_CHECKING:
    from ftorch.ops.detection.evidence import Evidence
    from ftorch.ops.detection.images import DepthImages
    from ftorch.ops.detection.objects import ObjectModels, ScoredPoses


def sample_evidence(
    images: "DepthImages", models: "ObjectModels", rows: "ScoredPoses", ray_count: int, evidence: "Evidence",
    residual_constants: tuple, constants: tuple,
) -> None:  # fmt: skip
    """Fill `evidence`."""
    launch(
        _sample_evidence_kernel, len(rows), rows.poses.device, images, models, rows, evidence, residual_constants,
        constants, ray_count, BLOCK=triton.next_power_of_2(ray_count), num_warps=4,
    )  # fmt: skip


@triton.jit(do_not_specialize=["ray_count"])
def _sample_evidence_kernel(
    images: tl.tuple, models: tl.tuple, rows: tl.tuple, evidence: tl.tuple, residual_constants: tl.tuple,
    constants: tl.tuple, ray_count: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, mask = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < ray_count
    pose = load_row(images, models, rows, row, BLOCK)
    rays = sample_rays(images, models, pose, tl.minimum(tl.arange(0, BLOCK), ray_count - 1))
    hits = cast_rays(models, pose, rays, residual_constants)
    features = compute_evidence(models, pose, rays, hits, mask, tl.load(models.areas + pose.view), constants)
    store(evidence.features + row * len(features), 1, features, None)
    is_inlier = mask & (hits.signed_distances < 0) & (tl.abs(hits.errors) < 1)
    tl.store(
        evidence.search_fractions + row,
        count_true(is_inlier & rays.is_searched) / tl.maximum(count_true(is_inlier), 1.0),
    )


@triton.jit
def compute_evidence(
    models: tl.tuple,
    pose: Pose,
    rays: Rays,
    hits: Hits,
    mask: tl.tensor,
    silhouette_area: tl.tensor,
    constants: tl.tuple,
) -> tuple:
    """The features, in the reference's order, from the masked rays."""
    errors, depths_inside = fill_nan(hits.errors, -1e3), hits.signed_distances / -models.relief_pixel
    no_return, squares = tl.where(hits.errors == hits.errors, 0.0, 1.0), square(errors)
    inlier, behind = clamp(1 - squares / 9, 0.0, 1.0), clamp(errors - 1.5, 0.0, 1.0)
    violation, continuous = behind * clamp(depths_inside - 0.25, 0.0, 1.0), clamp(errors + 5, 0.0, 1.0) - behind
    ground_tolerances = tl.sqrt(dot(hits.measured_points, hits.measured_points)) * 0.03 + pose.template_pixel
    ground_errors = fill_nan(hits.measured_heights / ground_tolerances, 1e3)

    inside = tl.where(mask, clamp(depths_inside + 0.25, 0.0, 1.0), 0.0)
    ring = tl.where(mask, clamp(-0.5 - depths_inside, 0.0, 1.0), 0.0)
    on_plane, raised = (
        _fit_background_plane(pose, hits, ring, constants),
        clamp(hits.heights / pose.template_pixel - 1, 0.0, 1.0),
    )
    free_ring, object_count = ring * (1 - on_plane * (1 - behind)), tl.sum(inside) + 1
    if models.upright > models.grounded:
        raised_fraction = tl.sum(inside * raised) / object_count
        on_plane *= 1 - (1 - raised) * tl.minimum(raised_fraction / constants.min_raised_fraction, 1.0)
    is_upper = rays.in_view & (hits.heights > pose.base_offset)
    whole, upper_half = _weigh_region(inside, rays.in_view), _weigh_region(inside, is_upper)
    surroundings = _weigh_region(tl.where(models.upright > 0, free_ring * raised, free_ring), rays.in_view)
    beneath = _weigh_region(ring, rays.in_view & (hits.heights < 0))

    inlier_fraction, in_view_fraction = (
        tl.sum(whole * inlier),
        (tl.sum(tl.where(rays.in_view, inside, 0.0)) + 1) / object_count,
    )
    typical_area = models.silhouette_pixels * square(pose.template_pixel)
    inlier_area = tl.maximum(inlier_fraction * in_view_fraction * silhouette_area, 0.01 * typical_area)
    return (
        tl.sum(whole * tl.exp(clamp(squares / -2, -30.0, 0.0))),
        inlier_fraction,
        tl.sum(whole * squares * inlier),
        tl.sum(whole * violation),
        tl.sum(whole * clamp(-2 - errors, 0.0, 1.0) * (1 - no_return)),
        tl.sum(whole * no_return),
        tl.sum(whole * on_plane),
        tl.sum(upper_half * inlier),
        tl.sum(upper_half * violation),
        tl.sum(upper_half * no_return),
        tl.sum(surroundings * behind),
        tl.sum(surroundings * no_return),
        tl.sum(surroundings * continuous),
        tl.sum(_weigh_region(free_ring, is_upper) * continuous),
        tl.sum(beneath * clamp(1 - square(ground_errors), 0.0, 1.0)),
        tl.sum(beneath * clamp(-1 - ground_errors, 0.0, 1.0)),
        1 - in_view_fraction,
        tl.minimum(tl.maximum(pose.footprint * tl.rsqrt(inlier_area), square(pose.beam_gap) / inlier_area), 1.0),
        tl.log(inlier_area / typical_area),
    )


@triton.jit
def _weigh_region(memberships: tl.tensor, mask: tl.tensor) -> tl.tensor:
    weights = tl.where(mask, memberships, 0.0)
    return weights / (tl.sum(weights) + 1)


@triton.jit
def _fit_background_plane(pose: Pose, hits: Hits, ring: tl.tensor, constants: tl.tuple) -> tl.tensor:
    perspective = fill_nonfinite(1 / (1 - hits.measured_points[2] / hits.camera_center[2]), 0.0)
    depths = fill_nonfinite(hits.measured_points[2] * perspective, 0.0)
    x, y = hits.plane_points
    tolerances = square(perspective) * (2 * pose.sensor_error + 0.1 * pose.template_pixel) + 1e-9
    prior_weights = tl.where(perspective > 0, ring, 0.0)
    squares, fit = ring * 0, 0
    while fit < constants.plane_fit_count:
        w = prior_weights / (1 + squares)
        w /= tl.sum(w) + 1e-30
        diagonal = tl.sum(w * x * x) + 1e-6, tl.sum(w * y * y) + 1e-6, tl.sum(w) + 1e-6
        right = tl.sum(w * x * depths), tl.sum(w * y * depths), tl.sum(w * depths)
        scaled, determinant = solve_symmetric(diagonal, (tl.sum(w * x * y), tl.sum(w * x), tl.sum(w * y)), right)
        errors = (dot(scale_vector(scaled, 1 / determinant), (x, y, 1.0)) - depths) / tolerances
        squares = tl.where(square(errors) < INF, square(errors), 1e9)
        fit += 1
    on_plane = tl.where(perspective > 0, clamp(2 - squares, 0.0, 1.0), 0.0)
    excess = tl.sum(on_plane * ring) / (tl.sum(ring) + 1) - constants.min_planar_fraction
    return on_plane * clamp(excess / (constants.full_planar_fraction - constants.min_planar_fraction), 0.0, 1.0)
