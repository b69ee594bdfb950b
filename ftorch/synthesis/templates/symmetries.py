"""Symmetries of a mesh."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ftorch.geometry.mesh import Mesh
from ftorch.geometry.symmetries import find_symmetries
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.synthesis.templates.surface_points import sample_surface_points

_POINT_COUNT = 20_000


def find_mesh_symmetries(mesh: Mesh, *, tolerance: float = 0.015) -> Tensor:
    """Find the rigid symmetries of a mesh's exterior. Interior faces and the tessellation have no effect.

    Args:
        mesh: The mesh.
        tolerance: The largest distance by which a symmetry may displace the surface, as a fraction of the diameter.

    Returns:
        `(S, 4, 4)` float32 transforms in the object frame, as from `ftorch.geometry.symmetries.find_symmetries`.

    >>> from ftorch.synthesis import make_random_shape
    >>> [len(find_mesh_symmetries(make_random_shape(0, family=name))) for name in ("mug", "can")]
    [1, 72]
    """
    # A ray from outside toward a surface point hits that point or the exterior surface in front of it.
    directions = normalize(torch.randn(_POINT_COUNT, 3, generator=torch.Generator().manual_seed(0)), dim=1)
    origins = sample_surface_points(mesh, _POINT_COUNT) - 2.5 * mesh.radius * directions
    points = origins + RayCaster(mesh).distances(origins, directions)[:, None] * directions
    return find_symmetries(points[points.isfinite().all(1)], tolerance=tolerance)
