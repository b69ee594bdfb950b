"""Rotations and rigid poses, as batched matrices."""

import torch
from torch import Tensor


def make_poses(rotations: Tensor, translations: Tensor) -> Tensor:
    """`(..., 4, 4)` poses from `(..., 3, 3)` rotations and `(..., 3)` translations."""
    poses = rotations.new_zeros(*rotations.shape[:-2], 4, 4)
    poses[..., :3, :3], poses[..., :3, 3], poses[..., 3, 3] = rotations, translations, 1
    return poses


def transform_points(poses: Tensor, points: Tensor) -> Tensor:
    """Apply `(..., 4, 4)` poses to `(..., N, 3)` points."""
    return points @ poses[..., :3, :3].mT + poses[..., None, :3, 3]


def axis_angle_to_matrix(vectors: Tensor) -> Tensor:
    """`(..., 3, 3)` rotations about `(..., 3)` axes, each by its axis's length in radians."""
    x, y, z = vectors.unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    angles_over_pi = vectors.norm(dim=-1)[..., None, None] / torch.pi
    identity = torch.eye(3, dtype=vectors.dtype, device=vectors.device)
    return identity + angles_over_pi.sinc() * cross + (angles_over_pi / 2).sinc().square() / 2 * (cross @ cross)


def make_normal_frames(normals: Tensor) -> Tensor:
    """`(..., 3, 3)` rotations whose rows are two tangents and the given `(..., 3)` unit normals.

    Duff et al., "Building an orthonormal basis, revisited", JCGT 2017.
    """
    x, y, z = normals.unbind(-1)
    sign = torch.ones_like(z).copysign_(z)
    a = -1 / (sign + z)
    b = x * y * a
    return torch.stack([1 + sign * x * x * a, sign * b, -sign * x, b, sign + y * y * a, -y, x, y, z], -1).unflatten(
        -1, (3, 3)
    )


def compute_rotation_angle(first: Tensor, second: Tensor) -> Tensor:
    """The angle in radians between `(..., 3, 3)` rotations."""
    return (((first * second).sum((-1, -2)) - 1) / 2).clamp(-1, 1).acos()


def make_view_rotations(azimuth: Tensor, elevation: Tensor, roll: Tensor) -> Tensor:
    """`(..., 3, 3)` rotations from the object frame (z up) to a camera that looks at its origin.

    The camera is at `azimuth` from +x towards +y and at `elevation` above the horizon. `roll` then rotates the
    image clockwise.

    >>> zero = torch.tensor(0.0)
    >>> make_view_rotations(zero, zero, zero) @ torch.tensor([0.0, 0.0, 1.0])  # up is toward the top of the image
    tensor([ 0., -1.,  0.])
    """
    azimuth, elevation, roll = torch.broadcast_tensors(azimuth, elevation, roll)
    forward = -torch.stack([elevation.cos() * azimuth.cos(), elevation.cos() * azimuth.sin(), elevation.sin()], -1)
    right = torch.stack([-azimuth.sin(), azimuth.cos(), torch.zeros_like(azimuth)], -1)
    down = torch.linalg.cross(forward, right)
    cos, sin = roll.cos()[..., None], roll.sin()[..., None]
    return torch.stack([cos * right - sin * down, sin * right + cos * down, forward], -2)
