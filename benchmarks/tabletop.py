"""Kinect-like depth of the real arrangements in Linemod-Occluded, whose poses and meshes are public."""

import json
from pathlib import Path

import numpy as np
import torch
import trimesh

from ftorch import Mesh, PinholeSensor
from ftorch.io import RangeSample, load_meshes
from ftorch.io.samples import MIN_VISIBLE_FRACTION, make_target
from ftorch.synthesis import SensorEffects, add_sensor_effects, render_depth

KINECT = PinholeSensor(fx=572.4, fy=573.6, cx=325.3, cy=242.0)
VGA = (480, 640)
EFFECTS = SensorEffects(
    noise=0.0015, quantum=0.003, triangulated=True, patches=0.005, grazing_deg=10, mixed=0.2, jitter=0.8, baseline=0.075
)
DISTRACTOR_COUNT = 24


def render_arrangements(root: Path, count: int | None = None) -> list[RangeSample]:
    """Each frame's objects at their true poses, on a table, among random solids that hide parts of them."""
    meshes = {mesh.label: mesh for mesh in load_meshes(sorted(root.glob("models/*.ply")), units="mm")}
    frames = json.loads(next(root.glob("test/*/scene_gt.json")).read_text())
    return [
        _render_frame([meshes[f"obj_{o['obj_id']:06d}"] for o in objects], objects, int(n))
        for n, objects in list(frames.items())[:count]
    ]


def _render_frame(meshes: list[Mesh], objects: list[dict], seed: int) -> RangeSample:
    poses = np.tile(np.eye(4), (len(objects), 1, 1))
    left, _, right = np.linalg.svd(np.reshape([annotation["cam_R_m2c"] for annotation in objects], (-1, 3, 3)))
    poses[:, :3, :3], poses[:, :3, 3] = (
        left @ right,
        np.array([annotation["cam_t_m2c"] for annotation in objects]) / 1000,
    )
    table = _estimate_table_pose(meshes, poses)
    scene = [*meshes, _make_environment((np.linalg.inv(table) @ poses)[:, :2, 3], np.random.default_rng(seed))]
    exact = render_depth(scene, torch.from_numpy(np.concatenate([poses, table[None]])), KINECT, VGA)
    visible = [
        _measure_visible_fraction(mesh, torch.from_numpy(pose), exact) for mesh, pose in zip(meshes, poses, strict=True)
    ]
    depth = add_sensor_effects(exact[None], KINECT, EFFECTS, generator=torch.Generator().manual_seed(seed))[0]
    target = make_target(
        [mesh.label for mesh in meshes], poses, visible, [fraction < MIN_VISIBLE_FRACTION for fraction in visible]
    )
    return RangeSample(depth, KINECT, torch.eye(4, dtype=torch.float64), f"{seed:06d}.png", target)


def _estimate_table_pose(meshes: list[Mesh], poses: np.ndarray) -> np.ndarray:
    """A frame with z up, on the plane that most objects stand on."""
    up = np.median(poses[:, :3, 2], axis=0)
    table = trimesh.geometry.align_vectors([0, 0, 1], up)
    lowest = [
        (mesh.vertices @ pose[:3, :3].T + pose[:3, 3]) @ table[:3, 2] for mesh, pose in zip(meshes, poses, strict=True)
    ]
    center = poses[:, :3, 3].mean(0)
    table[:3, 3] = center + table[:3, 2] * (np.median([heights.min() for heights in lowest]) - center @ table[:3, 2])
    return table


def _make_environment(occupied: np.ndarray, rng: np.random.Generator) -> Mesh:
    """The table, the floor, and solids of the objects' size where there is room."""
    parts = [
        trimesh.creation.box(bounds=[[-half, -half, top - 0.02], [half, half, top]])
        for half, top in ((0.7, 0), (3, -0.7))
    ]
    while len(parts) < DISTRACTOR_COUNT + 2:
        position, sides = rng.uniform(-0.6, 0.6, 2), rng.uniform(0.04, [0.14, 0.14, 0.2])
        if np.linalg.norm(occupied - position, axis=1).min() > 0.12:
            solid = [trimesh.creation.box(), trimesh.creation.cylinder(0.5, 1), trimesh.creation.icosphere(2, 0.5)][
                len(parts) % 3
            ]
            rotation = trimesh.transformations.rotation_matrix(rng.uniform(0, np.pi), [0, 0, 1])
            parts.append(
                solid.apply_scale(sides).apply_transform(rotation).apply_translation([*position, sides[2] / 2])
            )
    merged = trimesh.util.concatenate(parts)
    return Mesh.from_arrays("furniture", merged.vertices, merged.faces)


def _measure_visible_fraction(mesh: Mesh, pose: torch.Tensor, exact: torch.Tensor) -> float:
    padded_sensor = PinholeSensor(KINECT.fx, KINECT.fy, KINECT.cx + 200, KINECT.cy + 200)
    isolated = render_depth([mesh], pose[None], padded_sensor, (VGA[0] + 400, VGA[1] + 400))
    return float((isolated[:, 200:-200, 200:-200] < exact + 0.002).sum() / isolated.isfinite().sum().clamp(min=1))
