"""How often matching pursuit finds occluded templates, beside OpenCV, and how often it finds absent ones."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

import ftorch
from benchmarks.pursuit_scenes import Scene, SceneGenerator, load_photos

Placements = list[tuple[int, int, int]]
Finder = Callable[[Scene], Placements]

MARGIN = 18  # a template has 19 x 19 positions in a small scene


def match_with_pursuit(scene: Scene, **options) -> Placements:
    atoms = ftorch.matching_pursuit(scene.image[None, None], scene.templates, **options).atoms
    return [(index, x, y) for index, (x, y) in zip(atoms.templates.tolist(), atoms.xy.tolist(), strict=True)]


def match_with_opencv(scene: Scene) -> Placements:
    maps = np.stack([cv2.matchTemplate(scene.image.numpy(), t.numpy(), cv2.TM_CCOEFF_NORMED) for t in scene.templates])
    index, y, x = np.unravel_index(maps.argmax(), maps.shape)
    return [(index, x, y)]


def format_recall(scenes: list[Scene], find: Finder) -> str:
    """The fraction of the templates present that are found within one pixel."""
    hits = [
        any(index == true_index and max(abs(x - u), abs(y - v)) <= 1 for index, x, y in placements)
        for scene in scenes
        for placements in [find(scene)]
        for true_index, u, v in scene.truth
    ]
    return f"{np.mean(hits):.0%}"


def format_false_alarm_rate(scenes: list[Scene], find: Finder) -> str:
    """The fraction of the scenes in which anything is found."""
    return f"{np.mean([bool(find(scene)) for scene in scenes]):.0%}"


def measure_occlusion(generator: SceneGenerator, scene_count: int) -> Iterator[list]:
    finders = {
        "`steps=1`": partial(match_with_pursuit, steps=1),
        "Stopping rule": match_with_pursuit,
        "Lowest cost": partial(match_with_pursuit, steps=1, exhaustive=True, second_look=False),
        "`offset=True`": partial(match_with_pursuit, steps=1, offset=True),
        "OpenCV": match_with_opencv,
    }
    yield ["Template", "Image", "Occluded", *finders]
    for size, side, occluded_fractions in (
        (12, 12 + MARGIN, (0, 0.3, 0.5)),
        (16, 16 + MARGIN, (0, 0.3, 0.5)),
        (16, 96, (0.3, 0.5)),
    ):
        for occluded_fraction in occluded_fractions:
            scenes = [generator.make_occluded_scene(size, side, 0.01, occluded_fraction) for _ in range(scene_count)]
            yield [size, side, f"{occluded_fraction:.0%}", *(format_recall(scenes, find) for find in finders.values())]


def measure_overlap(generator: SceneGenerator, scene_count: int) -> Iterator[list]:
    yield ["Template", "Noise", "`steps=3`", "Stopping rule"]
    for size, noise in ((12, 0.02), (16, 0.02)):
        scenes = [generator.make_stacked_scene(size, size + MARGIN, noise) for _ in range(scene_count)]
        yield [
            size,
            noise,
            format_recall(scenes, partial(match_with_pursuit, steps=3)),
            format_recall(scenes, match_with_pursuit),
        ]


def measure_false_alarms(generator: SceneGenerator, scene_count: int) -> Iterator[list]:
    powers = (0.1, 0.25, 1, 2)
    yield ["Template", "Image", *(f"p = {p}" for p in powers)]
    for size, side in ((6, 32), (12, 40), (16, 128), (32, 44)):
        scenes = [generator.make_empty_scene(size, side, noise=0.01 * (index % 3)) for index in range(scene_count)]
        yield [size, side, *(format_false_alarm_rate(scenes, partial(match_with_pursuit, p=p)) for p in powers)]


def measure_large_photos(generator: SceneGenerator, scene_count: int) -> Iterator[list]:
    yield ["Template", "Image", "p = 0.25"]
    for size in (12, 16):
        yield [
            size,
            400,
            format_false_alarm_rate(
                [generator.make_empty_scene(size, 400, 0.01 * (index % 3)) for index in range(scene_count)],
                match_with_pursuit,
            ),
        ]


def main() -> None:
    tables = {
        table.__name__.removeprefix("measure_"): table
        for table in (measure_occlusion, measure_overlap, measure_false_alarms, measure_large_photos)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of public data sets (default: synthetic textures)")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--scenes", type=int, default=100, help="for each figure")
    parser.add_argument("--seed", type=int, default=2024)
    args = parser.parse_args()
    photos = load_photos(args.data)
    for name in args.tables:
        for index, row in enumerate(tables[name](SceneGenerator(photos, args.seed), args.scenes)):
            print(
                "| " + " | ".join(map(str, row)) + " |" + ("" if index else "\n" + "|--:" * len(row) + "|"), flush=True
            )
        print()


if __name__ == "__main__":
    with torch.inference_mode():
        main()
