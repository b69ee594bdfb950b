"""The verifier's input: for each pose, a small image that compares the rendered object with the measurements.

A crop lies in the plane through the object's origin that faces the sensor. It is aligned with the silhouette's long
axis and fitted to its extent, so that a rod is resolved as finely across as a compact object is.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, softsign

from ftorch.geometry.pixels import compute_pixel_angle
from ftorch.ops.detection.evidence import EVIDENCE_CONSTANTS, FEATURE_COUNT, compute_evidence
from ftorch.ops.detection.images import DepthImages, can_project_in_kernels
from ftorch.ops.detection.objects import ObjectModels, ScoredPoses
from ftorch.ops.detection.residuals import RESIDUAL_CONSTANTS, Residuals, compute_residuals, read_rays
from ftorch.ops.record_ops import register_record_op
from ftorch.ops.render import find_nearest_maps

# The shipped weights depend on every constant here.
CROP_SIZE = 32
CHANNEL_COUNT = 16
DESCRIPTOR_COUNT = FEATURE_COUNT + 13
_INLIER_SAMPLE_COUNT = 48


class _Constants(NamedTuple):
    relative_margin: float = 0.3  # of a half side
    min_margin: float = 0.08  # in object radii
    fine_gap_scale: float = 0.05  # of the distance from the object to its support plane, in object radii
    coarse_gap_scale: float = 0.4


_CONSTANTS = _Constants()


class CropInliers(NamedTuple):
    """The rays of `N` crops that end on their objects.

    Attributes:
        masks: `(N, CROP_SIZE**2)` bool.
        directions: `(N, 3, 48)` evenly sampled rays among them.
        areas: `(N,)` in square meters.
        residuals: `(N,)` their RMS distance from the surface, in meters.
        fractions: `(N,)` of the visible rays.
        search_fractions: `(N,)` the fraction of them that lie in the search mask.
    """

    masks: Tensor
    directions: Tensor
    areas: Tensor
    residuals: Tensor
    fractions: Tensor
    search_fractions: Tensor


class Crops(NamedTuple):
    """The comparison of `N` poses with the images.

    Attributes:
        channels: `(N, CHANNEL_COUNT, CROP_SIZE, CROP_SIZE)` in [-1, 1]. The first is the signed distance to the
            silhouette's boundary.
        descriptors: `(N, DESCRIPTOR_COUNT)` the crop's evidence features, the scales of the crop and of the sensor,
            the support plane's position and roughness, and last whether the object is a vehicle.
        homographies: `(N, 3, 3)` from directions in the sensor's frame to crop coordinates in [-1, 1].
        points: `(N, 3, CROP_SIZE**2)` the measured point of each cell's ray, in row-major order; NaN for no return.
        depth_residuals: `(N, CROP_SIZE**2)` the distance along each ray from the object to that point, in object radii.
        visible_fractions: `(N,)` the fraction of the silhouette that is in view and not occluded.
        inliers: The rays that end on the object.
    """

    channels: Tensor
    descriptors: Tensor
    homographies: Tensor
    points: Tensor
    depth_residuals: Tensor
    visible_fractions: Tensor
    inliers: CropInliers


def _allocate_crops(images: DepthImages, models: ObjectModels, rows: ScoredPoses) -> Crops:
    def allocate(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return rows.poses.new_empty(len(rows), *shape, dtype=dtype)

    return Crops(
        channels=allocate(CHANNEL_COUNT, CROP_SIZE, CROP_SIZE),
        descriptors=allocate(DESCRIPTOR_COUNT),
        homographies=allocate(3, 3),
        points=allocate(3, CROP_SIZE**2),
        depth_residuals=allocate(CROP_SIZE**2),
        visible_fractions=allocate(),
        inliers=CropInliers(
            masks=allocate(CROP_SIZE**2, dtype=torch.bool),
            directions=allocate(3, _INLIER_SAMPLE_COUNT),
            areas=allocate(),
            residuals=allocate(),
            fractions=allocate(),
            search_fractions=allocate(),
        ),
    )


@register_record_op(_allocate_crops)
def render_crops(images: DepthImages, models: ObjectModels, rows: ScoredPoses) -> Crops:
    """Cast a grid of the sensor's rays at each pose."""
    if can_project_in_kernels(images.depth, images.sensor):
        from ftorch.kernels.detection import crops as kernels

        crops = _allocate_crops(images, models, rows)
        kernels.render_crops(images, models, rows, crops, RESIDUAL_CONSTANTS, EVIDENCE_CONSTANTS, _CONSTANTS)
        return crops
    radii, extreme_points = models.maps.radii[rows.labels, None], models.extreme_points[rows.labels].mT
    extreme_points = torch.baddbmm(rows.poses[:, :3, 3:], rows.poses[:, :3, :3], extreme_points)
    axes, centers, half_sides = _fit_windows(models, rows, extreme_points)
    to_directions = axes.mT @ _make_affine(half_sides, centers)
    steps = (torch.arange(CROP_SIZE, device=radii.device) + 0.5) * (2 / CROP_SIZE) - 1
    grid = torch.stack([steps.repeat(CROP_SIZE), steps.repeat_interleave(CROP_SIZE), steps.new_ones(CROP_SIZE**2)])
    rays = read_rays(images, models, rows, *images.sensor.project((to_directions @ grid).mT))
    residuals = compute_residuals(images, models, rows, rays)

    scales, half_lengths = residuals.scales, half_sides * rows.poses[:, :3, 3].norm(dim=1, keepdim=True) / radii
    cell_areas = half_lengths.prod(1) * (2 / CROP_SIZE) ** 2
    inlier_areas = residuals.is_inlier.sum(1) * cell_areas + 1e-3
    plane_fractions, planes = rays.plane_inliers.sum(2).max(1)
    vectors = images.planes.vectors[rows.batch, planes]
    gaps = (1 - (vectors[:, None] @ extreme_points).amax(2)) / (vectors.norm(dim=1, keepdim=True) * radii + 1e-9)
    gaps = gaps[:, 0] * (plane_fractions > CROP_SIZE)
    lengths = torch.stack([scales.footprints, scales.beam_gaps, scales.sensor_errors, scales.template_pixels], 1)
    silhouette_counts = (residuals.hits.signed_distances < 0).sum(1)
    roughness = images.planes.tolerances[rows.batch, planes] / compute_pixel_angle(images.sensor)
    descriptors = [
        *(compute_evidence(residuals, silhouette_counts * cell_areas, models) * 3).clamp(min=-6).T,
        *((lengths / 0.04).log() / 2).T,
        *half_lengths.log().T,
        inlier_areas.log() / 2,
        (scales.beam_gaps * 4 / inlier_areas.sqrt()).clamp(max=3),
        plane_fractions / CROP_SIZE**2,
        *(softsign(gaps / scale) for scale in (_CONSTANTS.fine_gap_scale, _CONSTANTS.coarse_gap_scale)),
        roughness.clamp(max=8) / 4,
        torch.full_like(gaps, models.grounded),
    ]
    return Crops(
        channels=_compute_channels(residuals, grounded=models.grounded).unflatten(2, (CROP_SIZE, CROP_SIZE)),
        descriptors=torch.stack(descriptors, 1),
        homographies=_make_affine(1 / half_sides, -centers / half_sides) @ axes,
        points=rays.directions * rays.ranges[:, None],
        depth_residuals=residuals.hits.depth_residuals,
        visible_fractions=residuals.is_visible.sum(1) / silhouette_counts.clamp(min=1),
        inliers=_summarize_inliers(residuals, cell_areas, radii[:, 0]),
    )


