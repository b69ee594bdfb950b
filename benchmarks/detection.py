"""Speed of the whole detector, ICP included, as a module and as a command.

With `--data`, the drill, the eight objects, the LADAR images and the LiDAR turn are real ones. Else they are synthetic.
"""

import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch

import ftorch
from benchmarks import linemod, point_pairs
from benchmarks.harness import (
    OpRecorder,
    Row,
    Timing,
    call_without_kernels,
    format_table,
    measure_call,
    parse_arguments,
)
from benchmarks.tabletop import render_arrangements
from ftorch import Mesh, RangeDetector
from ftorch.io import RangeBatch, collate_ranges, load_meshes, open_dataset, read_range, write_range_folder
from ftorch.matching.proposals.preprocessing import RangeImages
from ftorch.ops.registry import IMPLEMENTATIONS
from ftorch.synthesis import VEHICLES, Scenes, vehicle

LIDAR_SCAN = {"preset": "street", "size": (64, 2048), "pixel_angles": (math.tau / 2048, math.radians(0.42))}
FULL_HD = {"preset": "table", "size": (1080, 1920), "pixel_angles": (1 / 1400, 1 / 1400), "distance": (0.7, 1.5)}


def rows(device: torch.device, quick: bool, data: Path | None = None) -> Iterator[Row]:
    yield from _measure_one_object(device, quick, data)
    yield _measure_eight_objects(device, data)
    yield from _measure_vehicles(device, quick, data)
    yield from _measure_lidar(device, data)
    if not quick:
        yield from _measure_many_templates(device)


def _measure_one_object(device: torch.device, quick: bool, data: Path | None) -> Iterator[Row]:
    mesh = _load_meshes(data, "bop/driller/models", "mm", _make_toy_vehicles(1))[0]
    batch = (
        _load_images(data, "bop/driller", 5)
        if data
        else _render_scenes([mesh], {"preset": "table", "distance": (0.7, 1.3)}, 5)
    )
    for views in ("table", "sphere"):
        detector = _make_detector([mesh], views, device)
        with _use_one_thread():
            timing = _time_single_images(detector, batch)
        work = f"`RangeDetector`, 1 x 640x480, one object, `{views}` views"
        if linemod.AVAILABLE and not quick:
            peer_timing, matched = linemod.time_matching(mesh, detector.bank.rotations, batch.depth, batch.sensor)
            assert matched or not data, "LINEMOD found nothing, so its time means nothing"
            yield Row(
                f"{work}, one thread", timing, "LINEMOD, matching alone", _divide_timing(peer_timing, len(batch.depth))
            )
        else:
            yield Row(f"{work}, one thread", timing)
    timing = _time_single_images(detector, batch)
    yield Row(work, timing, *_time_exhaustive(detector, batch))
    if point_pairs.AVAILABLE and not quick:
        peer = partial(point_pairs.PointPairDetector([mesh]), batch.depth[:1], batch.sensor)
        yield Row(work, timing, "OpenCV's PPF with ICP", measure_call(peer, torch.device("cpu")))
    static = detector.to_static(batch.sensor, size=batch.depth.shape[2:])
    static_timing = measure_call(partial(static, batch.depth[:1].to(device)), device)
    yield Row("`StaticDetector`, 1 x 640x480, one object", static_timing, "`RangeDetector`", timing)
    track = partial(ftorch.PoseTracker(detector, detection_interval=10**6), batch.depth[:1].to(device), batch.sensor)
    yield Row("`PoseTracker`, 1 x 640x480, one object", measure_call(track, device), "`RangeDetector`", timing)
    if device.type == "cuda" or not quick:
        yield Row("`RangeDetector`, 64 x 640x480, one object", _time_batch(detector, batch, 64))
    if device.type == "cuda":
        yield from _measure_kernels(detector, batch)
    yield Row(
        "`RangeDetector`, 1 x 1920x1080, one object", _time_single_images(detector, _render_scenes([mesh], FULL_HD, 2))
    )
    pile = _render_scenes([mesh], {"preset": "bin", "objects": (30, 30), "industrial": 1}, 2)
    yield Row("`RangeDetector`, 1 x 640x480, a pile of 30", _time_single_images(detector, pile))


