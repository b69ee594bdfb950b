"""Ray casting against one mesh, by Embree."""

import numpy as np
import torch
from torch import Tensor

from ftorch.geometry.mesh import Mesh

_MISS_DISTANCE = 1e30


class RayCaster:
    """Casts rays, given in the object frame, at a mesh. Casting releases the GIL. A caster does not pickle.

    Args:
        mesh: The mesh, which Embree indexes at once.
    """

    def __init__(self, mesh: Mesh) -> None:
        try:
            from embreex import mesh_construction, rtcore_scene
        except ImportError as error:
            raise ImportError(
                "rendering needs embreex (`pip install embreex`), which has no Linux Arm build; "
                "render on another machine and copy the model file"
            ) from error
        self.mesh = mesh
        self._scene = rtcore_scene.EmbreeScene(robust=True)
        mesh_construction.TriangleMesh(self._scene, mesh.vertices, mesh.faces)
        self.distances(torch.zeros(1, 3), torch.ones(1, 3))  # Embree builds on the first run: do it before any thread

    def distances(self, origins: Tensor, directions: Tensor) -> Tensor:
        """The `(...)` distances to the first hit of `(..., 3)` rays, in direction lengths; NaN for a miss."""
        origins, directions = torch.broadcast_tensors(origins, directions)
        distances = self._scene.run(_to_array(origins), _to_array(directions), query="DISTANCE")
        return torch.from_numpy(np.where(distances < _MISS_DISTANCE, distances, np.float32("nan"))).view(
            origins.shape[:-1]
        )

    def faces(self, origins: Tensor, directions: Tensor) -> Tensor:
        """The `(...)` indices of the first face hit by `(..., 3)` rays; -1 for a miss."""
        origins, directions = torch.broadcast_tensors(origins, directions)
        return (
            torch.from_numpy(self._scene.run(_to_array(origins), _to_array(directions))).long().view(origins.shape[:-1])
        )


def _to_array(vectors: Tensor) -> np.ndarray:
    return vectors.float().reshape(-1, 3).contiguous().numpy()
