"""Write synthetic scenes of meshes among clutter, with exact truth, as a range folder."""

import argparse
from pathlib import Path

from tqdm import tqdm

from ftorch.cli.options import add_mesh_options
from ftorch.io import write_range_folder
from ftorch.io.writers.range_folder import check_range_folder_output
from ftorch.synthesis.scenes.dataset import Scenes
from ftorch.synthesis.scenes.presets import SCENE_PRESETS
from ftorch.synthesis.vehicles import VEHICLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_mesh_options(parser)
    parser.epilog = f"A MESH can also be {', '.join(f'builtin:{name}' for name in VEHICLES)}."
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the output directory")
    parser.add_argument("--count", type=int, default=100, help="how many scenes (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same scenes (default: 0)")
    parser.add_argument(
        "--config",
        metavar="NAME_OR_YAML",
        help=f"{', '.join(SCENE_PRESETS)} or a YAML file (default: table for meshes under a meter, else ground)",
    )


def run(args: argparse.Namespace) -> int:
    if args.count < 1:
        raise ValueError(f"--count must be at least 1, not {args.count}")
    check_range_folder_output(Path(args.output), args.count)
    mesh_options = {"units": args.units, "length": args.length, "up": args.up}
    scenes = Scenes(args.meshes, args.config, count=args.count, seed=args.seed, **mesh_options)
    indices = tqdm(range(len(scenes)), unit="scene", disable=None, leave=False)
    write_range_folder(args.output, (scenes[index] for index in indices))
    return 0
