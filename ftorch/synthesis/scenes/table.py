"""A cluttered table in a room."""

import math

import numpy as np

from ftorch.synthesis.rendering.frame import Instance
from ftorch.synthesis.rendering.surfaces import Plate
from ftorch.synthesis.scenes.builder import MAX_PLACEMENT_ATTEMPTS, Asset, Footprint, SceneBuilder
from ftorch.synthesis.scenes.camera import CameraSampler
from ftorch.synthesis.scenes.terrain import make_terrain


def arrange_table(builder: SceneBuilder) -> None:
    """Place objects and distractors on a table, many of them adjacent to another."""
    config, rng, camera = builder.config, builder.rng, CameraSampler(builder)
    _add_room(builder, camera.distance)
    camera.set_camera()
    assets = [builder.sample_object() for _ in range(rng.discrete_uniform(*config.objects))]
    assets += [_sample_distractor(builder) for _ in range(rng.discrete_uniform(*config.clutter))]
    for asset in assets:
        is_stacked = asset.label >= 0 and config.stacked > 0 and rng.bernoulli(config.stacked)
        if not is_stacked and rng.bernoulli(config.occluded) and _place_adjacent(builder, asset):
            continue
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            x, y = camera.sample_object_position() if asset.label >= 0 else camera.sample_position(0.8, 0.35)
            if builder.place_on_box(asset, x, y) if is_stacked else builder.place(asset, x, y):
                break
    _fit_table(builder)


def _add_room(builder: SceneBuilder, distance: float) -> None:
    """Add an unbounded table top, a floor below it, and in half of the scenes a wall behind it."""
    rng = builder.rng
    builder.ground = make_terrain(rng, distance, slope=(0, 0), roughness=0)
    floor = builder.ground.placement.copy()
    floor[2, 3] = -distance * rng.uniform(0.3, 1)
    builder.fixtures.append(Instance(Plate(), floor))
    if rng.bernoulli(0.5):
        offset, yaw, side = distance * rng.uniform(0.5, 1.5), rng.uniform(-0.8, 0.8), 20 * distance
        cos, sin = math.cos(yaw), math.sin(yaw)
        wall = [[0, -sin * side, cos, -offset * cos], [0, cos * side, sin, -offset * sin], [-side, 0, 0, 0]]
        builder.fixtures.append(Instance(Plate(), np.array([*wall, [0, 0, 0, 1]])))
        builder.occupied.insert(0, Footprint(-(offset + side) * cos, -(offset + side) * sin, cos, sin, side, side))


def _fit_table(builder: SceneBuilder) -> None:
    """Shrink the table top to a rectangle that contains the placed assets."""
    footprints, yaw = builder.get_footprints(), builder.rng.uniform(0, math.tau)
    axes = np.array([[math.cos(yaw), -math.sin(yaw)], [math.sin(yaw), math.cos(yaw)]])
    centers = np.array([(0.0, 0.0), *(footprint[:2] for footprint in footprints)]) @ axes
    radius = max([builder.length, *(math.hypot(each.half_length, each.half_width) for each in footprints)])
    low, high = ((centers * sign + 1.01 * radius).max(0) for sign in (-1, 1))
    low, high = (extent + builder.length * builder.rng.exponential(1, 2) for extent in (low, high))
    placement = np.eye(4)
    placement[:2, :2], placement[:2, 3] = axes * (low + high), axes @ (high - low) / 2
    builder.ground = Instance(Plate(), placement)


def _sample_distractor(builder: SceneBuilder) -> Asset:
    rng = builder.rng
    kind = rng.categorical(box=3, book=1.5, screen=0.6, drum=1.5, bottle=1.5, cup=1.5, blob=2.5, assembly=4, stack=0.5)
    width = rng.log_uniform(0.4, 1)
    sides = {
        "book": (1.5, 1.5 * width, rng.log_uniform(0.03, 0.3)),
        "screen": (2, rng.log_uniform(0.1, 0.5), 2 * width),
        "drum": (0.7 * width, 0.7 * width, rng.log_uniform(0.2, 1)),
        "bottle": (0.4 * width, 0.4 * width, 1),
        "cup": (0.8, 0.7, rng.log_uniform(0.3, 0.9)),
    }.get(kind, (1, width, rng.log_uniform(0.35, 1.1)))
    size = builder.length * rng.log_uniform(0.4, 1.5) * np.array(sides)
    toppled = kind in ("drum", "bottle", "assembly") and rng.bernoulli(0.25)
    shape = "box" if kind in ("book", "screen") else kind
    return builder.make_clutter(shape, size[[0, 2, 1]] if toppled else size, toppled=toppled)


def _place_adjacent(builder: SceneBuilder, asset: Asset) -> bool:
    """Move `asset` outward from a placed one until they no longer overlap. Labeled objects are the likeliest."""
    footprints, rng = builder.get_footprints(), builder.rng
    if not footprints:
        return False
    other = footprints[int(len(footprints) * rng.random() ** 2)]
    max_heading = 0.6 if rng.bernoulli(0.5) else math.pi  # half move toward the sensor, and occlude `other`
    heading, yaw = rng.uniform(-max_heading, max_heading), rng.uniform(0, math.tau)
    min_distance = min(other.half_length, other.half_width) + min(asset.size[:2]) / 2
    max_distance = math.hypot(other.half_length, other.half_width) + math.hypot(*asset.size[:2]) / 2
    return any(
        builder.place(asset, other.x + distance * math.cos(heading), other.y + distance * math.sin(heading), yaw)
        for distance in np.linspace(min_distance, max_distance, MAX_PLACEMENT_ATTEMPTS).tolist()
    )
