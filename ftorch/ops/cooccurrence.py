"""The co-occurrence score of Stevens, Anderson and Beveridge: the fraction of a silhouette's boundary pairs that are
range steps in a window. See "Efficient Indexing for Object Recognition Using Large Networks", 1997."""

from collections.abc import Callable

import torch
from torch import Tensor

from ftorch.core.checks import check_images, check_shape
from ftorch.core.limits import check_limit
from ftorch.geometry.sensors import mark_missing
from ftorch.ops.correlation import PLANES, correlate_windows, correlate_windows_max

# Each unordered pair of pixels at most two rows and two columns apart, once, as (dy, dx).
OFFSETS = [(dy, dx) for dy in range(3) for dx in range(-2, 3) if (dy, dx) > (0, 0)]


def match_scores(ranges: Tensor, masks: Tensor, *, step: float) -> Tensor:
    """The paper's score of every silhouette at every window.

    A template's bits are the pixel pairs inside the window, at most two rows and two columns apart, with one pixel on
    the object and one off. An image's bits are the pairs whose ranges differ by more than `step`; no return counts as
    infinitely far. The score is the number of bits set in both over the number set in the template, or 0 if the
    template has none. The image is neither smoothed nor scaled.

    Args:
        ranges: `(B, 1, H, W)` range images. Zero, negative, NaN and infinite values mean no return.
        masks: `(T, h, w)` silhouettes.
        step: The range difference that a pair must exceed, in the units of `ranges`.

    Returns:
        `(B, T, H - h + 1, W - w + 1)` scores in [0, 1], indexed by the window's top-left pixel: float64 for float64
        ranges, and float32 otherwise. It is empty if the image is smaller than the templates.

    >>> match_scores(torch.tensor([[[[9.0, 5.0, 9.0, 9.0]]]]), torch.tensor([[[False, True, False]]]), step=1)
    tensor([[[[1.0000, 0.5000]]]])
    """
    planes, origins, weights, totals = _encode_operands(ranges, masks, step)
    scores = correlate_windows(planes, origins.flatten(), weights) / totals
    return scores.view(*origins.shape, len(masks)).permute(0, 3, 1, 2)


def best_matches(ranges: Tensor, masks: Tensor, *, step: float) -> tuple[Tensor, Tensor]:
    """The maximum of `match_scores` over the templates, which is never stored in full.

    Args:
        ranges: As for `match_scores`.
        masks: As for `match_scores`.
        step: As for `match_scores`.

    Returns:
        `(scores, templates)`, each `(B, H - h + 1, W - w + 1)`. Ties go to the lowest template.

    >>> masks = torch.tensor([[[True, False, False]], [[False, True, False]]])
    >>> best_matches(torch.tensor([[[[9.0, 5.0, 9.0, 9.0]]]]), masks, step=1)
    (tensor([[[1., 1.]]]), tensor([[[1, 0]]]))
    """
    planes, origins, weights, totals = _encode_operands(ranges, masks, step)
    scores, templates = correlate_windows_max(planes, origins.flatten(), weights, totals)
    return scores.view_as(origins), templates.view_as(origins)


def encode_image_pairs(ranges: Tensor, step: float) -> Tensor:
    """`(B, H, W, 16)` int8 bit planes of `(B, H, W)` ranges."""
    far = mark_missing(ranges).nan_to_num(torch.inf)
    return _compare_pairs(far, lambda first, second: (first - second).abs() > step)


def encode_template_pairs(masks: Tensor) -> tuple[Tensor, Tensor]:
    """`(T, h, w, 16)` int8 bit planes of silhouettes, and each one's number of bits, or 1 if it has none."""
    bits = _compare_pairs(masks.bool(), torch.ne)
    # Rows first, in int16: a sum straight to a wide type would copy every bit into that type.
    totals = torch.cat([part.flatten(2).sum(2, dtype=torch.int16).sum(1) for part in bits.split(1024)])
    return bits, totals.clamp(min=1)


def list_window_origins(planes: Tensor, size: tuple[int, int]) -> Tensor:
    """`(B, H - h + 1, W - w + 1)` flat indices of the top-left cell of every window inside `(B, H, W, 16)` planes."""
    batch, height, width, _ = planes.shape
    cells = torch.arange(batch * height * width, device=planes.device).view(batch, height, width)
    return cells[:, : max(0, height - size[0] + 1), : max(0, width - size[1] + 1)].contiguous()


def _encode_operands(ranges: Tensor, masks: Tensor, step: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_images(ranges, "ranges", channels=1)
    check_shape(masks, "masks", "T h w")
    check_limit(len(masks), "templates", "masks")
    if not masks.numel() or masks.shape[2] > 2048:
        raise ValueError(f"masks must hold at least one template, 1 to 2,048 pixels wide, not {tuple(masks.shape)}")
    if not step >= 0:
        raise ValueError(f"step must be zero or more, not {step}")
    dtype = torch.float64 if ranges.dtype == torch.float64 else torch.float32
    planes = encode_image_pairs(ranges[:, 0].detach().to(dtype), step)
    weights, totals = encode_template_pairs(masks.to(ranges.device))
    return (
        planes.flatten(0, 1),
        list_window_origins(planes, (masks.shape[1], masks.shape[2])),
        weights,
        totals.to(dtype),
    )


def _compare_pairs(images: Tensor, compare: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """A plane for each offset, set at a pair's first pixel. Four spare planes, and pairs off the image, are 0."""
    _, height, width = images.shape
    planes = images.new_zeros(*images.shape, PLANES, dtype=torch.int8)
    for plane, (dy, dx) in enumerate(OFFSETS):
        if dy < height and abs(dx) < width:
            left, right = max(0, -dx), width - max(0, dx)
            pairs = compare(images[:, : height - dy, left:right], images[:, dy:, left + dx : right + dx])
            planes[:, : height - dy, left:right, plane] = pairs
    return planes
