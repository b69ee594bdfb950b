"""Sloping and rough ground."""

import math
from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ftorch.geometry.mesh import Mesh
from ftorch.synthesis.rendering.frame import Instance, Material
from ftorch.synthesis.rendering.surfaces import MeshSurface, Plate

_RADIUS = 10  # of the ground, in units of `max_wavelength`
_CELL_COUNT = 128


def make_terrain(
    rng: Generator, max_wavelength: float, *, slope: tuple[float, float], roughness: float, grass_height: float = 0
) -> Instance:
    """Ground through the origin with the mean gradient `slope`, and hills whose RMS gradient is `roughness`."""
    placement, yaw = np.eye(4), rng.uniform(0, math.tau)
    placement[:2, :2] = max_wavelength * np.array([[math.cos(yaw), -math.sin(yaw)], [math.sin(yaw), math.cos(yaw)]])
    if roughness < 1e-4:
        placement[:2, :2] *= 2 * _RADIUS
    else:
        placement[2, 2] = max_wavelength * roughness * rng.choice([-1, 1])
    placement[2, :2] = np.array(slope) @ placement[:2, :2]
    surface = Plate() if roughness < 1e-4 else _make_hills(int(rng.integers(4)))
    return Instance(surface, placement, Material(scatter=-grass_height))


def compute_heights(ground: Instance, positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """The height of the ground at `(..., 2)` positions; 0 beyond its edge."""
    to_surface, xy = np.linalg.inv(ground.placement), positions.reshape(-1, 2).T
    origin_height = np.abs(ground.placement[2]).sum() * (ground.surface.extents.max() + 1) / 2
    origins = to_surface[:3, :2] @ xy + (to_surface[:3, 2] * origin_height + to_surface[:3, 3])[:, None]
    directions = np.repeat(-to_surface[:3, 2:3], xy.shape[1], 1)
    distances = ground.surface.cast_rays(origins.astype(np.float32), directions.astype(np.float32))
    return np.nan_to_num(origin_height - distances.astype(np.float64)).reshape(positions.shape[:-1])


@cache
def _make_hills(seed: int) -> MeshSurface:
    """A sum of waves, on a grid that is finest at the origin."""
    rng = np.random.default_rng(seed)
    coordinates = np.sinh(np.linspace(-4, 4, _CELL_COUNT + 1)) * _RADIUS / math.sinh(4)
    positions = np.stack(np.meshgrid(coordinates, coordinates, indexing="ij"), -1).reshape(-1, 2)
    wavenumbers, headings, phases = math.tau / np.geomspace(0.08, 1, 24), *rng.uniform(0, math.tau, (2, 24))
    angles = (positions[:, :1] * np.cos(headings) + positions[:, 1:] * np.sin(headings)) * wavenumbers + phases
    height = ((np.sin(angles) - np.sin(phases)) / wavenumbers).sum(1) * math.sqrt(2 / len(wavenumbers))
    cell = np.arange(len(positions)).reshape(_CELL_COUNT + 1, -1)[:-1, :-1].reshape(-1, 1)
    faces = (cell + np.array([0, _CELL_COUNT + 1, _CELL_COUNT + 2, 0, _CELL_COUNT + 2, 1])).reshape(-1, 3)
    return MeshSurface(Mesh("hills", np.column_stack([positions, height]).astype(np.float32), faces.astype(np.int32)))
