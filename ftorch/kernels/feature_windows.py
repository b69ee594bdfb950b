"""The extraction of weighted windows, one in each warp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import round_to_integer, square
from ftorch.kernels.vectors import store


def extract_windows(
    images: Tensor, valid: Tensor, clutter_fraction: Tensor, batch: Tensor, xy: Tensor, pixels: Tensor, *,
    taper_exponents: tuple[float, float], radius: float,
) -> dict[str, Tensor]:  # fmt: skip
    """The kernel of `ftorch.ops.feature_windows.extract_windows`. The rows of padding are not written."""
    (_, channel_count, height, width), row_count, pixel_count = images.shape, len(batch), pixels.shape[1]
    values, weights = images.new_empty(row_count, channel_count, pixel_count), images.new_empty(row_count, pixel_count)
    origin, center = images.new_empty(row_count, 2), images.new_empty(row_count, 2)
    mean, valid_fraction = images.new_empty(row_count, channel_count), images.new_empty(row_count)
    with torch.cuda.device_of(images):
        _extract_windows[(row_count,)](
            images.contiguous(), valid.contiguous(), clutter_fraction, batch, xy.contiguous(), pixels, values, weights,
            origin, center, mean, valid_fraction, channel_count, height, width, *map(float, taper_exponents),
            RADIUS=radius, P=pixel_count, num_warps=1,
        )  # fmt: skip
    columns = {"origin": origin, "center": center, "mean": mean, "valid_fraction": valid_fraction}
    return {"values": values, "weights": weights, **columns}


@triton.jit(do_not_specialize=["channel_count", "height", "width"])
def _extract_windows(
    images: tl.tensor, valid: tl.tensor, clutter_fractions: tl.tensor, batch: tl.tensor, positions: tl.tensor,
    pixels: tl.tensor, values: tl.tensor, weights: tl.tensor, origins: tl.tensor, centers: tl.tensor, means: tl.tensor,
    valid_fractions: tl.tensor, channel_count: tl.tensor, height: tl.tensor, width: tl.tensor,
    noisy_exponent: tl.tensor, clean_exponent: tl.tensor, RADIUS: tl.constexpr, P: tl.constexpr,
) -> None:  # fmt: skip
    row, pixel = tl.program_id(0).to(tl.int64), tl.arange(0, P)
    image = tl.load(batch + row)
    if image < 0:
        return
    position_x, position_y = tl.load(positions + 2 * row), tl.load(positions + 2 * row + 1)
    origin_x, origin_y = round_to_integer(position_x), round_to_integer(position_y)
    center_x, center_y = position_x - origin_x, position_y - origin_y
    dx, dy = tl.load(pixels + pixel), tl.load(pixels + P + pixel)
    x, y = (origin_x + dx).to(tl.int32), (origin_y + dy).to(tl.int32)
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    exponent = noisy_exponent + (clean_exponent - noisy_exponent) * tl.sqrt(tl.load(clutter_fractions + image))
    base = 1 - (square(dx - center_x) + square(dy - center_y)) / (RADIUS * RADIUS)
    taper = tl.where(base > 0, tl.exp(exponent * tl.log(tl.maximum(base, 1e-30))), 0.0)
    weight = taper * tl.load(valid + (image * height + y) * width + x, is_inside, 0.0)
    total_weight = tl.sum(weight)
    tl.store(weights + row * P + pixel, weight)
    store(origins + 2 * row, 1, (origin_x, origin_y), True)
    store(centers + 2 * row, 1, (center_x, center_y), True)
    tl.store(valid_fractions + row, total_weight / tl.sum(taper))
    channel = 0
    while channel < channel_count:
        value = tl.load(images + ((image * channel_count + channel) * height + y) * width + x, is_inside, 0.0)
        mean = tl.sum(value * weight) / tl.maximum(total_weight, 1e-6)
        tl.store(values + (row * channel_count + channel) * P + pixel, value - mean)
        tl.store(means + row * channel_count + channel, mean)
        channel += 1
