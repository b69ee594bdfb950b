"""The elementwise stages of normalization, before and after the medians that torch computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.pixels import locate_pixels

_BLOCK = 512


def normalize_by_noise(
    images: Tensor, mask: Tensor | None, noise: float | None, contrast_floor: float, *, stride: int, epsilon: float,
    median_response: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The kernel of `ftorch.ops.normalization.normalize_by_noise`."""
    batch_size, channel_count, height, width = images.shape
    pixel_count, block_count = height * width, triton.cdiv(height * width, _BLOCK)
    values, valid = images.new_empty(images.shape), images.new_empty(batch_size, 1, height, width)
    unit, clutter_fraction = images.new_empty(batch_size), images.new_empty(batch_size)
    with torch.cuda.device_of(images):
        _mark_holes[(batch_size * block_count,)](
            images.contiguous(), None if mask is None else mask.expand_as(valid).contiguous(), values, valid,
            channel_count, pixel_count, BLOCK=_BLOCK,
        )  # fmt: skip
        offset, medians = values.flatten(2).nanmedian(2).values.nan_to_num_(), None
        if noise is None:
            row_count = triton.cdiv(height - 2, stride)
            responses = images.new_empty(batch_size, channel_count * row_count * (width - 2))
            _filter_noise[(batch_size * channel_count * row_count,)](
                values, offset, responses, height, width, row_count, stride, BLOCK=_BLOCK
            )
            medians = responses.nanmedian(1).values
        deviations = values.sub_(offset[..., None, None]).abs().nansum((1, 2, 3))
        _divide_by_noise[(batch_size * block_count,)](
            values, offset, medians, deviations, valid.sum((1, 2, 3)), unit, clutter_fraction, channel_count,
            pixel_count, float(noise or 0), float(contrast_floor), epsilon, median_response, BLOCK=_BLOCK,
        )  # fmt: skip
    return values, valid, offset, unit, clutter_fraction


@triton.jit(do_not_specialize=["channel_count", "pixel_count"])
def _mark_holes(
    images: tl.tensor, mask: tl.tensor, values: tl.tensor, valid: tl.tensor, channel_count: tl.tensor,
    pixel_count: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image, pixel = locate_pixels(pixel_count, BLOCK)
    is_inside = pixel < pixel_count
    is_valid = is_inside
    if mask is not None:
        is_valid &= tl.load(mask + image * pixel_count + pixel, is_inside, 0) != 0
    plane, end = image * channel_count, (image + 1) * channel_count
    while plane < end:
        is_valid &= tl.abs(tl.load(images + plane * pixel_count + pixel, is_inside, 0.0)) < float("inf")
        plane += 1
    tl.store(valid + image * pixel_count + pixel, is_valid.to(tl.float32), is_inside)
    while plane > end - channel_count:
        plane -= 1
        offsets = plane * pixel_count + pixel
        tl.store(values + offsets, tl.load(images + offsets, is_valid, float("nan")), is_inside)


@triton.jit(do_not_specialize=["height", "width", "row_count", "stride"])
def _filter_noise(
    values: tl.tensor, offsets: tl.tensor, responses: tl.tensor, height: tl.tensor, width: tl.tensor,
    row_count: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    values += (row // row_count * height + row % row_count * stride) * width
    offset = tl.load(offsets + row // row_count)
    start = 0
    while start < width - 2:
        x = start + tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for tap in tl.static_range(9):
            value = tl.load(values + tap // 3 * width + tap % 3 + x, x < width - 2, 0.0) - offset
            total += value * ((1 - 3 * (tap // 3 % 2)) * (1 - 3 * (tap % 3 % 2)))
        tl.store(responses + row * (width - 2) + x, tl.abs(total), x < width - 2)
        start += BLOCK


@triton.jit(do_not_specialize=["channel_count", "pixel_count"])
def _divide_by_noise(
    values: tl.tensor, offsets: tl.tensor, medians: tl.tensor, deviations: tl.tensor, valid_counts: tl.tensor,
    units: tl.tensor, clutter_fractions: tl.tensor, channel_count: tl.tensor, pixel_count: tl.tensor, noise: tl.tensor,
    contrast_floor: tl.tensor, epsilon: tl.tensor, median_response: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image, pixel = locate_pixels(pixel_count, BLOCK)
    if medians is not None:
        median = tl.load(medians + image)
        noise = tl.where(median == median, median / median_response, 0.0)
    floor = (
        contrast_floor * tl.load(deviations + image) / tl.maximum(tl.load(valid_counts + image) * channel_count, 1.0)
    )
    plane, end = image * channel_count, (image + 1) * channel_count
    while plane < end:
        floor = tl.maximum(floor, epsilon * tl.abs(tl.load(offsets + plane)))
        plane += 1
    larger = tl.maximum(floor, noise)  # dividing by it first keeps the squares in range
    divisor = tl.where(larger > 0, larger, 1.0)
    sigma = larger * tl.sqrt(floor / divisor * (floor / divisor) + noise / divisor * (noise / divisor))
    sigma = tl.where(larger > 0, sigma, 1.0)
    unit = sigma * tl.sqrt(channel_count.to(tl.float32))
    tl.store(units + image + pixel, unit, pixel == 0)
    tl.store(clutter_fractions + image + pixel, tl.maximum(1 - noise / sigma * (noise / sigma), 0.0), pixel == 0)
    while plane > end - channel_count:
        plane -= 1
        value = tl.load(values + plane * pixel_count + pixel, pixel < pixel_count, 0.0)
        tl.store(values + plane * pixel_count + pixel, tl.where(value == value, value / unit, 0.0), pixel < pixel_count)
