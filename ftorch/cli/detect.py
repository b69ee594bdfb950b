"""Find a model's objects in range images and point clouds, and write one JSON line for each."""

import argparse

from ftorch.cli.detection import add_detection_options, detect_batches, load_detector
from ftorch.cli.formats import FORMATS
from ftorch.cli.inputs import InputReader
from ftorch.cli.options import add_output_options
from ftorch.cli.outputs import make_overlay_paths
from ftorch.core.outputs import PICTURE, check_outputs
from ftorch.draw.canvas import save_picture
from ftorch.draw.detections import draw_detections
from ftorch.io import open_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, a range folder, a BOP root or a KITTI root")
    add_detection_options(parser)
    parser.add_argument("--min-score", type=float, help="drop lower scores (default: 0.5, or 0.6 for --method paper)")
    parser.add_argument("--track", action="store_true", help="follow objects through each directory's images, in order")
    add_output_options(parser)
    formats = "bop: the challenge's CSV, to -o FILE; kitti: a label file for each scan, to -o DIR (default: jsonl)"
    parser.add_argument("--format", choices=FORMATS, default="jsonl", help=formats)


def run(args: argparse.Namespace) -> int:
    reader, datasets = InputReader(), []
    for path in args.inputs:
        with reader.skip_errors():
            datasets.append(open_dataset(path, sensor=args.sensor, depth_units=args.depth_units, truth=False))
    if not datasets:
        return reader.exit_code
    paths = [path for dataset in datasets for path in dataset.paths]
    overlays = make_overlay_paths(paths, args.overlay)
    output = FORMATS[args.format](args.output, paths)
    check_outputs({output.kind: output.files, PICTURE: overlays.values()}, inputs=[args.model, args.sensor, *paths])
    detector = load_detector(args)
    with output.open(detector.bank) as write_batch:
        for batch, detections in detect_batches(detector, datasets, reader, track=args.track):
            write_batch(batch, detections)
            if overlays:
                for depth, path, image_detections in zip(batch.depth, batch.paths, detections.split(), strict=True):
                    with reader.skip_errors(path):
                        picture = draw_detections(depth, batch.sensor, image_detections, detector.bank)
                        save_picture(picture, overlays[path])
    return reader.exit_code
