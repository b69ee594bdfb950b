"""Reducing a mesh to the detail that a sensor can see."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from ftorch.geometry.mesh import Mesh
from ftorch.geometry.poses import make_view_rotations
from ftorch.synthesis.rendering.caster import RayCaster

_MIN_FACE_COUNT = 1000  # fewer faces do not speed up ray casting
_MAX_RAYS_PER_SIDE = 128
_MAX_SILHOUETTE_CHANGE = 0.02
_MAX_DEPTH_CHANGE = 0.03
# Azimuths and elevations, in degrees: near each axis, and from between them.
_VIEWS = (3, 2), (93, 2), (184, 10), (272, 15), (20, 87), (45, 35), (140, 40), (230, 30), (310, -35), (130, -60)


def reduce_mesh(mesh: Mesh, pixel_size: float) -> Mesh:
    """Decimate a mesh as far as its depth images stay the same.

    Quadric decimation can erase a thin part without warning, so each attempt is rendered from ten directions. It is
    accepted if, in every one, under 2% of the silhouette changes, no outline moves by more than half a pixel, and
    under 3% of the surface moves by more than half a pixel in depth. Otherwise a larger face count is tried.

    Args:
        mesh: The mesh.
        pixel_size: The footprint of a pixel on the mesh, in meters.

    Returns:
        A mesh in the same frame, or `mesh` itself if no decimation is accepted.
    """
    if not 0 < pixel_size < math.inf:
        raise ValueError(f"pixel_size must be a positive length in meters, not {pixel_size}")
    budgets = _list_face_budgets(mesh, pixel_size)
    if not budgets:
        return mesh
    welded, rays = _weld_vertices(mesh), _make_probe_rays(mesh.radius, pixel_size)
    original = RayCaster(mesh).distances(*rays)
    for budget in budgets:
        reduced = _decimate(welded, budget)
        if len(reduced.faces) and _are_views_equivalent(original, RayCaster(reduced).distances(*rays), pixel_size / 2):
            return reduced
    return mesh


def _list_face_budgets(mesh: Mesh, pixel_size: float) -> list[int]:
    """Increasing target face counts, starting at about one for each pixel of the bounding box's surface."""
    sides = mesh.extents.astype(np.float64) / pixel_size
    first = max(_MIN_FACE_COUNT, int(2 * sides @ np.roll(sides, 1)))
    return [budget for budget in (first, 3 * first, 9 * first) if 2 * budget <= len(mesh.faces)]


def _weld_vertices(mesh: Mesh) -> Mesh:
    """Merge coincident vertices: edges cannot collapse across the seams that STL files and textures leave."""
    cells = np.rint((mesh.vertices / mesh.radius + 1) * 2**18).astype(np.int64)
    _, first, merged = np.unique(cells @ [1, 2**20, 2**40], return_index=True, return_inverse=True)
    faces = merged[mesh.faces].astype(np.int32)
    return replace(mesh, vertices=mesh.vertices[first], faces=faces[(faces != np.roll(faces, 1, 1)).all(1)])


def _decimate(mesh: Mesh, budget: int) -> Mesh:
    import fast_simplification

    if len(mesh.faces) <= budget:
        return mesh
    scale = mesh.radius  # the library's error thresholds are absolute
    vertices, faces = fast_simplification.simplify(mesh.vertices / scale, mesh.faces, target_count=budget)
    return replace(mesh, vertices=(vertices * scale).astype(np.float32), faces=faces.astype(np.int32))


def _make_probe_rays(radius: float, pixel_size: float) -> tuple[Tensor, Tensor]:
    """The origins and directions of `(views, n, n)` parallel rays, half a pixel apart."""
    half_width = radius + pixel_size
    steps = torch.linspace(-half_width, half_width, min(_MAX_RAYS_PER_SIDE, math.ceil(4 * half_width / pixel_size) + 1))
    azimuth, elevation = torch.tensor(_VIEWS, dtype=torch.float32).deg2rad().T
    roll = torch.linspace(0.2, 1.4, len(_VIEWS))  # so that no thin part can lie between two lines of rays in every view
    right, down, forward = make_view_rotations(azimuth, elevation, roll).view(-1, 1, 1, 3, 3).unbind(-2)
    return steps[:, None] * right + steps[:, None, None] * down - 2 * half_width * forward, forward


def _are_views_equivalent(original: Tensor, reduced: Tensor, tolerance: float) -> bool:
    masks = torch.stack([original, reduced]).isfinite()
    displaced = masks & (max_pool2d(masks.flip(0).float(), 3, 1, 1) == 0)
    area = masks[0].sum((1, 2))
    changed = (masks[0] ^ masks[1]).sum((1, 2)) > _MAX_SILHOUETTE_CHANGE * area
    moved = ((original - reduced).abs() > tolerance).sum((1, 2)) > _MAX_DEPTH_CHANGE * area
    return not (displaced.any() or changed.any() or moved.any())
