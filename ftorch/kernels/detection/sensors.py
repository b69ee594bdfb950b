"""`ftorch.geometry.sensors` and `ftorch.geometry.pixels` inside kernels, without lens distortion."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ftorch.geometry.pixels import compute_pixel_angle
from ftorch.geometry.sensors import Sensor, SphericalSensor, encode_sensor
from ftorch.kernels.elementary import atan2, fill_nonfinite, round_to_integer, sincos
from ftorch.kernels.vectors import dot


class SensorParameters(NamedTuple):
    """A sensor and its image size. All are floats, so that no value compiles a variant of its own."""

    is_spherical: float
    x_angle: float
    y_angle: float
    cx: float
    cy: float
    height: float
    width: float
    period: float  # columns in a revolution
    wraps: float
    pixel_angle: float
    widest_gap: float


def describe_sensor(sensor: Sensor, size: tuple[int, int]) -> SensorParameters:
    """The kernel argument for a sensor's images of `size`."""
    (x_angle, y_angle), (cx, cy) = sensor.pixel_angles, encode_sensor(sensor)[3:5]
    values = isinstance(sensor, SphericalSensor), x_angle, y_angle, cx, cy, *size, round(math.tau / x_angle)
    scales = compute_pixel_angle(sensor), sensor.widest_gap
    return SensorParameters(*map(float, (*values, sensor.wraps(size[1]), *scales)))


@triton.jit
def get_size(sensor: tl.tuple) -> tuple:
    """The integer height and width."""
    return tl.cast(sensor.height, tl.int32), tl.cast(sensor.width, tl.int32)


@triton.jit
def make_rays(sensor: tl.tuple, x: tl.tensor, y: tl.tensor) -> tuple:
    """`Sensor.rays`."""
    u, v = (x - sensor.cx) * sensor.x_angle, (y - sensor.cy) * sensor.y_angle
    w = u * 0 + 1
    if sensor.is_spherical > 0:
        sin_azimuth, cos_azimuth = sincos(u)
        v, cos_elevation = sincos(v)
        u, w = cos_elevation * sin_azimuth, cos_elevation * cos_azimuth
    return u, v, w


@triton.jit
def project(sensor: tl.tuple, point: tl.tuple) -> tuple:
    """`Sensor.project`."""
    x, y, z = point
    if sensor.is_spherical > 0:
        u, v, value = atan2(x, z), atan2(y, tl.sqrt(x * x + z * z)), tl.sqrt(dot(point, point))
    else:
        u, v, value = x / z, y / z, z
    return u / sensor.x_angle + sensor.cx, v / sensor.y_angle + sensor.cy, value


@triton.jit
def wrap_columns(sensor: tl.tuple, x: tl.tensor, width: tl.tensor) -> tl.tensor:
    """`Sensor.wrap_columns`."""
    if sensor.is_spherical > 0:
        x -= sensor.period * round_to_integer((x - (width - 1) / 2) / sensor.period)
    return x


@triton.jit
def find_pixels(
    sensor: tl.tuple, x: tl.tensor, y: tl.tensor, value: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple:
    """`ftorch.geometry.pixels.find_pixels`, followed by the results of `round_to_pixels`."""
    x = fill_nonfinite(wrap_columns(sensor, round_to_integer(x), width), -1.0)
    y = fill_nonfinite(round_to_integer(y), -1.0)
    in_view = (x >= 0) & (x < width) & (y >= 0) & (y < height) & (value > 0)
    return tl.where(in_view, y, 0.0).to(tl.int32) * width + tl.where(in_view, x, 0.0).to(tl.int32), in_view, x, y