@torch.no_grad()
def _measure_kernels(detector: RangeDetector, batch: RangeBatch) -> Iterator[Row]:
    """Each step of one call that has a kernel, beside its reference implementation under `torch.compile`."""
    with OpRecorder() as recorder:
        detector.run_pass(detector.preprocessor(RangeImages(batch.depth.to(detector.bank.device), batch.sensor)))
    for name, (op, args) in recorder.calls.items():
        calls = partial(op, *args), partial(call_without_kernels, partial(torch.compile(IMPLEMENTATIONS[name]), *args))
        ours, theirs = (measure_call(call, detector.bank.device, seconds=0.2) for call in calls)
        yield Row(f"`{name}`, {len(batch.depth)} frames", ours, "its reference, compiled", theirs)


def _measure_eight_objects(device: torch.device, data: Path | None) -> Row:
    meshes = _load_meshes(data, "bop/lmo_photos/models", "mm", _make_toy_vehicles(8))
    batch = (
        collate_ranges(render_arrangements(data / "bop/lmo_photos", 4))[0]
        if data
        else _render_scenes(meshes, "table", 4)
    )
    single_timings = [astuple(_time_single_images(_make_detector([mesh], "table", device), batch)) for mesh in meshes]
    mean = Timing(*map(statistics.mean, zip(*single_timings, strict=True)))
    timing = _time_single_images(_make_detector(meshes, "table", device), batch)
    return Row("`RangeDetector`, 1 x 640x480, eight objects", timing, "one of them alone, on average", mean)


def _measure_vehicles(device: torch.device, quick: bool, data: Path | None) -> Iterator[Row]:
    meshes = _load_meshes(data, "ladar/meshes", "m", [vehicle(name) for name in VEHICLES[2:]])
    detector = _make_detector(meshes, "paper", device)
    small = _load_images(data, "ladar/clear", 8) if data else _render_scenes(meshes, {"size": (32, 120)}, 8)
    large = _load_images(data, "ladar/hard", 16) if data else _render_scenes(meshes, {"size": (48, 200)}, 16)
    yield Row("`RangeDetector`, 1 x 120x32, 5,400 templates", _time_single_images(detector, small))
    yield Row("`RangeDetector`, 64 x 120x32, 5,400 templates", _time_batch(detector, small, 64))
    timing, detector.exhaustive = _time_batch(detector, large, 16), True
    yield Row(
        "`RangeDetector`, 16 x 200x48, 5,400 templates", timing, "`exhaustive=True`", _time_batch(detector, large, 16)
    )
    detector.exhaustive, detector.method = False, "paper"
    yield Row("`RangeDetector`, 1 x 120x32, the paper's method", _time_single_images(detector, small))
    detector.method = "default"
    yield _measure_command(detector, Scenes(meshes, {"size": (48, 200)}, count=100 if quick else 1000))


def _measure_command(detector: RangeDetector, scenes: Scenes) -> Row:
    device = detector.bank.device
    with tempfile.TemporaryDirectory() as directory:
        write_range_folder(Path(directory, "images"), (scenes[index] for index in range(len(scenes))))
        detector.save(Path(directory, "model.pt"))
        (batch,) = collate_ranges(open_dataset(Path(directory, "images")))
        arguments = ["detect", "images", "--model", "model.pt", "--device", str(device), "-o", "found.jsonl"]
        timing = measure_call(
            partial(subprocess.run, [sys.executable, "-m", "ftorch", *arguments], cwd=directory, check=True), device
        )
        peer_timing = _time_batch(detector, batch, len(scenes))
    return Row(
        f"`ftorch detect`, {len(scenes):,} files of 200x48, start-up included",
        timing,
        "the module, in memory",
        peer_timing,
    )


