"""Objects and their poses as the detector's ops read them."""

from dataclasses import dataclass

from torch import Tensor

from ftorch.core.records import Records
from ftorch.geometry.views import DEPTH_MAP_SPAN
from ftorch.ops.render import DepthMaps

SILHOUETTE_PIXELS = 150  # the area of a typical view, at the size at which it is matched
EXTREME_POINT_COUNT = 206
RELIEF_SIZE = 64
RELIEF_PIXEL = DEPTH_MAP_SPAN / RELIEF_SIZE  # in radii


@dataclass(frozen=True)
class ObjectModels:
    """`L` objects, each seen from `D` directions. Lengths are in meters, in the object frame.

    Attributes:
        maps: The depth map of each view, numbered `label * D + direction`.
        samples: `(L * D, 3, S)` points of each view. Every third lies in a ring around the silhouette, and the others
            on the visible surface. Every prefix of them is evenly distributed.
        normals: `(L * D, 3, S)` the unit normals there, and zero in the ring.
        areas: `(L * D,)` of the silhouettes, in square object radii.
        extents: `(L, 3)` the sides of the bounding boxes.
        pixel_sizes: `(L,)` of the templates.
        surface_errors: `(L,)` the expected error of the surface at a roughly refined pose.
        extreme_points: `(L, EXTREME_POINT_COUNT, 3)` on the convex hull.
        upright: Whether the objects stand on their base.
        grounded: Whether they are vehicles, which have the ground beneath them.
    """

    maps: DepthMaps
    samples: Tensor
    normals: Tensor
    areas: Tensor
    extents: Tensor
    pixel_sizes: Tensor
    surface_errors: Tensor
    extreme_points: Tensor
    upright: bool
    grounded: bool

    def to_kernel_argument(self) -> tuple:
        """The objects as a kernel takes them, with their tensors' sizes."""
        from ftorch.kernels.launch import pack_record

        return pack_record(
            self,
            map_size=self.maps.texels.shape[1],
            direction_count=len(self.areas) // len(self.extents),
            sample_count=self.samples.shape[2],
            extreme_point_count=self.extreme_points.shape[1],
            relief_pixel=RELIEF_PIXEL,
            silhouette_pixels=float(SILHOUETTE_PIXELS),
        )


@dataclass(frozen=True, kw_only=True)
class ScoredPoses(Records):
    """One row for each posed object.

    Attributes:
        labels: `(N,)` indices into the bank's names.
        poses: `(N, 4, 4)` from the object frame to the sensor's.
        scores: `(N,)` higher for better, on the scale of the step that computed them.
    """

    labels: Tensor
    poses: Tensor
    scores: Tensor
