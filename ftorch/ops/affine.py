"""Affine maps of contours, as `(..., 2, 3)` matrices."""

import torch
from torch import Tensor


def compute_affine_scales(transforms: Tensor) -> Tensor:
    """The `(...)` RMS of each map's singular values.

    >>> compute_affine_scales(torch.tensor([[0.0, -3, 7], [3, 0, 7]])).round(decimals=4)
    tensor(3.)
    """
    return torch.linalg.vector_norm(transforms[..., :2], dim=(-1, -2)) * 0.5**0.5


def compute_anisotropies(transforms: Tensor) -> Tensor:
    """The `(...)` difference of each map's singular values, over its scale. A similarity has 0."""
    (a, b), (c, d) = (row.unbind(-1) for row in transforms[..., :2].unbind(-2))
    return (a - d).hypot(b + c) / compute_affine_scales(transforms)


def apply_affine(transforms: Tensor, points: Tensor) -> Tensor:
    """Map `(..., K, 2)` points."""
    # In memory all x then precede all y, which makes later work on the points several times faster on the CPU.
    return (transforms[..., :2] @ points.mT).add_(transforms[..., 2:]).mT


def transform_normals(transforms: Tensor, normals: Tensor) -> Tensor:
    """The `(..., K, 2)` unit normals of a mapped contour."""
    (a, b), (c, d) = (row.unbind(-1) for row in transforms[..., :2].unbind(-2))
    normals = torch.stack([d, -c, -b, a], -1).unflatten(-1, (2, 2)) @ normals.mT
    return (normals / normals[..., :1, :].hypot(normals[..., 1:, :]).clamp(min=1e-12)).mT


def pull_back_gradients(transforms: Tensor, dx: Tensor, dy: Tensor) -> Tensor:
    """`(..., G, 2, S)` gradients along the source's axes and in the target's scale, from `(..., G, S)` components."""
    rotations = transforms[..., :2] / compute_affine_scales(transforms)[..., None, None]
    x_rows, y_rows = rotations[..., None, :, :, None].unbind(-3)
    return (x_rows * dx[..., None, :]).addcmul_(y_rows, dy[..., None, :])


def sample_normal_lines(points: Tensor, normals: Tensor, distances: Tensor) -> Tensor:
    """The `(..., G, K, 2)` points at `(..., G)` distances along the normals of `(..., K, 2)` points."""
    return points.mT[..., None, :, :].addcmul(distances[..., None, None], normals.mT[..., None, :, :]).mT
