"""Explain an image as a few shifted templates, even where they are partly occluded."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftorch.cli.options import add_device_option, add_output_options
from ftorch.core.files import open_json_lines
from ftorch.core.outputs import PICTURE, RESULTS, check_outputs
from ftorch.draw.canvas import save_picture
from ftorch.draw.pursuit import draw_pursuit
from ftorch.io import read_photo
from ftorch.ops.lp import NORMS
from ftorch.pursuit import Atoms, matching_pursuit
from ftorch.pursuit.pursue import MODES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE", help="a photo; color is converted to gray")
    parser.add_argument("templates", nargs="+", metavar="TEMPLATE", help="an image to find; its alpha is its mask")
    parser.add_argument(
        "--p", type=float, default=0.25, help="above 0 and at most 1, or 2 for correlation (default: 0.25)"
    )
    parser.add_argument(
        "--mode", choices=MODES, default="opaque", help="whether templates occlude each other (default) or add up"
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help="take the best N that match at all, in place of the stopping rule"
    )
    parser.add_argument("--norm", choices=NORMS, default="patch", help="the cost's normalization (default: patch)")
    parser.add_argument("--offset", action="store_true", help="fit a brightness offset as well as a gain")
    parser.add_argument("--no-second-look", dest="second_look", action="store_false", help="rank matches by cost alone")
    parser.add_argument("--exhaustive", action="store_true", help="find the exactly lowest cost in each step (slow)")
    add_output_options(parser)
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    kinds = ("matches", "reconstruction", "residual") if args.overlay else ()
    overlays = {kind: Path(args.overlay, f"{Path(args.image).stem}.{kind}.png") for kind in kinds}
    check_outputs({RESULTS: [args.output], PICTURE: overlays.values()}, inputs=[args.image, *args.templates])
    image = _read_masked_photo(args.image).to(args.device)
    templates = [_read_masked_photo(path) for path in args.templates]
    result = matching_pursuit(
        image[None],
        templates,
        p=args.p,
        mode=args.mode,
        steps=args.steps,
        norm=args.norm,
        offset=args.offset,
        second_look=args.second_look,
        exhaustive=args.exhaustive,
        names=args.templates,
    )
    stems = [Path(path).stem for path in args.templates]
    with open_json_lines(args.output) as write:
        write(_format_records(result.atoms, args.image, stems))
    if overlays:
        for kind, picture in draw_pursuit(result, names=stems).items():
            save_picture(picture, overlays[kind])
    return 0


def _read_masked_photo(path: str) -> Tensor:
    """A photo with NaN where it is transparent."""
    photo = read_photo(path, alpha=True)
    return photo[:-1].where(photo[-1] >= 0.5, torch.nan)


def _format_records(atoms: Atoms, image: str, stems: list[str]) -> Iterator[dict[str, Any]]:
    atoms = atoms[atoms.scores.argsort(descending=True, stable=True)]
    columns = atoms.scores, atoms.templates, atoms.xy, atoms.gains, atoms.offsets, atoms.costs, atoms.steps
    for score, template, xy, gain, offset, cost, step in zip(*(column.tolist() for column in columns), strict=True):
        fit = {"gain": gain, "offset": offset, "cost": cost, "step": step}
        yield {"image": image, "score": score, "template": stems[template], "xy": xy, **fit}
