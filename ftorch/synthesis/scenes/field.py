"""Open country, seen from afar."""

import math

import numpy as np

from ftorch.synthesis.scenes.builder import MAX_PLACEMENT_ATTEMPTS, Footprint, SceneBuilder
from ftorch.synthesis.scenes.camera import CameraSampler
from ftorch.synthesis.scenes.terrain import make_terrain


def arrange_field(builder: SceneBuilder) -> None:
    """Place objects among bushes, trees, rocks, walls, poles and crates."""
    config, rng = builder.config, builder.rng
    slope, slope_direction = math.tan(math.radians(rng.uniform(*config.slope_deg))), rng.uniform(0, math.tau)
    gradient = slope * math.cos(slope_direction), slope * math.sin(slope_direction)
    camera = CameraSampler(builder, slope=gradient[0])
    roughness = builder.sample_roughness()
    grass_height = roughness * builder.length * rng.uniform(0, 4) * rng.bernoulli(0.5)
    builder.ground = make_terrain(rng, camera.distance, slope=gradient, roughness=roughness, grass_height=grass_height)
    camera.set_camera()
    for _ in range(rng.discrete_uniform(*config.objects)):
        asset = builder.sample_object()
        any(builder.place(asset, *camera.sample_object_position()) for _ in range(MAX_PLACEMENT_ATTEMPTS))
    for footprint in builder.get_footprints():
        if rng.bernoulli(config.occluded):
            _add_occluder(builder, footprint, camera)
    vegetation_weight = rng.log_uniform(0.3, 4)
    for _ in range(rng.discrete_uniform(*config.clutter)):
        x, y = camera.sample_position(1.3, 0.5)
        _add_clutter(builder, x, y, vegetation_weight)


def _add_occluder(builder: SceneBuilder, target: Footprint, camera: CameraSampler) -> None:
    """Place clutter between `target` and the sensor."""
    rng = builder.rng
    size = builder.length * rng.uniform([0.25, 0.25, 0.2], [0.7, 0.7, 0.6])
    if rng.bernoulli(0.75):
        asset = builder.make_bush(size)
    else:
        asset = builder.make_clutter(rng.categorical(box=2, blob=1, fence=1), 0.7 * size)
    heading = math.atan2(-target.y, camera.x - target.x)
    cos, sin = math.cos(heading), math.sin(heading)
    for _ in range(MAX_PLACEMENT_ATTEMPTS):
        forward = target.half_length + builder.length * rng.uniform(0.1, 1.2)
        lateral = target.half_length * rng.uniform(-1, 1)
        if builder.place(asset, target.x + (forward * cos - lateral * sin), target.y + (forward * sin + lateral * cos)):
            return


def _add_clutter(builder: SceneBuilder, x: float, y: float, vegetation_weight: float) -> None:
    length, rng, sample_size = builder.length, builder.rng, builder.rng.log_uniform
    vegetation = {"bush": 3 * vegetation_weight, "tree": 0.6 * vegetation_weight}
    kind = rng.categorical(**vegetation, rock=1, crate=2, distractor=2, wall=0.8, pole=1, house=0.3)
    if kind == "tree":
        builder.place_tree(x, y, length * sample_size(0.8, 2.2))
    elif kind in ("bush", "rock"):
        size = length * sample_size(0.2, 1.1) * np.array([1, sample_size(0.7, 1.2), sample_size(0.45, 1.1)])
        z = -rng.uniform(0.05, 0.4) * size[2]
        builder.place(builder.make_bush(size) if kind == "bush" else builder.make_clutter("blob", size), x, y, z=z)
    elif kind == "distractor":
        size = np.array(builder.sample_object().size) * rng.uniform(0.65, 1.25, 3)
        builder.place(builder.make_clutter(rng.categorical(box=4, stack=2, assembly=1, blob=1), size), x, y)
    else:
        thickness = sample_size(0.02, 0.07)
        shape, sides = {
            "crate": (
                rng.categorical(box=4, drum=1, stack=1),
                (sample_size(0.15, 1), sample_size(0.15, 0.8), sample_size(0.15, 0.9)),
            ),
            "wall": (rng.categorical(box=2, fence=1), (sample_size(1, 5), thickness, sample_size(0.15, 0.6))),
            "pole": ("drum", (thickness, thickness, sample_size(0.4, 1.8))),
            "house": (
                rng.categorical(box=1, house=1),
                (sample_size(1.2, 3), sample_size(0.9, 1.8), sample_size(0.6, 1.4)),
            ),
        }[kind]
        builder.place(builder.make_clutter(shape, length * np.array(sides)), x, y)
