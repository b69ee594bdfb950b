"""Describe a model, a mesh or a range file."""

import argparse
import json
import zipfile
from pathlib import Path
from typing import Any

import ftorch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a model, a mesh, a range image or a point cloud")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if _is_model(Path(args.file)):
        description = {"kind": "model", **ftorch.RangeDetector.load(args.file).describe()}
    else:
        description = ftorch.io.describe_file(args.file)
    width = max(map(len, description))
    print(
        json.dumps(description)
        if args.json
        else "\n".join(f"{k:{width}}  {_format_value(v)}" for k, v in description.items())
    )
    return 0


def _is_model(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in (".pt", ".pth") or (suffix != ".npz" and zipfile.is_zipfile(path))


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format_value(part)}" for name, part in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:.7g}" if isinstance(value, float) else str(value)
