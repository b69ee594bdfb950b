"""Find junctions, corners, edges, bars, end-stops and blobs in images, and write one JSON line for each."""

import argparse
from functools import partial

from ftorch.cli.inputs import InputReader
from ftorch.cli.options import add_device_option, add_output_options
from ftorch.cli.outputs import make_overlay_paths
from ftorch.core.files import open_json_lines
from ftorch.core.outputs import PICTURE, RESULTS, check_outputs
from ftorch.draw.canvas import save_picture
from ftorch.draw.features import draw_decomposition, draw_features
from ftorch.features import KINDS, decompose, detect_features
from ftorch.io import read_photo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="gray or color; transparent pixels are holes")
    kinds_help = f"any of junction, {', '.join(KINDS)} (default: all)"
    parser.add_argument("--kinds", nargs="+", default=KINDS, metavar="KIND", help=kinds_help)
    scales_help = "downsample by these integer factors, to find larger features too, as in 1 2 4 (default: 1)"
    parser.add_argument("--scales", nargs="+", type=int, default=[1], metavar="N", help=scales_help)
    parser.add_argument("--threshold", type=float, default=1.0, help="raise it for fewer features (default: 1)")
    parser.add_argument("--max-features", type=int, metavar="N", help="keep only the best N of each image")
    parser.add_argument("--decompose", metavar="DIR", help="draw each image's feature transform, into this directory")
    add_output_options(parser)
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    kinds = [kind for argument in args.kinds for kind in argument.split(",")]
    options = {"kinds": kinds, "scales": args.scales, "threshold": args.threshold, "max_features": args.max_features}
    overlays, panels = make_overlay_paths(args.images, args.overlay), make_overlay_paths(args.images, args.decompose)
    check_outputs({RESULTS: [args.output], PICTURE: [*overlays.values(), *panels.values()]}, inputs=args.images)
    reader = InputReader()
    with open_json_lines(args.output) as write:
        for path, photo in reader.read(args.images, partial(read_photo, alpha=True)):
            with reader.skip_errors(path):
                image = photo[:-1].where(photo[-1] > 0, float("nan")).to(args.device)
                features = detect_features(image[None], **options)
                write({"image": path, **row} for row in features.to_json())
                if overlays:
                    save_picture(draw_features(image, features), overlays[path])
                if panels:
                    save_picture(draw_decomposition(image, decompose(image[None], features)), panels[path])
    return reader.exit_code
