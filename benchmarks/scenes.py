"""Speed of the scene generator, rendering, sensor effects, mesh reduction and symmetry search, on the CPU."""

import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import trimesh
from torch import Tensor

from benchmarks.harness import Row, format_table, measure_call, parse_arguments
from ftorch import Mesh
from ftorch.cli.main import main
from ftorch.geometry.sensors import Sensor
from ftorch.synthesis import (
    SCENE_PRESETS,
    VEHICLES,
    Scenes,
    SensorEffects,
    add_sensor_effects,
    find_mesh_symmetries,
    make_random_shape,
    reduce_mesh,
    render_depth,
    vehicle,
)

CPU = torch.device("cpu")


def rows(device: torch.device, quick: bool) -> Iterator[Row]:
    yield from _measure_scenes()
    yield from _measure_rendering()
    yield from _measure_effects()
    yield from _measure_reduction(quick)
    yield from _measure_shapes()
    with tempfile.TemporaryDirectory() as output_directory:
        command = ["scenes", "builtin:car", "builtin:tank", "-o", output_directory, "--count", "64"]
        yield Row("`ftorch scenes`, 64 ground scenes, after imports", measure_call(partial(main, command), CPU))


def _make_meshes(preset: str) -> list[Mesh]:
    is_indoor = SCENE_PRESETS[preset].kind != "ground"
    meshes = [vehicle(name) for name in (VEHICLES[:2] if preset == "street" else VEHICLES[2:])]
    return [Mesh(mesh.label, mesh.vertices / 40, mesh.faces) for mesh in meshes] if is_indoor else meshes


def _measure_scenes() -> Iterator[Row]:
    for preset, config in SCENE_PRESETS.items():
        for count in (1, 64):
            scenes = Scenes(_make_meshes(preset), preset, count=count)
            work = f"`Scenes`, {preset}, {count} x {config.size[1]}x{config.size[0]}"
            yield Row(work, measure_call(partial(_generate_all, scenes), CPU))


def _generate_all(scenes: Scenes) -> None:
    for index in range(len(scenes)):
        scenes[index]


def _measure_rendering() -> Iterator[Row]:
    for preset in ("ground", "table"):
        scenes = Scenes(_make_meshes(preset), {"preset": preset, "objects": 4})
        target, size = scenes[0].target, scenes.config.size
        assert target is not None
        arguments = [scenes.meshes[label] for label in target["labels"]], target["poses"], scenes.sensor, size
        ours, peer = partial(render_depth, *arguments), partial(_render_with_trimesh, *arguments)
        assert torch.isclose(ours(), peer(), rtol=1e-3, equal_nan=True).float().mean() > 0.999
        work = f"`render_depth`, {len(arguments[0])} meshes, {size[1]}x{size[0]}"
        yield Row(work, measure_call(ours, CPU), "trimesh with Embree", measure_call(peer, CPU))


def _render_with_trimesh(meshes: list[Mesh], poses: Tensor, sensor: Sensor, size: tuple[int, int]) -> Tensor:
    parts = [trimesh.Trimesh(mesh.vertices, mesh.faces, process=False) for mesh in meshes]
    scene = trimesh.util.concatenate(
        [part.apply_transform(pose) for part, pose in zip(parts, poses.numpy(), strict=True)]
    )
    rays = sensor.ray_grid(size).view(-1, 3).numpy()
    points, pixels, _ = scene.ray.intersects_location(np.zeros_like(rays), rays, multiple_hits=False)
    depth = torch.full((len(rays),), torch.nan)
    depth[pixels] = sensor.project(torch.from_numpy(points).float())[2]
    return depth.view(1, *size)


def _measure_effects() -> Iterator[Row]:
    effects = SensorEffects(
        noise=0.002, quantum=0.002, triangulated=True, dropout=0.01, grazing_deg=8, mixed=0.2, jitter=0.7, baseline=0.07
    )
    for preset in ("ground", "table"):
        depth, sensor, *_ = Scenes(_make_meshes(preset), preset)[0]
        for count in (1, 64):
            call = partial(add_sensor_effects, depth.expand(count, -1, -1, -1), sensor, effects)
            yield Row(f"`add_sensor_effects`, {count} x {depth.shape[2]}x{depth.shape[1]}", measure_call(call, CPU))


def _measure_reduction(quick: bool) -> Iterator[Row]:
    for sections in (100,) if quick else (100, 700):
        torus = trimesh.creation.torus(1, 0.4, sections, sections)
        mesh = Mesh.from_arrays("torus", torus.vertices, torus.faces)
        yield Row(f"`reduce_mesh`, {len(mesh.faces):,} faces", measure_call(partial(reduce_mesh, mesh, 0.1), CPU))


def _measure_shapes() -> Iterator[Row]:
    yield Row(
        "`make_random_shape`, 64 shapes", measure_call(lambda: [make_random_shape(seed) for seed in range(64)], CPU)
    )
    for family in ("figurine", "bolt", "carton", "mug"):
        mesh = make_random_shape(0, family=family)
        yield Row(f"`find_mesh_symmetries`, a {family}", measure_call(partial(find_mesh_symmetries, mesh), CPU))


if __name__ == "__main__":
    options = parse_arguments(__doc__)
    print(format_table(rows(options.device, options.quick)))
