"""A sensor that looks at the origin, and positions on the ground within its view."""

import math

import numpy as np

from ftorch.synthesis.scenes.builder import Footprint, SceneBuilder
from ftorch.synthesis.scenes.terrain import compute_heights


class CameraSampler:
    """A sensor at `(x, 0, z)`, at a random distance and elevation above ground whose gradient along x is `slope`."""

    def __init__(self, builder: SceneBuilder, *, slope: float = 0.0) -> None:
        self._builder, config = builder, builder.config
        self.distance = builder.rng.log_uniform(*config.distances)
        self._look_down = math.radians(builder.rng.uniform(*config.look_down_deg))
        self._half_height, self._half_width = config.half_view
        self._elevation = self._look_down + math.atan(slope)
        self.x, self.z = self.distance * math.cos(self._elevation), self.distance * math.sin(self._elevation)

    def set_camera(self) -> None:
        """Put the sensor above the builder's ground, aimed near the mid-height of an object at the origin."""
        builder, clearance = self._builder, 0.2 * self._builder.length
        height = max(self.z, float(compute_heights(builder.ground, np.array([self.x, 0.0])))) + clearance
        pitch_offset = 0.5 * builder.config.spread * self._half_height * builder.rng.uniform(-1, 1)
        builder.set_camera((self.x, 0, height), 0, math.atan2(height - clearance, self.x) + pitch_offset)
        builder.occupied.append(Footprint(self.x, 0, 1, 0, clearance, clearance))

    def sample_position(self, image_fraction: float, distance_fraction: float) -> tuple[float, float]:
        """An `(x, y)` within `image_fraction` of the view, and `distance_fraction` of the distance from the origin."""
        rng, visible_fraction = self._builder.rng, image_fraction * self._half_height
        visible_fraction /= max(abs(math.sin(self._look_down)), 1e-3)
        x = self.distance * min(distance_fraction, visible_fraction) * rng.uniform(-1, 1)
        depth = self.distance - x * math.cos(self._elevation)
        return x, depth * image_fraction * math.tan(min(self._half_width, 1.0)) * rng.uniform(-1, 1)

    def sample_object_position(self) -> tuple[float, float]:
        """An `(x, y)` in view, moved along the ground to within the configured distances."""
        x, y = self.sample_position(self._builder.config.spread * 0.8, 0.25)
        ground_distance, (near, far) = math.hypot(self.x - x, y), self._builder.config.distances
        distance = min(max(math.hypot(ground_distance, self.z), near), far)
        scale = math.sqrt(max(distance**2 - self.z**2, 0)) / max(ground_distance, 1e-9)
        return self.x + (x - self.x) * scale, y * scale
