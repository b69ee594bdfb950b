"""A labeled triangle mesh in the object frame."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ftorch.core.checks import check_choice
from ftorch.core.limits import check_limit

# For each up axis, the rotation that takes it to +z.
UP_AXES = {
    "z": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "y": [[1, 0, 0], [0, 0, -1], [0, 1, 0]],
    "x": [[0, 0, -1], [0, 1, 0], [1, 0, 0]],
    "-z": [[1, 0, 0], [0, -1, 0], [0, 0, -1]],
    "-y": [[1, 0, 0], [0, 0, 1], [0, -1, 0]],
    "-x": [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],
}


@dataclass(frozen=True, eq=False)
class Mesh:
    """Triangles in the object frame: meters, z up, and the origin at the center of the bounding box.

    Attributes:
        label: The name that detections of it carry.
        vertices: `(V, 3)` float32.
        faces: `(F, 3)` int32.
        from_file: `(4, 4)` float64, from the file's own coordinates, scaled to meters, to the object frame.
            A pose that users see is `object_pose @ from_file`.
    """

    label: str
    vertices: NDArray[np.float32]
    faces: NDArray[np.int32]
    from_file: NDArray[np.float64] = field(default_factory=lambda: np.eye(4))

    @classmethod
    def from_arrays(cls, label: str, vertices: ArrayLike, faces: ArrayLike, *, up: str = "z") -> Self:
        """Make a mesh from vertices in meters, with any origin and the given up axis."""
        check_choice(up, "up", UP_AXES)
        points, triangles = np.asarray(vertices, np.float64), np.asarray(faces, np.int64).reshape(-1, 3)
        check_limit(len(triangles), "faces", label)
        if not len(triangles) or triangles.min() < 0 or triangles.max() >= len(points):
            raise ValueError(f"{label}: the mesh has no faces, or faces without vertices; export it again as triangles")
        used_indices, triangles = np.unique(triangles, return_inverse=True)
        from_file = np.eye(4)
        from_file[:3, :3] = UP_AXES[up]
        points = points[used_indices] @ from_file[:3, :3].T
        if not np.isfinite(points).all() or not np.ptp(points, axis=0).any():
            raise ValueError(f"{label}: the mesh's vertices are not finite, or all coincide; export it again")
        from_file[:3, 3] = -(points.min(0) + points.max(0)) / 2
        centered = (points + from_file[:3, 3]).astype(np.float32)
        return cls(label, centered, triangles.reshape(-1, 3).astype(np.int32), from_file)

    @property
    def extents(self) -> NDArray[np.float32]:
        """The `(3,)` sides of the bounding box."""
        return np.ptp(self.vertices, axis=0)

    @property
    def radius(self) -> float:
        """The distance from the origin to the farthest vertex."""
        return float(np.linalg.norm(self.vertices, axis=1).max())
