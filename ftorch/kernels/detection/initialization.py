"""The range and the score of one template match in one program."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.detection.sensors import describe_sensor, get_size
from ftorch.kernels.elementary import INF, clamp, count_true, fill_nan, make_nan, sincos, square
from ftorch.kernels.launch import launch
from ftorch.kernels.vectors import (
    apply,
    dot,
    extract_element,
    load,
    load_rows,
    multiply,
    scale_vector,
    store_pose,
    transpose,
)

if TYPE_CHECKING:
    from ftorch.ops.detection.initialization import Candidates
    from ftorch.ops.detection.objects import ObjectModels
    from ftorch.ops.detection.pruning import PoseSlots
    from ftorch.ops.detection.pyramid import PyramidLayout
    from ftorch.ops.detection.spherical_image import SphericalImage

_BLOCK, _RANGE_BLOCK = 128, 32


def initialize_poses(
    candidates: "Candidates", layout: "PyramidLayout", image: "SphericalImage", models: "ObjectModels", labels: Tensor,
    view_rotations: Tensor, slots: "PoseSlots", constants: tuple,
) -> None:  # fmt: skip
    """Fill `slots`."""
    launch(
        _initialize_kernel, slots.scores.numel(), labels.device, candidates, layout, image.ranges,
        describe_sensor(image.grid, image.size), models, labels, view_rotations, slots, constants, len(view_rotations),
        *candidates.views.shape[1:], BLOCK=_BLOCK, RANGE_BLOCK=_RANGE_BLOCK, num_warps=2,
    )  # fmt: skip


@triton.jit(do_not_specialize=["view_count", "batch_size", "window_count", "template_count"])
def _initialize_kernel(
    candidates: tl.tuple, layout: tl.tuple, ranges: tl.tensor, grid: tl.tuple, models: tl.tuple, labels: tl.tensor,
    view_rotations: tl.tensor, slots: tl.tuple, constants: tl.tuple, view_count: int, batch_size: int,
    window_count: int, template_count: int, BLOCK: tl.constexpr, RANGE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0).to(tl.int64)
    window = slot // template_count
    if tl.load(candidates.is_valid + window) == 0:
        store_pose(slots.poses + slot * 16, load_rows(view_rotations, 3, 1), (1.0, 1.0, 1.0))
        tl.store(slots.scores + slot, -INF)
        return
    height, width = get_size(grid)
    ranges += window // window_count % batch_size * (height + 1) * (width + 1)
    label, view = tl.load(labels + window // window_count // batch_size), tl.load(candidates.views + slot)
    row, rotation = tl.load(candidates.rows + window), load_rows(view_rotations + view * 9, 3, 1)
    first_azimuth, cell_angle, elevation = load(layout.centers + row * 4, 1)
    azimuth, distance = (
        first_azimuth + tl.load(candidates.columns + window) * cell_angle,
        tl.load(layout.centers + row * 4 + 3),
    )
    view_map = label * models.direction_count + view // (view_count // models.direction_count)
    samples, tolerance = (
        models.samples + view_map * 3 * models.sample_count,
        constants.tolerance * layout.window.pixel_size,
    )

    first_lanes = tl.arange(0, RANGE_BLOCK)
    first_points = apply(rotation, load(samples + first_lanes, models.sample_count))
    first_measured, first_offsets = _measure_offsets(ranges, grid, azimuth, elevation, first_points, distance)
    is_gated = (first_measured > tl.load(layout.gates + row * 2)) & (
        first_measured < tl.load(layout.gates + row * 2 + 1)
    )
    is_used = (first_lanes < constants.range_sample_count) & (first_lanes % 3 < 2)
    first_offsets = tl.where(is_gated & is_used, first_offsets / tolerance, make_nan())
    distance += _estimate_mode(first_offsets, constants.behind_penalty) * tolerance

    lanes = tl.arange(0, BLOCK)
    is_surface = (lanes < constants.sample_count) & (lanes % 3 < 2)
    is_ring, is_beneath = (lanes < constants.sample_count) & (lanes % 3 == 2), lanes < 0
    points = apply(rotation, load(samples + lanes, models.sample_count))
    measured, offsets = _measure_offsets(ranges, grid, azimuth, elevation, points, distance)
    errors = tl.where(offsets < INF, offsets, -1e9) / tolerance
    terms = clamp(1 - square(errors), 0.0, 1.0) + constants.free_space_weight * clamp(errors - 1, 0.0, 1.0)
    terms += tl.where(measured == INF, constants.missing_weight, 0.0)
    terms += tl.where(measured == measured, 0.0, constants.out_of_view_weight)
    score = tl.sum(tl.where(is_surface, terms, 0.0)) / count_true(is_surface)
    score += constants.correlation_weight * tl.load(candidates.scores + slot)
    if models.grounded > 0:
        up = transpose(rotation)[2]
        heights = dot(points, up) + tl.load(models.extents + label * 3 + 2) / 2
        ground_errors = fill_nan((heights + offsets * (up[2] + up[1] * points[1] / distance)) / tolerance, 9.0)
        is_beneath = is_ring & (heights < 0)
        score += constants.ground_weight * _average_region(clamp(1 - square(ground_errors), 0.0, 1.0), is_beneath)
    ring_errors = clamp(fill_nan(offsets / tolerance, 0.5), 0.0, 1.0)
    score += constants.ring_weight * _average_region(ring_errors, is_ring & ~is_beneath)

    sin_a, cos_a = sincos(azimuth)
    sin_e, cos_e = sincos(elevation)
    frame = (cos_a, -sin_e * sin_a, cos_e * sin_a), (0.0, cos_e, sin_e), (-sin_a, -sin_e * cos_a, cos_e * cos_a)
    store_pose(slots.poses + slot * 16, multiply(frame, rotation), scale_vector(transpose(frame)[2], distance))
    tl.store(slots.scores + slot, score)


@triton.jit
def _measure_offsets(
    ranges: tl.tensor, grid: tl.tuple, azimuth: tl.tensor, elevation: tl.tensor, points: tl.tuple, distance: tl.tensor
) -> tuple:
    width, x, y, z = get_size(grid)[1], points[0], points[1], points[2] + distance
    u = tl.floor(fill_nan(x / z / sincos(elevation)[1] + azimuth, 0.0) / grid.x_angle + (grid.cx + 0.5))
    v = tl.floor(fill_nan(y / z + elevation, 0.0) / grid.y_angle + (grid.cy + 0.5))
    if grid.wraps > 0:
        u -= grid.width * tl.floor((u + 0.5) / grid.width)
    column = tl.where((u >= 0) & (u < grid.width), u, grid.width).to(tl.int32)
    row = tl.where((v >= 0) & (v < grid.height), v, grid.height).to(tl.int32)
    measured = tl.load(ranges + row * (width + 1) + column)
    return measured, measured - tl.sqrt(x * x + y * y + z * z)


@triton.jit
def _estimate_mode(offsets: tl.tensor, behind_penalty: tl.tensor) -> tl.tensor:
    differences = fill_nan(offsets[None, :] - offsets[:, None], -9.0)
    votes = tl.sum(clamp(1 - square(differences), 0.0, 1.0) - behind_penalty * clamp(differences - 1, 0.0, 1.0), 1)
    mode = extract_element(offsets, tl.argmax(tl.where(offsets == offsets, votes, -99.0), 0))
    members = clamp(1 - square(fill_nan(offsets - mode, -9.0)), 0.0, 1.0)
    return tl.sum(members * fill_nan(offsets, 0.0)) / tl.maximum(tl.sum(members), 1e-6)


@triton.jit
def _average_region(values: tl.tensor, region: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(region, values, 0.0)) / (count_true(region) + 1)
