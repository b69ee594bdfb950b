"""The verifier's input for one pose in one program, which holds all of the crop's rays."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ftorch.kernels.detection.evidence import compute_evidence
from ftorch.kernels.detection.images import PLANE_COUNT
from ftorch.kernels.detection.residuals import Hits, Pose, Rays, cast_rays, load_row, read_rays
from ftorch.kernels.elementary import INF, clamp, count_true, fill_nan, softsign, square
from ftorch.kernels.launch import launch
from ftorch.kernels.vectors import (
    add_scaled_vector,
    apply,
    apply_transposed,
    cross,
    dot,
    load,
    normalize,
    scale_vector,
    store,
)

if TYPE_CHECKING:
    from ftorch.ops.detection.crops import Crops
    from ftorch.ops.detection.images import DepthImages
    from ftorch.ops.detection.objects import ObjectModels, ScoredPoses


def render_crops(
    images: "DepthImages", models: "ObjectModels", rows: "ScoredPoses", crops: "Crops",
    residual_constants: tuple, evidence_constants: tuple, constants: tuple,
) -> None:  # fmt: skip
    """Fill `crops`."""
    launch(
        _render_crops_kernel, len(rows), rows.poses.device, images, models, rows, crops, residual_constants,
        evidence_constants, constants, SIZE=crops.channels.shape[2], SAMPLES=crops.inliers.directions.shape[2],
        POINT_BLOCK=triton.next_power_of_2(models.extreme_points.shape[1]), num_warps=8, maxnreg=255,
    )  # fmt: skip


@triton.jit
def _render_crops_kernel(
    images: tl.tuple, models: tl.tuple, rows: tl.tuple, crops: tl.tuple, residual_constants: tl.tuple,
    evidence_constants: tl.tuple, constants: tl.tuple, SIZE: tl.constexpr, SAMPLES: tl.constexpr,
    POINT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    AREA: tl.constexpr = SIZE * SIZE
    row, cells = tl.program_id(0).to(tl.int64), tl.arange(0, AREA)
    pose = load_row(images, models, rows, row, POINT_BLOCK)
    point_indices = pose.label * models.extreme_point_count + tl.minimum(
        tl.arange(0, POINT_BLOCK), models.extreme_point_count - 1
    )
    extreme_points = add_scaled_vector(
        apply(pose.rotation, load(models.extreme_points + point_indices * 3, 1)), pose.translation, 1.0
    )
    axes, center_x, half_width, center_y, half_height = _fit_window(models, pose, extreme_points, constants)
    x_row = scale_vector(add_scaled_vector(axes[0], axes[2], -center_x), 1 / half_width)
    y_row = scale_vector(add_scaled_vector(axes[1], axes[2], -center_y), 1 / half_height)
    store(crops.homographies + row * 9, 1, x_row + y_row + axes[2], None)

    u = center_x + half_width * ((cells % SIZE + 0.5) * (2 / SIZE) - 1)
    v = center_y + half_height * ((cells // SIZE + 0.5) * (2 / SIZE) - 1)
    rays = read_rays(images, pose, apply_transposed(axes, (u, v, 1.0)))
    hits = cast_rays(models, pose, rays, residual_constants)
    is_inside, fitted_errors = hits.signed_distances < 0, _compute_fitted_errors(pose, hits, residual_constants)
    channels = _compute_channels(models, pose, rays, hits, fitted_errors)
    store(crops.channels + row * len(channels) * AREA + cells, AREA, channels, None)
    store(crops.points + row * 3 * AREA + cells, AREA, scale_vector(rays.directions, rays.ranges), None)
    tl.store(crops.depth_residuals + row * AREA + cells, hits.depth_residuals)

    scale = tl.sqrt(dot(pose.translation, pose.translation)) / pose.radius
    cell_area = half_width * half_height * square(scale * (2 / SIZE))
    is_inlier = is_inside & (tl.abs(fitted_errors) < 1) & (rays.plane_bits == 0)
    visible_count, silhouette_count = (
        count_true(is_inside & rays.in_view & ~(fitted_errors < -1)),
        count_true(is_inside),
    )
    tl.store(crops.visible_fractions + row, visible_count / tl.maximum(silhouette_count, 1.0))
    _store_inliers(crops.inliers, row, pose, rays, hits, is_inlier, visible_count, cell_area, SAMPLES)

    plane_count, gap, roughness = _describe_support(images, pose, rays, extreme_points, SIZE)
    inlier_area = count_true(is_inlier) * cell_area + 1e-3
    features = compute_evidence(models, pose, rays, hits, cells >= 0, silhouette_count * cell_area, evidence_constants)
    scalars = (
        tl.log(pose.footprint / 0.04) / 2,
        tl.log(pose.beam_gap / 0.04) / 2,
        tl.log(pose.sensor_error / 0.04) / 2,
        tl.log(pose.template_pixel / 0.04) / 2,
        tl.log(half_width * scale),
        tl.log(half_height * scale),
        tl.log(inlier_area) / 2,
        tl.minimum(pose.beam_gap * 4 * tl.rsqrt(inlier_area), 3.0),
        plane_count / AREA,
        softsign(gap / constants.fine_gap_scale),
        softsign(gap / constants.coarse_gap_scale),
        tl.minimum(roughness, 8.0) / 4,
        models.grounded,
    )
    descriptors = crops.descriptors + row * (len(features) + len(scalars))
    for index in tl.static_range(len(features)):
        tl.store(descriptors + index, tl.maximum(features[index] * 3, -6.0))
    store(descriptors + len(features), 1, scalars, None)


@triton.jit
def _fit_window(models: tl.tuple, pose: Pose, points: tl.tuple, constants: tl.tuple) -> tuple:
    """The camera's axes, and the center and the half side along x and along y."""
    z, distance = normalize(pose.translation), tl.sqrt(dot(pose.translation, pose.translation)) + 1e-9
    y = normalize(cross(z, apply(pose.rotation, load(models.maps.rotations + pose.view * 9, 1))))
    axes, margin = (cross(y, z), y, z), constants.min_margin * pose.radius / distance
    points = apply(axes, points)
    depths, factor = tl.maximum(points[2], 0.1 * distance), (1 + constants.relative_margin) / 2
    center_x, half_width = _fit_interval(points[0] / depths, factor, margin)
    center_y, half_height = _fit_interval(points[1] / depths, factor, margin)
    return axes, center_x, half_width, center_y, half_height


