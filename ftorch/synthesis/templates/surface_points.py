"""Points on a mesh's surface, and the axis about which they are nearly round."""

import math

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch import Tensor

from ftorch.geometry.mesh import Mesh
from ftorch.geometry.poses import make_view_rotations
from ftorch.geometry.views import sample_viewpoints

_DENSE_POINTS, _PROBES = 6000, 150
_REACH = 0.06  # in radii: a turned point this far from the surface has missed it
_WORTH_FITTING, _MOST_MISSED = 0.8, 0.55


def find_extreme_points(mesh: Mesh) -> Tensor:
    """The farthest vertex in each of many directions."""
    azimuth, elevation = sample_viewpoints("sphere")[0].T
    axes = torch.cat([make_view_rotations(azimuth, elevation, torch.zeros(1))[:, 2], torch.eye(3), -torch.eye(3)])
    vertices = torch.from_numpy(mesh.vertices)
    return vertices[torch.stack([(vertices @ axis).argmax() for axis in axes])]


def sample_surface_points(mesh: Mesh, count: int) -> Tensor:
    """Points spread evenly over the faces, by area."""
    corners, steps = torch.from_numpy(mesh.vertices[mesh.faces]), torch.arange(count) + 0.5
    areas = (
        torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]).norm(dim=1).double().cumsum(0)
    )
    first, second, third = corners[torch.searchsorted(areas, steps / count * areas[-1])].unbind(1)
    along, across = (steps[:, None] * math.sqrt(2) % 1).sqrt(), steps[:, None] * math.sqrt(3) % 1
    return first.lerp(second.lerp(third, across), along)


def find_revolution_axis(mesh: Mesh) -> Tensor:
    """`(2, 3)`: a point and a direction, along x, y or z, about which most of the surface is round; else zeros."""
    points = sample_surface_points(mesh, _DENSE_POINTS).double().numpy() / mesh.radius
    tree, probes, middle = KDTree(points), points[:: _DENSE_POINTS // _PROBES], points.mean(0)

    def missed(through: np.ndarray, along: np.ndarray) -> float:
        turns = Rotation.from_rotvec(np.outer([0.9, 2.2], along)).as_matrix()
        distances = tree.query((probes - through) @ turns + through, distance_upper_bound=_REACH)[0]
        return float(distances.clip(max=_REACH).mean() / _REACH)

    along = min(np.eye(3)[::-1], key=lambda axis: missed(middle, axis))
    if missed(middle, along) < _WORTH_FITTING:
        simplex = np.vstack([middle, middle + _REACH * np.eye(3)])
        fit = minimize(missed, middle, (along,), "Nelder-Mead", options={"initial_simplex": simplex, "maxfev": 60})
        if fit.fun < _MOST_MISSED:
            return torch.from_numpy(np.stack([fit.x * mesh.radius, along])).float()
    return torch.zeros(2, 3)
