"""Meshes as rigid bodies: their stable poses on a plane, and their contact points."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.spatial import ConvexHull

from ftorch.geometry.mesh import Mesh
from ftorch.synthesis.rendering.surfaces import MeshSurface
from ftorch.synthesis.rendering.viewport import Matrices
from ftorch.synthesis.templates.surface_points import find_extreme_points, sample_surface_points

CELLS_PER_DIAMETER = 64
"""`dense_points` has at least one point in each cell of a grid of this resolution."""

_COARSE_POINT_COUNT = 250
_DEFORMATION_COUNT, _WAVE_COUNT = 24, 4  # cached surfaces of one body; sinusoids in each
_MAX_DENSE_POINTS = 40_000
_MAX_HULL_VERTICES = 20_000  # a finer mesh's hull is approximated, to bound the time per scene


class StablePoses(NamedTuple):
    """The `(K, 3)` directions in the object frame that point up at rest, and their `(K,)` probabilities."""

    up_directions: Matrices
    probabilities: NDArray[np.float64]


class RigidBody(MeshSurface):
    """A mesh that can be rendered and dropped. Its mass is taken to lie in its surface, which may be open."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self.mesh, self._deformed_surfaces = mesh, dict[tuple[int, float], MeshSurface]()

    @cached_property
    def center_of_mass(self) -> NDArray[np.float64]:
        """`(3,)` in the object frame."""
        return sample_surface_points(self.mesh, 4000).double().mean(0).numpy()

    @cached_property
    def hull(self) -> ConvexHull:
        """The convex hull, about the center of mass."""
        core = 1e-4 * self.mesh.radius * np.concatenate([np.eye(3), -np.eye(3)])  # gives a flat mesh a volume
        vertices = self.mesh.vertices
        if len(vertices) > _MAX_HULL_VERTICES:
            vertices = np.concatenate([self._downsample(vertices), find_extreme_points(self.mesh)])
        return ConvexHull(np.concatenate([vertices - self.center_of_mass, core]))

    @cached_property
    def coarse_points(self) -> NDArray[np.float32]:
        """`(3, N)` extreme and surface points about the center of mass, for comparing candidate poses."""
        parts = np.unique(find_extreme_points(self.mesh), axis=0), sample_surface_points(self.mesh, _COARSE_POINT_COUNT)
        return np.ascontiguousarray((np.concatenate(parts) - self.center_of_mass).T, np.float32)

    @cached_property
    def dense_points(self) -> NDArray[np.float32]:
        """`(3, N)` vertices, edge points and surface points about the center of mass, for collision tests."""
        triangles, spacing = self.mesh.vertices[self.mesh.faces], 2 * self.mesh.radius / CELLS_PER_DIAMETER
        edges = np.roll(triangles, -1, 1) - triangles
        area = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1).sum() / 2
        surface = sample_surface_points(self.mesh, min(int(2 * area / spacing**2) + 1, _MAX_DENSE_POINTS))
        lengths = np.linalg.norm(edges, axis=2).ravel().cumsum(dtype=np.float64)
        positions = np.linspace(0, lengths[-1], min(int(lengths[-1] / spacing), _MAX_DENSE_POINTS), endpoint=False)
        indices, fractions = np.divmod(np.interp(positions, np.r_[0, lengths], np.arange(len(lengths) + 1)), 1)
        starts, steps = (values.reshape(-1, 3)[indices.astype(int)] for values in (triangles, edges))
        points = np.concatenate([self.mesh.vertices, starts + fractions[:, None] * steps, surface])
        points = np.concatenate([self._downsample(points) - self.center_of_mass, self.hull.points[self.hull.vertices]])
        return np.ascontiguousarray(points.T, np.float32)

    @cached_property
    def stable_poses(self) -> StablePoses:
        """The faces of the hull on which the body rests, by quasi-static toppling (Goldberg et al., 1999).

        The body lands on a face in proportion to its solid angle. While the center of mass projects outside that
        face, it topples onto the neighbor across the edge that the projection is beyond.
        """
        normals, corners = self.hull.equations[:, :3], self.hull.points[self.hull.simplices]
        barycentric = np.einsum("fkd,fd->fk", np.cross(np.roll(corners, -1, 1), np.roll(corners, -2, 1)), normals)
        barycentric *= np.sign(barycentric.sum(1, keepdims=True))
        faces = np.arange(len(normals))
        successors = np.where(barycentric.min(1) < 0, self.hull.neighbors[faces, barycentric.argmin(1)], faces)
        for _ in range(len(faces).bit_length()):
            successors = successors[successors]
        rays = corners / np.linalg.norm(corners, axis=2, keepdims=True)
        solid_angles = np.arctan2(np.abs(np.linalg.det(rays)), 1 + (rays * np.roll(rays, 1, 1)).sum((1, 2)))
        weights = np.bincount(successors, solid_angles, len(faces))
        return StablePoses(-normals[weights > 0], weights[weights > 0] / weights.sum())

    def sample_stable_rotation(self, rng: Generator, scale: NDArray[np.float64]) -> Matrices:
        """A `(3, 3)` rotation that rests the body on z = const, after it is stretched by the `(3,)` `scale`.

        The longer side of its footprint lies along x.
        """
        up_directions, probabilities = self.stable_poses
        up = up_directions[rng.choice(len(probabilities), p=probabilities)] / scale
        up /= np.linalg.norm(up)
        projected = ((np.eye(3) - np.outer(up, up)) * scale) @ self.coarse_points
        _, across, along = np.linalg.eigh(projected @ projected.T)[1].T
        rotation = np.array([along, across, up])
        rotation[1] *= np.sign(np.linalg.det(rotation))
        return rotation

    def sample_deformed_surface(self, rng: Generator, max_amplitude: float) -> MeshSurface:
        """One of a fixed set of smooth deformations that keep the bounding box. The amplitude is in its sides."""
        key = int(rng.integers(_DEFORMATION_COUNT)), max_amplitude
        if key not in self._deformed_surfaces:
            amplitude = max_amplitude * (key[0] + 1) / _DEFORMATION_COUNT
            wave_rng = np.random.default_rng([key[0], len(self.mesh.faces)])
            self._deformed_surfaces[key] = MeshSurface(_deform_mesh(self.mesh, amplitude, wave_rng))
        return self._deformed_surfaces[key]

    def _downsample(self, points: NDArray) -> NDArray:
        """The first of the `(N, 3)` points in each voxel of half a cell."""
        voxels = np.rint(points * (CELLS_PER_DIAMETER / self.mesh.radius))
        return points[np.unique(voxels @ [1, 2**10, 2**20], return_index=True)[1]]


def _deform_mesh(mesh: Mesh, amplitude: float, rng: Generator) -> Mesh:
    """Displace the vertices by sinusoids of about one period across the mesh, and restore the bounding box."""
    low, sides = mesh.vertices.min(0), np.ptp(mesh.vertices, axis=0)
    points = (mesh.vertices - low) / sides.clip(1e-9)
    waves = np.sin(points @ rng.normal(0, 4, (3, _WAVE_COUNT)) + rng.uniform(0, 2 * np.pi, _WAVE_COUNT))
    points = points + waves @ rng.normal(0, amplitude * np.sqrt(2 / _WAVE_COUNT), (_WAVE_COUNT, 3))
    points = (points - points.min(0)) / np.ptp(points, axis=0)
    return Mesh(mesh.label, (low + points * sides).astype(np.float32), mesh.faces)
