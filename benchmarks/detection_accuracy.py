"""Accuracy of the detector with default options, and of its peers, on the data sets of docs/accuracy.md."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch

import ftorch
from benchmarks import point_pairs
from benchmarks.tabletop import render_arrangements
from ftorch import Detections, RangeDetector
from ftorch.io import RangeSample, collate_ranges, load_meshes, open_dataset
from ftorch.metrics import Evaluation

# Each set's mesh directory, its units, and the views.
SETS = {
    "bop/bins": ("bop/bins/models", "mm", None),
    "bop/ycbv": ("bop/ycbv/models", "mm", None),
    "bop/lm_ape": ("bop/lm_ape/models", "mm", None),
    "bop/driller": ("bop/driller/models", "mm", None),
    "bop/stanford": ("bop/stanford/models", "mm", None),
    "bop/lmo_photos": ("bop/lmo_photos/models", "mm", None),
    "kitti": ("meshes/cars", "m", "ground"),
    "ladar/clear": ("ladar/meshes", "m", "ground"),
    "ladar/hard": ("ladar/meshes", "m", "ground"),
}
METHODS = "default", "paper", "opencv"


def evaluate_method(name: str, method: str, data: Path, device: str, stride: int) -> dict[str, float]:
    """One model holds all of the set's meshes. The peer's time grows with their number, so it gets each scene's own."""
    directory, units, views = SETS[name]
    meshes = load_meshes(sorted((data / directory).glob("*.ply")), units=units)
    samples: Sequence[RangeSample] = (render_arrangements if name == "bop/lmo_photos" else open_dataset)(data / name)
    bank = ftorch.render_templates(meshes, views=views)
    evaluation, seconds = Evaluation.from_bank(samples, bank), []
    detector = RangeDetector(bank, min_score=0, method=method).to(device) if method != "opencv" else None

    @cache
    def make_peer(labels: tuple[int, ...]) -> Callable[..., Detections]:
        return point_pairs.PointPairDetector([meshes[label] for label in labels])

    for sample in (samples[index] for index in range(0, len(samples), stride)):
        labels = () if detector else tuple(sorted({bank.names.index(label) for label in sample.target["names"]}))
        detect, start = detector or make_peer(labels), time.perf_counter()
        (prediction,) = detect(sample.depth[None].to(device if detector else "cpu"), sample.sensor).to("cpu").to_dicts()
        seconds.append(time.perf_counter() - start)
        if labels:
            prediction["labels"] = torch.tensor(labels)[prediction["labels"]]
        evaluation.update(collate_ranges([sample])[0], [prediction])
    return evaluation.compute() | {"ms": 1000 * sum(seconds) / len(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["default"], help="opencv: PPF with ICP")
    parser.add_argument("--stride", type=int, default=1, help="take every so many images")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if "opencv" in arguments.methods and not point_pairs.AVAILABLE:
        parser.error("--methods opencv needs opencv-contrib-python-headless in place of opencv-python-headless")
    for name in arguments.sets:
        for method in arguments.methods:
            scores = evaluate_method(name, method, arguments.data, arguments.device, arguments.stride)
            print(f"{name}, {method}:", ", ".join(f"{key} {value:.4g}" for key, value in scores.items()), flush=True)


if __name__ == "__main__":
    main()
