"""RANSAC and the refits of one image's planes in one program, and their regions in one program for each cell."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.geometry.sensors import Sensor
from ftorch.kernels.detection.images import PLANE_COUNT
from ftorch.kernels.detection.sensors import describe_sensor, find_pixels, get_size, make_rays, project
from ftorch.kernels.elementary import INF, clamp, compute_quantile, count_true, fill_nonfinite
from ftorch.kernels.launch import launch
from ftorch.kernels.vectors import (
    add_scaled_vector,
    cross,
    dot,
    extract_element,
    load,
    scale_vector,
    solve_symmetric,
    store,
)

if TYPE_CHECKING:
    from ftorch.ops.detection.images import SupportPlanes

_SAMPLE_BLOCK = tl.constexpr(16)  # a wider tile spills under Triton 3.6


def find_support_planes(
    depth: Tensor, sensor: Sensor, noise: Tensor, planes: "SupportPlanes", constants: tuple,
    sample_count: int, candidate_count: int, fit_count: int, grid_size: int,
) -> None:  # fmt: skip
    """Fill `planes`."""
    parameters, device = describe_sensor(sensor, (depth.shape[1], depth.shape[2])), depth.device
    memberships = depth.new_empty(len(depth), sample_count, dtype=torch.int32)  # one bit for each plane
    inlier_lists = memberships.new_empty(len(depth), planes.lengths.shape[1], sample_count)
    scratch = depth.new_empty(len(depth), 3, sample_count)
    launch(
        _fit_planes_kernel, len(depth), device, depth, parameters, noise, planes, memberships, inlier_lists, scratch,
        constants, SAMPLES=sample_count, CANDIDATES=candidate_count, FITS=fit_count, num_warps=8, maxnreg=255,
    )  # fmt: skip
    launch(
        _fill_regions_kernel, len(depth) * grid_size, device, parameters, memberships, planes.regions, constants,
        SAMPLES=sample_count, GRID=grid_size, num_warps=8,
    )  # fmt: skip


@triton.jit
def _fit_planes_kernel(
    depth: tl.tensor, sensor: tl.tuple, noise: tl.tensor, planes: tl.tuple, memberships: tl.tensor,
    inlier_lists: tl.tensor, scratch: tl.tensor, constants: tl.tuple,
    SAMPLES: tl.constexpr, CANDIDATES: tl.constexpr, FITS: tl.constexpr,
) -> None:  # fmt: skip
    image, samples = tl.program_id(0).to(tl.int64), tl.arange(0, SAMPLES)
    height, width = get_size(sensor)
    depth, memberships = depth + image * height * width, memberships + image * SAMPLES
    points, values = _read_points(depth, sensor, _get_positions(samples, constants))
    unit = clamp(tl.load(noise + image) / compute_quantile(values, values > 0, 0.5, 1.0), sensor.pixel_angle, INF)
    bits = _select_candidates(
        depth, sensor, points, scratch + image * 3 * SAMPLES, constants.search_tolerance * unit, constants, CANDIDATES
    )

    tolerances = tl.zeros((8,), tl.float32) + constants.search_tolerance * unit
    for fit in range(FITS):
        previous_bits, bits = bits, tl.zeros((SAMPLES,), tl.int32)
        for plane in range(PLANE_COUNT):
            vector = _fit_plane(points, (previous_bits >> plane & 1) != 0)
            errors = tl.where((previous_bits & ((1 << plane) - 1)) == 0, tl.abs(dot(vector, points) - 1), 1.0)
            median = compute_quantile(errors, errors < 1.5 * extract_element(tolerances, plane), 0.5, 0.0)
            tolerance = clamp(
                constants.tolerance_per_median * median, constants.min_tolerance * unit, constants.max_tolerance * unit
            )
            tolerances, is_inlier = tl.where(tl.arange(0, 8) == plane, tolerance, tolerances), errors < tolerance
            bits |= is_inlier.to(tl.int32) << plane
            if fit == FITS - 1:
                index = image * PLANE_COUNT + plane
                is_peak = count_true(errors < 2 * tolerance) < (1 + constants.max_shell_ratio) * count_true(is_inlier)
                length = _measure_solid_length(
                    depth, sensor, is_inlier, inlier_lists + index * SAMPLES, tolerance, constants, CANDIDATES
                )
                store(planes.vectors + index * 3, 1, vector, None)
                tl.store(planes.tolerances + index, tolerance)
                tl.store(planes.lengths + index, tl.where(is_peak, length, 0.0))
    tl.store(memberships + samples, bits)


@triton.jit
def _fill_regions_kernel(
    sensor: tl.tuple, memberships: tl.tensor, regions: tl.tensor, constants: tl.tuple,
    SAMPLES: tl.constexpr, GRID: tl.constexpr,
) -> None:  # fmt: skip
    """A program fills one row of cells."""
    image, grid_row, samples = tl.program_id(0).to(tl.int64) // GRID, tl.program_id(0) % GRID, tl.arange(0, SAMPLES)
    height, width = get_size(sensor)
    x, y = _get_pixels(sensor, _get_positions(samples, constants))
    bits, columns = tl.load(memberships + image * SAMPLES + samples), x * GRID // width
    is_near_row, cell_bits = tl.abs(y * GRID // height - grid_row) <= 1, tl.zeros((GRID,), tl.int32)
    counters = tl.zeros((SAMPLES,), tl.int64)  # 12 bits for each plane, so that one sum counts all
    for plane in tl.static_range(PLANE_COUNT):
        counters |= (bits >> plane & 1).to(tl.int64) << 12 * plane
    for column in range(GRID):
        is_near = is_near_row & (tl.abs(columns - column) <= 1)
        counts = tl.sum(tl.where(is_near, counters, 0)) >> 12 * tl.minimum(tl.arange(0, 8), PLANE_COUNT) & 4095
        is_present = counts > constants.min_local_fraction * count_true(is_near)
        cell_bits = tl.where(
            tl.arange(0, GRID) == column, tl.sum(is_present.to(tl.int32) << tl.arange(0, 8)), cell_bits
        )
    start, end = tl.cdiv(grid_row * height, GRID) * width, tl.cdiv((grid_row + 1) * height, GRID) * width
    while start < end:
        pixels = start + samples
        values = tl.gather(cell_bits, pixels % width * GRID // width, 0)
        tl.store(regions + image * height * width + pixels, values.to(tl.uint8), pixels < end)
        start += SAMPLES


@triton.jit
def _get_positions(samples: tl.tensor, constants: tl.tuple) -> tuple:
    """The x and y of samples, in 2**-24 of the image's sides."""
    return samples * constants.x_step & 0xFFFFFF, samples * constants.y_step & 0xFFFFFF


