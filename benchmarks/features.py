"""The speed of the partition, the feature detectors, the energy and the transform, beside their peers."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

import ftorch
from benchmarks.features_accuracy import detect_opencv_harris
from benchmarks.features_scenes import SIZE, make_junction_scene, make_stroke_scene
from benchmarks.harness import Row, call_without_kernels, format_table, measure_call, parse_arguments
from ftorch.features import JunctionEnergy
from ftorch.ops import partition

SMALL, VGA, HD = (32, 120), (480, 640), (1080, 1920)
BINS = 36


@cache
def _get_tiles() -> Tensor:
    return torch.stack([make_junction_scene(seed).clean[0] for seed in range(8)] + [make_stroke_scene(0).clean[0]])


def make_mosaic(batch: int, size: tuple[int, int], device: torch.device) -> Tensor:
    """Images tiled with the seeded scenes. A cluttered photo of the same size holds about twice the junctions."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = (-(-side // SIZE) for side in size)
    tiles = _get_tiles()[torch.randint(len(_get_tiles()), (batch, rows, columns), generator=generator)]
    images = tiles.transpose(2, 3).reshape(batch, 1, rows * SIZE, columns * SIZE)[..., : size[0], : size[1]]
    return (images + 0.02 * torch.randn(images.shape, generator=generator)).to(device)


def partition_in_stock_torch(profiles: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    """The cost and cuts of 3 or 4 circular runs, by broadcast max-plus products, the fastest in stock PyTorch."""
    bins = profiles.shape[1]
    centered = profiles - profiles.mean(1, keepdim=True)
    sums, index = centered.cumsum(1) - centered, torch.arange(bins, device=profiles.device)
    gains = (sums[:, None] - sums[..., None]).square() / ((index - index[:, None]) % bins).clamp(min=1)
    forward_gains = gains.masked_fill(index <= index[:, None], -torch.inf)
    two_run_gains, middle = (forward_gains[..., None] + forward_gains[:, None]).max(2)
    closing_gains, last = (forward_gains[..., None] + gains[:, None]).max(2) if parts == 4 else (gains, None)
    gain, pair = (two_run_gains + closing_gains.mT).flatten(1).max(1)
    cuts = [pair // bins, middle.flatten(1).gather(1, pair[:, None])[:, 0], pair % bins]
    if last is not None:
        cuts.append(last.mT.flatten(1).gather(1, pair[:, None])[:, 0])
    return centered.square().sum(1) - gain, torch.stack(cuts, 1)


def _run_in_chunks(implementation: Callable, profiles: Tensor, parts: int) -> Tensor:
    return torch.cat([implementation(chunk, parts)[0] for chunk in profiles.split(16 if profiles.is_cpu else 15360)])


def partition_rows(device: torch.device, quick: bool) -> Iterator[Row]:
    peers = {"stock torch": partition_in_stock_torch}
    if device.type == "cuda":
        peers["stock torch, compiled"] = torch.compile(partition_in_stock_torch, dynamic=False)
    for count in (120 * 32, 640 * 480)[: 1 if quick and device.type == "cpu" else 2]:
        profiles = torch.rand(count, BINS, generator=torch.Generator().manual_seed(0)).to(device)
        for parts in (3, 4):
            ours = partial(partition, profiles, parts, circular=True)
            timing = measure_call(ours, device)
            for name, implementation in peers.items():
                theirs = partial(_run_in_chunks, implementation, profiles, parts)
                torch.testing.assert_close(ours().cost, theirs(), atol=1e-4, rtol=0)
                yield Row(
                    f"`partition`, {count:,} x {BINS}, {parts} circular runs",
                    timing,
                    name,
                    measure_call(theirs, device),
                )


def _detect_harris(images: Tensor, count: int) -> list[Tensor]:
    return [torch.from_numpy(detect_opencv_harris(image, count, subpixel=True)) for image in images[:, 0].numpy()]


def detector_rows(batch: int, size: tuple[int, int], device: torch.device, *, all_detectors: bool) -> Iterator[Row]:
    images, label = make_mosaic(batch, size, device), f"{batch} x {size[1]}x{size[0]}"
    junctions = partial(ftorch.JunctionDetector(), images)
    timing, features = measure_call(junctions, device), junctions().split()[0]
    harris = partial(_detect_harris, images.cpu(), len(features))
    corners = harris()
    if size != SMALL:  # a strip holds too few junctions to compare
        matched_fraction = (torch.cdist(corners[0], features.xy.cpu()).amin(1) < 2).float().mean()
        assert matched_fraction > 0.5, f"only {matched_fraction:.0%} of Harris's corners are junctions"
    yield Row(
        f"`JunctionDetector`, {label}",
        timing,
        "Harris with `cornerSubPix` (positions only)",
        measure_call(harris, device),
    )
    if device.type == "cuda":
        reference = partial(call_without_kernels, junctions)
        assert (torch.cdist(features.xy, reference().split()[0].xy).amin(1) < 0.1).float().mean() > 0.95
        yield Row(f"`JunctionDetector`, {label}", timing, "its torch form", measure_call(reference, device))
    if all_detectors:
        yield Row(
            f"`describe_junctions`, {label}", measure_call(partial(ftorch.describe_junctions, images, corners), device)
        )
        lines = ftorch.EdgeDetector, ftorch.BarDetector, ftorch.EndstopDetector
        for module in (*lines, ftorch.BlobDetector, ftorch.FeatureTransform, JunctionEnergy):
            yield Row(f"`{module.__name__}`, {label}", measure_call(partial(module(), images), device, seconds=0.3))


def rows(device: torch.device, quick: bool) -> Iterator[Row]:
    yield from partition_rows(device, quick)
    cases = [(1, SMALL), (64, SMALL), (1, VGA)] + [(64, VGA)] * (device.type == "cuda") + [(1, HD)] * (not quick)
    for batch, size in cases:
        yield from detector_rows(batch, size, device, all_detectors=not quick or size == VGA or batch == 1)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    print(format_table(rows(arguments.device, arguments.quick)))
