"""Find reference patterns in images at any rotation and scale, and write one JSON line for each instance."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ftorch.cli.inputs import InputReader
from ftorch.cli.options import add_device_option, add_output_options
from ftorch.cli.outputs import make_overlay_paths
from ftorch.core.files import open_json_lines
from ftorch.core.outputs import PICTURE, RESULTS, check_outputs
from ftorch.draw.canvas import save_picture
from ftorch.draw.features import draw_pattern_matches
from ftorch.features import FeatureMatcher, PatternMatches
from ftorch.features.recognition.matcher import DEFAULT_MIN_SCORE
from ftorch.io import read_photo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="gray or color; transparent pixels are holes")
    reference_help = "an image of each pattern; its alpha is its mask, and its stem is its label"
    parser.add_argument("--reference", nargs="+", action="extend", required=True, metavar="PNG", help=reference_help)
    scale_help = "the sizes to search, relative to the references (default: 0.5 2)"
    parser.add_argument("--scale", nargs=2, type=float, default=(0.5, 2.0), metavar=("MIN", "MAX"), help=scale_help)
    score_help = "the log-odds that a match needs (default: %(default)s)"
    parser.add_argument("--min-score", type=float, default=DEFAULT_MIN_SCORE, help=score_help)
    add_output_options(parser)
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    overlays = make_overlay_paths(args.images, args.overlay)
    check_outputs({RESULTS: [args.output], PICTURE: [*overlays.values()]}, inputs=[*args.images, *args.reference])
    references = [read_photo(path, alpha=True) for path in args.reference]
    labels = [Path(path).stem for path in args.reference]
    matcher = FeatureMatcher(references, names=args.reference, scale=args.scale, min_score=args.min_score)
    matcher.to(args.device)
    reader = InputReader()
    with open_json_lines(args.output) as write:
        for path, photo in reader.read(args.images, partial(read_photo, alpha=True)):
            with reader.skip_errors(path):
                image = photo[:-1].where(photo[-1] > 0, float("nan"))
                matches = matcher(image[None].to(args.device))
                write(_format_rows(matches, path, labels))
                if overlays:
                    save_picture(draw_pattern_matches(image, matches, references, labels), overlays[path])
    return reader.exit_code


def _format_rows(matches: PatternMatches, image: str, labels: list[str]) -> Iterator[dict[str, Any]]:
    columns = matches.scores, matches.labels, matches.boxes, matches.transforms
    for score, label, box, transform in zip(*(column.tolist() for column in columns), strict=True):
        yield {"image": image, "score": score, "label": labels[label], "box": box, "transform": transform}
