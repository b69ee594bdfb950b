"""Front-to-back compositing. Each tile of pixels scans its image's features, and evaluates those that cover it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import PI, sincos
from ftorch.kernels.regions import evaluate_model

TILE, BLOCK = tl.constexpr(16), tl.constexpr(256)


def render_features(
    columns: dict[str, Tensor], model_indices: Tensor, colors: Tensor, transmittance: Tensor, *, opaque_radius: float,
    transparent_radius: float, **constants: float,
) -> None:  # fmt: skip
    """The kernel of `ftorch.ops.compositing.render_features`, which fills `colors` and `transmittance`."""
    batch_size, channel_count, height, width = colors.shape
    batch, order = columns["batch"].sort(stable=True)
    starts = torch.searchsorted(batch, torch.arange(batch_size + 1, device=batch.device))
    names = "xy", "scales", "kinds", "blurs", "angles", "widths", "radii", "levels", "ramps"
    tile_count = triton.cdiv(height, TILE.value) * triton.cdiv(width, TILE.value)
    with torch.cuda.device_of(colors):
        _render_features[(batch_size * tile_count, channel_count)](
            starts, order, *(columns[name].contiguous() for name in names), model_indices, colors, transmittance,
            channel_count, height, width, float(opaque_radius), float(transparent_radius), **constants, num_warps=4,
            maxnreg=168,
        )  # fmt: skip


@triton.jit
def _predict_levels(
    model: tl.tensor, geometry: tl.tensor, levels: tl.tensor, x: tl.tensor, y: tl.tensor, SCALE: tl.constexpr,
    MAX_LOGIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`model` is an index into `ftorch.ops.regions.MODELS`."""
    if model == 0:
        _, prediction = evaluate_model(geometry, levels, x, y, "edge", 2, SCALE, MAX_LOGIT)
    elif model == 1:
        _, prediction = evaluate_model(geometry, levels, x, y, "bar", 3, SCALE, MAX_LOGIT)
    elif model == 2:
        _, prediction = evaluate_model(geometry, levels, x, y, "endstop", 2, SCALE, MAX_LOGIT)
    elif model == 3:
        _, prediction = evaluate_model(geometry, levels, x, y, "blob", 2, SCALE, MAX_LOGIT)
    elif model == 4:
        _, prediction = evaluate_model(geometry, levels, x, y, "wedges", 2, SCALE, MAX_LOGIT)
    elif model == 5:
        _, prediction = evaluate_model(geometry, levels, x, y, "wedges", 3, SCALE, MAX_LOGIT)
    else:
        _, prediction = evaluate_model(geometry, levels, x, y, "wedges", 4, SCALE, MAX_LOGIT)
    return prediction


@triton.jit(do_not_specialize=["channel_count", "height", "width"])
def _render_features(
    starts: tl.tensor, order: tl.tensor, positions: tl.tensor, scales: tl.tensor, kinds: tl.tensor, blurs: tl.tensor,
    angles: tl.tensor, widths: tl.tensor, radii: tl.tensor, levels: tl.tensor, ramps: tl.tensor,
    model_indices: tl.tensor, colors: tl.tensor, transmittances: tl.tensor, channel_count: tl.tensor, height: tl.tensor,
    width: tl.tensor, opaque_radius: tl.tensor, transparent_radius: tl.tensor, LOGISTIC_SCALE: tl.constexpr,
    MAX_LOGIT: tl.constexpr,
) -> None:  # fmt: skip
    tile, channel, x_tiles, y_tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(width, TILE), tl.cdiv(height, TILE)
    image = (tile // (x_tiles * y_tiles)).to(tl.int64)
    left = tile % x_tiles * TILE
    top = tile // x_tiles % y_tiles * TILE
    pixel, slot, lane = tl.arange(0, TILE * TILE), tl.arange(0, 16), tl.arange(0, BLOCK)
    x, y = left + pixel % TILE, top + pixel // TILE
    color, transmittance = tl.zeros([TILE * TILE], tl.float32), tl.full([TILE * TILE], 1.0, tl.float32)
    start, end = tl.load(starts + image), tl.load(starts + image + 1)
    while start < end:
        rows = tl.load(order + start + lane, start + lane < end, 0)
        offset_x = tl.abs(tl.load(positions + 2 * rows) - left - (TILE - 1) / 2)
        offset_y = tl.abs(tl.load(positions + 2 * rows + 1) - top - (TILE - 1) / 2)
        is_near = tl.maximum(offset_x, offset_y) < tl.load(scales + rows).to(tl.float32) * transparent_radius + TILE / 2
        pending = tl.where(is_near & (start + lane < end), lane, BLOCK)
        current = tl.min(pending)
        while current < BLOCK:
            row = tl.load(order + start + current)
            model = tl.load(model_indices + tl.load(kinds + row))
            geometry = tl.load(angles + 4 * row + slot - 9, (slot >= 9) & (slot < 13), 0.0)
            geometry = tl.where(slot == 8, tl.load(blurs + row), geometry)
            geometry = tl.where(slot == tl.where(model < 3, 10, -1), tl.load(widths + row), geometry)
            geometry = tl.where(slot == tl.where(model == 3, 9, -1), tl.load(radii + row), geometry)
            level = tl.load(levels + (4 * row + slot) * channel_count + channel, slot < 4, 0.0)
            level += tl.load(ramps + (2 * row + slot - 4) * channel_count + channel, (slot == 4) | (slot == 5), 0.0)
            dx, dy = x - tl.load(positions + 2 * row), y - tl.load(positions + 2 * row + 1)
            distance = tl.sqrt(dx * dx + dy * dy) / tl.load(scales + row).to(tl.float32)
            phase = tl.maximum((distance - opaque_radius) / (transparent_radius - opaque_radius), 0.0)
            alpha = tl.where(phase < 1, 0.5 + 0.5 * sincos(phase * PI)[1], 0.0) * transmittance
            color += alpha * _predict_levels(model, geometry, level, dx, dy, LOGISTIC_SCALE, MAX_LOGIT)
            transmittance = tl.maximum(transmittance - alpha, 0.0)
            current = tl.min(tl.where(pending > current, pending, BLOCK))
        start += BLOCK
    is_inside = (x < width) & (y < height)
    tl.store(colors + ((image * channel_count + channel) * height + y) * width + x, color, is_inside)
    if channel == 0:
        tl.store(transmittances + (image * height + y) * width + x, transmittance, is_inside)