@triton.jit
def _fit_interval(tangents: tl.tensor, factor: tl.tensor, margin: tl.tensor) -> tuple:
    low, high = tl.min(tangents), tl.max(tangents)
    return (low + high) / 2, (high - low) * factor + margin


@triton.jit
def _compute_fitted_errors(pose: Pose, hits: Hits, constants: tl.tuple) -> tl.tensor:
    distances = hits.depth_residuals * tl.maximum(hits.incidence_cosines, constants.min_incidence_cosine)
    upper = constants.max_inlier_error * tl.sqrt(square(pose.model_error) + square(pose.sensor_error))
    threshold, fit = upper, 0
    while fit < constants.threshold_fit_count:
        is_close = (tl.abs(distances) < threshold) & (hits.signed_distances < 0)
        mean = tl.sum(tl.where(is_close, tl.abs(distances), 0.0)) / tl.maximum(count_true(is_close), 1.0)
        threshold = tl.minimum(tl.maximum(constants.threshold_per_mean * mean, pose.sensor_error), upper)
        fit += 1
    return distances / threshold


@triton.jit
def _compute_channels(models: tl.tuple, pose: Pose, rays: Rays, hits: Hits, fitted_errors: tl.tensor) -> tuple:
    boundary_distances = hits.signed_distances / tl.maximum(pose.footprint, 0.012)
    inside, has_return = clamp(0.5 - boundary_distances, 0.0, 1.0), (rays.ranges == rays.ranges).to(tl.float32)
    residuals, errors = fill_nan(hits.depth_residuals, 0.0), fill_nan(hits.errors, 0.0)
    sensor_errors, in_view = (
        residuals * hits.incidence_cosines / (pose.sensor_error + 0.005),
        rays.in_view.to(tl.float32),
    )
    return (
        softsign(boundary_distances / 3),
        inside,
        in_view * (1 - has_return),
        1 - in_view,
        (rays.plane_bits != 0).to(tl.float32),
        softsign(sensor_errors / 1.5),
        softsign(residuals / 0.1),
        softsign(residuals / 0.6),
        has_return / (1 + square(sensor_errors)),
        has_return * clamp(1 - square(errors) / 6, 0.0, 1.0),
        clamp(errors - 1, 0.0, 1.0),
        clamp(softsign(-1 - fill_nan(fitted_errors, 0.0)), 0.0, INF),
        clamp(hits.points[2], -1.0, 1.0) * inside,
        hits.incidence_cosines * inside,
        models.grounded * softsign(hits.heights / tl.maximum(pose.base_offset, 0.01) - 1),
        models.grounded * softsign(fill_nan(hits.measured_heights, 0.0) / 0.1),
    )


