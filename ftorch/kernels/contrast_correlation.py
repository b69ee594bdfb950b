"""The contrast features of a region, and their int8 correlation with all templates, reduced to the best in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.pixels import load_pixels

_ENCODING_BLOCK = 128
_POSITION_BLOCK, _TEMPLATE_BLOCK, _TAP_BLOCK = 64, 16, 64


def update_score_maps(
    *,
    keys: Tensor,
    template_indices: Tensor,
    images: Tensor,
    weights: Tensor,
    scales: Tensor,
    sizes: Tensor,
    changed_positions: Tensor | None,
    changed_size: tuple[int, int],
    image_size: tuple[int, int],
    min_size: tuple[int, int],
    min_visible_count: float,
    max_phase: float,
    half_phase_contrast: float,
    sign_dead_zone: float,
    feature_amplitude: int,
    coarse_distance: int,
) -> None:
    """The kernels of `ftorch.ops.contrast_correlation.update_score_maps`."""
    set_count, template_count, filter_height, filter_width, channel_count = weights.shape
    margin_y, margin_x = (0, 0) if changed_positions is None else (filter_height - 1, filter_width - 1)
    row_count, column_count = changed_size[0] + margin_y, changed_size[1] + margin_x
    crop_height, crop_width = row_count + filter_height - 1, column_count + filter_width - 1
    features = weights.new_empty(len(images), set_count, crop_height, crop_width, channel_count)
    region = {
        "images": images,
        "features": features,
        "changed_positions": changed_positions,
        "height": images.shape[1],
        "width": images.shape[2],
        "margin_y": margin_y,
        "margin_x": margin_x,
        "crop_height": crop_height,
        "crop_width": crop_width,
    }
    with torch.cuda.device_of(images):
        _encode_images_kernel[(len(images) * triton.cdiv(crop_height * crop_width, _ENCODING_BLOCK),)](
            **region,
            max_phase=float(max_phase),
            half_phase_contrast=float(half_phase_contrast),
            sign_dead_zone=sign_dead_zone,
            AMPLITUDE=feature_amplitude,
            DISTANCE=coarse_distance,
            BLOCK=_ENCODING_BLOCK,
        )
        _correlate_kernel[len(images) * triton.cdiv(row_count * column_count, _POSITION_BLOCK), set_count](
            **region,
            keys=keys,
            template_indices=template_indices,
            weights=weights,
            scales=scales,
            sizes=sizes,
            image_height=image_size[0],
            image_width=image_size[1],
            template_count=template_count,
            filter_height=filter_height,
            filter_width=filter_width,
            min_height=min_size[0],
            min_width=min_size[1],
            min_visible_count=float(min_visible_count),
            POSITION_BLOCK=_POSITION_BLOCK,
            TEMPLATE_BLOCK=_TEMPLATE_BLOCK,
            TAP_BLOCK=_TAP_BLOCK,
        )


_REGION_SIZES = ["height", "width", "margin_y", "margin_x", "crop_height", "crop_width"]
_FILTER_SIZES = ["template_count", "filter_height", "filter_width", "min_height", "min_width"]


@triton.jit(do_not_specialize=_REGION_SIZES)
def _encode_images_kernel(
    images: tl.tensor,
    features: tl.tensor,
    changed_positions: tl.tensor,
    height: int,
    width: int,
    margin_y: int,
    margin_x: int,
    crop_height: int,
    crop_width: int,
    max_phase: float,
    half_phase_contrast: float,
    sign_dead_zone: float,
    AMPLITUDE: tl.constexpr,
    DISTANCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    crop_area = crop_height * crop_width
    batch, pixels = _split_program(crop_area, BLOCK)
    top, left = _load_origin(changed_positions, batch, width, margin_y, margin_x)
    y, x, mask = top + pixels // crop_width, left + pixels % crop_width, pixels < crop_area
    image, outputs = images + batch * height * width, features + 4 * (batch * 3 * crop_area + pixels)
    _store_signs(outputs, mask, image, y, x, height, width, sign_dead_zone, 1, False)
    outputs += 4 * crop_area
    _store_signs(outputs, mask, image, y, x, height, width, sign_dead_zone, DISTANCE, True)
    outputs += 4 * crop_area
    center = load_pixels(image, y, x, height, width)
    for axis in tl.static_range(2):
        neighbor = load_pixels(image, y - axis * DISTANCE, x - (1 - axis) * DISTANCE, height, width)
        difference = center - neighbor
        denominator = (tl.abs(neighbor) + tl.abs(center)) * half_phase_contrast + tl.abs(difference)
        valid = denominator < float("inf")
        phase = tl.where(valid & (denominator > 0), difference / denominator, 0.0) * max_phase
        tl.store(outputs + axis, tl.where(valid, tl.floor(tl.cos(phase) * AMPLITUDE + 0.5), 0.0).to(tl.int8), mask)
        tl.store(outputs + axis + 2, tl.floor(tl.sin(phase) * AMPLITUDE + 0.5).to(tl.int8), mask)


@triton.jit(do_not_specialize=[*_REGION_SIZES, *_FILTER_SIZES, "image_height", "image_width"])
def _correlate_kernel(
    images: tl.tensor,
    features: tl.tensor,
    changed_positions: tl.tensor,
    keys: tl.tensor,
    template_indices: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    sizes: tl.tensor,
    height: int,
    width: int,
    margin_y: int,
    margin_x: int,
    crop_height: int,
    crop_width: int,
    image_height: int,
    image_width: int,
    template_count: int,
    filter_height: int,
    filter_width: int,
    min_height: int,
    min_width: int,
    min_visible_count: float,
    POSITION_BLOCK: tl.constexpr,
    TEMPLATE_BLOCK: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
) -> None:
    row_count, column_count = crop_height - filter_height + 1, crop_width - filter_width + 1
    batch, offsets = _split_program(row_count * column_count, POSITION_BLOCK)
    feature_set, row, column = tl.program_id(1), offsets // column_count, offsets % column_count
    top, left = _load_origin(changed_positions, batch, width, margin_y, margin_x)
    y, x = top + row, left + column
    mask = (row < row_count) & (y >= 0) & (x >= 0) & (y + min_height <= image_height) & (x + min_width <= image_width)
    plane = batch * 3 + feature_set
    windows = features + 4 * ((plane * crop_height + row) * crop_width + column)
    tap_count = 4 * filter_height * filter_width

    best_scores = tl.full((POSITION_BLOCK,), -float("inf"), tl.float32)
    best_indices = tl.zeros((POSITION_BLOCK,), tl.int32)
    first_template = 0
    while first_template < template_count:
        templates = first_template + tl.arange(0, TEMPLATE_BLOCK)
        template_mask, filter_indices = templates < template_count, feature_set * template_count + templates
        filters = weights + filter_indices.to(tl.int64) * tap_count
        sums, first_tap = tl.zeros((POSITION_BLOCK, TEMPLATE_BLOCK), tl.int32), 0
        while first_tap < tap_count:
            taps = first_tap + tl.arange(0, TAP_BLOCK)
            tap_offsets = taps // (4 * filter_width) * (4 * crop_width) + taps % (4 * filter_width)
            patches = tl.load(windows[:, None] + tap_offsets[None, :], mask[:, None] & (taps < tap_count)[None, :], 0)
            columns = tl.load(filters[None, :] + taps[:, None], template_mask[None, :] & (taps < tap_count)[:, None], 0)
            sums = tl.dot(patches, columns, sums, out_dtype=tl.int32)
            first_tap += TAP_BLOCK
        bottoms = y[:, None] + tl.load(sizes + 2 * templates, template_mask, 0).to(tl.int32)[None, :]
        rights = x[:, None] + tl.load(sizes + 2 * templates + 1, template_mask, 0).to(tl.int32)[None, :]
        fits_image = template_mask[None, :] & (bottoms <= image_height) & (rights <= image_width)
        scores = sums.to(tl.float32) * tl.load(scales + filter_indices, template_mask, 0.0)[None, :]
        block_scores, block_indices = tl.max(tl.where(fits_image, scores, -float("inf")), 1, return_indices=True)
        best_indices = tl.where(block_scores > best_scores, first_template + block_indices, best_indices)
        best_scores = tl.maximum(best_scores, block_scores)
        first_template += TEMPLATE_BLOCK

    positions = y * width + x
    corners = images + batch * height * width + positions
    visible_counts = _count_valid_pixels(corners, mask, width, min_height, min_width, TAP_BLOCK)
    normalized = best_scores * tl.rsqrt(tl.maximum(visible_counts.to(tl.float32), min_visible_count))
    outputs = plane * height * width + positions
    tl.store(keys + outputs, (tl.maximum(normalized, -(2.0**30)).to(tl.int64) << 32) - positions, mask)
    tl.store(template_indices + outputs, best_indices, mask)


@triton.jit
def _split_program(element_count: int, BLOCK: tl.constexpr) -> tuple:
    """This program's image index and its block of that image's elements."""
    block_count = tl.cdiv(element_count, BLOCK)
    return (tl.program_id(0) // block_count).to(tl.int64), tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_origin(changed_positions: tl.tensor, batch: tl.tensor, width: int, margin_y: int, margin_x: int) -> tuple:
    """The image coordinates of the region's top-left pixel, which may be negative."""
    position = 0 if changed_positions is None else tl.load(changed_positions + batch).to(tl.int32)
    return position // width - margin_y, position % width - margin_x


