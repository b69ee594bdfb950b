"""Point-to-line ICP of a contour with an image's edges under a similarity, weighted by the contour energy."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_float32_kernel
from ftorch.ops.bilinear import sample_bilinear
from ftorch.ops.direction_energy import contour_energy
from ftorch.ops.feature_proposals import compute_peak_offsets
from ftorch.ops.similarity import compute_normal_jacobian, rotate_vectors, transform_points

_HIDDEN_PROBABILITY = 0.2
_MAX_SEARCH_STEP = 1.5  # pixels; a longer step along the normal could skip an edge
_DAMPING = 0.5  # in contour points; holds still what the edges leave free, such as the rotation of a disc


class Correspondences(NamedTuple):
    """The nearest edge along the normal of each of `(K, M)` transformed contour points.

    Attributes:
        points: `(K, M, 2)` the contour points.
        normals: `(K, M, 2)`.
        distances: `(K, M)` signed, from each point to its edge.
        agreements: `(K, M)` from 0, where there is no edge of the right direction and polarity, to 1.
    """

    points: Tensor
    normals: Tensor
    distances: Tensor
    agreements: Tensor

    def compute_support(self, distance_sigma: float) -> Tensor:
        """The `(K, M)` agreements, attenuated by distance."""
        return self.agreements * (self.distances / distance_sigma).square().mul(-0.5).clamp(min=-30).exp()


def compute_agreements(directions: Tensor, points: Tensor, normals: Tensor, sigma: float) -> Tensor:
    """One minus the contour energy at `(K, M, 2)` points, as a fraction of its maximum."""
    energies = contour_energy(directions[None], points[None], normals, sigma=sigma, hidden=_HIDDEN_PROBABILITY)
    return 1 + energies[0] / math.log(_HIDDEN_PROBABILITY)


def find_correspondences(
    gradients: Tensor,
    directions: Tensor,
    points: Tensor,
    normals: Tensor,
    is_signed: Tensor,
    poses: Tensor,
    *,
    radius: float,
    gradient_noise: float,
    sigma: float,
) -> Correspondences:
    """Search along the normals of a transformed contour for a peak of the gradient.

    Args:
        gradients: `(2, H, W)`.
        directions: `(2, H, W)` the gradients as `contour_energy` takes them.
        points: `(M, 2)`.
        normals: `(M, 2)` unit vectors.
        is_signed: `(M,)` whether the gradient must point along the normal, and not against it.
        poses: `(K, 4)` in the layout of `ftorch.ops.similarity`.
        radius: The distance to search on each side, in pixels.
        gradient_noise: The magnitude at which a gradient's direction has a confidence of one half.
        sigma: As in `contour_energy`.
    """
    step_count = max(2, math.ceil(radius / _MAX_SEARCH_STEP))
    step = max(1.0, radius / step_count)
    if should_use_float32_kernel(poses):
        from ftorch.kernels import contour_alignment

        options = {"radius": radius, "gradient_noise": gradient_noise, "sigma": sigma, "hidden": _HIDDEN_PROBABILITY}
        return Correspondences._make(
            contour_alignment.find_correspondences(
                gradients, directions, points, normals, is_signed, poses, step_count=step_count, step=step, **options
            )
        )
    points, normals = transform_points(poses, points), rotate_vectors(poses, normals)
    offsets = torch.arange(-step_count - 1, step_count + 2, device=poses.device).view(-1, 1, 1) * step
    dx, dy = sample_bilinear(gradients, points + offsets[..., None] * normals)
    slopes = dx * normals[..., 0] + dy * normals[..., 1]
    slopes = torch.where(is_signed, slopes.relu(), slopes.abs())
    previous, center, following = slopes[:-2], slopes[1:-1], slopes[2:]
    squared_cosines = center.square() / (dx[1:-1].square() + dy[1:-1].square() + gradient_noise**2)
    proximity = (offsets[1:-1] / radius).square().mul(-0.5).exp()
    qualities = squared_cosines.square_().square_() * proximity * ((center >= previous) & (center > following))
    quality, best = qualities.max(0, keepdim=True)
    previous, center, following = (values.gather(0, best)[0] for values in (previous, center, following))
    fractions = compute_peak_offsets(previous, center, following)
    distances = (best[0] - step_count + fractions.clamp(-0.5, 0.5)) * step
    agreements = compute_agreements(directions, points + distances[..., None] * normals, normals, sigma)
    return Correspondences(points, normals, distances, agreements * (quality[0] > 0))


def update_poses(
    poses: Tensor, points: Tensor, matches: Correspondences, *, radius: float, rim_radius: float
) -> Tensor:
    """One step of ICP, by three rounds of least squares with Geman-McClure weights that narrow from `radius`.

    Args:
        poses: `(K, 4)`.
        points: `(M, 2)` the untransformed contour.
        matches: Those of `points` at `poses`.
        radius: The distance that was searched.
        rim_radius: The size of the contour, which makes the damping of rotation comparable to that of translation.
    """
    _, normals, distances, agreements = matches
    if should_use_float32_kernel(poses):
        from ftorch.kernels import contour_alignment

        return contour_alignment.update_poses(
            poses, points, normals, distances, agreements, radius=radius, rim_radius=rim_radius, damping=_DAMPING
        )
    jacobian, residuals = compute_normal_jacobian(points / rim_radius, normals), distances
    for loss_scale in (radius, radius / 2, radius / 3):
        weighted = jacobian.mT * (agreements / (1 + (residuals / loss_scale).square()).square())[:, None]
        hessian = weighted @ jacobian + _DAMPING * torch.eye(4, device=poses.device)
        update = torch.linalg.solve_ex(hessian, weighted @ distances[..., None]).result
        residuals = distances - (jacobian @ update)[..., 0]
    return poses + torch.cat([update[:, :2, 0] / rim_radius, update[:, 2:, 0]], 1)
