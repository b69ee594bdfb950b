"""Detect in a data set with ground truth, and print recall, AP, pose error and the benchmark's official scores."""

import argparse
import json
import math

from ftorch.cli.detection import add_detection_options, detect_batches, load_detector
from ftorch.cli.inputs import InputReader
from ftorch.io import open_dataset
from ftorch.metrics import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset", metavar="DATASET", help="a range folder with truth.jsonl, a BOP root or a KITTI root"
    )
    add_detection_options(parser)
    parser.add_argument("--min-score", type=float, default=0.0, help="drop lower scores (default: 0, to rank all)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    reader, dataset = InputReader(), open_dataset(args.dataset, sensor=args.sensor, depth_units=args.depth_units)
    detector = load_detector(args)
    evaluation = Evaluation.from_bank(dataset, detector.bank)
    for batch, detections in detect_batches(detector, [dataset], reader):
        evaluation.update(batch, detections.to("cpu").to_dicts())
    evaluation.check_labels()
    print_scores(evaluation.compute(), as_json=args.json)
    return reader.exit_code


def print_scores(scores: dict[str, float], *, as_json: bool = False) -> None:
    """A score that is undefined, such as the pose error where nothing was detected, is null."""
    rounded = {name: None if math.isnan(value) else round(value, 4) for name, value in scores.items()}
    lines = (f"{name:20}{'-' if value is None else f'{value:g}'}" for name, value in rounded.items())
    print(json.dumps(rounded) if as_json else "\n".join(lines))
