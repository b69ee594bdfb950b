"""Options that several commands share."""

import argparse

import torch

from ftorch.geometry.mesh import UP_AXES


def add_device_option(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument(
        "--device", type=_parse_device, default=default, help="where to compute (default: CUDA if present)"
    )


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write JSON Lines here, not to stdout")
    parser.add_argument("--overlay", metavar="DIR", help="draw the results on each image, into this directory")


def add_mesh_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "meshes", nargs="+", metavar="MESH", help="OBJ, STL, PLY, OFF, glTF or STEP; its stem is its label"
    )
    scale_options = parser.add_mutually_exclusive_group()
    scale_options.add_argument("--units", choices=["m", "cm", "mm", "in"], help="the units of the meshes' coordinates")
    scale_options.add_argument("--length", type=float, metavar="METERS", help="scale each mesh's longest side to this")
    parser.add_argument("--up", choices=UP_AXES, help="the meshes' up axis (default: z, or y for glTF)")


def _parse_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"{name} is not available here; try cpu") from error