@triton.jit
def _store_inliers(
    inliers: tl.tuple, row: tl.tensor, pose: Pose, rays: Rays, hits: Hits, is_inlier: tl.tensor,
    visible_count: tl.tensor, cell_area: tl.tensor, SAMPLES: tl.constexpr,
) -> None:  # fmt: skip
    AREA: tl.constexpr = is_inlier.shape[0]
    cells, total = tl.arange(0, AREA), count_true(is_inlier)
    count, distances = tl.maximum(total, 1.0), tl.where(is_inlier, hits.depth_residuals * hits.incidence_cosines, 0.0)
    tl.store(inliers.masks + row * AREA + cells, is_inlier)
    tl.store(inliers.areas + row, count * cell_area * square(pose.radius))
    tl.store(inliers.residuals + row, tl.sqrt(tl.sum(square(distances)) / count) * pose.radius)
    tl.store(inliers.fractions + row, total / tl.maximum(visible_count, 1.0))
    tl.store(inliers.search_fractions + row, count_true(is_inlier & rays.is_searched) / count)
    # Each inlier writes the samples that have its rank. Without inliers, the last cell writes all.
    is_source = is_inlier | (cells == AREA - 1 + total)
    ranks, divisor, offset = tl.cumsum(is_source.to(tl.int32)), count.to(tl.int32), 0
    first, end = ((ranks - 1) * SAMPLES + divisor - 1) // divisor, (ranks * SAMPLES + divisor - 1) // divisor
    while offset * divisor < SAMPLES:
        mask = is_source & (first + offset < end)
        store(inliers.directions + row * 3 * SAMPLES + first + offset, SAMPLES, rays.directions, mask)
        offset += 1


@triton.jit
def _describe_support(images: tl.tuple, pose: Pose, rays: Rays, extreme_points: tl.tuple, SIZE: tl.constexpr) -> tuple:
    """Of the plane on which the most rays end: their number, its distance from the object, and its roughness."""
    max_count, best = count_true((rays.plane_bits & 1) != 0), 0
    for plane in tl.static_range(1, PLANE_COUNT):
        count = count_true((rays.plane_bits >> plane & 1) != 0)
        best, max_count = tl.where(count > max_count, plane, best), tl.maximum(count, max_count)
    index = pose.image * PLANE_COUNT + best
    vector = load(images.planes.vectors + index * 3, 1)
    gap = (1 - tl.max(dot(vector, extreme_points))) / (tl.sqrt(dot(vector, vector)) * pose.radius + 1e-9)
    roughness = tl.load(images.planes.tolerances + index) / images.sensor.pixel_angle
    return max_count, tl.where(max_count > SIZE, gap, 0.0), roughness
