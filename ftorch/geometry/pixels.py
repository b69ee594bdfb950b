"""Lookups in a sensor's pixel grid."""

import math

from torch import Tensor

from ftorch.geometry.sensors import Sensor


def compute_pixel_angle(sensor: Sensor) -> float:
    """The side, in radians, of a square with the solid angle of the pixel on the sensor's axis."""
    return math.sqrt(math.prod(sensor.pixel_angles))


def round_to_pixels(sensor: Sensor, x: Tensor, y: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The finite coordinates of the nearest pixel centers, wrapped into the image if it is a full turn."""
    return sensor.wrap_columns(x.round(), width).nan_to_num(-1, -1, -1), y.round().nan_to_num_(-1, -1, -1)


def find_pixels(sensor: Sensor, x: Tensor, y: Tensor, values: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Locate the results of `sensor.project` in an image of `size`, as `(height, width)`.

    Returns:
        The flat index of each point's pixel, which is 0 outside the image, and the mask of the points inside it.
    """
    height, width = size
    x, y = round_to_pixels(sensor, x, y, width)
    in_view = (x >= 0) & (x < width) & (y >= 0) & (y < height) & (values > 0)
    return y.long().mul_(width).add_(x.long()).mul_(in_view), in_view
