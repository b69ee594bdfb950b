"""The hashed pairs of one reference point in one program."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import PI, atan2, clamp, fill_nan, round_to_integer, sincos
from ftorch.kernels.launch import launch
from ftorch.kernels.vectors import add_scaled_vector, apply, dot, load, store

if TYPE_CHECKING:
    from ftorch.ops.detection.images import DepthImages
    from ftorch.ops.detection.oriented_points import OrientedPoints, SmoothedDepth
    from ftorch.ops.detection.scene_pairs import PairSampling, ScenePairs

_GOLDEN_ANGLE = tl.constexpr(2.399963229728653)


def sample_scene_pairs(
    images: "DepthImages", smoothed: "SmoothedDepth", surface: "OrientedPoints", sampling: "PairSampling",
    cumulative_counts: Tensor, stride: int, pairs: "ScenePairs",
    distance_bin_count: int, feature_bin_count: int, angle_bin_count: int,
) -> None:  # fmt: skip
    """Fill `pairs`."""
    launch(
        _sample_pairs_kernel, len(pairs.keys), pairs.keys.device, images, smoothed, surface, cumulative_counts, pairs,
        *sampling, stride, *smoothed.depth.shape[1:], DISTANCE_BINS=distance_bin_count, FEATURE_BINS=feature_bin_count,
        ANGLE_BINS=angle_bin_count, BLOCK=triton.next_power_of_2(sampling.pair_count), num_warps=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["reference_count", "pair_count", "stride", "height", "width"])
def _sample_pairs_kernel(
    images: tl.tuple, smoothed: tl.tuple, surface: tl.tuple, cumulative_counts: tl.tensor, pairs: tl.tuple,
    reference_count: int, pair_count: int, min_distance: float, max_distance: float, distance_step: float,
    stride: int, height: int, width: int,
    DISTANCE_BINS: tl.constexpr, FEATURE_BINS: tl.constexpr, ANGLE_BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, area, sensor = tl.program_id(0).to(tl.int64), height * width, images.sensor
    image, stratum = row // reference_count, row % reference_count
    counts = cumulative_counts + image * area
    rank = (stratum * 65536 + stratum * 40503 % 65536) * tl.load(counts + area - 1) // reference_count >> 16
    reference, length = 0, area
    while length > 1:  # toward the first cell whose count exceeds the rank
        reference += tl.where(tl.load(counts + reference + length // 2 - 1) <= rank, length // 2, 0)
        length -= length // 2

    steps = tl.arange(0, BLOCK)
    radii = min_distance + (max_distance - min_distance) / pair_count * steps
    radii *= fill_nan(1 / (stride * tl.load(smoothed.depth + image * area + reference)), 0.0)
    sin, cos = sincos(steps * _GOLDEN_ANGLE)
    x = clamp(round_to_integer(radii * cos / sensor.x_angle), -1e9, 1e9).to(tl.int32) + reference % width
    y = clamp(round_to_integer(radii * sin / sensor.y_angle), -1e9, 1e9).to(tl.int32) + reference // width
    x = tl.where(sensor.wraps > 0, (x % width + width) % width, clamp(x, 0, width - 1))
    partners = clamp(y, 0, height - 1) * width + x

    points, normals = surface.points + image * 3 * area, surface.voting_normals + image * 3 * area
    point, frame = load(points + reference, area), _make_normal_frame(load(normals + reference, area))
    offset = apply(frame, add_scaled_vector(load(points + partners, area), point, -1.0))
    normal, distances = apply(frame, load(normals + partners, area)), tl.sqrt(dot(offset, offset))
    distance_bins = tl.floor(distances / distance_step) - 1
    keys = _append_angle_bin(distance_bins, offset[2] / distances, FEATURE_BINS)
    keys = _append_angle_bin(
        _append_angle_bin(keys, dot(offset, normal) / distances, FEATURE_BINS), normal[2], FEATURE_BINS
    )
    is_valid = (distance_bins >= 0) & (distance_bins < DISTANCE_BINS) & (keys == keys)
    keys = tl.where(is_valid, keys, DISTANCE_BINS * FEATURE_BINS * FEATURE_BINS * FEATURE_BINS).to(tl.int32)
    angle_bins = round_to_integer(fill_nan(atan2(offset[1], offset[0]), 0.0) * (ANGLE_BINS / (2 * PI))).to(tl.int32)
    tl.store(pairs.keys + row * pair_count + steps, keys, steps < pair_count)
    tl.store(
        pairs.angle_bins + row * pair_count + steps, (angle_bins & (ANGLE_BINS - 1)).to(tl.int16), steps < pair_count
    )
    store(pairs.frames + row * 9, 1, frame[0] + frame[1] + frame[2], None)
    for axis in tl.static_range(3):
        tl.store(pairs.points + row * 3 + axis, fill_nan(point[axis], max_distance))


@triton.jit
def _make_normal_frame(normal: tl.tuple) -> tuple:
    x, y, z = fill_nan(normal[0], 0.0), fill_nan(normal[1], 0.0), fill_nan(normal[2], 0.0)
    sign = tl.where(z.to(tl.int32, bitcast=True) < 0, -1.0, 1.0)
    a = -1 / (sign + z)
    b = x * y * a
    return (1 + sign * x * x * a, sign * b, -sign * x), (b, sign + y * y * a, -y), (x, y, z)


@triton.jit
def _append_angle_bin(keys: tl.tensor, cosines: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    cosines = clamp(cosines, -1.0, 1.0)
    return keys * BINS + round_to_integer(atan2(tl.sqrt(1 - cosines * cosines), cosines) * ((BINS - 1) / PI))
