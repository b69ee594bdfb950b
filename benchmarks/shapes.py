"""The speed of the shape search and of its two ops."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

import ftorch
from benchmarks.harness import Row, format_table, measure_call, parse_arguments
from benchmarks.shapes_accuracy import SCENE_SIZES, render_scene
from benchmarks.shapes_peers import make_peers
from ftorch.ops.direction_energy import compute_landmark_energies, contour_energy
from ftorch.ops.levels import Levels
from ftorch.ops.sparse_correlation import max_sparse_correlation
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.synthesis.vehicles import vehicle

EIGHT_SIZES = (44, 176)


def rows(device: torch.device, quick: bool) -> Iterator[Row]:
    yield from _measure_ops(device)
    yield from _measure_search(device, quick)


def _measure_ops(device):
    for batch in (1, 64):
        gradients = torch.randn(batch, 2, 480, 640, device=device)
        centers = torch.rand(batch, 1000, 1, 2, device=device) * 480
        normals = F.normalize(torch.randn(batch, 1000, 96, 2, device=device), dim=-1)
        inputs = gradients, centers + 30 * normals, normals
        baseline = partial(compute_landmark_energies, *inputs, sigma=0.35, hidden=0.2, signed=False)
        yield from _compare_with_baseline(
            f"contour_energy, 1,000 outlines, batch {batch}", partial(contour_energy, *inputs), baseline, device
        )
    side, channels, templates = 21, 12, 200
    taps = torch.randint(side**2 * channels, (1, templates, 96), device=device)
    weights = torch.rand(taps.shape, device=device) / 96
    dense = weights.new_zeros(templates, side**2 * channels).scatter_add_(1, taps[0], weights[0])
    dense = dense.view(-1, side, side, channels).permute(0, 3, 1, 2)
    for batch in (1, 64) if device.type == "cuda" else (1,):
        maps = torch.randn(batch, channels, 180, 234, device=device)
        ours = partial(
            lambda maps: max_sparse_correlation(maps, taps.int(), weights, side).split()[0], Levels.from_images([maps])
        )
        baseline = partial(lambda maps: F.conv2d(maps, dense).amax(1, keepdim=True), maps)
        yield from _compare_with_baseline(
            f"max_sparse_correlation, 200 outlines over 214x160, batch {batch}", ours, baseline, device
        )


def _compare_with_baseline(work, ours, baseline, device):
    """Rows against a PyTorch baseline: eager, and on CUDA also compiled."""
    torch.testing.assert_close(ours(), baseline(), atol=0.02, rtol=0)
    timing = measure_call(ours, device)
    yield Row(work, timing, "PyTorch", measure_call(baseline, device))
    if device.type == "cuda":
        yield Row(work, timing, "PyTorch, compiled", measure_call(torch.compile(baseline), device))


def _measure_search(device, quick):
    mesh, rng = vehicle("tank"), np.random.default_rng(0)
    bank, caster = ftorch.render_templates([mesh], views="ground"), RayCaster(mesh)
    yield Row(
        f"ShapeModel.from_bank, {len(bank):,} views", measure_call(lambda: ftorch.ShapeModel.from_bank(bank), device)
    )
    model = ftorch.ShapeModel.from_bank(bank)
    peers = {} if quick else make_peers(model, EIGHT_SIZES)
    search = ftorch.ShapeSearch(model, size=EIGHT_SIZES, top=1).to(device)
    for height, width in [(160, 240), (480, 640)] + [(1080, 1920)] * (not quick):
        image = render_scene(caster, rng, image_size=(height, width))[0].clamp(0, 1)
        for batch in (1, 64) if device.type == "cuda" or height < 480 else (1,):
            timing = measure_call(partial(search, image.to(device).expand(batch, -1, -1, -1)), device)
            work = f"ShapeSearch, {width}x{height}, {len(model):,} views, 8 sizes, batch {batch}"
            if not peers or (height, batch) != (480, 1):
                yield Row(work, timing)
                continue
            for name, peer in peers.items():
                yield Row(work, timing, name, measure_call(partial(peer, image), torch.device("cpu")))
    images = render_scene(caster, rng)[0][None].to(device)
    ours, exhaustive = (
        partial(ftorch.search_shapes, images, model, size=SCENE_SIZES, top=1, method=method)
        for method in ("beam", "exhaustive")
    )
    torch.testing.assert_close(ours().centers, exhaustive().centers, atol=3, rtol=0)
    yield Row(
        "search_shapes, 240x160, with preparation",
        measure_call(ours, device),
        "exhaustive",
        measure_call(exhaustive, device),
    )


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    print(format_table(rows(args.device, args.quick)))