@triton.jit
def _get_pixels(sensor: tl.tuple, positions: tl.tuple) -> tuple:
    height, width = get_size(sensor)
    return _scale_position(positions[0], width), _scale_position(positions[1], height)


@triton.jit
def _scale_position(position: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (position.to(tl.int64) * length >> 24).to(tl.int32)


@triton.jit
def _read_points(depth: tl.tensor, sensor: tl.tuple, positions: tl.tuple) -> tuple:
    """The points and the pixel values, which are 0 where there is no return."""
    x, y = _get_pixels(sensor, positions)
    values = fill_nonfinite(tl.load(depth + y * get_size(sensor)[1] + x), 0.0)
    return scale_vector(make_rays(sensor, x.to(tl.float32), y.to(tl.float32)), values), values


@triton.jit
def _select_candidates(
    depth: tl.tensor, sensor: tl.tuple, points: tl.tuple, scratch: tl.tensor, tolerance: tl.tensor,
    constants: tl.tuple, CANDIDATES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each sample's bit of the plane that it is assigned to."""
    u, v = _get_positions(tl.arange(0, CANDIDATES), constants)
    side, samples = constants.triangle_side, tl.arange(0, points[0].shape[0])
    u, v = _scale_position(u, 0x1000000 - side), _scale_position(v, 0x1000000 - side)
    corner, corner_value = _read_points(depth, sensor, (u, v))
    second, second_value = _read_points(depth, sensor, (u + side, v))
    third, third_value = _read_points(depth, sensor, (u, v + side))
    normal = cross(add_scaled_vector(second, corner, -1.0), add_scaled_vector(third, corner, -1.0))
    is_complete = (corner_value > 0) & (second_value > 0) & (third_value > 0)
    a, b, c = scale_vector(normal, tl.where(is_complete, fill_nonfinite(1 / dot(normal, corner), 0.0), 0.0))
    bits = tl.zeros(samples.shape, tl.int32)
    for plane in range(PLANE_COUNT):
        # The origin is on no plane, so it stands for an assigned sample.
        store(scratch + samples, samples.shape[0], scale_vector(points, (bits == 0).to(tl.float32)), None)
        tl.debug_barrier()
        counts = tl.zeros((CANDIDATES,), tl.int32)
        for start in range(0, samples.shape[0], _SAMPLE_BLOCK):
            x, y, z = load(scratch + start + tl.arange(0, _SAMPLE_BLOCK)[None, :], samples.shape[0])
            counts += tl.sum((tl.abs(a[:, None] * x + b[:, None] * y + c[:, None] * z - 1) < tolerance).to(tl.int32), 1)
        tl.debug_barrier()
        best = tl.argmax(counts, 0)
        vector = extract_element(a, best), extract_element(b, best), extract_element(c, best)
        bits = tl.where((bits == 0) & (tl.abs(dot(vector, points) - 1) < tolerance), 1 << plane, bits)
    return bits


@triton.jit
def _fit_plane(points: tl.tuple, mask: tl.tensor) -> tuple:
    x, y, z = tl.where(mask, points[0], 0.0), tl.where(mask, points[1], 0.0), tl.where(mask, points[2], 0.0)
    x, y, z = x.to(tl.float64), y.to(tl.float64), z.to(tl.float64)
    diagonal = tl.sum(x * x), tl.sum(y * y), tl.sum(z * z)
    off_diagonal, trace = (tl.sum(x * y), tl.sum(x * z), tl.sum(y * z)), diagonal[0] + diagonal[1] + diagonal[2]
    scaled, determinant = solve_symmetric(diagonal, off_diagonal, (tl.sum(x), tl.sum(y), tl.sum(z)))
    # The division is in float32, since that in float64 is a call which reserves stack memory.
    factor = tl.where(determinant > 1e-14 * trace * trace * trace, 1 / determinant.to(tl.float32), 0.0)
    return scale_vector((scaled[0].to(tl.float32), scaled[1].to(tl.float32), scaled[2].to(tl.float32)), factor)


@triton.jit
def _measure_solid_length(
    depth: tl.tensor, sensor: tl.tuple, is_inlier: tl.tensor, inlier_list: tl.tensor, tolerance: tl.tensor,
    constants: tl.tuple, CANDIDATES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pairs, count = tl.arange(0, CANDIDATES), tl.sum(is_inlier.to(tl.int32))
    tl.store(inlier_list + tl.cumsum(is_inlier.to(tl.int32)) - 1, tl.arange(0, is_inlier.shape[0]), is_inlier)
    tl.debug_barrier()
    first = tl.load(inlier_list + (pairs * 40503 % 65536 * count >> 16), pairs * 0 < count, 0)
    second = tl.load(inlier_list + ((2 * CANDIDATES - 1 - pairs) * 40503 % 65536 * count >> 16), pairs * 0 < count, 0)
    start = _read_points(depth, sensor, _get_positions(first, constants))[0]
    chord = add_scaled_vector(_read_points(depth, sensor, _get_positions(second, constants))[0], start, -1.0)
    x, y, expected = project(sensor, add_scaled_vector(start, chord, 0.5))
    height, width = get_size(sensor)
    pixels, in_view, x, y = find_pixels(sensor, x, y, expected, height, width)
    is_open = in_view & (tl.load(depth + pixels) > expected * (1 + 2 * tolerance))
    length = compute_quantile(tl.sqrt(dot(chord, chord)), pairs >= 0, constants.length_quantile, 0.0)
    return tl.where(
        count_true(is_open) < constants.max_open_fraction * CANDIDATES, length / constants.length_quantile, 0.0
    )
