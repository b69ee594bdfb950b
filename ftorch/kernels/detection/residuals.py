"""The sensor's rays at one pose, and their comparison with the object. A program handles one pose."""

from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl

from ftorch.kernels.detection.images import compute_errors, find_plane_inliers
from ftorch.kernels.detection.sensors import find_pixels, get_size, make_rays, project
from ftorch.kernels.elementary import fill_nonfinite, make_nan, square
from ftorch.kernels.launch import launch
from ftorch.kernels.render import BLOCK, find_nearest_map, intersect_depth_map, make_map_frame
from ftorch.kernels.vectors import (
    add_scaled_vector,
    apply,
    apply_transposed,
    dot,
    load,
    load_pose,
    scale_vector,
    store,
    transpose,
)

if TYPE_CHECKING:
    from ftorch.ops.detection.images import DepthImages
    from ftorch.ops.detection.objects import ObjectModels, ScoredPoses
    from ftorch.ops.icp import IcpTargets


class Pose(NamedTuple):
    """One row, the index of its nearest depth map, and its `PoseScales`."""

    image: tl.tensor
    label: tl.tensor
    rotation: tl.tuple
    translation: tl.tuple
    radius: tl.tensor
    view: tl.tensor
    template_pixel: tl.tensor
    model_error: tl.tensor
    footprint: tl.tensor
    beam_gap: tl.tensor
    sensor_error: tl.tensor
    base_offset: tl.tensor


class Rays(NamedTuple):
    """As in the reference, with one bit for each plane."""

    directions: tl.tuple
    ranges: tl.tensor
    in_view: tl.tensor
    is_searched: tl.tensor
    plane_bits: tl.tensor


class Hits(NamedTuple):
    """`RayHits`, with `Residuals.errors` and the heights of `points` and of `measured_points`."""

    camera_center: tl.tuple
    plane_points: tl.tuple
    points: tl.tuple
    measured_points: tl.tuple
    depth_residuals: tl.tensor
    signed_distances: tl.tensor
    incidence_cosines: tl.tensor
    errors: tl.tensor
    heights: tl.tensor
    measured_heights: tl.tensor


def sample_icp_targets(
    images: "DepthImages", models: "ObjectModels", rows: "ScoredPoses", targets: "IcpTargets"
) -> None:
    """Fill `targets`."""
    arguments = images, models, rows, targets, targets.ranges.shape[1]
    launch(_sample_targets_kernel, len(rows), rows.poses.device, *arguments, BLOCK=BLOCK, num_warps=4)


@triton.jit(do_not_specialize=["ray_count"])
def _sample_targets_kernel(
    images: tl.tuple, models: tl.tuple, rows: tl.tuple, targets: tl.tuple, ray_count: int, BLOCK: tl.constexpr
) -> None:
    row, start = tl.program_id(0).to(tl.int64), 0
    pose = load_row(images, models, rows, row, BLOCK)
    while start < ray_count:
        lanes = tl.minimum(start + tl.arange(0, BLOCK), ray_count - 1)
        rays = sample_rays(images, models, pose, lanes)
        store(targets.directions + row * 3 * ray_count + lanes, ray_count, rays.directions, None)
        tl.store(targets.ranges + row * ray_count + lanes, rays.ranges)
        tl.store(targets.is_background + row * ray_count + lanes, rays.plane_bits != 0)
        start += BLOCK
    tl.store(targets.model_errors + row, pose.model_error)
    tl.store(targets.sensor_errors + row, pose.sensor_error)
    tl.store(targets.base_offsets + row, pose.base_offset)


@triton.jit
def load_row(images: tl.tuple, models: tl.tuple, rows: tl.tuple, row: tl.tensor, BLOCK: tl.constexpr) -> Pose:
    """One of `ScoredPoses`, with the results of `compute_scales`."""
    image = tl.load(rows.batch + row)
    label = tl.load(rows.labels + row)
    rotation, translation = load_pose(rows.poses + row * 16)
    radius, distance = tl.load(models.maps.radii + label), tl.sqrt(dot(translation, translation))
    line_of_sight = apply_transposed(rotation, translation)
    return Pose(
        image=image,
        label=label,
        rotation=rotation,
        translation=translation,
        radius=radius,
        view=find_nearest_map(models.maps.rotations, models.direction_count, label, line_of_sight, BLOCK),
        template_pixel=tl.load(models.pixel_sizes + label) / radius,
        model_error=tl.load(models.surface_errors + label) / radius,
        footprint=distance * images.sensor.pixel_angle / radius,
        beam_gap=distance * images.sensor.widest_gap / radius,
        sensor_error=compute_errors(images, image, distance) / radius,
        base_offset=tl.load(models.extents + label * 3 + 2) / 2 / radius,
    )


@triton.jit
def sample_rays(images: tl.tuple, models: tl.tuple, pose: Pose, samples: tl.tensor) -> Rays:
    """The rays nearest to some of the pose's sample points."""
    points = load(models.samples + pose.view * 3 * models.sample_count + samples, models.sample_count)
    return read_rays(images, pose, add_scaled_vector(apply(pose.rotation, points), pose.translation, 1.0))


@triton.jit
def read_rays(images: tl.tuple, pose: Pose, points: tl.tuple) -> Rays:
    """The rays of the pixels nearest to points in the sensor's frame."""
    height, width = get_size(images.sensor)
    x, y, values = project(images.sensor, points)
    pixels, in_view, x, y = find_pixels(images.sensor, x, y, values, height, width)
    pixels, directions = pixels + pose.image * height * width, make_rays(images.sensor, x, y)
    depth, lengths = tl.where(in_view, tl.load(images.depth + pixels), make_nan()), tl.sqrt(dot(directions, directions))
    returns = fill_nonfinite(depth, make_nan())
    return Rays(
        directions=scale_vector(directions, 1 / lengths),
        ranges=returns * lengths,
        in_view=depth == depth,
        is_searched=tl.load(images.search_mask + pixels) != 0,
        plane_bits=find_plane_inliers(images, pose.image, scale_vector(directions, returns), pixels, pose.radius),
    )


@triton.jit
def cast_rays(models: tl.tuple, pose: Pose, rays: Rays, constants: tl.tuple) -> Hits:
    """`compute_residuals`."""
    maps = models.maps
    rotation, camera_center = make_map_frame(maps.rotations, pose.view, pose.radius, pose.rotation, pose.translation)
    plane_points, points, measured, residuals, texel = intersect_depth_map(
        maps.texels, maps.windows, models.map_size, pose.view, camera_center, apply(rotation, rays.directions),
        rays.ranges / pose.radius,
    )  # fmt: skip
    cosines, up = tl.rsqrt(square(texel[1]) + square(texel[2]) + 1), apply(rotation, transpose(pose.rotation)[2])
    oblique_errors = pose.model_error / tl.maximum(cosines, constants.min_incidence_cosine)
    return Hits(
        camera_center=camera_center,
        plane_points=plane_points,
        points=points,
        measured_points=measured,
        depth_residuals=residuals,
        signed_distances=texel[3],
        incidence_cosines=cosines,
        errors=residuals / tl.sqrt(square(oblique_errors) + square(pose.sensor_error)),
        heights=dot(points, up) + pose.base_offset,
        measured_heights=dot(measured, up) + pose.base_offset,
    )
