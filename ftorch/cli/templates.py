"""Render meshes into a model file, for `ftorch detect` and `ftorch shapes`."""

import argparse
import sys

from ftorch.cli.options import add_device_option, add_mesh_options
from ftorch.core.outputs import MODEL, PICTURE, check_outputs
from ftorch.draw.canvas import save_picture
from ftorch.draw.detections import draw_bank
from ftorch.geometry.views import VIEW_PRESETS
from ftorch.matching.detector import RangeDetector
from ftorch.synthesis.templates.render import render_templates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_mesh_options(parser)
    parser.add_argument("-o", "--output", metavar="MODEL", required=True, help="the model file to write")
    parser.add_argument(
        "--views",
        choices=VIEW_PRESETS,
        default="sphere",
        help="ground: vehicles; table: upright, from above; sphere: any orientation (default); paper: as in 1997",
    )
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="a class for each mesh, or one for all")
    parser.add_argument("--preview", metavar="PNG", help="draw some views, to check the size and the up axis")
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    check_outputs({MODEL: [args.output], PICTURE: [args.preview]}, inputs=args.meshes)
    bank = render_templates(
        args.meshes, units=args.units, length=args.length, up=args.up, views=args.views, classes=args.classes
    )
    RangeDetector(bank.to(args.device)).save(args.output)
    if args.preview:
        save_picture(draw_bank(bank), args.preview)
    for name, extents in zip(bank.names, bank.extents.tolist(), strict=True):
        print(
            f"{name}: {' x '.join(f'{extent:.3g}' for extent in extents)} m, {bank.views_per_label} views",
            file=sys.stderr,
        )
    return 0
