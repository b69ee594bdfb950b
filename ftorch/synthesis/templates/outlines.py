"""The fine outlines of meshes' views, for the shape search."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftorch.geometry.poses import make_view_rotations
from ftorch.shapes.tracing import (
    MARGIN,
    compute_outward_normals,
    compute_sobel,
    trace_contour,
    trace_inner,
    trace_surface,
)
from ftorch.synthesis.rendering.caster import RayCaster

_RAYS_PER_VIEW = 5500
_MAX_GRID_SIDE = 200
_SUBPIXEL_OFFSETS = np.array([-0.5, 0, 0.5], "f4")
_CREASE_NORMAL_CHANGE = 0.55
"""The change of unit normal that makes an inner edge: a crease of about 32 degrees."""


def render_outlines(casters: Sequence[RayCaster], directions: Tensor, rolls: Tensor) -> dict[str, Tensor]:
    """Trace each mesh's outline, inner edges and surface from `(D, 2)` directions, without perspective.

    Returns:
        `contours` `(L, D, 256, 2)`, `inner` `(L, D, 64, 4)` and `surface` `(L, D, 128, 8)`, as `ftorch.shapes.tracing`
        describes them, at no roll, about the mesh's origin and in units of its radius; and `directions` and `rolls`.
    """
    azimuths, elevations = directions.float().cpu().unbind(-1)
    rotations = make_view_rotations(azimuths, elevations, torch.zeros(())).numpy()
    traced = [tracer.trace(rotation) for tracer in map(_Tracer, casters) for rotation in rotations]
    parts = {
        name: torch.from_numpy(np.stack(part)).half().unflatten(0, (len(casters), -1))
        for name, *part in zip(("contours", "inner", "surface"), *traced, strict=True)
    }
    return parts | {"directions": directions.clone(), "rolls": rolls.clone()}


class _Tracer:
    """Traces one mesh, scaled to a radius of 1."""

    def __init__(self, caster: RayCaster) -> None:
        self.caster, self.radius = caster, caster.mesh.radius
        vertices = caster.mesh.vertices / np.float32(self.radius)
        first, second, third = vertices[caster.mesh.faces.T]
        normals = np.cross(second - first, third - first)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
        planes = np.column_stack([normals, (normals * first).sum(1)])
        self.planes = np.concatenate([planes, np.zeros((1, 4), np.float32)])  # a miss is face -1
        self.vertices = np.ascontiguousarray(vertices.T)

    def trace(self, rotation: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        corner, pixel, grid = self._make_grid(rotation)
        faces = np.pad(self._cast_rays(grid[MARGIN:-MARGIN, MARGIN:-MARGIN], rotation), MARGIN, constant_values=-1)
        mask = (faces >= 0).astype(np.uint8)
        if not mask.any():  # a sheet seen edge-on, or parts finer than the rays: use the vertices' hull
            projected = ((rotation[:2] @ self.vertices).T - corner) / pixel
            cv2.fillConvexPoly(mask, cv2.convexHull(projected.round().astype(np.int32)), (1,))
        contour = trace_contour(mask)
        normals, depth = self._compute_normals_and_depth(faces, grid, rotation)
        inner, surface = (
            trace_inner(*_compute_edge_gradients(normals, depth / pixel), contour),
            trace_surface(normals, mask),
        )
        surface[:, :2] = surface[:, :2] * pixel + corner
        inner = inner * np.array([pixel, pixel, 1, pixel], "f4") + np.array([*corner, 0, 0], "f4")
        return self._refine_contour(contour * pixel + corner, pixel, rotation), inner, surface

    def _make_grid(self, rotation: NDArray) -> tuple[NDArray, float, NDArray]:
        """The first pixel, the pixel size and the `(H, W, 2)` pixels of a grid around the view."""
        projected = rotation[:2] @ self.vertices
        low, high = projected.min(1), projected.max(1)
        pixel = float(max(np.sqrt((high - low).prod() / _RAYS_PER_VIEW), (high - low).max() / _MAX_GRID_SIDE, 1e-3))
        counts = np.ceil((high - low) / pixel).clip(1) + 2 * MARGIN
        corner = (low + high - (counts - 1) * pixel) / 2
        x, y = (start + pixel * np.arange(count, dtype=np.float32) for start, count in zip(corner, counts, strict=True))
        return corner, pixel, np.stack(np.meshgrid(x, y, copy=False), -1)

    def _cast_rays(self, points: NDArray, rotation: NDArray) -> NDArray:
        origins = points.reshape(-1, 2) @ (self.radius * rotation[:2]) - 2 * self.radius * rotation[2]
        faces = self.caster.faces(torch.from_numpy(origins), torch.from_numpy(rotation[2]))
        return faces.numpy().reshape(points.shape[:-1])

    def _refine_contour(self, contour: NDArray, pixel: float, rotation: NDArray) -> NDArray:
        """Move each point along its normal to where rays start to miss."""
        normals = compute_outward_normals(contour, radius=2) * pixel
        hits = self._cast_rays(contour + _SUBPIXEL_OFFSETS[:, None, None] * normals, rotation) >= 0
        shifts = (hits.sum(0, dtype=np.float32) - len(_SUBPIXEL_OFFSETS) / 2) * (
            _SUBPIXEL_OFFSETS[1] - _SUBPIXEL_OFFSETS[0]
        )
        return contour + ((np.roll(shifts, 1) + shifts + np.roll(shifts, -1)) / 3)[:, None] * normals

    def _compute_normals_and_depth(self, faces: NDArray, grid: NDArray, rotation: NDArray) -> tuple[NDArray, NDArray]:
        """The `(H, W, 3)` unit normals and the `(H, W)` depths of the faces that the rays hit."""
        homogeneous = np.eye(4, dtype=np.float32)
        homogeneous[:3, :3] = rotation
        planes = (self.planes.take(faces.ravel(), 0) @ homogeneous.T).reshape(*faces.shape, 4)
        x, y, z, offset = np.moveaxis(planes, -1, 0)
        sign = np.copysign(np.float32(1), z)  # faces may be wound either way
        depth = np.where(faces < 0, 1, (offset - x * grid[..., 0] - y * grid[..., 1]) / (z + 1e-6 * sign))
        return cv2.merge([n * sign for n in (x, y, z)]), depth.clip(-1, 1)


def _compute_edge_gradients(normals: NDArray, depth: NDArray) -> tuple[NDArray, NDArray]:
    """The `(H, W, 4)` x and y gradients of a surface's normal and of its depth steps; `depth` is in pixels."""
    dx, dy = compute_sobel(cv2.merge([normals / _CREASE_NORMAL_CHANGE, depth]))
    # A continuous surface rises by at most 2 over the filter's width, measured along its normal.
    slope = cv2.magnitude(dx[..., 3], dy[..., 3]) + 1e-6
    step = np.log1p((slope * cv2.blur(normals[..., 2], (3, 3)) - 2).clip(0)) / slope
    dx[..., 3] *= step
    dy[..., 3] *= step
    return dx, dy
