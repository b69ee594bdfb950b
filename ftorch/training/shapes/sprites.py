"""Ray-cast views of meshes, which the compositor shades and places."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from ftorch.geometry.poses import make_view_rotations
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.training.shapes.textures import make_fractal_noise

_MARGIN = 4  # pixels around a silhouette


@dataclass(frozen=True)
class Sprite:
    """A perspective view of a mesh, cropped to its silhouette. Lengths are in radii of the mesh.

    Attributes:
        mask: `(h, w)` float32, 0 or 1.
        normals: `(h, w, 3)` in the camera's frame, with positive z.
        points: `(h, w, 3)` in the mesh's frame.
        depths: `(h, w)` behind the mesh's origin.
        up: `(3,)` the mesh's z axis in the camera's frame.
        size: The longest side of the silhouette, in pixels.
    """

    mask: NDArray
    normals: NDArray
    points: NDArray
    depths: NDArray
    up: NDArray
    size: int


def sample_direction(rng: Generator) -> NDArray:
    """An azimuth and an elevation, uniform over the upper hemisphere."""
    return np.array([rng.uniform(0, math.tau), math.asin(rng.uniform(0.05, 1))])


def render_sprite(
    caster: RayCaster, rng: Generator, *, direction: NDArray, resolution: int, model_error: float = 0.0
) -> Sprite:
    """Render a mesh at no roll and at a random distance.

    Args:
        caster: The mesh.
        rng: The source of randomness.
        direction: The camera's azimuth and elevation.
        resolution: The rays along the longest side of the silhouette.
        model_error: How far the instance differs from the mesh: the deviation of the log scale along each axis. A
            smooth warp and noise in the normals grow with it.
    """
    mesh, angles = caster.mesh, torch.tensor([*direction, 0], dtype=torch.float32)
    rotation = make_view_rotations(azimuth=angles[0], elevation=angles[1], roll=angles[2]).numpy()
    scales, distance = np.exp(rng.normal(0, model_error, 3)).astype("f4") / mesh.radius, 1 / rng.uniform(0.02, 0.22)
    vertices = (mesh.vertices * scales) @ rotation.T
    projected = vertices[:, :2] / (1 + vertices[:, 2:] / distance)
    pixel_size = np.ptp(projected, axis=0).max() / resolution
    margin = _MARGIN * pixel_size
    x, y = (np.arange(axis.min() - margin, axis.max() + margin, pixel_size) for axis in projected.T)
    warp = 0.15 * model_error * _make_vector_noise(rng, (len(y), len(x)), channel_count=2, roughness=0.5)
    offsets = np.stack(np.broadcast_arrays(x, y[:, None]), -1) + warp.clip(-0.8 * margin, 0.8 * margin)
    rays = np.dstack([offsets / distance, np.ones((len(y), len(x)))]).astype("f4")
    origin, directions = -distance * rotation[2] / scales, rays @ rotation / scales
    faces = caster.faces(torch.from_numpy(origin), torch.from_numpy(directions)).numpy()
    first, second, third = vertices[mesh.faces.T]
    face_normals = np.cross(second - first, third - first)
    face_normals /= np.linalg.norm(face_normals, axis=1, keepdims=True).clip(1e-20)
    plane_offsets = (face_normals * first).sum(1) + distance * face_normals[:, 2]
    mask, normals = (faces >= 0).astype("f4"), face_normals.take(faces, 0)
    incidence = np.einsum("hwc,hwc->hw", normals, rays)
    signs = np.copysign(mask, incidence)
    depths = (np.abs(plane_offsets.take(faces)) / np.abs(incidence).clip(1e-6) - distance).clip(-1.5, 1.5) * mask
    points = (rays * (depths + distance)[..., None] - np.array([0, 0, distance], "f4")) @ rotation
    normals += 1.2 * model_error * _make_vector_noise(rng, mask.shape, channel_count=3, roughness=0.8)
    return Sprite(
        mask, normals * signs[..., None], points.astype("f4"), depths.astype("f4"), up=rotation[:, 2], size=resolution
    )


def _make_vector_noise(rng: Generator, shape: tuple[int, ...], *, channel_count: int, roughness: float) -> NDArray:
    return np.dstack([make_fractal_noise(rng, shape, roughness=roughness) for _ in range(channel_count)])
