"""From fitted views to 6-DoF poses, given the camera."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.constants import make_constant
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.geometry.sensors import Sensor
from ftorch.ops.affine import apply_affine, transform_normals
from ftorch.shapes.config import ShapeSearchConfig
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.samples import ContourSamples, Deformation

_ITERATIONS = 4
_TRANSLATION_DAMPING = 1e-9  # keeps the system regular for a view whose edges are all parallel


def estimate_poses(
    hypotheses: Hypotheses,
    deformation: Deformation,
    *,
    samples: ContourSamples,
    mesh_to_view: Tensor,
    sensor: Sensor,
    config: ShapeSearchConfig,
) -> Tensor:
    """Find the rigid poses whose full perspective projection follows the fitted edges.

    Each edge sample and its tangent span a plane through the camera's center. Gauss-Newton steps minimize the
    distances of the view's 3D points from their planes (Kumar and Hanson, "Robust methods for estimating pose and a
    sensitivity analysis", CVGIP 1994). That needs only rays, so it suits every sensor.

    Args:
        hypotheses: `(B, L, N)`.
        deformation: Their deformation.
        samples: The views' samples.
        mesh_to_view: As in `ShapeModel`.
        sensor: The camera.
        config: The tuned values.

    Returns:
        `(B, L, N, 4, 4)` from the mesh file's coordinates to the camera's, in meters.
    """
    views, transforms = hypotheses.views, hypotheses.transforms
    fitted, normals, weights = samples.select_edge_samples(views, deformation=deformation)
    pixels, (normal_x, normal_y) = apply_affine(transforms, fitted), transform_normals(transforms, normals).unbind(-1)
    tangent_ends = pixels + torch.stack([-normal_y, normal_x], -1)
    planes = F.normalize(torch.linalg.cross(_cast_rays(sensor, pixels), _cast_rays(sensor, tangent_ends)), dim=-1)
    points = torch.cat([samples.points[views], samples.depths[views][..., None]], -1).double()

    rotations, translations = _initialize_poses(transforms, sensor)
    stiffness = make_constant((config.pose_stiffness,) * 3 + (_TRANSLATION_DAMPING,) * 3, points.device, points.dtype)
    total_update = points.new_zeros(*views.shape, 6, 1)
    for _ in range(_ITERATIONS):
        rotated = points @ rotations.mT
        residuals = (planes * (rotated + translations[..., None, :])).sum(-1, keepdim=True)
        jacobian = torch.cat([torch.linalg.cross(rotated, planes), planes], -1)
        weighted = (jacobian * weights[..., None]).mT
        gradient = weighted @ residuals + stiffness[:, None] * total_update
        update = -torch.linalg.solve_ex(weighted @ jacobian + stiffness.diag(), gradient).result
        rotations, translations = (
            axis_angle_to_matrix(update[..., :3, 0]) @ rotations,
            translations + update[..., 3:, 0],
        )
        total_update += update
    scaled = make_poses(rotations, translations) @ mesh_to_view[views]
    scaled = scaled / scaled[..., :3, :1].norm(dim=-2, keepdim=True)
    return make_poses(scaled[..., :3, :3], scaled[..., :3, 3]).float()


def _cast_rays(sensor: Sensor, pixels: Tensor) -> Tensor:
    """Unit rays. Those of adjacent pixels are nearly parallel, so their cross product needs float64."""
    x, y = pixels.double().unbind(-1)
    return F.normalize(sensor.rays(x, y), dim=-1)


def _initialize_poses(transforms: Tensor, sensor: Sensor) -> tuple[Tensor, Tensor]:
    """Weak perspective about the ray through each view's origin: its rotations, and translations in sizes."""
    centers, x_axes, y_axes = transforms[..., 2], transforms[..., 0] / 2, transforms[..., 1] / 2
    forward = _cast_rays(sensor, centers)
    x_span, y_span = (
        _cast_rays(sensor, centers + axes) - _cast_rays(sensor, centers - axes) for axes in (x_axes, y_axes)
    )
    down = torch.linalg.cross(forward, x_span + torch.linalg.cross(y_span, forward)) / 2
    angular_sizes = down.norm(dim=-1, keepdim=True)
    down = down / angular_sizes
    return torch.stack([torch.linalg.cross(down, forward), down, forward], -1), forward / angular_sizes
