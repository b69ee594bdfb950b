"""Closed contours as `(..., K, 2)` tensors, clockwise on screen: their measures, landmarks and masks."""

import math

import torch
from torch import Tensor

ANCHORS = ("lowest", "paper")


def rotate_points(points: Tensor, angles: Tensor) -> Tensor:
    """Rotate `(..., K, 2)` points clockwise on screen by `(...)` angles."""
    cos, sin, (x, y) = angles.cos()[..., None], angles.sin()[..., None], points.unbind(-1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y], -1)


def compute_boxes(contours: Tensor) -> Tensor:
    """The `(..., 4)` bounding boxes `x0, y0, x1, y1` of contours."""
    return torch.cat(contours.aminmax(dim=-2), -1)


def compute_sizes(contours: Tensor) -> Tensor:
    """The `(...)` longest side of each contour's bounding box."""
    low, high = contours.aminmax(dim=-2)
    return (high - low).amax(-1)


def compute_centroids(contours: Tensor) -> Tensor:
    """The `(..., 2)` centers of area. A contour of negligible area gives the mean of its points.

    >>> compute_centroids(torch.tensor([[0.0, 0.0], [1.0, 0.0], [3.0, 0.0], [0.0, 3.0]]))
    tensor([1., 1.])
    """
    means = contours.mean(-2, keepdim=True)
    starts, ends = contours - means, (contours - means).roll(-1, -2)
    areas = starts[..., :1] * ends[..., 1:] - starts[..., 1:] * ends[..., :1]
    min_area = 1e-3 * starts.square().sum(-1, keepdim=True).mean(-2) + torch.finfo(contours.dtype).tiny
    return means[..., 0, :] + ((starts + ends) * areas).sum(-2) / (3 * areas.sum(-2).maximum(min_area))


def compute_normals(contours: Tensor) -> Tensor:
    """`(..., K, 2)` outward normals, each as long as the arc that its point represents."""
    x, y = ((contours.roll(-1, -2) - contours.roll(1, -2)) / 2).unbind(-1)
    return torch.stack([y, -x], -1)


def compute_blurred_normals(contours: Tensor, sigma: float) -> Tensor:
    """The outward gradient at each point of the filled contour, after a Gaussian blur of deviation `sigma`.

    By the divergence theorem this is a weighted sum of the normals, so nothing is rasterized. A straight edge gives 1.
    """
    kernel = (torch.cdist(contours, contours) / sigma).square().mul(-0.5).clamp(min=-30).exp()
    return kernel @ compute_normals(contours) / (sigma * math.sqrt(math.tau))


def sample_landmarks(contours: Tensor, landmark_count: int, *, anchor: str = "lowest") -> Tensor:
    """Sample corresponding points on evenly sampled contours that are centered on their centroids.

    Args:
        contours: `(..., K, C)` x, y and any other values to interpolate.
        landmark_count: The points to sample, at equal arc lengths.
        anchor: The first point. `"lowest"` is the lowest point straight below the centroid. `"paper"` is the lower end
            of a vertical chord that halves the perimeter, and the lowest such end where there are several.
    """
    point_count, x, y = contours.shape[-2], contours[..., 0], contours[..., 1]
    start = _find_lowest_zero_crossing(x if anchor == "lowest" else x - x.roll(point_count // 2, -1), y)
    positions = start + torch.arange(landmark_count, device=x.device) * (point_count / landmark_count)
    indices = positions.floor().long()[..., None]
    before, after = (contours.take_along_dim(index % point_count, -2) for index in (indices, indices + 1))
    return torch.lerp(before, after, positions.frac()[..., None].to(contours.dtype))


def fill_contours(contours: Tensor, size: tuple[int, int]) -> Tensor:
    """Rasterize contours by the nonzero winding rule.

    Args:
        contours: `(N, K, 2)` pixels.
        size: The masks' `(height, width)`.

    Returns:
        `(N, H, W)` masks of the pixel centers inside the contours.

    >>> fill_contours(torch.tensor([[[0.5, -0.5], [2.5, -0.5], [2.5, 0.5], [0.5, 0.5]]]), (2, 4)).int()
    tensor([[[0, 1, 1, 0],
             [0, 0, 0, 0]]], dtype=torch.int32)
    """
    height, width = size
    (x0, y0), (x1, y1) = (vertices[:, None].unbind(-1) for vertices in (contours, contours.roll(-1, 1)))
    rows = torch.arange(height, device=contours.device)[:, None]
    crossings = (y0 <= rows).short() - (y1 <= rows).short()
    columns = (x0 + (rows - y0) / (y1 - y0) * (x1 - x0)).nan_to_num().ceil().clamp(0, width).long()
    winding_steps = crossings.new_zeros(len(contours), height, width + 1).scatter_add_(2, columns, crossings)
    return winding_steps.cumsum(2, dtype=torch.int16)[..., :width] != 0


def _find_lowest_zero_crossing(values: Tensor, y: Tensor) -> Tensor:
    """The fractional `(..., 1)` index of the sign change of cyclic `values` that lies lowest on screen."""
    next_values = values.roll(-1, -1)
    fractions = (values / (values - next_values)).nan_to_num().clamp(0, 1)
    crossing_y = torch.lerp(y, y.roll(-1, -1), fractions).where(values * next_values <= 0, -math.inf)
    index = crossing_y.argmax(-1, keepdim=True)
    return index + fractions.gather(-1, index)
