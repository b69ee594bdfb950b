"""The default indexer's speed-up over exhaustive matching, in the template proposal stage and in the whole call."""

import argparse
from functools import partial

import torch

from benchmarks.harness import measure_call
from ftorch import RangeDetector
from ftorch.io import open_dataset
from ftorch.matching.proposals.preprocessing import RangeImages


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dataset", help="whose first image is timed")
    arguments = parser.parse_args()
    detector, sample = RangeDetector.load(arguments.model), open_dataset(arguments.dataset, truth=False)[0]
    depth = sample.depth[None]
    images = detector.preprocessor(RangeImages(depth, sample.sensor))
    times = {}
    for detector.exhaustive in (False, True):
        calls = {
            "template proposals": partial(detector.proposer.templates, images, exhaustive=detector.exhaustive),
            "whole call": partial(detector, depth, sample.sensor),
        }
        times[detector.exhaustive] = {name: measure_call(call, depth.device).warm_ms for name, call in calls.items()}
    for name, indexed_ms in times[False].items():
        exhaustive_ms = times[True][name]
        print(
            f"{name}: {indexed_ms:.0f} ms indexed, {exhaustive_ms:.0f} ms exhaustive, {exhaustive_ms / indexed_ms:.1f}x"
        )


if __name__ == "__main__":
    main()
