"""A contour's score in one program: the agreement of its edges and of its shading, over all its shifted copies."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.atlas import (
    SIZE_ARGUMENTS,
    apply_affine,
    compute_agreement,
    compute_anisotropy,
    fit_light,
    load_contour_frame,
    load_pairs,
    make_atlas_arguments,
    pull_back_gradient,
    sample_octave,
    transform_normal,
)

_POINT_BLOCK = 128


def score_contours(
    gradients: Any, contours: Any, surface: Any, transforms: Tensor, *, edge_counts: Tensor, options: Any,
    constants: dict[str, float],
) -> Tensor:  # fmt: skip
    """`ftorch.ops.contour_score.score_contours`."""
    scores, scalars = edge_counts.new_empty(edge_counts.shape), options._asdict()
    shifts, kernel, outline_count = (scalars.pop(name) for name in ("shifts", "kernel", "outline_count"))
    sample_count = max(_POINT_BLOCK, contours.points.shape[-2], surface.points.shape[-2])
    with torch.cuda.device_of(scores):
        _score_kernel[(scores.numel(),)](
            **make_atlas_arguments(gradients, transforms, contours, surface), **constants,
            **{name: float(value) for name, value in scalars.items()}, outline_count=outline_count,
            shift_offsets=shifts.offsets.contiguous(), shift_weights=shifts.weights.contiguous(),
            edge_counts=edge_counts.contiguous(), scores=scores, concentration=1 / kernel.sigma**2,
            hidden=kernel.hidden, SIGNED=kernel.signed, POINTS=triton.next_power_of_2(sample_count),
            SHIFTS=len(shifts.weights),
        )  # fmt: skip
    return scores


@triton.jit(do_not_specialize=[*SIZE_ARGUMENTS, "outline_count"])
def _score_kernel(  # type: ignore[no-untyped-def]
    images, layouts, transforms, points, normals, weights, surface_points, bases, shift_offsets, shift_weights,
    edge_counts, scores, contours_per_image, height, width, octave_count, point_count, surface_count, outline_count,
    max_size, tolerance, min_tolerance, concentration, hidden, variance, mean_similarity, isotropy_exponent,
    baseline_agreement, outline_only_penalty, shading_weight, shading_baseline, stretch_penalty, support_exponent,
    SIGNED: tl.constexpr, POINTS: tl.constexpr, SHIFTS: tl.constexpr,
):  # fmt: skip
    transform, size, octave = load_contour_frame(
        images, layouts, transforms, contours_per_image, height, width, octave_count, max_size, 2
    )
    contour, index = tl.program_id(0).to(tl.int64), tl.arange(0, POINTS)

    sample, mask = contour * point_count + index, index < point_count
    x, y = load_pairs(points, sample, mask)
    x, y = apply_affine(transform, x, y)
    u, v = load_pairs(normals, sample, mask)
    u, v = transform_normal(transform, u, v)
    total = tl.zeros([POINTS], tl.float32)
    for step in range(3):
        distance = (step - 1) * tl.maximum(size * tolerance, min_tolerance)
        agreement = compute_agreement(
            octave, x + distance * u, y + distance * v, u, v, mask, concentration, hidden, SIGNED
        )
        total = tl.maximum(total, agreement)
    total *= tl.load(shift_weights)
    for shift in range(1, SHIFTS):
        shift_x, shift_y = load_pairs(shift_offsets, shift, True)
        agreement = compute_agreement(
            octave, x + size * shift_x, y + size * shift_y, u, v, mask, concentration, hidden, SIGNED
        )
        total += tl.load(shift_weights + shift) * agreement
    weight = tl.load(weights + sample, mask, other=0.0)
    outline_weight = tl.where(index < outline_count, weight, 0.0)
    outline_mean = tl.sum(total * outline_weight) / tl.sum(outline_weight)
    excess = tl.maximum(tl.sum(total * weight), outline_mean - outline_only_penalty) - baseline_agreement

    mask = index < surface_count
    x, y = load_pairs(surface_points, contour * surface_count + index, mask)
    x, y = apply_affine(transform, x, y)
    dx, dy = sample_octave(octave, x, y, mask)
    dx, dy = pull_back_gradient(transform, size, dx, dy)
    u, v, _ = fit_light(bases + contour * 6 * surface_count + index, surface_count, mask, dx, dy)
    expected_norm, total = tl.sqrt(u * u + v * v), tl.zeros([POINTS], tl.float32)
    for shift in range(SHIFTS):
        shift_x, shift_y = load_pairs(shift_offsets, shift, True)
        dx, dy = sample_octave(octave, x + size * shift_x, y + size * shift_y, mask)
        dx, dy = pull_back_gradient(transform, size, dx, dy)
        squared_norm = dx * dx + dy * dy
        cosine = (u * dx + v * dy) / (tl.sqrt(squared_norm) * expected_norm + 1e-9)
        similarity = tl.exp((cosine - 1) / variance) - mean_similarity
        total += tl.load(shift_weights + shift) * similarity * expected_norm * squared_norm
    isotropy = 4 * (tl.sum(u * u) * tl.sum(v * v) - tl.sum(u * v) * tl.sum(u * v))
    shading = tl.sum(total) * tl.exp(isotropy_exponent * tl.log(tl.maximum(isotropy, 1e-30)))
    shading *= tl.rsqrt(tl.maximum(surface_count, 1).to(tl.float32))

    excess += shading_weight * tl.maximum(shading - shading_baseline, 0.0)
    excess -= stretch_penalty * compute_anisotropy(transform, size)
    tl.store(scores + contour, excess * tl.exp(support_exponent * tl.log(tl.load(edge_counts + contour) * size)))
