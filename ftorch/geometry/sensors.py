"""Range sensors: from pixels to points and back. The sensor's frame has x right, y down and z forward."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ftorch.geometry.distortion import distort_points, normalize_coefficients, undistort_points


@dataclass(frozen=True)
class Sensor(ABC):
    """How the pixels of a range image map to points. Pixel centers lie on integers."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is float):
            value = getattr(self, name)
            if not math.isfinite(value) or (value <= 0 and name not in ("cx", "cy")):
                raise ValueError(f"the sensor's {name} must be finite and, if it is a scale, positive, not {value}")
            object.__setattr__(self, name, float(value))

    @property
    @abstractmethod
    def pixel_angles(self) -> tuple[float, float]:
        """The width and height, in radians, of the pixel on the axis."""

    @property
    def widest_gap(self) -> float:
        """The angle between neighboring measurements, along the axis on which they are sparser."""
        return max(self.pixel_angles)

    @abstractmethod
    def rays(self, x: Tensor, y: Tensor) -> Tensor:
        """`(..., 3)` rays through pixels, scaled so that a point is its pixel's value times its ray."""

    @abstractmethod
    def project(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The `x`, `y` and pixel value of `(..., 3)` points. The value is not positive behind a pinhole."""

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "Sensor":
        """The sensor itself, which holds no tensors. With this, Lightning can move a batch that contains one."""
        return self

    def wraps(self, width: int) -> bool:
        """Whether an image of this width is a full revolution, so that its first and last columns are neighbors."""
        return False

    def wrap_columns(self, x: Tensor, width: int, *, centred: bool = False) -> Tensor:
        """Shift columns by whole revolutions into an image of this width or, if `centred`, as near as possible to 0."""
        return x

    def ray_grid(self, size: tuple[int, int], *, device: torch.device | None = None) -> Tensor:
        """The `(H, W, 3)` rays of an image of `(height, width)`."""
        y, x = (torch.arange(n, device=device, dtype=torch.float32) for n in size)
        return self.rays(x, y[:, None])

    def unproject(self, depth: Tensor) -> Tensor:
        """The `(..., H, W, 3)` points of `(..., H, W)` images."""
        return depth[..., None] * self.ray_grid((depth.shape[-2], depth.shape[-1]), device=depth.device)


@dataclass(frozen=True)
class PinholeSensor(Sensor):
    """A camera whose pixels hold z-depth. Focal lengths and the principal point are in pixels.

    Args:
        fx: The horizontal focal length.
        fy: The vertical focal length.
        cx: The column of the principal point.
        cy: The row of the principal point.
        distortion: The lens distortion in OpenCV's model and order, `(k1, k2, p1, p2[, k3[, k4, k5, k6[, s1, s2, s3,
            s4]]])`. It is stored as None if every coefficient is zero.

    >>> PinholeSensor(fx=100, fy=100, cx=50, cy=50).rays(torch.tensor(100.0), torch.tensor(50.0))
    tensor([0.5000, 0.0000, 1.0000])
    """

    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "distortion", normalize_coefficients(self.distortion) or None)

    @property
    def pixel_angles(self) -> tuple[float, float]:
        return 1 / self.fx, 1 / self.fy

    def rays(self, x: Tensor, y: Tensor) -> Tensor:
        u, v = torch.broadcast_tensors((x - self.cx) / self.fx, (y - self.cy) / self.fy)
        if self.distortion:
            u, v = undistort_points(u, v, self.distortion)
        return torch.stack([u, v, torch.ones_like(u)], -1)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, z = points.unbind(-1)
        u, v = distort_points(x / z, y / z, self.distortion) if self.distortion else (x / z, y / z)
        return u * self.fx + self.cx, v * self.fy + self.cy, z


@dataclass(frozen=True)
class SphericalSensor(Sensor):
    """A scanner whose pixels hold range along the ray `(cos e sin a, sin e, cos e cos a)`.

    The azimuth is `a = (x - cx) * azimuth_step` and the elevation `e = (y - cy) * elevation_step`, in radians.
    `rows_per_beam` is above 1 where the rows between beams were filled in, as in the projection of a sparse scan.
    """

    azimuth_step: float
    elevation_step: float
    cx: float
    cy: float
    rows_per_beam: float = 1.0

    @property
    def pixel_angles(self) -> tuple[float, float]:
        return self.azimuth_step, self.elevation_step

    @property
    def widest_gap(self) -> float:
        return max(self.azimuth_step, self.elevation_step * self.rows_per_beam)

    def rays(self, x: Tensor, y: Tensor) -> Tensor:
        azimuth, elevation = (x - self.cx) * self.azimuth_step, (y - self.cy) * self.elevation_step
        components = elevation.cos() * azimuth.sin(), elevation.sin(), elevation.cos() * azimuth.cos()
        return torch.stack(torch.broadcast_tensors(*components), -1)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, z = points.unbind(-1)
        radius = torch.hypot(x, z)
        azimuth, elevation = torch.atan2(x, z), torch.atan2(y, radius)
        return azimuth / self.azimuth_step + self.cx, elevation / self.elevation_step + self.cy, torch.hypot(radius, y)

    def wraps(self, width: int) -> bool:
        return abs(width - math.tau / self.azimuth_step) < 0.5

    def wrap_columns(self, x: Tensor, width: int, *, centred: bool = False) -> Tensor:
        period = round(math.tau / self.azimuth_step)
        return x - period * ((x if centred else x - (width - 1) / 2) / period).round()


def encode_sensor(sensor: Sensor) -> list[float]:
    """A sensor as the numbers that an op's schema can hold. The first is 1 for a spherical sensor."""
    if isinstance(sensor, SphericalSensor):
        return [1.0, sensor.azimuth_step, sensor.elevation_step, sensor.cx, sensor.cy, sensor.rows_per_beam]
    if isinstance(sensor, PinholeSensor):
        return [0.0, sensor.fx, sensor.fy, sensor.cx, sensor.cy, *(sensor.distortion or ())]
    raise TypeError(f"sensor must be an ftorch.PinholeSensor or SphericalSensor, not {type(sensor).__name__}")


def decode_sensor(numbers: Sequence[float]) -> Sensor:
    """The inverse of `encode_sensor`.

    >>> decode_sensor(encode_sensor(PinholeSensor(fx=100, fy=90, cx=50, cy=40))).fy
    90.0
    """
    if numbers[0]:
        return SphericalSensor(*numbers[1:])
    fx, fy, cx, cy, *distortion = numbers[1:]
    return PinholeSensor(fx, fy, cx, cy, tuple(distortion))


def mark_missing(depth: Tensor) -> Tensor:
    """Replace every encoding of "no return" (zero, negative, infinite) by NaN.

    >>> mark_missing(torch.tensor([2.0, 0.0, -1.0, math.inf]))
    tensor([2., nan, nan, nan])
    """
    return depth.where((depth > 0) & (depth < math.inf), math.nan)
