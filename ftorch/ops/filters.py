"""Separable image filters and local maxima.

The sums add shifted views in a fixed order, so they are deterministic and avoid a GPU convolution's TF32 rounding.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F


def gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Convolve with a normalized Gaussian that is truncated at 3 `sigma`. Pixels outside the image are 0.

    Args:
        images: `(..., H, W)` floats.
        sigma: The standard deviation, in pixels.

    >>> gaussian_blur(torch.ones(5, 5), 0.5)[2].round(decimals=2)
    tensor([0.8900, 1.0000, 1.0000, 1.0000, 0.8900])
    """
    radius = round(3 * sigma)
    gaussian = [math.exp(-0.5 * (shift / sigma) ** 2) for shift in range(-radius, radius + 1)]
    taps = [value / sum(gaussian) for value in gaussian]
    for dim in (-1, -2):
        padded, length = _pad_dim(images, dim, radius), images.shape[dim]
        images = images * taps[radius]
        for shift in (*range(radius), *range(radius + 1, len(taps))):
            images.add_(padded.narrow(dim, shift, length), alpha=taps[shift])
    return images


def box_sum(
    images: Tensor,
    size: Sequence[int],
    *,
    padding: Literal["same", "valid"] = "same",
    dims: Sequence[int] = (-2, -1),
    max_value: int | None = None,
) -> Tensor:
    """Sum every window, in about `log2(side)` additions for each side, without the cancellation of an integral image.

    Args:
        images: `(..., H, W)`. The result has the same dtype, except that bool gives int32.
        size: The window's `(height, width)`.
        padding: `"same"` centers a window of odd sides on each pixel, with 0 outside the image. `"valid"` gives the
            `(..., H - height + 1, W - width + 1)` windows that lie inside it.
        dims: The dimensions that `size` refers to.
        max_value: Saturate sums of non-negative values here. Up to 127, it prevents uint8 from overflowing.

    >>> box_sum(torch.ones(2, 4, dtype=torch.uint8), (3, 3), max_value=5)
    tensor([[4, 5, 5, 4],
            [4, 5, 5, 4]], dtype=torch.uint8)
    """
    if padding == "same" and not all(side % 2 for side in size):
        raise ValueError(f'size must be odd with padding="same", not {tuple(size)}')
    sums = images.int() if images.dtype == torch.bool else images
    for dim, side in zip(dims, size, strict=True):
        sums = _sum_windows(_pad_dim(sums, dim, side // 2) if padding == "same" else sums, dim, side, max_value)
    return sums


def box_mean(images: Tensor, side: int) -> Tensor:
    """The mean of the square window centered on each pixel, over the part of it that lies inside the image.

    Args:
        images: `(..., H, W)` floats.
        side: The window's odd side, in pixels.

    >>> box_mean(torch.tensor([[0.0, 3.0, 6.0]]), 3)
    tensor([[1.5000, 3.0000, 4.5000]])
    """
    return box_sum(images, (side, side)) / box_sum(images.new_ones(images.shape[-2:]), (side, side))


def max_filter(images: Tensor, size: tuple[int, int] = (3, 3)) -> Tensor:
    """The maximum of the window centered on each pixel: a gray-level dilation.

    Args:
        images: `(B, C, H, W)` or `(B, H, W)` floats.
        size: The window's odd `(height, width)`.

    >>> max_filter(torch.tensor([[[1.0, 0.0, -1.0, -2.0]]]))
    tensor([[[ 1.,  1.,  0., -1.]]])
    """
    if not images.is_cpu and images.numel():
        return F.max_pool2d(images, size, stride=1, padding=(size[0] // 2, size[1] // 2))
    # Pooling also computes indices, which makes it several times slower on the CPU.
    for dim, side in zip((-2, -1), size, strict=True):
        source, length = images, images.shape[dim]
        images = images.clone() if side > 1 else images
        for shift in range(1, min(side // 2, length - 1) + 1):
            images.narrow(dim, 0, length - shift).clamp_(min=source.narrow(dim, shift, length - shift))
            images.narrow(dim, shift, length - shift).clamp_(min=source.narrow(dim, 0, length - shift))
    return images


def find_peaks(scores: Tensor, size: tuple[int, int] = (3, 3), *, threshold: float | None = None) -> Tensor:
    """The mask of the local maxima. Every pixel of a plateau is one.

    Args:
        scores: `(B, C, H, W)` or `(B, H, W)` floats.
        size: The neighborhood's odd `(height, width)`. `(1, 3)` finds the maxima along x, which form vertical ridges.
        threshold: The minimum score of a peak.

    >>> find_peaks(torch.tensor([[[1.0, 0.0, 3.0, 2.0]]]), threshold=2)
    tensor([[[False, False,  True, False]]])
    """
    maxima = max_filter(scores, size)
    return scores >= (maxima if threshold is None else maxima.clamp(min=threshold))


def _pad_dim(values: Tensor, dim: int, radius: int) -> Tensor:
    return F.pad(values, (0, 0) * (values.ndim - 1 - dim % values.ndim) + (radius, radius))


def _sum_windows(values: Tensor, dim: int, side: int, max_value: int | None) -> Tensor:
    """Sliding sums along `dim`. For each binary digit of `side`, the window doubles and then grows by that digit."""
    length = values.shape[dim]
    if side == 0:
        return _pad_dim(torch.zeros_like(values), dim, 1).narrow(dim, 0, length + 1)

    def extend_windows(sums: Tensor, width: int, addend: Tensor, addend_width: int) -> tuple[Tensor, int]:
        window_count = length - width - addend_width + 1
        sums = sums.narrow(dim, 0, window_count) + addend.narrow(dim, width, window_count)
        return (sums if max_value is None else sums.clamp_(max=max_value)), width + addend_width

    sums, width = values, 1
    for bit in reversed(range(side.bit_length() - 1)):
        sums, width = extend_windows(sums, width, sums, width)
        if side >> bit & 1:
            sums, width = extend_windows(sums, width, values, 1)
    return sums
