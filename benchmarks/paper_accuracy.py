"""The paper's three figures for its indexer, and its maps, for models of the `paper` and `paper_wide` configs."""

import argparse
from functools import partial

import numpy as np
import torch

from benchmarks.harness import measure_call
from ftorch import RangeDetector
from ftorch.draw.canvas import save_picture
from ftorch.draw.paper import draw_match_maps
from ftorch.matching.cooccurrence import PaperMatcher, PaperNetworks
from ftorch.matching.proposals.preprocessing import RangeImages, preprocess_depth
from ftorch.synthesis import Scenes
from ftorch.training.validation import is_best_indexed

UNSEEN_SEED = 1000
TIMED_IMAGE_COUNT = 16


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="of the same built-in vehicles")
    parser.add_argument("--svd-widths", type=int, nargs="*", default=[], help="also measure untrained networks")
    parser.add_argument("--maps", default="out/paper_maps.png", help="where to draw those of the first model")
    arguments = parser.parse_args()
    detector = RangeDetector.load(arguments.models[0], method="paper")
    candidates = {path: RangeDetector.load(path).networks for path in arguments.models}
    for width in arguments.svd_widths:
        candidates[f"SVD {width}"] = PaperNetworks(detector.bank, width)
        candidates[f"SVD {width}"].start_from_svd(detector.bank)

    meshes = [f"builtin:{name}" for name in detector.names]
    wide = Scenes(meshes, {"preset": "paper", "size": (40, 120), "look_down_deg": (1, 7)}, count=4, seed=UNSEEN_SEED)
    maps = [draw_match_maps(wide[index].depth, wide.sensor, detector) for index in range(len(wide))]
    save_picture(np.vstack(maps), arguments.maps)

    scenes, matcher = Scenes(meshes, "paper", count=100, seed=UNSEEN_SEED), PaperMatcher(detector.bank)
    depth = torch.stack([scenes[index].depth for index in range(len(scenes))])
    (scaled,) = matcher.rescale_images(preprocess_depth(RangeImages(depth, scenes.sensor)))
    planes, origins = matcher.encode_windows(scaled.ranges)
    origins = origins.flatten(1)
    exact = matcher.score_templates(planes, origins.flatten()).unflatten(0, origins.shape)
    best = torch.arange(len(exact))[:, None], exact.amax(2).topk(25).indices
    top_scores = exact[best].topk(26).values
    print(
        f"In each image's best 25 windows, {(top_scores[..., 0] > 0.99).float().mean():.1%} score over 0.99, and in "
        f"{(top_scores[..., 0] == top_scores[..., 25]).float().mean():.1%} more than 25 templates tie for the best"
    )

    def time_detection(networks: PaperNetworks | None) -> float:
        detector.networks = networks
        return measure_call(partial(detector, depth[:TIMED_IMAGE_COUNT], scenes.sensor), depth.device).warm_ms

    exhaustive_ms = time_detection(None)
    print("| Networks | Hidden units | RMS error | Best template among the 25 | Speed-up |\n|---|--:|--:|--:|--:|")
    for name, networks in candidates.items():
        predicted = torch.stack([networks(planes, windows) for windows in origins])
        recall = is_best_indexed(predicted[best].flatten(0, 1), exact[best].flatten(0, 1)).mean()
        error, speed_up = predicted.sub_(exact).square_().mean().sqrt(), exhaustive_ms / time_detection(networks)
        print(f"| {name} | {networks.hidden_unit_count} | {error:.3f} | {recall:.1%} | {speed_up:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