def _measure_lidar(device: torch.device, data: Path | None) -> Iterator[Row]:
    meshes = _load_meshes(data, "meshes/cars", "m", [vehicle(name) for name in VEHICLES[:3]])
    scan = data / "formats/kitti_full_scan_000000.bin" if data else None
    batch = collate_ranges([read_range(scan)])[0] if scan else _render_scenes(meshes, LIDAR_SCAN, 2)
    detector = _make_detector(meshes, "ground", device)
    yield Row("`RangeDetector`, 1 x a 64-beam turn, three cars", _time_single_images(detector, batch))
    yield Row("`RangeDetector`, 64 x a 64-beam turn, three cars", _time_batch(detector, batch, 64))
    if scan:
        yield Row("`read_range`, a 64-beam turn", measure_call(partial(read_range, scan), torch.device("cpu")))


def _measure_many_templates(device: torch.device) -> Iterator[Row]:
    for count in (1, 13):
        meshes = _make_toy_vehicles(count)
        work = f"`RangeDetector`, 1 x 640x480, {count} x 4,000 templates"
        yield Row(
            work, _time_single_images(_make_detector(meshes, "sphere", device), _render_scenes(meshes[:1], "table", 2))
        )


def _make_toy_vehicles(count: int) -> list[Mesh]:
    """Built-in vehicles at 12 to 24 cm."""
    shapes = [vehicle(VEHICLES[-1 - index % len(VEHICLES)]) for index in range(count)]
    lengths = torch.linspace(0.24, 0.12, count).tolist()
    pairs = enumerate(zip(shapes, lengths, strict=True))
    return [Mesh(f"toy{n}", mesh.vertices * (length / mesh.extents.max()), mesh.faces) for n, (mesh, length) in pairs]


def _load_meshes(data: Path | None, directory: str, units: str, fallback: list[Mesh]) -> list[Mesh]:
    return load_meshes(sorted((data / directory).glob("*.ply")), units=units) if data else fallback


def _load_images(data: Path, directory: str, count: int) -> RangeBatch:
    dataset = open_dataset(data / directory)
    return collate_ranges(dataset[index] for index in range(count))[0]


def _render_scenes(meshes: list[Mesh], config: str | dict, count: int) -> RangeBatch:
    scenes = Scenes(meshes, config, count=count, seed=11)
    return collate_ranges(scenes[index] for index in range(count))[0]


def _make_detector(meshes: list[Mesh], views: str, device: torch.device) -> RangeDetector:
    return RangeDetector(ftorch.render_templates(meshes, views=views)).to(device)


def _time_single_images(detector: RangeDetector, batch: RangeBatch) -> Timing:
    """The mean over the batch's images of a call with one."""
    images = batch.depth.to(detector.bank.device).split(1)
    return _divide_timing(
        measure_call(lambda: [detector(image, batch.sensor) for image in images], images[0].device), len(images)
    )


def _time_batch(detector: RangeDetector, batch: RangeBatch, count: int) -> Timing:
    depth = batch.depth[torch.arange(count) % len(batch.depth)].to(detector.bank.device)
    return measure_call(partial(detector, depth, batch.sensor), depth.device)


def _time_exhaustive(detector: RangeDetector, batch: RangeBatch) -> tuple[str, Timing]:
    detector.exhaustive = True
    timing, detector.exhaustive = _time_single_images(detector, batch), False
    return "`exhaustive=True`", timing


def _divide_timing(timing: Timing, images: int) -> Timing:
    """Per image. The first image bears what the first pass cost beyond a warm one."""
    warm = timing.warm_ms / images
    return Timing(max(warm, timing.first_ms - timing.warm_ms + warm), warm, timing.peak_mb)


@contextmanager
def _use_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    print(format_table(rows(arguments.device, arguments.quick, arguments.data)))
