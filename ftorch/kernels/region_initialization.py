"""The initial geometries of all models in one window, from tables of the gain of every run of each profile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ftorch.kernels.elementary import PI, clamp, sincos
from ftorch.kernels.vectors import extract_element, store

BLOCK = tl.constexpr(64)


def estimate_geometries(
    values: Tensor, weights: Tensor, center: Tensor, batch: Tensor, sectors: Tensor, stripes: Tensor,
    geometries: Tensor, indices: dict[str, int], **constants: float,
) -> None:  # fmt: skip
    """The kernel of `ftorch.ops.region_initialization.estimate_geometries`. An index of -1 skips its model."""
    window_count, channel_count, pixel_count = values.shape
    with torch.cuda.device_of(values):
        _estimate_geometries[(window_count,)](
            values.contiguous(), weights.contiguous(), center.contiguous(), batch.contiguous(), sectors, stripes,
            geometries, window_count, channel_count, **indices, P=pixel_count, Q=geometries.shape[2], **constants,
            num_warps=2, maxnreg=168,
        )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        "window_count",
        "channel_count",
        "edge",
        "bar",
        "endstop",
        "blob",
        "wedges2",
        "wedges3",
        "wedges4",
    ]
)
def _estimate_geometries(
    values: tl.tensor, weights: tl.tensor, centers: tl.tensor, batch: tl.tensor, sectors: tl.tensor, stripes: tl.tensor,
    geometries: tl.tensor, window_count: tl.tensor, channel_count: tl.tensor, edge: tl.tensor,
    bar: tl.tensor, endstop: tl.tensor, blob: tl.tensor, wedges2: tl.tensor, wedges3: tl.tensor, wedges4: tl.tensor,
    P: tl.constexpr, Q: tl.constexpr, SECTORS: tl.constexpr, DIRECTIONS: tl.constexpr, STRIPES: tl.constexpr,
    MIN_SECTORS: tl.constexpr, BLUR: tl.constexpr, MIN_SIZE: tl.constexpr, MAX_SIZE: tl.constexpr,
    RADIUS_PER_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if tl.load(batch + row) < 0:
        return
    window = values + row * channel_count * P, weights + row * P, channel_count
    geometries += row * Q
    stride, blur = window_count.to(tl.int64) * Q, tl.full([], BLUR, tl.float32)
    if (endstop >= 0) | (wedges2 >= 0) | (wedges3 >= 0) | (wedges4 >= 0):
        x, y = tl.load(centers + 2 * row), tl.load(centers + 2 * row + 1)
        two, three, four = _split_sectors(window, sectors, P, SECTORS, MIN_SECTORS)
        vertex, step = (x, y, blur), 2 * PI / SECTORS
        _store_junction(geometries + wedges2 * stride, vertex, two, step, wedges2 >= 0)
        _store_junction(geometries + wedges3 * stride, vertex, three, step, wedges3 >= 0)
        _store_junction(geometries + wedges4 * stride, vertex, four, step, wedges4 >= 0)
        angle = (two[0] + two[1]) * step / 2 + tl.where(two[1] - two[0] < SECTORS // 2, PI, 0.0)
        medium_width = tl.full([], MAX_SIZE / 2, tl.float32)
        store(geometries + endstop * stride, 1, (x, y, blur, angle, medium_width), endstop >= 0)
    if (edge >= 0) | (bar >= 0) | (blob >= 0):
        edge_gains, offsets, bar_gains, middles, widths = _split_stripes(window, stripes, P, DIRECTIONS, STRIPES)
        angles = tl.arange(0, DIRECTIONS) * (PI / DIRECTIONS)
        sines, cosines = sincos(angles)
        normals = -sines, cosines
        best = tl.argmax(edge_gains, 0)
        edge_x, edge_y = extract_element(offsets * normals[0], best), extract_element(offsets * normals[1], best)
        store(geometries + edge * stride, 1, (edge_x, edge_y, blur, best * (PI / DIRECTIONS)), edge >= 0)
        best = tl.argmax(bar_gains, 0)
        bar_x, bar_y = extract_element(middles * normals[0], best), extract_element(middles * normals[1], best)
        width = tl.minimum(extract_element(widths, best), MAX_SIZE)
        store(geometries + bar * stride, 1, (bar_x, bar_y, blur, best * (PI / DIRECTIONS), width), bar >= 0)
        blob_x = tl.sum(middles * normals[0]) * (2 / DIRECTIONS)
        blob_y = tl.sum(middles * normals[1]) * (2 / DIRECTIONS)
        radius = clamp(tl.sum(widths) * (RADIUS_PER_WIDTH / DIRECTIONS), MIN_SIZE, MAX_SIZE)
        store(geometries + blob * stride, 1, (blob_x, blob_y, blur, radius), blob >= 0)


@triton.jit
def _store_junction(geometry: tl.tensor, vertex: tl.tuple, cuts: tl.tuple, step: tl.tensor, mask: tl.tensor) -> None:
    store(geometry, 1, vertex, mask)
    for ray in tl.static_range(len(cuts)):
        tl.store(geometry + 3 + ray, cuts[ray] * step, mask)


@triton.jit
def _tabulate_gains(
    window: tl.tuple, memberships: tl.tensor, P: tl.constexpr, STRIDE: tl.constexpr, BINS: tl.constexpr,
    SIDE: tl.constexpr, MIN_LENGTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gain of the run from each row's bin up to each column's, which wraps around below the diagonal."""
    values, weights, channel_count = window
    index = tl.arange(0, SIDE)
    first, end = index[:, None], index[None, :]
    lengths = end - first + tl.where(end < first, BINS, 0)
    squares, run_weights = tl.zeros([SIDE, SIDE], tl.float32), tl.zeros([SIDE, SIDE], tl.float32)
    channel = -1  # stands for the weights themselves
    while channel < channel_count:
        profile = tl.zeros([SIDE], tl.float32)
        for start in range(0, P, BLOCK):
            pixel = start + tl.arange(0, BLOCK)
            moments = tl.load(weights + pixel) * tl.load(values + channel * P + pixel, channel * P + pixel >= 0, 1.0)
            profile += tl.sum(
                moments[:, None] * tl.load(memberships + pixel[:, None] * STRIDE + end, end < BINS, 0.0), 0
            )
        total, sums = tl.sum(profile), tl.sum(tl.where(first < end, profile[:, None], 0.0), 0)
        runs = sums[None, :] - sums[:, None] + tl.where(end < first, total, 0.0)
        # Every run keeps a weight that survives rounding, so none divides by zero.
        run_weights = tl.where(channel < 0, runs + lengths * 4.8e-7 * tl.where(total == 0, 1.0, total), run_weights)
        squares += tl.where(channel < 0, 0.0, runs * runs)
        channel += 1
    return tl.where(lengths >= MIN_LENGTH, squares / tl.where(lengths >= MIN_LENGTH, run_weights, 1.0), -float("inf"))


