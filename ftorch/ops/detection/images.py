"""Range images as the detector's ops read them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ftorch.geometry.pixels import compute_pixel_angle
from ftorch.geometry.sensors import PinholeSensor, Sensor
from ftorch.ops.backend import should_use_triton

PLANE_COUNT = 5
_MIN_PLANE_LENGTH = 2.4  # in object radii; the largest face of an object, a disk, measures 2.1
_ERROR_PER_DEVIATION = 1.3
_MIN_CAMERA_ERROR, _MIN_SCANNER_ERROR = 1.5, 0.8  # in pixel footprints; cameras smooth and round, which hides noise


@dataclass(frozen=True)
class SupportPlanes:
    """The `PLANE_COUNT` largest planes of each image.

    A plane is the vector `a` with `a . p = 1` on it, so `a . p - 1` is the relative error of a point's range.

    Attributes:
        vectors: `(B, PLANE_COUNT, 3)`.
        tolerances: `(B, PLANE_COUNT)` the largest relative range error of an inlier.
        lengths: `(B, PLANE_COUNT)` the extent of the inliers in meters; 0 where the plane is no solid surface.
        regions: `(B, H, W)` uint8, whose bit `k` is set where plane `k` is present nearby.
    """

    vectors: Tensor
    tolerances: Tensor
    lengths: Tensor
    regions: Tensor

    def find_inliers(self, batch: Tensor, points: Tensor, regions: Tensor, radii: Tensor | float) -> Tensor:
        """Which points lie on each plane that is too large to belong to an object.

        Args:
            batch: `(N,)` the image of each row.
            points: `(N, 3, P)`.
            regions: `(N, P)` the values of `regions` at the points' pixels.
            radii: `(N, 1)` of the objects, in meters.

        Returns:
            `(N, PLANE_COUNT, P)` bool.
        """
        tolerances = self.tolerances[batch] * (self.lengths[batch] > _MIN_PLANE_LENGTH * radii)
        bits = 1 << torch.arange(PLANE_COUNT, dtype=torch.uint8, device=batch.device)[:, None]
        return ((self.vectors[batch] @ points).sub_(1).abs_() < tolerances[..., None]) & ((regions[:, None] & bits) > 0)


@dataclass(frozen=True)
class DepthImages:
    """Range images with their noise level and their planes.

    Attributes:
        depth: `(B, H, W)` float32. No return is infinite, and a margin outside the sensor's view is NaN.
        sensor: Maps pixels to points.
        noise: `(B,)` the standard deviation of each image's values, in meters.
        planes: The largest planes.
        search_mask: `(B, H, W)` bool, the pixels in which objects are searched for.
    """

    depth: Tensor
    sensor: Sensor
    noise: Tensor
    planes: SupportPlanes
    search_mask: Tensor

    @property
    def size(self) -> tuple[int, int]:
        """`(height, width)`."""
        return self.depth.shape[1], self.depth.shape[2]

    def compute_errors(self, batch: Tensor, ranges: Tensor) -> Tensor:
        """The expected error, in meters, of `ranges` in the images `batch`."""
        return (ranges * self._compute_min_relative_error()).maximum(_ERROR_PER_DEVIATION * self.noise[batch])

    def to_kernel_argument(self) -> tuple:
        """The images as a kernel takes them, with the constants that their methods use."""
        from ftorch.kernels.detection.sensors import describe_sensor
        from ftorch.kernels.launch import pack_record

        return pack_record(
            self,
            sensor=describe_sensor(self.sensor, self.size),
            min_relative_error=self._compute_min_relative_error(),
            error_per_deviation=_ERROR_PER_DEVIATION,
            min_plane_length=_MIN_PLANE_LENGTH,
        )

    def _compute_min_relative_error(self) -> float:
        min_error = _MIN_CAMERA_ERROR if isinstance(self.sensor, PinholeSensor) else _MIN_SCANNER_ERROR
        return min_error * compute_pixel_angle(self.sensor)


def can_project_in_kernels(tensor: Tensor, sensor: Sensor) -> bool:
    """Whether an op that projects points should launch its kernel. The kernels model no lens distortion."""
    return should_use_triton(tensor) and not (isinstance(sensor, PinholeSensor) and sensor.distortion)
