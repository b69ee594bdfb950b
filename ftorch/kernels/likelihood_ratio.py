"""The log-likelihood ratios of one patch in one program, in passes over a workspace that barriers separate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.pixels import load_pixels

_BLOCK = 128
_PLANE_COUNT = 10  # log ratios, the patch, the residual, four neighbor weights and three squared errors


def score_likelihood_ratios(
    patches: Tensor,
    fitted: Tensor,
    *,
    threshold: float,
    subpixel_shift: float,
    noise_floor: float,
    noise_gain: float,
    predictor_ridge: float,
    min_log_ratio: float,
    pixel_penalty: float,
) -> tuple[Tensor, Tensor]:
    """The kernel of `ftorch.ops.likelihood_ratio.score_likelihood_ratios`."""
    patch_count, height, width = patches.shape
    scores, workspace = patches.new_empty(patch_count), patches.new_empty(_PLANE_COUNT, patch_count, height, width)
    if patch_count:
        with torch.cuda.device_of(patches):
            _score_likelihood_ratios_kernel[(patch_count,)](
                patches=patches.contiguous(),
                fitted=fitted.contiguous(),
                scores=scores,
                workspace=workspace,
                height=height,
                width=width,
                shift_count=9 if subpixel_shift else 1,
                subpixel_shift=float(subpixel_shift),
                threshold=float(threshold),
                min_variance=float(noise_floor**2),
                noise_gain=float(noise_gain),
                predictor_ridge=float(predictor_ridge),
                min_log_ratio=float(min_log_ratio),
                pixel_penalty=float(pixel_penalty),
                BLOCK=_BLOCK,
            )
    return scores, workspace[0]


@triton.jit(do_not_specialize=["height", "width", "shift_count"])
def _score_likelihood_ratios_kernel(
    patches: tl.tensor,
    fitted: tl.tensor,
    scores: tl.tensor,
    workspace: tl.tensor,
    height: int,
    width: int,
    shift_count: int,
    subpixel_shift: float,
    threshold: float,
    min_variance: float,
    noise_gain: float,
    predictor_ridge: float,
    min_log_ratio: float,
    pixel_penalty: float,
    BLOCK: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * height * width
    plane_stride = tl.num_programs(0).to(tl.int64) * height * width
    patch, template, log_ratios = patches + offset, fitted + offset, workspace + offset
    signal, residual = log_ratios + plane_stride, log_ratios + 2 * plane_stride
    weights, errors = log_ratios + 3 * plane_stride, log_ratios + 7 * plane_stride

    deviation = _compute_deviation(template, height * width, BLOCK)
    _store_signal(signal, patch, template, deviation, 0.0, 0, 0.0, height, width, BLOCK)
    tl.debug_barrier()
    _store_predictor(weights, errors, plane_stride, signal, predictor_ridge, min_variance, height, width, BLOCK)

    best_total, best_shift = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.int32)
    pixel_count, iteration = tl.zeros((), tl.float32), 0
    while iteration < shift_count + shift_count // 9:  # an extra iteration stores the ratios of the best shift
        shift = tl.where(iteration < shift_count, iteration, best_shift)
        _store_signal(residual, patch, template, deviation, 1.0, shift, subpixel_shift, height, width, BLOCK)
        tl.debug_barrier()
        _store_residual_errors(errors, weights, plane_stride, residual, height, width, BLOCK)
        tl.debug_barrier()
        total, pixel_count = _store_log_ratios(
            log_ratios, errors, plane_stride, signal, min_variance, noise_gain, min_log_ratio, height, width, BLOCK
        )
        total -= pixel_penalty * pixel_count
        best_shift = tl.where(total > best_total, shift, best_shift)
        best_total = tl.maximum(best_total, total)
        iteration += 1
    tl.store(scores + tl.program_id(0), best_total / (threshold + 0.5 * tl.log(tl.maximum(pixel_count, 1.0))))


@triton.jit
def _compute_deviation(template: tl.tensor, area: int, BLOCK: tl.constexpr) -> tl.tensor:
    """The standard deviation of the pixels that are not NaN."""
    sums, counts, start = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), 0
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        values = tl.load(template + pixels, pixels < area, float("nan"))
        sums += tl.where(values == values, values, 0.0)
        counts += tl.where(values == values, 1.0, 0.0)
        start += BLOCK
    mean, squares, start = tl.sum(sums) / tl.sum(counts), tl.zeros((BLOCK,), tl.float32), 0
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        values = tl.load(template + pixels, pixels < area, float("nan")) - mean
        squares += tl.where(values == values, values * values, 0.0)
        start += BLOCK
    return tl.sqrt(tl.sum(squares) / tl.sum(counts))


@triton.jit
def _store_signal(
    output: tl.tensor,
    patch: tl.tensor,
    template: tl.tensor,
    deviation: float,
    template_weight: float,
    shift: int,
    subpixel_shift: float,
    height: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    """`(patch - template_weight * shifted template) / deviation`. The base-3 digits of `shift` select 0, 1 or -1."""
    dy, dx, start = (shift // 3 + 1) % 3 - 1, (shift + 1) % 3 - 1, 0
    while start < height * width:
        pixels = start + tl.arange(0, BLOCK)
        y, x = pixels // width, pixels % width
        row = _interpolate(
            load_pixels(template, y, x, height, width), load_pixels(template, y, x + dx, height, width), subpixel_shift
        )
        next_row = _interpolate(
            load_pixels(template, y + dy, x, height, width),
            load_pixels(template, y + dy, x + dx, height, width),
            subpixel_shift,
        )
        shifted = _interpolate(row, next_row, subpixel_shift)
        values = (load_pixels(patch, y, x, height, width) - template_weight * shifted) / deviation
        tl.store(output + pixels, tl.where(tl.abs(values) < float("inf"), values, float("nan")), y < height)
        start += BLOCK


@triton.jit
def _store_predictor(
    weights: tl.tensor,
    errors: tl.tensor,
    plane_stride: int,
    signal: tl.tensor,
    ridge: float,
    min_variance: float,
    height: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    """The four neighbor weights, and in the first plane of `errors` the signal's squared prediction error."""
    start = 0
    while start < height * width:
        pixels = start + tl.arange(0, BLOCK)
        y, x, zero = pixels // width, pixels % width, tl.zeros((BLOCK,), tl.float32)
        m00, m01, m02, m03, m11, m12, m13, m22, m23, m33 = zero, zero, zero, zero, zero, zero, zero, zero, zero, zero
        for tap in range(25):
            d0, d1, d2, d3, _count = _load_differences(signal, y + tap // 5 - 2, x + tap % 5 - 2, height, width)
            m00, m01, m02, m03, m11 = m00 + d0 * d0, m01 + d0 * d1, m02 + d0 * d2, m03 + d0 * d3, m11 + d1 * d1
            m12, m13, m22, m23, m33 = m12 + d1 * d2, m13 + d1 * d3, m22 + d2 * d2, m23 + d2 * d3, m33 + d3 * d3
        diagonal = (m00 + m11 + m22 + m33) * (ridge / 4) + 25 * min_variance
        m00, m11, m22, m33 = m00 + diagonal, m11 + diagonal, m22 + diagonal, m33 + diagonal

        # Gaussian elimination, with a right-hand side of ones.
        f1, f2, f3 = m01 / m00, m02 / m00, m03 / m00
        m11, m12, m13, w1 = m11 - f1 * m01, m12 - f1 * m02, m13 - f1 * m03, 1 - f1
        m22, m23, w2, m33, w3 = m22 - f2 * m02, m23 - f2 * m03, 1 - f2, m33 - f3 * m03, 1 - f3
        f2, f3 = m12 / m11, m13 / m11
        m22, m23, w2, m33, w3 = m22 - f2 * m12, m23 - f2 * m13, w2 - f2 * w1, m33 - f3 * m13, w3 - f3 * w1
        w3 = (w3 - m23 / m22 * w2) / (m33 - m23 / m22 * m23)
        w2 = (w2 - m23 * w3) / m22
        w1 = (w1 - m12 * w2 - m13 * w3) / m11
        w0 = (1 - m01 * w1 - m02 * w2 - m03 * w3) / m00
        total, mask = w0 + w1 + w2 + w3, y < height
        tl.store(weights + pixels, w0 / total, mask)
        tl.store(weights + plane_stride + pixels, w1 / total, mask)
        tl.store(weights + 2 * plane_stride + pixels, w2 / total, mask)
        tl.store(weights + 3 * plane_stride + pixels, w3 / total, mask)

        d0, d1, d2, d3, neighbor_count = _load_differences(signal, y, x, height, width)
        error = (w0 * d0 + w1 * d1 + w2 * d2 + w3 * d3) / total
        tl.store(errors + pixels, tl.where(neighbor_count > 0, error * error, float("nan")), mask)
        start += BLOCK


@triton.jit
def _store_residual_errors(
    errors: tl.tensor,
    weights: tl.tensor,
    plane_stride: int,
    residual: tl.tensor,
    height: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    """The second and third planes of `errors`: the residual's squared prediction error, and its square."""
    start = 0
    while start < height * width:
        pixels = start + tl.arange(0, BLOCK)
        mask = pixels < height * width
        d0, d1, d2, d3, _count = _load_differences(residual, pixels // width, pixels % width, height, width)
        error = d0 * tl.load(weights + pixels, mask) + d1 * tl.load(weights + plane_stride + pixels, mask)
        error += d2 * tl.load(weights + 2 * plane_stride + pixels, mask)
        error += d3 * tl.load(weights + 3 * plane_stride + pixels, mask)
        value = tl.load(residual + pixels, mask)
        tl.store(errors + plane_stride + pixels, error * error, mask)
        tl.store(errors + 2 * plane_stride + pixels, value * value, mask)
        start += BLOCK


@triton.jit
def _store_log_ratios(
    log_ratios: tl.tensor,
    errors: tl.tensor,
    plane_stride: int,
    signal: tl.tensor,
    min_variance: float,
    noise_gain: float,
    min_log_ratio: float,
    height: int,
    width: int,
    BLOCK: tl.constexpr,
) -> tuple:
    """Store the log ratios, and return their clamped sum and their number."""
    totals, pixel_counts, start = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), 0
    while start < height * width:
        pixels = start + tl.arange(0, BLOCK)
        y, x, zero = pixels // width, pixels % width, tl.zeros((BLOCK,), tl.float32)
        null_sum, predicted_sum, plain_sum, window_count = zero, zero, zero, zero
        for tap in range(9):
            tap_y, tap_x = y + tap // 3 - 1, x + tap % 3 - 1
            null_error = load_pixels(errors, tap_y, tap_x, height, width)
            valid, tap_errors = null_error == null_error, errors + tap_y * width + tap_x
            null_sum += tl.where(valid, null_error, 0.0)
            predicted_sum += tl.load(tap_errors + plane_stride, valid, 0.0)
            plain_sum += tl.load(tap_errors + 2 * plane_stride, valid, 0.0)
            window_count += tl.where(valid, 1.0, 0.0)
        min_sum = min_variance * window_count
        ratio = (null_sum + min_sum) / tl.minimum(predicted_sum + min_sum, noise_gain * (plain_sum + min_sum))
        neighbor_count = _load_differences(signal, y, x, height, width)[4]
        log_ratio = tl.where(neighbor_count > 0, neighbor_count / 8 * tl.log(ratio), float("nan"))
        tl.store(log_ratios + pixels, log_ratio, y < height)
        totals += tl.where(log_ratio == log_ratio, tl.maximum(log_ratio, min_log_ratio), 0.0)
        pixel_counts += tl.where(log_ratio == log_ratio, 1.0, 0.0)
        start += BLOCK
    return tl.sum(totals), tl.sum(pixel_counts)


@triton.jit
def _load_differences(plane: tl.tensor, y: tl.tensor, x: tl.tensor, height: int, width: int) -> tuple:
    """A pixel minus each causal neighbor, with the mean in place of a missing difference; and the neighbor count."""
    center = load_pixels(plane, y, x, height, width)
    d0 = center - load_pixels(plane, y - 1, x - 1, height, width)
    d1 = center - load_pixels(plane, y - 1, x, height, width)
    d2 = center - load_pixels(plane, y - 1, x + 1, height, width)
    d3 = center - load_pixels(plane, y, x - 1, height, width)
    has0, has1, has2, has3 = d0 == d0, d1 == d1, d2 == d2, d3 == d3
    neighbor_count = has0.to(tl.float32) + has1.to(tl.float32) + has2.to(tl.float32) + has3.to(tl.float32)
    total = tl.where(has0, d0, 0.0) + tl.where(has1, d1, 0.0) + tl.where(has2, d2, 0.0) + tl.where(has3, d3, 0.0)
    mean = total / tl.maximum(neighbor_count, 1.0)
    d0, d1 = tl.where(has0, d0, mean), tl.where(has1, d1, mean)
    return d0, d1, tl.where(has2, d2, mean), tl.where(has3, d3, mean), neighbor_count


@triton.jit
def _interpolate(value: tl.tensor, neighbor: tl.tensor, fraction: float) -> tl.tensor:
    """Linear interpolation, or `value` where `neighbor` is NaN."""
    return tl.where(neighbor == neighbor, value + fraction * (neighbor - value), value)