@triton.jit
def _extract_row(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(tl.arange(0, table.shape[0])[:, None] == index, table, -float("inf")), 0)


@triton.jit
def _extract_column(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(tl.arange(0, table.shape[0])[None, :] == index, table, -float("inf")), 1)


@triton.jit
def _locate_maximum(table: tl.tensor) -> tuple:
    row = tl.argmax(tl.max(table, 1), 0)
    return row, tl.argmax(_extract_row(table, row), 0)


@triton.jit
def _split_sectors(
    window: tl.tuple, sectors: tl.tensor, P: tl.constexpr, SECTORS: tl.constexpr, MIN_SECTORS: tl.constexpr
) -> tuple:
    """The best two, three and four cuts of the angular profile. With a < b < c < d, tables are indexed by [a, c]."""
    gains = _tabulate_gains(window, sectors, P, SECTORS, SECTORS, 32, MIN_SECTORS)
    first, end = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    forward = tl.where((first < end) & (end < SECTORS), gains, -float("inf"))
    closing = tl.trans(tl.where((first > end) & (first < SECTORS), gains, -float("inf")))
    through_b, through_d = tl.full([32, 32], -float("inf"), tl.float32), tl.full([32, 32], -float("inf"), tl.float32)
    for cut in range(MIN_SECTORS, SECTORS):
        entering = _extract_column(forward, cut)
        through_b = tl.maximum(through_b, entering[:, None] + _extract_row(forward, cut)[None, :])
        through_d = tl.maximum(through_d, entering[None, :] + _extract_column(closing, cut)[:, None])
    a3, c3 = _locate_maximum(through_b + closing)
    a4, c4 = _locate_maximum(through_b + through_d)
    b3 = tl.argmax(_extract_row(forward, a3) + _extract_column(forward, c3), 0)
    b4 = tl.argmax(_extract_row(forward, a4) + _extract_column(forward, c4), 0)
    d4 = tl.argmax(_extract_row(forward, c4) + _extract_row(closing, a4), 0)
    return _locate_maximum(forward + closing), (a3, b3, c3), (a4, b4, c4, d4)


@triton.jit
def _split_stripes(
    window: tl.tuple, stripes: tl.tensor, P: tl.constexpr, DIRECTIONS: tl.constexpr, STRIPES: tl.constexpr
) -> tuple:
    """For each direction: the gain and offset of the best edge; the gain, offset and width of the best bar."""
    zeros = tl.zeros([DIRECTIONS], tl.float32)
    edge_gains, offsets, bar_gains, middles, widths = zeros, zeros, zeros, zeros, zeros
    for direction in range(DIRECTIONS):
        gains = _tabulate_gains(window, stripes + direction * STRIPES, P, DIRECTIONS * STRIPES, STRIPES, STRIPES + 1, 1)
        index = tl.arange(0, STRIPES + 1)
        gains = tl.where(index[:, None] < index[None, :], gains, -float("inf"))
        heads, tails = _extract_row(gains, 0), _extract_column(gains, STRIPES)
        totals = heads[:, None] + gains + tails[None, :]
        start, end = _locate_maximum(totals)
        is_current = tl.arange(0, DIRECTIONS) == direction
        edge_gains = tl.where(is_current, tl.max(heads + tails), edge_gains)
        offsets = tl.where(is_current, tl.argmax(heads + tails, 0) - STRIPES / 2, offsets)
        bar_gains = tl.where(is_current, tl.max(totals), bar_gains)
        middles = tl.where(is_current, (start + end - STRIPES) / 2, middles)
        widths = tl.where(is_current, (end - start).to(tl.float32), widths)
    return edge_gains, offsets, bar_gains, middles, widths
