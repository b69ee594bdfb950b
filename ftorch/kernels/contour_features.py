"""A contour's profiles, interior samples and statistics in one program. The reference defines each channel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.atlas import (
    SIZE_ARGUMENTS,
    apply_affine,
    compute_anisotropy,
    fit_light,
    load_contour_frame,
    load_pairs,
    make_atlas_arguments,
    pull_back_gradient,
    sample_octave,
    transform_normal,
)
from ftorch.kernels.vectors import dot, solve_symmetric, store


def extract_contour_features(
    intensities: Any, contours: Any, surface: Any, transforms: Tensor, *, surface_normals: Tensor, offsets: Tensor,
    signed: bool, shapes: list[tuple[int, ...]], constants: dict[str, float],
) -> list[Tensor]:  # fmt: skip
    """`ftorch.ops.contour_features.extract_contour_features`, whose results have these trailing `shapes`."""
    outline, inner, interior, statistics = (transforms.new_empty(*transforms.shape[:-2], *shape) for shape in shapes)
    with torch.cuda.device_of(transforms):
        _feature_kernel[(transforms.numel() // 6,)](
            **make_atlas_arguments(intensities, transforms, contours, surface), **constants,
            surface_normals=surface_normals.contiguous(), offsets=offsets,
            outline=outline, inner=inner, interior=interior, statistics=statistics, SIGNED=signed,
            OUTLINE=shapes[0][0], INNER=shapes[1][0], SURFACE=shapes[2][0], num_warps=8,
        )  # fmt: skip
    return [outline, inner, interior, statistics]


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def _feature_kernel(  # type: ignore[no-untyped-def]
    images, layouts, transforms, points, normals, weights, surface_points, bases, surface_normals, offsets,
    outline, inner, interior, statistics, contours_per_image, height, width, octave_count, point_count, surface_count,
    max_size, relative_step, min_step, concentration, contrast_fraction,
    SIGNED: tl.constexpr, OUTLINE: tl.constexpr, INNER: tl.constexpr, SURFACE: tl.constexpr,
):  # fmt: skip
    transform, size, octave = load_contour_frame(
        images, layouts, transforms, contours_per_image, height, width, octave_count, max_size, 4
    )
    contour, step = tl.program_id(0).to(tl.int64), tl.maximum(size * relative_step, min_step)

    row, column = tl.arange(0, OUTLINE)[:, None], tl.arange(0, 16)[None, :]
    sample, in_profile, on_edge = contour * point_count + row, column < 9, (column >= 3) & (column < 6)
    x, y = load_pairs(points, sample, True)
    u, v = load_pairs(normals, sample, True)
    distance = step * tl.load(offsets + column, in_profile, other=0.0)
    normal, tangential, intensity, coverage = _sample_profile(
        octave, transform, x, y, u, v, distance, in_profile, SIGNED
    )
    strength = tl.max(tl.where(on_edge, normal, 0.0), 1, keep_dims=True)
    contrast, is_inside = tl.sum(strength) / OUTLINE, (column >= 1) & (column < 3)
    gain, weight = 1 / (contrast_fraction * contrast + 1), tl.load(weights + sample)
    mean = tl.sum(tl.where(is_inside, intensity, 0.0)) / tl.maximum(tl.sum(tl.where(is_inside, coverage, 0.0)), 1e-3)
    output = outline + (contour * OUTLINE + row) * 32
    profiles = _compress(normal * gain), _compress(tangential * gain), _compress((intensity - mean * coverage) * gain)
    store(output + column, 9, profiles, in_profile)
    tl.store(output + 24 + column, _compute_agreement(normal, tangential, concentration), on_edge)
    store(output + 30, 1, (_compress(strength), weight * OUTLINE / tl.maximum(tl.sum(weight), 1e-12)), True)
    mean_coverage, compactness = tl.sum(coverage) / (9 * OUTLINE), tl.sum(x * u + y * v) / OUTLINE

    row, column = tl.arange(0, INNER)[:, None], tl.arange(0, 4)[None, :]
    sample, mask = contour * point_count + OUTLINE + row, OUTLINE + row < point_count
    x, y = load_pairs(points, sample, mask)
    u, v = load_pairs(normals, sample, mask)
    weight, distance = tl.load(weights + sample, mask, other=0.0), step * tl.load(offsets + 3 + column)
    normal, tangential, _, _ = _sample_profile(octave, transform, x, y, u, v, distance, weight > 0, SIGNED)
    output = inner + (contour * INNER + row) * 8
    store(
        output + column,
        4,
        (_compress(normal * gain), _compute_agreement(normal, tangential, concentration)),
        column < 3,
    )
    tl.store(output + 2 + column, _compress(tangential * gain), column == 1)
    tl.store(output + 7, weight * point_count)

    explained_fraction, spread = _store_interior(
        octave, transform, size, gain, surface_points, bases, surface_normals, interior, surface_count, SURFACE
    )
    values = (
        tl.log(tl.minimum(tl.maximum(size, 16.0), 256.0) / 64), 5 * compute_anisotropy(transform, size),
        _compress(contrast), 2 * tl.sum(weight), mean_coverage, 4 * compactness, 2 * explained_fraction, 2 * spread,
    )  # fmt: skip
    store(statistics + contour * 8, 1, values, True)


@triton.jit
def _store_interior(  # type: ignore[no-untyped-def]
    octave, transform, size, gain, points, bases, normals, interior, surface_count, SURFACE: tl.constexpr
):
    contour, index = tl.program_id(0).to(tl.int64), tl.arange(0, SURFACE)
    sample, mask = contour * surface_count + index, index < surface_count
    x, y = load_pairs(points, sample, mask)
    x, y = apply_affine(transform, x, y)
    dx, dy, intensity, coverage = _sample_channels(octave, x, y, mask)
    coverage_sum = tl.maximum(tl.sum(coverage), 1e-3)
    compressed = _compress((intensity - tl.sum(intensity) / coverage_sum * coverage) * gain)

    normal_z = tl.load(normals + 3 * sample + 2, mask, other=0.0)
    centered = (
        _center(tl.load(normals + 3 * sample, mask, other=0.0), coverage, coverage_sum),
        _center(tl.load(normals + 3 * sample + 1, mask, other=0.0), coverage, coverage_sum),
        _center(normal_z, coverage, coverage_sum),
    )
    x_row, y_row = _correlate(centered, centered[0]), _correlate(centered, centered[1])
    diagonal = x_row[0] + 1, y_row[1] + 1, tl.sum(centered[2] * centered[2]) + 1
    solution, determinant = solve_symmetric(diagonal, (x_row[1], x_row[2], y_row[2]), _correlate(centered, compressed))
    predicted = dot(solution, centered) / determinant

    norm = tl.sqrt(dx * dx + dy * dy)
    x, y = pull_back_gradient(transform, size * tl.sqrt(norm * norm + 1), dx, dy)
    u, v, field_norm = fit_light(bases + contour * 6 * surface_count + index, surface_count, mask, x, y)
    expected_norm = tl.sqrt(u * u + v * v)
    channels = (
        compressed, predicted, tl.abs(compressed - predicted), _compress(norm * gain), tl.sqrt(x * x + y * y),
        10 * expected_norm, (u * x + v * y) / (expected_norm + 1e-3), tl.abs(u * y - v * x) / (expected_norm + 1e-3),
        5 * field_norm, normal_z,
    )  # fmt: skip
    store(interior + (contour * SURFACE + index) * 10, 1, channels, True)
    explained_fraction = tl.sum(predicted * predicted) / (tl.sum(compressed * compressed) + 1)
    return explained_fraction, tl.sqrt(tl.sum(dot(centered, centered)) / SURFACE)


@triton.jit
def _sample_channels(octave, x, y, mask):  # type: ignore[no-untyped-def]
    image, height, width, x_layout, y_layout = octave
    dx, dy = sample_octave(octave, x, y, mask)
    intensity, coverage = sample_octave((image + 2 * height * width, height, width, x_layout, y_layout), x, y, mask)
    return dx, dy, intensity, coverage


@triton.jit
def _sample_profile(octave, transform, x, y, u, v, distance, mask, SIGNED: tl.constexpr):  # type: ignore[no-untyped-def]
    x, y = apply_affine(transform, x, y)
    u, v = transform_normal(transform, u, v)
    dx, dy, intensity, coverage = _sample_channels(octave, x + distance * u, y + distance * v, mask)
    normal = dx * u + dy * v
    return tl.maximum(normal, 0.0) if SIGNED else tl.abs(normal), tl.abs(dx * v - dy * u), intensity, coverage


@triton.jit
def _compute_agreement(normal, tangential, concentration):  # type: ignore[no-untyped-def]
    squared_norm = normal * normal + tangential * tangential
    return tl.exp((normal * tl.rsqrt(squared_norm + 1e-12) - 1) * concentration) * squared_norm / (squared_norm + 1)


@triton.jit
def _center(values, coverage, coverage_sum):  # type: ignore[no-untyped-def]
    return (values - tl.sum(values * coverage) / coverage_sum) * coverage


@triton.jit
def _correlate(vector, values):  # type: ignore[no-untyped-def]
    return tl.sum(vector[0] * values), tl.sum(vector[1] * values), tl.sum(vector[2] * values)


@triton.jit
def _compress(values):  # type: ignore[no-untyped-def]
    return values * tl.exp(-0.375 * tl.log(values * values + 1))
