"""Signed pixel pairs: the 16 bit planes in which images and templates are compared."""

import math

import torch
from torch import Tensor

HALO = 2  # the distance, in pixels, from a pixel to its partners
CELL_SIZE = 2

_OFFSETS = [(0, 2), (2, 2), (2, 0), (2, -2)]  # as (dy, dx); each also stands for its opposite
MIN_SLOPE, MIN_EDGE_SLOPE = 0.4, 1.2


def encode_signed_pairs(depth: Tensor, mask: Tensor) -> Tensor:
    """For eight neighbors of each pixel, whether it lies behind the pixel, and whether it does so across an edge.

    Both thresholds grow with the distance between the two pixels. An edge must also exceed twice the difference to
    the opposite neighbor, which ground at a grazing angle and isolated foliage do not.

    Args:
        depth: `(H + 4, W + 4, N)` in pixel sizes. The patches are the last dimension, so that the work vectorizes.
        mask: `(H, W, N)` bool; other pixels set no bits.

    Returns:
        `(16, H, W, N)` zeros and ones, as floats, since a CPU compares into those several times faster than into bool.
    """
    height, width, _ = mask.shape
    centers = depth[HALO:-HALO, HALO:-HALO].where(mask, math.nan)
    bits = depth.new_empty(len(_OFFSETS), 2, 2, *mask.shape)
    for planes, (dy, dx) in zip(bits, _OFFSETS, strict=True):
        corners = (HALO + dy, HALO + dx), (HALO - dy, HALO - dx)
        differences = [depth[top : top + height, left : left + width] - centers for top, left in corners]
        for (slope, edge), difference, opposite in zip(planes, differences, reversed(differences), strict=True):
            torch.gt(difference, MIN_SLOPE * math.hypot(dy, dx), out=slope)
            torch.gt(difference.sub(opposite.abs(), alpha=2), MIN_EDGE_SLOPE * math.hypot(dy, dx), out=edge)
    return bits.flatten(0, 2)


def sum_cells(values: Tensor) -> Tensor:
    """Sum `(..., H, W, N)` pixels over cells of 2x2."""
    rows = values[..., ::CELL_SIZE, :, :] + values[..., 1::CELL_SIZE, :, :]
    return rows[..., ::CELL_SIZE, :] + rows[..., 1::CELL_SIZE, :]


def has_edge(planes: Tensor) -> Tensor:
    """Whether any edge plane of `(16, ...)` counts is set."""
    return planes[1::2].amax(0) > 0
