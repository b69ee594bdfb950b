"""The poses that look almost like a given one, and that the proposals may therefore have missed."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.geometry.symmetries import compute_mssd
from ftorch.matching.templates.bank import TemplateBank
from ftorch.matching.templates.depth_atlas import DepthMapAtlas

_SPIN_COUNT = 16
_MIN_DISTANCE = 0.15  # in object radii; ICP covers smaller displacements


def list_near_symmetries(atlas: DepthMapAtlas) -> tuple[Tensor, Tensor]:
    """The transforms of the object frame that may be mistaken for the identity, though they are no symmetries.

    They are the half turns about the object's principal axes, or about z alone if it is upright; the rotations about
    the axis of a round body, such as a mug's; and the half turns about the principal axes of the surface that a view
    shows, which is often one flat face.

    Returns:
        For each depth map, `(L * D, A, 4, 4)` transforms, and the `(L * D, A)` mask of those that are not padding.
    """
    bank = atlas.bank
    groups = [_list_label_transforms(bank, label) for label in range(len(bank.names))]
    count = max(map(len, groups))
    transforms = torch.stack([torch.cat([group, torch.eye(4).expand(count - len(group), 4, 4)]) for group in groups])
    is_valid = torch.arange(count) < torch.tensor([len(group) for group in groups])[:, None]
    transforms, is_valid = (table.repeat_interleave(len(bank.directions), 0) for table in (transforms, is_valid))
    if not bank.grounded:
        points = atlas.samples.cpu().unflatten(2, (-1, 3))[..., :2].flatten(2).mT
        transforms = torch.cat([transforms, _make_half_turns(points, _compute_principal_axes(points))], 1)
        is_valid = pad(is_valid, (0, 3), value=True)
    return transforms.to(bank.device), is_valid.to(bank.device)


def _list_label_transforms(bank: TemplateBank, label: int) -> Tensor:
    points, (pivot, spin_axis) = bank.points[label].cpu(), bank.spin_axes[label].cpu()
    candidates = [_make_half_turns(points, torch.eye(3)[2:] if bank.upright else _compute_principal_axes(points))]
    if spin_axis.any() and (spin_axis[2] or not bank.upright):
        candidates.append(
            _rotate_about(torch.arange(1, _SPIN_COUNT)[:, None] * (math.tau / _SPIN_COUNT) * spin_axis, pivot)
        )
    kept, symmetries = torch.eye(4)[None], bank.get_symmetries(label).cpu()
    for transform in torch.cat(candidates):
        if compute_mssd(transform, kept, points[::8], symmetries).min() > _MIN_DISTANCE * float(bank.radii[label]):
            kept = torch.cat([kept, transform[None]])
    return kept[1:]


def _compute_principal_axes(points: Tensor) -> Tensor:
    centered = points - points.mean(-2, keepdim=True)
    return torch.linalg.eigh(centered.mT @ centered).eigenvectors.mT


def _make_half_turns(points: Tensor, axes: Tensor) -> Tensor:
    """`(..., A, 4, 4)` half turns about `(..., A, 3)` axes through the middle of the extent of `(..., P, 3)` points."""
    low, high = (points @ axes.mT).aminmax(dim=-2, keepdim=True)
    return _rotate_about(axes * math.pi, (low + high) / 2 @ axes)


def _rotate_about(axis_angles: Tensor, pivots: Tensor) -> Tensor:
    rotations = axis_angle_to_matrix(axis_angles)
    return make_poses(rotations, pivots - (rotations * pivots[..., None, :]).sum(-1))