def _summarize_inliers(residuals: Residuals, cell_areas: Tensor, radii: Tensor) -> CropInliers:
    hits, rays, is_inlier = residuals.hits, residuals.rays, residuals.is_inlier
    cumulative_counts = is_inlier.cumsum(1)
    counts = cumulative_counts[:, -1].clamp(min=1)
    ranks = torch.arange(_INLIER_SAMPLE_COUNT, device=radii.device) * counts[:, None] // _INLIER_SAMPLE_COUNT
    samples = torch.searchsorted(cumulative_counts, ranks + 1).clamp_(max=is_inlier.shape[1] - 1)
    distances = (hits.depth_residuals * hits.incidence_cosines).where(is_inlier, 0)
    return CropInliers(
        masks=is_inlier,
        directions=rays.directions.take_along_dim(samples[:, None], 2),
        areas=counts * cell_areas * radii.square(),
        residuals=(distances.square().sum(1) / counts).sqrt() * radii,
        fractions=cumulative_counts[:, -1] / residuals.is_visible.sum(1).clamp(min=1),
        search_fractions=(is_inlier & rays.is_searched).sum(1) / counts,
    )


def _fit_windows(models: ObjectModels, rows: ScoredPoses, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `(N, 3, 3)` axes of cameras that look at the origins, and the `(N, 2)` centers and half sides of windows
    around `(N, 3, P)` points, as tangents."""
    translations = rows.poses[:, :3, 3]
    map_axes = models.maps.rotations[find_nearest_maps(models.maps, rows.poses, rows.labels), 0]
    z = normalize(translations, dim=1)
    y = normalize(torch.linalg.cross(z, (rows.poses[:, :3, :3] * map_axes[:, None]).sum(2)), dim=1)
    axes, ranges = torch.stack([torch.linalg.cross(y, z), y, z], 1), translations.norm(dim=1, keepdim=True) + 1e-9
    points = axes @ points
    tangents = points[:, :2] / points[:, 2:].maximum(0.1 * ranges[..., None])
    low, high = tangents.amin(2), tangents.amax(2)
    margins = _CONSTANTS.min_margin * models.maps.radii[rows.labels, None] / ranges
    return axes, (low + high) / 2, (high - low) * ((1 + _CONSTANTS.relative_margin) / 2) + margins


def _make_affine(scales: Tensor, offsets: Tensor) -> Tensor:
    matrices = torch.cat([scales, torch.ones_like(scales[:, :1])], 1).diag_embed()
    matrices[:, :2, 2] = offsets
    return matrices


def _compute_channels(residuals: Residuals, *, grounded: bool) -> Tensor:
    """`(N, CHANNEL_COUNT, P)`. Heights are given only for vehicles, since other objects may lie on any side."""
    hits, rays, scales = residuals.hits, residuals.rays, residuals.scales
    boundary_distances = hits.signed_distances / scales.footprints.clamp(min=0.012)[:, None]
    inside, has_return = (0.5 - boundary_distances).clamp_(0, 1), rays.ranges == rays.ranges
    depth_residuals, errors = hits.depth_residuals.nan_to_num(), residuals.errors.nan_to_num()
    sensor_errors = depth_residuals * hits.incidence_cosines / (scales.sensor_errors[:, None] + 0.005)
    channels = [
        softsign(boundary_distances / 3),
        inside,
        rays.in_view & ~has_return,
        ~rays.in_view,
        rays.is_support,
        softsign(sensor_errors / 1.5),
        softsign(depth_residuals / 0.1),
        softsign(depth_residuals / 0.6),
        has_return / (1 + sensor_errors.square()),
        has_return * (1 - errors.square() / 6).clamp_(min=0),
        (errors - 1).clamp_(0, 1),
        softsign(-1 - residuals.fitted_errors.nan_to_num()).clamp_(min=0),
        hits.points[:, 2].clamp(-1, 1) * inside,
        hits.incidence_cosines * inside,
    ]
    if grounded:
        model_heights = residuals.compute_heights(hits.points) / scales.base_offsets.clamp(min=0.01)[:, None]
        channels += [
            softsign(model_heights - 1),
            softsign(residuals.compute_heights(hits.measured_points).nan_to_num_() / 0.1),
        ]
    else:
        channels += [torch.zeros_like(inside)] * 2
    return torch.stack([channel.float() for channel in channels], 1)
