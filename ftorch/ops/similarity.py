"""Similarity transforms, each stored as `(a, b, x, y)`: the matrix `[[a, -b, x], [b, a, y]]`."""

import torch
from torch import Tensor


def make_poses(angles: Tensor, scales: Tensor | float, translations: Tensor) -> Tensor:
    """`(K, 4)` poses from `(K,)` angles and scales and `(K, 2)` translations."""
    return torch.cat([torch.stack([angles.cos() * scales, angles.sin() * scales], 1), translations], 1)


def compute_scales(poses: Tensor) -> Tensor:
    """The `(K,)` scale factors."""
    return poses[:, 0].hypot(poses[:, 1])


def to_matrices(poses: Tensor) -> Tensor:
    """The `(K, 2, 3)` matrices."""
    a, b, x, y = poses.unbind(1)
    return torch.stack([a, -b, x, b, a, y], 1).view(-1, 2, 3)


def transform_points(poses: Tensor, points: Tensor) -> Tensor:
    """Map `(M, 2)` or `(K, M, 2)` points by each pose, to `(K, M, 2)`."""
    return points @ to_matrices(poses)[..., :2].mT + poses[:, None, 2:]


def rotate_vectors(poses: Tensor, vectors: Tensor) -> Tensor:
    """Rotate `(M, 2)` vectors by each pose, to `(K, M, 2)`, without scaling them."""
    return vectors @ (to_matrices(poses)[..., :2].mT / compute_scales(poses)[:, None, None])


def quantize_poses(poses: Tensor, *, radius: float, bin_size: float) -> Tensor:
    """The `(K,)` index of each pose's bin. Across a bin, a point at `radius` from the origin moves by `bin_size`."""
    bins = (torch.cat([poses[:, :2] * radius, poses[:, 2:]], 1) / bin_size).round().long()
    return ((bins[:, 3] * 2**20 + bins[:, 2]) * 2**10 + bins[:, 1]) * 2**10 + bins[:, 0]


def compute_normal_jacobian(points: Tensor, normals: Tensor) -> Tensor:
    """The `(..., 4)` derivative by the pose of a transformed point's displacement along a fixed normal."""
    (x, y), (normal_x, normal_y) = points.unbind(-1), normals.unbind(-1)
    return torch.stack([x * normal_x + y * normal_y, x * normal_y - y * normal_x, normal_x, normal_y], -1)
