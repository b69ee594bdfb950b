"""Find built-in vehicles in synthetic LADAR scenes, score the result and draw it. Nothing is downloaded."""

import argparse
import sys
from pathlib import Path

import numpy as np

from ftorch.cli.detection import detect_batches
from ftorch.cli.evaluate import print_scores
from ftorch.cli.inputs import InputReader
from ftorch.cli.options import add_device_option
from ftorch.core.files import open_json_lines
from ftorch.core.outputs import OutputKind, check_outputs
from ftorch.draw.canvas import Picture, save_picture
from ftorch.draw.detections import draw_detections
from ftorch.io import RangeFolder, write_mesh, write_range_folder
from ftorch.io.writers.detections import format_detections
from ftorch.io.writers.range_folder import check_range_folder_output
from ftorch.matching.detector import RangeDetector
from ftorch.metrics import Evaluation
from ftorch.synthesis import Scenes, render_templates, vehicle

_VEHICLES = "carrier", "truck", "tank"
_SCENE_COUNT, _DRAWN_SCENE_COUNT = 24, 4
_SCENE_CONFIG = {"preset": "ground", "objects": (1, 3), "size": (48, 192), "look_down_deg": (3, 16)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("out/demo"), metavar="DIR", help="default: %(default)s")
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    mesh_paths = [args.out / "meshes" / f"{name}.ply" for name in _VEHICLES]
    model_path, results_path = args.out / "vehicles.pt", args.out / "detections.jsonl"
    picture_path, scene_directory = args.out / "detections.png", args.out / "scenes"
    # The user did not choose these names, so a model or a mesh of the same name is replaced only in an earlier demo.
    is_earlier_demo = all(map(Path.exists, mesh_paths))
    demo_output = OutputKind("the output of an earlier demo", lambda *_: is_earlier_demo)
    check_outputs({demo_output: [*mesh_paths, model_path, results_path, picture_path]})
    check_range_folder_output(scene_directory, _SCENE_COUNT)

    print(f"Rendering templates of {', '.join(_VEHICLES)}, and {_SCENE_COUNT} scenes to find them in", file=sys.stderr)
    meshes = [vehicle(name) for name in _VEHICLES]
    for mesh, path in zip(meshes, mesh_paths, strict=True):
        write_mesh(mesh, path)
    detector = RangeDetector(render_templates(meshes, views="ground")).to(args.device)
    detector.save(model_path)
    scenes = Scenes(meshes, _SCENE_CONFIG, count=_SCENE_COUNT)
    write_range_folder(scene_directory, (scenes[index] for index in range(_SCENE_COUNT)))

    dataset, reader = RangeFolder(scene_directory), InputReader()
    evaluation = Evaluation(dataset, detector.names)
    pictures: list[Picture] = []
    with open_json_lines(results_path) as write_records:
        for batch, detections in detect_batches(detector, [dataset], reader):
            write_records(format_detections(detections, detector.bank, batch))
            evaluation.update(batch, detections.to("cpu").to_dicts())
            for depth, image_detections in zip(batch.depth, detections.split(), strict=True):
                if len(pictures) < _DRAWN_SCENE_COUNT:
                    pictures.append(draw_detections(depth, batch.sensor, image_detections, detector.bank))
    save_picture(np.vstack(pictures), picture_path)
    print_scores(evaluation.compute())
    print(f"Look at {picture_path}. The meshes, model, scenes and results are beside it.", file=sys.stderr)
    return reader.exit_code
