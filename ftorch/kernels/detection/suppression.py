"""Greedy suppression of one image's poses in one program, and the exclusion of their inliers with a lane per pixel."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.geometry.sensors import Sensor
from ftorch.kernels.detection.sensors import describe_sensor, get_size, make_rays
from ftorch.kernels.elementary import INF, square
from ftorch.kernels.launch import launch, launch_elementwise
from ftorch.kernels.vectors import add_scaled_vector, apply, dot, load, load_rows

if TYPE_CHECKING:
    from ftorch.ops.detection.suppression import PosesWithInliers

_ROW_BLOCK = 16


def suppress_poses(
    rows: "PosesWithInliers", order: Tensor, radii: Tensor, extents: Tensor, max_overlap: float, min_separation: float,
    crop_size: int,
) -> Tensor:  # fmt: skip
    """The scores after suppression."""
    scores, kept = rows.scores.new_empty(len(rows)), torch.empty_like(order)
    sample_count, starts = rows.inlier_directions.shape[2], _find_image_starts(rows.batch[order], rows.batch_size)
    launch(
        _suppress_kernel, rows.batch_size if len(rows) else 0, scores.device, rows, order, starts, radii, extents, kept,
        scores, float(max_overlap), min_separation, SIZE=crop_size, SAMPLES=sample_count,
        SAMPLE_BLOCK=triton.next_power_of_2(sample_count), BLOCK=_ROW_BLOCK, num_warps=4, maxnreg=128,
    )  # fmt: skip
    return scores


def exclude_inliers(
    search_mask: Tensor,
    sensor: Sensor,
    rows: "PosesWithInliers",
    is_excluded: Tensor,
    stride: int,
    crop_size: int,
) -> Tensor:
    """The mask after exclusion."""
    result, size = search_mask.new_empty(search_mask.shape), (search_mask.shape[1], search_mask.shape[2])
    images, order = rows.batch.masked_fill(~is_excluded, len(result)).sort()
    arguments = (
        search_mask,
        describe_sensor(sensor, size),
        rows,
        order,
        _find_image_starts(images, len(result)),
        result,
    )
    launch_elementwise(_exclude_kernel, result.numel(), result.device, *arguments, STRIDE=stride, SIZE=crop_size)
    return result


def _find_image_starts(sorted_images: Tensor, batch_size: int) -> Tensor:
    return torch.searchsorted(sorted_images, torch.arange(batch_size + 1, device=sorted_images.device), out_int32=True)


@triton.jit
def _suppress_kernel(
    rows: tl.tuple, order: tl.tensor, starts: tl.tensor, radii: tl.tensor, extents: tl.tensor, kept: tl.tensor,
    scores: tl.tensor, max_overlap: float, min_separation: float,
    SIZE: tl.constexpr, SAMPLES: tl.constexpr, SAMPLE_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    position, kept_end, samples = first, first, tl.arange(0, SAMPLE_BLOCK)[None, :]
    while position < end:
        row, start = tl.load(order + position), first
        score = tl.load(rows.scores + row)
        center, radius, thickness = _load_bounds(rows, row, radii, extents)
        directions = load(rows.inlier_directions + row * 3 * SAMPLES + tl.minimum(samples, SAMPLES - 1), SAMPLES)
        while (start < kept_end) & (score > -INF):
            others = tl.load(kept + tl.minimum(start + tl.arange(0, BLOCK), kept_end - 1), cache_modifier=".cg")
            other_centers, other_radii, other_thicknesses = _load_bounds(rows, others, radii, extents)
            offsets = add_scaled_vector(other_centers, center, -1.0)
            is_explained = _is_explained(rows, others[:, None], directions, SIZE)
            is_conflict = tl.sum((is_explained & (samples < SAMPLES)).to(tl.float32), 1) > max_overlap * SAMPLES
            is_conflict |= dot(offsets, offsets) < square(tl.minimum(thickness, other_thicknesses) * min_separation)
            is_conflict &= dot(offsets, offsets) < square(radius + other_radii)
            score = tl.where(tl.max(is_conflict.to(tl.int32)) > 0, -INF, score)
            start += BLOCK
        tl.store(scores + row, score)
        tl.store(kept + kept_end, row, score > -INF)
        tl.debug_barrier()
        kept_end += (score > -INF).to(tl.int32)
        position += 1


@triton.jit(do_not_specialize=["pixel_count"])
def _exclude_kernel(
    search_mask: tl.tensor, sensor: tl.tuple, rows: tl.tuple, order: tl.tensor, starts: tl.tensor, result: tl.tensor,
    pixel_count: int, BLOCK: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), pixel_count - 1)
    height, width = get_size(sensor)
    x, y, image = pixel % width // STRIDE * STRIDE, pixel // width % height // STRIDE * STRIDE, pixel // width // height
    directions, is_searched = make_rays(sensor, x + 0.5, y + 0.5), tl.load(search_mask + pixel) != 0
    first, end = tl.load(starts + image), tl.load(starts + image + 1)
    position, last = tl.min(first), tl.max(end)
    while position < last:
        is_explained = _is_explained(rows, tl.load(order + position), directions, SIZE)
        is_searched &= ~(is_explained & (position >= first) & (position < end))
        position += 1
    tl.store(result + pixel, is_searched)


@triton.jit
def _load_bounds(rows: tl.tuple, row: tl.tensor, radii: tl.tensor, extents: tl.tensor) -> tuple:
    """The origin, the radius and the smallest side."""
    label = tl.load(rows.labels + row)
    x, y, z = load(extents + label * 3, 1)
    return load(rows.poses + row * 16 + 3, 4), tl.load(radii + label), tl.minimum(tl.minimum(x, y), z)


@triton.jit
def _is_explained(rows: tl.tuple, row: tl.tensor, directions: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    x, y, z = apply(load_rows(rows.homographies + row * 9, 3, 1), directions)
    x, y = tl.floor((x / z + 1) * (SIZE / 2)), tl.floor((y / z + 1) * (SIZE / 2))
    is_inside = (x >= 0) & (x < SIZE) & (y >= 0) & (y < SIZE) & (z > 0)
    cells = tl.where(is_inside, y * SIZE + x, 0.0).to(tl.int32)
    return is_inside & (tl.load(rows.inlier_masks + row * (SIZE * SIZE) + cells) != 0)
