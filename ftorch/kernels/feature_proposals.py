"""Dense responses, their maxima, and the list of those in a buffer of fixed capacity."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import clamp
from ftorch.kernels.pixels import locate_pixels
from ftorch.kernels.smoothing import blur_planes

_BLOCK = 256


def propose_positions(
    values: Tensor, weights: Tensor, *, kind: str, capacity: int | None, sigma: float, min_response: float,
    response_unit: float, integration_sigma: float, vertex_step_gain: float, bar_gradient_weight: float,
    ridge_spacing: int, MIN_COVERAGE: float, **constants: float,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """The kernel of `ftorch.ops.feature_proposals.propose_positions`."""
    batch_size, channel_count, height, width = values.shape
    grid = (batch_size * triton.cdiv(height * width, _BLOCK),)
    planes, is_maximum = values.new_empty(batch_size, 3, height, width), torch.empty_like(weights, dtype=torch.bool)
    with torch.cuda.device_of(values):
        _compute_responses[grid](
            blur_planes(values, weights, sigma), planes, channel_count, height, width, float(bar_gradient_weight),
            KIND=kind, MIN_COVERAGE=MIN_COVERAGE, BLOCK=_BLOCK,
        )  # fmt: skip
        planes = blur_planes(planes, None, integration_sigma) if kind == "corner" else planes
        _find_maxima[grid](
            planes, is_maximum, height, width, float(min_response), ridge_spacing, KIND=kind, BLOCK=_BLOCK
        )
        indices = (
            is_maximum.view(-1).nonzero() if capacity is None else is_maximum.view(-1).nonzero_static(size=capacity)
        )
        batch, xy = indices.view(-1), values.new_empty(len(indices), 2)
        responses = values.new_empty(len(indices)) if kind == "corner" else None
        _describe_maxima[(max(1, triton.cdiv(len(indices), _BLOCK)),)](
            planes, batch, xy, responses, len(indices), height, width, float(response_unit), integration_sigma**2 / 2,
            float(vertex_step_gain), **constants, BLOCK=_BLOCK,
        )  # fmt: skip
    return batch, xy, responses


@triton.jit
def _clamp_pixels(y: tl.tensor, x: tl.tensor, size: tl.tuple) -> tuple:
    return tl.minimum(tl.maximum(y, 0), size[0] - 1), tl.minimum(tl.maximum(x, 0), size[1] - 1)


@triton.jit
def _load_clamped(plane: tl.tensor, y: tl.tensor, x: tl.tensor, size: tl.tuple) -> tl.tensor:
    y, x = _clamp_pixels(y, x, size)
    return tl.load(plane + y * size[1] + x)


@triton.jit
def _load_gradient(
    means: tl.tensor, coverage: tl.tensor, y: tl.tensor, x: tl.tensor, size: tl.tuple, MIN_COVERAGE: tl.constexpr
) -> tuple:
    y, x = _clamp_pixels(y, x, size)
    factor = tl.where(tl.load(coverage + y * size[1] + x) > MIN_COVERAGE, 0.5, 0.0)
    dx = _load_clamped(means, y, x + 1, size) - _load_clamped(means, y, x - 1, size)
    dy = _load_clamped(means, y + 1, x, size) - _load_clamped(means, y - 1, x, size)
    return dx * factor, dy * factor


@triton.jit(do_not_specialize=["channel_count", "height", "width"])
def _compute_responses(
    means: tl.tensor, planes: tl.tensor, channel_count: tl.tensor, height: tl.tensor, width: tl.tensor,
    bar_gradient_weight: tl.tensor, KIND: tl.constexpr, MIN_COVERAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store a corner's structure tensor; or the response, a value that is positive on vertical ridges, and a floor."""
    pixel_count, size = height * width, (height, width)
    image, pixel = locate_pixels(pixel_count, BLOCK)
    y, x = pixel // width, pixel % width
    means += image * (channel_count + 1) * pixel_count
    coverage = means + channel_count.to(tl.int64) * pixel_count
    first, second, third = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    channel = 0
    while channel < channel_count:
        dx, dy = _load_gradient(means, coverage, y, x, size, MIN_COVERAGE)
        if KIND == "corner":
            first, second, third = first + dx * dx, second + dx * dy, third + dy * dy
        elif KIND == "edge":
            first, second = first + dx * dx + dy * dy, second + (dx * dx - dy * dy)
        else:
            left, _ = _load_gradient(means, coverage, y, x - 1, size, MIN_COVERAGE)
            right, _ = _load_gradient(means, coverage, y, x + 1, size, MIN_COVERAGE)
            above_dx, above_dy = _load_gradient(means, coverage, y - 1, x, size, MIN_COVERAGE)
            below_dx, below_dy = _load_gradient(means, coverage, y + 1, x, size, MIN_COVERAGE)
            xx, xy, yy = (right - left) / 2, (below_dx - above_dx) / 2, (below_dy - above_dy) / 2
            mean, half_difference = (xx + yy) / 2, (xx - yy) / 2
            anisotropy = tl.sqrt(half_difference * half_difference + xy * xy)
            curvature = tl.abs(mean) + anisotropy if KIND == "bar" else tl.maximum(tl.abs(mean) - anisotropy, 0.0)
            first, second = first + curvature * curvature, second + mean * half_difference
            third += (dx * dx + dy * dy) * bar_gradient_weight
        means += pixel_count
        channel += 1
    planes += image * 3 * pixel_count + pixel
    tl.store(planes, first, pixel < pixel_count)
    tl.store(planes + pixel_count, second, pixel < pixel_count)
    tl.store(planes + 2 * pixel_count, third, pixel < pixel_count)


