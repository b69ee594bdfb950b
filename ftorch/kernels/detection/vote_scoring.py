"""The pose and the score of one peak in one program."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from ftorch.kernels.detection.sensors import find_pixels, project, wrap_columns
from ftorch.kernels.elementary import INF, clamp, fill_nan, sincos, square
from ftorch.kernels.launch import launch
from ftorch.kernels.render import find_nearest_map
from ftorch.kernels.vectors import (
    add_scaled_vector,
    apply,
    apply_transposed,
    dot,
    load,
    load_rows,
    multiply,
    scale_vector,
    store_pose,
    transpose,
)

if TYPE_CHECKING:
    from ftorch.ops.detection.images import DepthImages
    from ftorch.ops.detection.objects import ObjectModels
    from ftorch.ops.detection.oriented_points import OrientedPoints, SmoothedDepth
    from ftorch.ops.detection.pruning import PoseSlots
    from ftorch.ops.detection.vote_scoring import Votes

_BLOCK = 64


def score_votes(
    votes: "Votes", images: "DepthImages", smoothed: "SmoothedDepth", surface: "OrientedPoints", models: "ObjectModels",
    label: int, stride: int, slots: "PoseSlots", constants: tuple,
) -> None:  # fmt: skip
    """Fill `slots`."""
    launch(
        _score_votes_kernel, slots.scores.numel(), slots.scores.device, votes, images, smoothed, surface, models, slots,
        constants, label, slots.scores.shape[1], votes.peaks.shape[2], stride, *smoothed.depth.shape[1:],
        BLOCK=_BLOCK, num_warps=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["label", "slot_count", "peak_count", "stride", "height", "width"])
def _score_votes_kernel(
    votes: tl.tuple, images: tl.tuple, smoothed: tl.tuple, surface: tl.tuple, models: tl.tuple, slots: tl.tuple,
    constants: tl.tuple, label: int, slot_count: int, peak_count: int, stride: int, height: int, width: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot, area, sensor = tl.program_id(0).to(tl.int64), height * width, images.sensor
    image, reference = slot // slot_count, slot // peak_count
    vote_count, model_point, angle_bin = load(votes.peaks + slot, tl.num_programs(0).to(tl.int64))
    sin, cos = sincos(angle_bin * constants.bin_angle)
    u, v, normal = load_rows(votes.model_frames + model_point * 9, 3, 1)
    model_frame = (
        add_scaled_vector(scale_vector(u, cos), v, -sin),
        add_scaled_vector(scale_vector(u, sin), v, cos),
        normal,
    )
    rotation = multiply(transpose(load_rows(votes.scene_frames + reference * 9, 3, 1)), model_frame)
    offset = apply(rotation, load(votes.model_points + model_point * 3, 1))
    translation = add_scaled_vector(load(votes.scene_points + reference * 3, 1), offset, -1.0)

    line_of_sight, lanes = apply_transposed(rotation, translation), tl.arange(0, BLOCK)
    view = find_nearest_map(models.maps.rotations, models.direction_count, label, line_of_sight, BLOCK)
    samples = view * 3 * models.sample_count + lanes
    point = add_scaled_vector(apply(rotation, load(models.samples + samples, models.sample_count)), translation, 1.0)
    x, y, expected = project(sensor, point)
    x = wrap_columns(sensor, x, sensor.width)
    cells, in_view, x, y = find_pixels(sensor, x / stride, y / stride, expected, height, width)
    mask, vectors = in_view & (lanes < constants.sample_count), image * 3 * area + cells
    errors = tl.load(smoothed.depth + image * area + cells) - expected
    errors /= constants.depth_tolerance * tl.load(models.maps.radii + label)
    cosines = dot(
        apply(rotation, load(models.normals + samples, models.sample_count)), load(surface.normals + vectors, area)
    )
    inliers = clamp(1 - square(errors), 0.0, 1.0) * clamp(2 * cosines - 1, 0.0, INF)
    inliers = tl.where(mask, fill_nan(inliers + tl.load(surface.points + vectors + 2 * area) * 0, 0.0), 0.0)
    is_free = clamp(tl.where(errors == INF, 1.5, fill_nan(errors, 0.0)) - 1, 0.0, 1.0)
    is_free = tl.where(mask, tl.where(tl.load(surface.is_support + image * area + cells) != 0, 1.0, is_free), 0.0)
    ring_fraction = tl.sum(tl.where(lanes % 3 == 2, is_free, 0.0)) * 3 / constants.sample_count
    score = tl.sum(inliers) * (1 + constants.ring_weight * ring_fraction)
    score -= constants.free_space_weight * tl.sum(tl.where(lanes % 3 < 2, is_free, 0.0))
    view_product = dot(line_of_sight, load(models.maps.rotations + view * 9 + 6, 1))
    is_valid = view_product > constants.min_view_cosine * tl.sqrt(dot(translation, translation))
    is_valid &= vote_count >= constants.min_vote_count
    store_pose(slots.poses + slot * 16, rotation, translation)
    tl.store(slots.scores + slot, tl.where(is_valid, score * 1.5 / constants.sample_count, -INF))
