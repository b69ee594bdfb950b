"""A task: a few random shapes to search for, and scenes of them among look-alikes, as one kind of sensor sees them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from ftorch.core.checks import check_choice
from ftorch.geometry.mesh import Mesh
from ftorch.io import RangeSample
from ftorch.synthesis import Scenes, SensorEffects, add_sensor_effects, make_random_shape, render_depth, scene_config

SEARCHED_COUNT = 2
_VEHICLE_PERIODS = {"basic": 3, "artifacts": 5}  # one task in this many has vehicles
_SMALL_OBJECT_SCENES = {
    "basic": ("kinect", "bin", "kinect", "bin", "kinect", "kinect", "bin", "isolated"),
    "artifacts": ("kinect", "bin", "kinect", "isolated", "kinect", "kinect", "isolated", "kinect", "kinect"),
    "household": ("kinect", "kinect", "isolated") * 3,
}
_HOUSEHOLD_FAMILIES = ("carton", "carton", "can"), ("figurine", "figurine", "drill", "household", "household")
_CAR_SCENES, _LARGE_VEHICLE_SCENES = ("street", "street", "ground"), ("ground", "ground", "ground", "street")
_VEHICLE_SCENE_COUNT, _MAX_CAR_LENGTH = 24, 5.2


@dataclass(frozen=True)
class Task:
    """The objects of a series of scenes.

    Attributes:
        meshes: The `SEARCHED_COUNT` searched ones, and then the distractors.
        views: The preset of their bank.
        has_vehicles: Whether the meshes are vehicles.
        variant: `"basic"`; `"artifacts"`, which adds errors that keep a right pose from fitting closely (ripple, warped
            tables, sinking, deformation, and scans that lack much of the surface); or `"household"`, which adds larger
            size errors too, and searches for a carton or a can, since those resemble clutter most.
    """

    meshes: list[Mesh]
    views: str
    has_vehicles: bool
    variant: str

    @property
    def has_artifacts(self) -> bool:
        """Whether the scenes have the errors of the variant `"artifacts"`."""
        return self.variant != "basic"


def make_task(index: int, variant: str, rng: Generator) -> Task:
    """Draw the meshes. Small objects get similar sizes, and two distractors are scaled copies of the searched ones."""
    check_choice(variant, "variant", tuple(_SMALL_OBJECT_SCENES))
    if variant in _VEHICLE_PERIODS and index % _VEHICLE_PERIODS[variant] == 0:
        vehicles = [make_random_shape(int(seed), family="vehicle") for seed in rng.integers(1 << 40, size=24)]
        lengths = np.array([mesh.extents[0] for mesh in vehicles])
        length = rng.uniform(3.7, 4.8) if rng.random() < 0.45 or variant == "artifacts" else lengths[0]
        similar = np.argsort(np.abs(np.log(lengths / length) + rng.normal(0, 0.06, len(lengths))))[:6]
        views = "sphere" if rng.random() < 0.12 else "ground"
        return Task([vehicles[row] for row in similar], views, has_vehicles=True, variant=variant)
    families: list[str | None] = [None] * (2 * SEARCHED_COUNT)
    if variant == "household":
        families[:SEARCHED_COUNT] = [str(rng.choice(choices)) for choices in _HOUSEHOLD_FAMILIES]
    seeds = rng.integers(1 << 40, size=len(families))
    meshes = [make_random_shape(int(seed), family=family) for seed, family in zip(seeds, families, strict=True)]
    meshes = [_scale_mesh(mesh, meshes[0].radius / mesh.radius * rng.uniform(0.8, 1.25)) for mesh in meshes]
    copies = [_scale_mesh(mesh, rng.uniform(1.2, 1.5) ** rng.choice([-1, 1])) for mesh in meshes[:SEARCHED_COUNT]]
    views = "table" if rng.random() < 0.2 else "sphere"
    return Task([*meshes, *copies], views, has_vehicles=False, variant=variant)


def iterate_scenes(task: Task, rng: Generator) -> Iterator[RangeSample]:
    """The task's scenes. Their targets' `labels` index `task.meshes`."""
    vehicle_kinds = cycle(_CAR_SCENES if task.meshes[0].extents[0] < _MAX_CAR_LENGTH else _LARGE_VEHICLE_SCENES)
    vehicle_count = _VEHICLE_SCENE_COUNT // (1 if task.views == "ground" else 3)
    small_kinds = _SMALL_OBJECT_SCENES[task.variant]
    for number, kind in enumerate(islice(vehicle_kinds, vehicle_count) if task.has_vehicles else small_kinds):
        searched, others = np.arange(SEARCHED_COUNT), np.arange(SEARCHED_COUNT, len(task.meshes))
        if kind == "bin":
            labels = [number % 3 % SEARCHED_COUNT] if rng.random() < 0.7 else [*searched, rng.choice(others)]
        else:
            labels = [*searched, *searched, *rng.choice(others, {"street": 4, "ground": 1}.get(kind, 2), replace=False)]
        meshes = [replace(task.meshes[label], label=str(position)) for position, label in enumerate(labels)]
        settings = (_draw_vehicle_settings if task.has_vehicles else _draw_camera_settings)(kind, task, rng)
        sample = Scenes(meshes, scene_config(settings), count=1, seed=int(rng.integers(1 << 60)))[0]
        target = dict(sample.target or {})
        if kind == "isolated":
            visible = [meshes[label] for label in target["labels"]]
            sample = _remove_background(sample, visible, target["poses"], rng, has_artifacts=task.has_artifacts)
        yield sample._replace(target=target | {"labels": torch.tensor(labels)[target["labels"]]})


def _scale_mesh(mesh: Mesh, factor: float) -> Mesh:
    return Mesh(f"{mesh.label}_{factor:.3f}", mesh.vertices * np.float32(factor), mesh.faces)


def _draw_camera_settings(kind: str, task: Task, rng: Generator) -> dict[str, Any]:
    focal_length = float(rng.uniform(520, 1100))
    diameter_pixels = math.exp(
        rng.uniform(math.log(65 if kind == "bin" else 45), math.log(220 if kind == "bin" else 300))
    )
    distance = 2 * task.meshes[0].radius * focal_length / diameter_pixels
    settings = {
        "preset": "bin" if kind == "bin" else "kinect",
        "pixel_angles": (1 / focal_length, 1 / focal_length),
        "distance": (0.9 * distance, 1.1 * distance),
        "size_change": float(rng.choice([0.005, 0.02, 0.04])),
    }
    # Many cameras resolve less than their pixels do, so every effect may be several pixels wide.
    scale = float(rng.uniform(1, np.clip(diameter_pixels / 80, 1.2, 2.6)))
    footprint = scale * distance / focal_length
    if kind == "bin":
        return settings | {"objects": (4, 30), "ripple": (0, footprint * task.has_artifacts)}
    settings |= {"blur": (0.5, 2.2 * scale), "dilation": (0, 2.4 * scale), "waviness": (0.3, 1.2 * scale)}
    settings |= {"edge_dropout": (0, 4 * scale), "noise": (0.1 * footprint, footprint), "quantum": (0, 2.2 * footprint)}
    settings |= {"bias": (0, 2 * footprint), "clutter": (2, 20)}
    if task.has_artifacts:
        settings |= {"bias": (0, 5 * footprint), "ripple": (0.3 * footprint, 2.2 * footprint)}
        settings |= {"quantum": (0, footprint), "shape_change": 0.02}
    else:
        settings |= {"ripple": (0, 0), "sinking": 0, "stacked": 0}
    if task.variant == "household":
        settings |= {"size_change": rng.uniform(0.02, 0.08), "sinking": 0.22, "stacked": 0.2, "clutter": (0, 10)}
    stable_poses = 0.7 * (task.views == "sphere")
    return settings | {"objects": (3, 10), "stable_poses": stable_poses, "industrial": 0.15, "look_down_deg": (12, 88)}


def _draw_vehicle_settings(kind: str, task: Task, rng: Generator) -> dict[str, Any]:
    if kind == "ground":
        return {"preset": "ground", "size": (48, 200), "objects": (2, 5), "look_down_deg": (1, 18)}
    beam_angle = math.radians(rng.choice([0.35, 0.42, 0.42, 0.7, 1.33]))
    size = round(math.radians(27) / beam_angle), 512
    settings = {"preset": "street", "objects": (5, 16), "size": size, "pixel_angles": (math.radians(0.18), beam_angle)}
    return settings | {"shape_change": 0.06 * task.has_artifacts}


def _remove_background(
    sample: RangeSample, meshes: list[Mesh], poses: torch.Tensor, rng: Generator, *, has_artifacts: bool
) -> RangeSample:
    """The objects alone, as in a segmented image or a turntable scan, which loses returns at oblique angles."""
    depth = render_depth(meshes, poses, sample.sensor, (sample.depth.shape[1], sample.depth.shape[2]))
    footprint = float(depth.nanmedian().nan_to_num()) * sample.sensor.pixel_angles[0]
    effects = SensorEffects(
        noise=footprint * rng.uniform(0, 0.5),
        grazing_deg=rng.uniform(0, 25),
        patches=rng.uniform(0, 0.1),
        dropout=0.3 * rng.random() ** 3,
    )
    if has_artifacts:  # a laser line triangulates at up to 30 degrees, and so casts wide shadows
        baseline = float(depth.nanmedian().nan_to_num()) * rng.uniform(-0.5, 0.5)
        effects = replace(effects, baseline=baseline, grazing_deg=rng.uniform(10, 42), patches=0.3 * rng.random() ** 2)
    generator = torch.Generator().manual_seed(int(rng.integers(1 << 60)))
    return sample._replace(depth=add_sensor_effects(depth[None], sample.sensor, effects, generator=generator)[0])
