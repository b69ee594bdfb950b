"""Robust point-to-plane ICP along a sensor's rays, with silhouette and ground constraints."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.ops.backend import should_use_triton
from ftorch.ops.registry import register_op
from ftorch.ops.render import DepthMaps, RayHits, cast_rays

MIN_INCIDENCE_COSINE = 0.35  # bounds the growth of the tolerance on oblique surfaces
_TUKEY_CUTOFF = 2.0  # in tolerances
_DAMPING = 1e-3
_MAX_STEP = 0.3  # in radians and in object radii


class IcpTargets(NamedTuple):
    """The measurements that each of `N` poses is fitted to. Lengths other than `ranges` are in object radii.

    Attributes:
        directions: `(N, 3, P)` unit rays in the sensor's frame.
        ranges: `(N, P)` measured along them, in meters, with NaN for no return.
        is_background: `(N, P)` bool: measurements that are known not to lie on the object.
        model_errors: `(N,)` the expected error of the model's surface where it faces the sensor.
        sensor_errors: `(N,)` the expected error of a range.
        base_offsets: `(N,)` the distance from the object's origin down to its base.
    """

    directions: Tensor
    ranges: Tensor
    is_background: Tensor
    model_errors: Tensor
    sensor_errors: Tensor
    base_offsets: Tensor


def refine_poses(
    maps: DepthMaps,
    poses: Tensor,
    labels: Tensor,
    targets: IcpTargets,
    *,
    tolerance_scales: Sequence[float],
    ground_weight: float = 0.0,
) -> Tensor:
    """Take one damped Gauss-Newton step with Tukey weights for each tolerance scale.

    A ray gives at most one constraint. If it ends near the surface, it is a point-to-plane term (Chen and Medioni,
    "Object modelling by registration of multiple range images", 1992). If it passes through the object near the
    silhouette's boundary, it pushes that boundary away. If it ends beside the object at about the height of its base,
    it attracts the base.

    Args:
        maps: The objects.
        poses: `(N, 4, 4)` from the object frame to the sensor's, in meters.
        labels: `(N,)` indices into `maps.radii`.
        targets: The measurements.
        tolerance_scales: The factor on the tolerance in each step. Above 1 it scales both errors, for a wider basin of
            convergence. Below 1 it scales only the model's, so that the last steps work at the sensor's accuracy.
        ground_weight: The weight of the ground term, relative to the other two.

    Returns:
        The `(N, 4, 4)` refined poses.
    """
    return _refine_poses_op(list(maps), poses, labels, list(targets), list(tolerance_scales), ground_weight)


def compute_tolerances(hits: RayHits, model_errors: Tensor, sensor_errors: Tensor) -> Tensor:
    """The `(N, P)` expected magnitude of `hits.depth_residuals` at a correct pose, from `(N,)` errors."""
    oblique_errors = model_errors[:, None] / hits.incidence_cosines.clamp(min=MIN_INCIDENCE_COSINE)
    return oblique_errors.square_().add_(sensor_errors[:, None].square()).sqrt_()


def _refine_poses(
    tables: list[Tensor],
    poses: Tensor,
    labels: Tensor,
    measurements: list[Tensor],
    tolerance_scales: list[float],
    ground_weight: float,
) -> Tensor:
    maps, targets = DepthMaps(*tables), IcpTargets(*measurements)
    if should_use_triton(poses) and targets.ranges.numel():
        from ftorch.kernels import icp as kernels

        return kernels.refine_poses(
            maps,
            poses,
            labels,
            targets,
            tolerance_scales,
            ground_weight=ground_weight,
            min_incidence_cosine=MIN_INCIDENCE_COSINE,
            tukey_cutoff=_TUKEY_CUTOFF,
            damping=_DAMPING,
            max_step=_MAX_STEP,
        )
    poses, damping = poses.clone(memory_format=torch.contiguous_format), torch.eye(6, device=poses.device) * _DAMPING
    for scale in tolerance_scales:
        hits = cast_rays(maps, poses, labels, targets.directions, targets.ranges)
        system = _linearize_constraints(hits, hits.rotations @ poses[:, :3, 2:3], targets, scale, ground_weight)
        moments = system[:, :6] @ system.mT / system.shape[2]
        twists = torch.linalg.solve_ex(moments[..., :6] + damping, moments[..., 6]).result.nan_to_num_()
        axis_angles, translations = (twists.clamp_(-_MAX_STEP, _MAX_STEP).view(-1, 2, 3) @ hits.rotations).unbind(1)
        poses = make_poses(
            axis_angle_to_matrix(axis_angles) @ poses[:, :3, :3],
            poses[:, :3, 3] + translations * maps.radii[labels, None],
        )
    return poses


def _linearize_constraints(
    hits: RayHits, up: Tensor, targets: IcpTargets, scale: float, ground_weight: float
) -> Tensor:
    """`(N, 7, P)`: each ray's weighted Jacobian with respect to rotation and translation, and its residual."""
    _, depth_dx, depth_dy, signed_distances, sdf_dx, sdf_dy = hits.texels
    cutoffs = compute_tolerances(
        hits,
        targets.model_errors * (scale * _TUKEY_CUTOFF),
        targets.sensor_errors * (max(scale, 1) * _TUKEY_CUTOFF),
    )
    residuals, is_inside = hits.depth_residuals.nan_to_num(), signed_distances < 0
    lateral_cutoffs = targets.model_errors[:, None] * 2

    is_surface = is_inside & ~targets.is_background & (residuals == hits.depth_residuals)
    surface = _sqrt_tukey_weight(residuals / cutoffs).mul_(is_surface).mul_(hits.incidence_cosines)
    violates_free_space = residuals > targets.sensor_errors[:, None].where(targets.is_background, cutoffs)
    boundary = _sqrt_tukey_weight(signed_distances / (lateral_cutoffs * (scale + 1)))
    boundary.mul_(is_inside & violates_free_space)

    x, y = (
        (sdf * boundary).addcmul_(depth, surface, value=-1) for sdf, depth in ((sdf_dx, depth_dx), (sdf_dy, depth_dy))
    )
    normals, points = torch.stack([x, y, surface], 1), hits.points
    errors = (residuals * surface).addcmul_(signed_distances, boundary)
    if ground_weight:
        heights = (hits.measured_points * up).sum(1).add_(targets.base_offsets[:, None]).nan_to_num_(1e3)
        ground = _sqrt_tukey_weight(heights / (lateral_cutoffs * scale)).mul_(~is_inside).mul_(ground_weight)
        ground /= hits.measured_points.square().sum(1).nan_to_num_().div_(4).clamp_(min=1)
        normals.addcmul_(up, ground[:, None])
        errors.addcmul_(heights, ground)
        points = hits.measured_points.where(ground[:, None] > 0, points)
    return torch.cat([torch.linalg.cross(points, normals, dim=1), normals, errors[:, None]], 1)


def _sqrt_tukey_weight(normalized_errors: Tensor) -> Tensor:
    return normalized_errors.square_().neg_().add_(1).clamp_(min=0)


_refine_poses_op = register_op("refine_poses", _refine_poses, lambda tables, poses, *_: poses.new_empty(poses.shape))