@triton.jit
def _load_planes(planes: tl.tensor, y: tl.tensor, x: tl.tensor, size: tl.tuple) -> tuple:
    y, x = _clamp_pixels(y, x, size)
    planes += y * size[1] + x
    return tl.load(planes), tl.load(planes + size[0] * size[1]), tl.load(planes + 2 * size[0] * size[1])


@triton.jit
def _compute_corner_response(tensor: tl.tuple) -> tl.tensor:
    xx, xy, yy = tensor
    return (xx * yy - xy * xy) / tl.maximum(xx + yy, 1e-12)


@triton.jit(do_not_specialize=["height", "width", "ridge_spacing"])
def _find_maxima(
    planes: tl.tensor, is_maximum: tl.tensor, height: tl.tensor, width: tl.tensor, min_response: tl.tensor,
    ridge_spacing: tl.tensor, KIND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pixel_count, size = height * width, (height, width)
    image, pixel = locate_pixels(pixel_count, BLOCK)
    y, x = pixel // width, pixel % width
    planes += image * 3 * pixel_count
    if KIND == "corner" or KIND == "blob":
        maximum, response = tl.zeros([BLOCK], tl.float32) + min_response, tl.zeros([BLOCK], tl.float32)
        for tap in range(9):  # the same instructions compute the center and its neighbors, so that ties are exact
            neighbor = _load_planes(planes, y + (tap // 3 - 1), x + (tap % 3 - 1), size)
            value = _compute_corner_response(neighbor) if KIND == "corner" else neighbor[0]
            maximum, response = tl.maximum(maximum, value), tl.where(tap == 4, value, response)
        is_kept = response >= maximum
    else:
        response, verticality, floor = _load_planes(planes, y, x, size)
        step_x = (verticality > 0).to(tl.int32)
        before = _load_clamped(planes, y - 1 + step_x, x - step_x, size)
        after = _load_clamped(planes, y + 1 - step_x, x + step_x, size)
        is_kept = (response >= tl.maximum(before, after)) & (response > tl.maximum(floor, min_response))
        is_kept &= tl.where(verticality > 0, y, x) % ridge_spacing == 0
    tl.store(is_maximum + image * pixel_count + pixel, is_kept, pixel < pixel_count)


@triton.jit
def _interpolate_peak(previous: tl.tuple, center: tl.tensor, following: tl.tuple, unit: tl.tensor) -> tuple:
    """The offset of the parabola's vertex, and its height above `center`."""
    before, after = _compute_corner_response(previous) / unit, _compute_corner_response(following) / unit
    offset = (after - before) / tl.maximum(2 * (2 * center - before - after), 1e-9)
    return offset, offset * (after - before) / 4


@triton.jit(do_not_specialize=["row_count", "height", "width"])
def _describe_maxima(
    planes: tl.tensor, batch: tl.tensor, positions: tl.tensor, responses: tl.tensor, row_count: tl.tensor,
    height: tl.tensor, width: tl.tensor, unit: tl.tensor, moment_factor: tl.tensor, step_gain: tl.tensor,
    RIDGE: tl.constexpr, MAX_STEP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Replace each flat index in `batch` by its image, or leave it at -1."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index, pixel_count, size = tl.load(batch + row, row < row_count, -1), height * width, (height, width)
    image, pixel = tl.maximum(index, 0) // pixel_count, (tl.maximum(index, 0) % pixel_count).to(tl.int32)
    y, x = pixel // width, pixel % width
    position_x, position_y = x.to(tl.float32), y.to(tl.float32)
    if responses is not None:
        planes += image * 3 * pixel_count
        left, right = _load_planes(planes, y, x - 1, size), _load_planes(planes, y, x + 1, size)
        above, below = _load_planes(planes, y - 1, x, size), _load_planes(planes, y + 1, x, size)
        xx, xy, yy = _load_planes(planes, y, x, size)
        center = _compute_corner_response((xx, xy, yy)) / unit
        offset_x, height_x = _interpolate_peak(left, center, right, unit)
        offset_y, height_y = _interpolate_peak(above, center, below, unit)
        tl.store(responses + row, center + height_x + height_y, row < row_count)
        moment_x = moment_factor * (right[0] - left[0] + (below[1] - above[1]))
        moment_y = moment_factor * (right[1] - left[1] + (below[2] - above[2]))
        xx, yy = xx + RIDGE * (xx + yy), yy + RIDGE * (xx + yy)
        factor = step_gain / (xx * yy - xy * xy + 1e-12)
        step_x, step_y = (yy * moment_x - xy * moment_y) * factor, (xx * moment_y - xy * moment_x) * factor
        position_x += clamp(step_x, -MAX_STEP, MAX_STEP) + offset_x * (step_gain - 1)
        position_y += clamp(step_y, -MAX_STEP, MAX_STEP) + offset_y * (step_gain - 1)
    tl.store(positions + 2 * row, position_x, row < row_count)
    tl.store(positions + 2 * row + 1, position_y, row < row_count)
    tl.store(batch + row, image, index >= 0)
