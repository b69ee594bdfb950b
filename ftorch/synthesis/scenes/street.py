"""A street at true size, seen by a scanner on a car's roof. The road runs along x; `side` is +1 or -1 in y."""

import math
from collections.abc import Iterator

import numpy as np

from ftorch.synthesis.scenes.builder import Asset, Footprint, SceneBuilder
from ftorch.synthesis.scenes.terrain import make_terrain

_HALF_LENGTH = 65  # meters of street in each direction
_CURB_HEIGHT = 0.12


def arrange_street(builder: SceneBuilder) -> None:
    """Place parked, driving and isolated vehicles between sidewalks, fences and buildings."""
    _Street(builder).arrange()


class _Street:
    def __init__(self, builder: SceneBuilder) -> None:
        self.builder, self.config, self.rng = builder, builder.config, builder.rng
        max_heading = 0.15 if self.rng.bernoulli(0.65) else math.pi
        self.heading = self.rng.uniform(-max_heading, max_heading)
        self.half_view = self.config.half_view[1]
        self.remaining_vehicles = self.rng.discrete_uniform(*self.config.objects)
        self.curbs = {side: self.rng.log_uniform(3.5, 11) for side in (1, -1)}

    def arrange(self) -> None:
        builder, config, rng = self.builder, self.config, self.rng
        slope = math.tan(math.radians(rng.uniform(*config.slope_deg))) * rng.uniform(-0.7, 0.7, 2)
        builder.ground = make_terrain(rng, 120, slope=(slope[0], slope[1]), roughness=builder.sample_roughness())
        height, look_down = rng.uniform(*config.sensor_height), math.radians(rng.uniform(*config.look_down_deg))
        builder.set_camera((0, 0, height), self.heading + math.pi, look_down)
        builder.occupied.append(Footprint(0, 0, 1, 0, 2.5, 1))
        property_lines = {side: curb + rng.uniform(1.2, 4) for side, curb in self.curbs.items()}
        self._add_vehicles()
        for side, property_line in property_lines.items():
            self._add_sidewalk(side, property_line)
            self._add_boundaries(side, property_line)
            self._add_buildings(side, property_line + rng.log_uniform(0.6, 12))
        for _ in range(rng.discrete_uniform(*config.clutter)):
            self._add_street_furniture()

    def _is_in_view(self, x: float, y: float, radius: float) -> bool:
        bearing = abs(math.remainder(math.atan2(y, x) - self.heading, math.tau))
        return bearing < self.half_view + 1.5 * radius / max(math.hypot(x, y), 1e-3)

    def _sample_segments(self, y: float, min_length: float, max_length: float) -> Iterator[tuple[float, float]]:
        """The center x and the length of consecutive segments along the street that may be in view."""
        start = -_HALF_LENGTH - self.rng.uniform(0, max_length)
        while start < _HALF_LENGTH:
            length = self.rng.uniform(min_length, max_length)
            if self._is_in_view(start + length / 2, y, length / 2 + 3):
                yield start + length / 2, length
            start += length

    def _sample_position(self, near: float, far: float) -> tuple[float, float]:
        bearing = self.heading + self.half_view * self.rng.uniform(-1, 1)
        distance = near + (far - near) * self.rng.random() ** 1.3
        return distance * math.cos(bearing), distance * math.sin(bearing)

    def _get_pavement_height(self, y: float) -> float:
        return _CURB_HEIGHT * (abs(y) > self.curbs[1 if y > 0 else -1])

    def _add_vehicles(self) -> None:
        builder, rng, (near, far) = self.builder, self.rng, self.config.distances
        for x, y, yaw in self._sample_vehicle_poses():
            # Near vehicles occlude the others, so fewer of them are placed.
            min_distance = min(near * rng.log_uniform(1, 2.5), (near + far) / 2)
            if self.remaining_vehicles and min_distance <= math.hypot(x, y) <= far and self._is_in_view(x, y, 1):
                is_distractor = self.config.clutter[1] and rng.bernoulli(0.12)
                asset = self._sample_distractor() if is_distractor else builder.sample_object()
                if builder.place(asset, x, y, yaw + math.pi * rng.bernoulli(0.5), z=self._get_pavement_height(y)):
                    self.remaining_vehicles -= asset.label >= 0

    def _sample_vehicle_poses(self) -> list[tuple[float, float, float]]:
        """Candidate `(x, y, yaw)`, roughly nearest first, and then spare ones to reach the minimum count."""
        rng, (near, far) = self.rng, self.config.distances

        def sample_free_poses(count: int) -> list[tuple[float, float, float]]:
            return [(*self._sample_position(near, far), rng.uniform(0, math.tau)) for _ in range(count)]

        poses = [*self._sample_parking_poses(1), *self._sample_parking_poses(-1)]
        for _ in range(rng.discrete_uniform(0, 3)):
            lane = rng.uniform(1.5 - self.curbs[-1], self.curbs[1] - 1.5)
            poses.append((self._sample_position(near, far)[0], lane, rng.uniform(-0.06, 0.06)))
        poses += sample_free_poses(rng.discrete_uniform(1, 4))
        poses.sort(key=lambda pose: max(math.hypot(*pose[:2]), 0.3 * far) * rng.log_uniform(1, 3))
        return poses + sample_free_poses(6 * self.config.objects[0])

    def _sample_parking_poses(self, side: int) -> list[tuple[float, float, float]]:
        rng, length = self.rng, self.builder.length
        style = rng.categorical(none=2, parallel=5, angled=1, perpendicular=2)
        if style == "none":
            return []
        yaw = {"parallel": 0, "angled": rng.uniform(0.7, 1.1), "perpendicular": math.pi / 2}[style]
        spacing = 1.2 * length if style == "parallel" else 0.6 * length / math.sin(yaw)
        y = side * (self.curbs[side] - 1.1 if style == "parallel" else max(self.curbs[side] - 2.5, 4.5))
        occupancy = rng.uniform(0.3, 1)
        centers = [x for x, _ in self._sample_segments(y, spacing, 1.25 * spacing) if rng.bernoulli(occupancy)]
        return [(x, y + rng.uniform(-0.2, 0.2), yaw + rng.uniform(-0.05, 0.05)) for x in centers]

    def _sample_distractor(self) -> Asset:
        """A container, a stack or a bush of a vehicle's size."""
        builder, rng = self.builder, self.rng
        size = np.array(builder.sample_object().size) * rng.uniform(0.6, 1.25, 3)
        if rng.bernoulli(0.4):
            return builder.make_bush(size)
        kind = rng.categorical(box=3, stack=1, assembly=1)
        return builder.make_clutter(kind, size, scatter=rng.uniform(0, 0.15) * rng.bernoulli(0.4))

    def _add_sidewalk(self, side: int, property_line: float) -> None:
        curb = self.curbs[side]
        width = property_line - curb + 4
        for x, length in self._sample_segments(side * curb, 15, 30):
            slab = self.builder.make_clutter("box", (length, width, 0.5 + _CURB_HEIGHT))
            self.builder.place(slab, x, side * (curb + width / 2), 0, z=-0.5, collide=False)

    def _add_boundaries(self, side: int, property_line: float) -> None:
        """Add walls, hedges, fences and embankments, with gaps and corners."""
        rng, gap_weight = self.rng, self.rng.log_uniform(0.3, 6)
        for x, length in self._sample_segments(side * property_line, 2.5, 14):
            kind = rng.categorical(gap=gap_weight, wall=2, hedge=3, fence=2, shrubs=2, embankment=0.7)
            height = rng.log_uniform(0.5, 2.4)
            if kind == "gap":
                continue
            asset = self._make_boundary(kind, 0.99 * length, height)
            is_transverse = kind != "embankment" and rng.bernoulli(0.2)
            y = side * (property_line + asset.size[0 if is_transverse else 1] / 2)
            buried_fraction = {"embankment": 0.5, "shrubs": 0.25}.get(kind, 0)
            self.builder.place(asset, x, y, is_transverse * math.pi / 2, z=-buried_fraction * asset.size[2])

    def _make_boundary(self, kind: str, length: float, height: float) -> Asset:
        builder, rng = self.builder, self.rng
        if kind == "hedge":
            size = length, rng.uniform(0.6, 2), height + 0.3
            return builder.make_clutter("box", size, porosity=rng.uniform(0, 0.15), scatter=rng.uniform(0.03, 0.2))
        if kind == "shrubs":
            return builder.make_bush((min(length, 6), rng.uniform(1.2, 3.5), 1.5 * height))
        if kind == "embankment":
            size = 1.5 * length, rng.uniform(4, 9), 2 * height
            return builder.make_clutter("blob", size, scatter=rng.uniform(0, 0.15))
        if kind == "wall":
            return builder.make_clutter("box", (length, 0.3, height))
        if rng.bernoulli(0.4):
            return builder.make_clutter("box", (length, 0.04, height), porosity=rng.uniform(0.3, 0.9))
        return builder.make_clutter("fence", (length, 0.05, height))

    def _add_buildings(self, side: int, facade_line: float) -> None:
        builder, rng, density = self.builder, self.rng, self.rng.uniform(0, 1.2)
        for x, length in self._sample_segments(side * facade_line, 8, 25):
            depth = rng.uniform(6, 12)
            y = side * (facade_line + depth / 2 + rng.uniform(0, 2))
            if rng.bernoulli(density):
                size = length * rng.uniform(0.65, 1), depth, rng.uniform(3.5, 11)
                building = builder.make_clutter(rng.categorical(house=2, box=1), size)
                builder.place(building, x, y, rng.uniform(-0.03, 0.03), z=-0.4)
            elif rng.bernoulli(0.7):
                builder.place_tree(x, y, rng.uniform(4, 12))

    def _add_street_furniture(self) -> None:
        """Add one small or thin item, usually on a sidewalk or beyond it."""
        builder, rng = self.builder, self.rng
        x, y = self._sample_position(4, 55)
        side = 1 if y > 0 else -1
        if abs(y) < self.curbs[side] and rng.bernoulli(0.92):
            y = side * (self.curbs[side] + rng.uniform(0.2, 2))
        kind = rng.categorical(pole=3, tree=3, bin=2, person=1, bush=3, bicycle=1, distractor=1)
        thickness = rng.uniform(0.07, 0.25)
        if kind == "tree":
            builder.place_tree(x, y, rng.uniform(5, 12))
        elif kind == "bush":
            size = rng.log_uniform(0.8, 4) * np.array([1, rng.uniform(0.6, 1), rng.uniform(0.45, 1)])
            builder.place(builder.make_bush(size), x, y, z=-0.15 * size[2])
        elif kind == "distractor":
            builder.place(self._sample_distractor(), x, y, 0 if rng.bernoulli(0.6) else None)
        else:
            shape, sides, porosity = {
                "pole": ("drum", (thickness, thickness, rng.log_uniform(0.9, 7)), 0.0),
                "bin": (rng.categorical(box=2, drum=1), rng.uniform([0.5, 0.5, 0.8], [1.6, 1, 1.5]).tolist(), 0.0),
                "person": ("person", (0.45, 0.55, rng.uniform(1.5, 1.9)), 0.0),
                "bicycle": ("assembly", (1.8, 0.4, 1.1), 0.5),
            }[kind]
            builder.place(builder.make_clutter(shape, sides, porosity=porosity), x, y, z=self._get_pavement_height(y))