@triton.jit
def _count_valid_pixels(
    corners: tl.tensor, mask: tl.tensor, row_stride: int, height: int, width: int, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number of pixels that are not NaN in the `height` by `width` window at each of `corners`."""
    counts, start = tl.zeros(mask.shape, tl.int32), 0
    while start < height * width:
        pixels = start + tl.arange(0, BLOCK)
        addresses = corners[:, None] + (pixels // width * row_stride + pixels % width)[None, :]
        values = tl.load(addresses, mask[:, None] & (pixels < height * width)[None, :], float("nan"))
        counts += tl.sum((values == values).to(tl.int32), 1)
        start += BLOCK
    return counts


@triton.jit
def _store_signs(
    outputs: tl.tensor,
    mask: tl.tensor,
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: int,
    width: int,
    dead_zone: float,
    DISTANCE: tl.constexpr,
    BOX: tl.constexpr,
) -> None:
    center = _load_operand(image, y, x, height, width, BOX)
    above = _load_operand(image, y - DISTANCE, x, height, width, BOX)
    below = _load_operand(image, y + DISTANCE, x, height, width, BOX)
    left = _load_operand(image, y, x - DISTANCE, height, width, BOX)
    right = _load_operand(image, y, x + DISTANCE, height, width, BOX)
    diagonal = _load_operand(image, y - DISTANCE, x - DISTANCE, height, width, BOX)
    threshold = dead_zone * tl.abs(center)
    tl.store(outputs, _compute_sign(center - left, threshold), mask)
    tl.store(outputs + 1, _compute_sign(center - above, threshold), mask)
    tl.store(outputs + 2, _compute_sign(above + below - left - right, threshold), mask)
    tl.store(outputs + 3, _compute_sign(center - above - left + diagonal, threshold), mask)


@triton.jit
def _compute_sign(difference: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return (difference > threshold).to(tl.int8) - (difference < -threshold).to(tl.int8)


@triton.jit
def _load_operand(
    image: tl.tensor, y: tl.tensor, x: tl.tensor, height: int, width: int, BOX: tl.constexpr
) -> tl.tensor:
    """A pixel, or with `BOX` the 3x3 sum centered on it."""
    if BOX:
        total = tl.zeros(y.shape, tl.float32)
        for index in range(9):
            total += load_pixels(image, y + index // 3 - 1, x + index % 3 - 1, height, width)
    else:
        total = load_pixels(image, y, x, height, width)
    return total
