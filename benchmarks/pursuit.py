"""The speed of the L^p fit and of matching pursuit, beside enumeration in stock PyTorch and OpenCV's correlation."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import torch
from torch import Tensor

import ftorch
from benchmarks.harness import Row, Timing, format_table, measure_call, parse_arguments
from benchmarks.pursuit_accuracy import match_with_opencv, match_with_pursuit
from benchmarks.pursuit_scenes import Scene, SceneGenerator, load_photos
from ftorch.cli.main import main


def enumerate_costs(x: Tensor, y: Tensor) -> Tensor:
    """The patch norm's cost at p = 0.25 for rows without zeros, by trying every ratio."""

    def minimize_sum(ratios: Tensor, weights: Tensor | float) -> Tensor:
        return ((ratios[..., None] - ratios[..., None, :]).abs().sqrt().sqrt() * weights).sum(-1).amin(-1)

    return minimize_sum(x[:, None] / y, y.sqrt().sqrt()[:, None]) / minimize_sum(x, 1.0)[:, None]


def compute_in_chunks(
    costs: Callable[[Tensor, Tensor], Tensor], term_count: int, patches: Tensor, templates: Tensor
) -> Tensor:
    x, y = patches.flatten(1), templates.flatten(1)
    return torch.cat([costs(chunk, y) for chunk in x.split(max(1, term_count // (y.numel() * y.shape[1])))])


def measure_fastest_stock(patches: Tensor, templates: Tensor) -> tuple[str, Timing]:
    """The faster stock implementation, after checking each against `lp_fit`."""
    implementations = {
        "stock PyTorch, eager": partial(compute_in_chunks, enumerate_costs, 2**28 if patches.is_cuda else 2**19)
    }
    if patches.is_cuda:
        torch.compiler.reset()
        implementations["stock PyTorch, compiled"] = partial(
            compute_in_chunks, torch.compile(enumerate_costs, dynamic=False), 2**30
        )
    expected, timings = ftorch.ops.lp_fit(patches, templates)[1], {}
    for name, implementation in implementations.items():
        torch.testing.assert_close(implementation(patches, templates), expected, rtol=1e-4, atol=1e-5)
        timings[name] = measure_call(partial(implementation, patches, templates), patches.device)
    return min(timings.items(), key=lambda item: item[1].warm_ms)


def extract_patches(scene: Scene, device: torch.device) -> tuple[Tensor, Tensor]:
    """Every patch of the scene, and its templates, both kept above zero for the stock implementation."""
    size = scene.templates.shape[1]
    patches = scene.image.to(device).unfold(0, size, 1).unfold(1, size, 1).flatten(0, 1)
    return patches.clamp(min=0.01), scene.templates.to(device).clamp(min=0.01)


def measure_fits(generator: SceneGenerator, device: torch.device, quick: bool) -> Iterator[Row]:
    for size, count in ((16, 1), (16, 64), (8, 4096), (32, 16), *([] if quick else [(16, 4096)])):
        patches, templates = extract_patches(generator.make_empty_scene(size, 128, 0.01, template_count=16), device)
        patches = patches[:count]
        ours = measure_call(partial(ftorch.ops.lp_fit, patches, templates), device)
        yield Row(
            f"`lp_fit`, batch {count:,}, 16 templates of {size}x{size}",
            ours,
            *measure_fastest_stock(patches, templates),
        )
    patches, templates = extract_patches(generator.make_empty_scene(16, 23, 0.01, template_count=16), device)
    learned = templates.requires_grad_()
    yield Row(
        "`lp_loss` and its gradient, 64 patches, 16 templates of 16x16",
        measure_call(lambda: ftorch.lp_loss(patches, learned).backward(), device),
    )


def measure_against_cost_map(scene: Scene, device: torch.device) -> Iterator[Row]:
    """Ten steps against one exhaustive cost map. A CPU times every 128th position of the map and scales that up."""
    module = ftorch.MatchingPursuit(scene.templates, steps=10).to(device)
    ours = measure_call(partial(module, scene.image[None, None].to(device)), device)
    patches, templates = extract_patches(scene, device)
    sample = patches if device.type == "cuda" else patches[::128]
    note, scale = "" if len(sample) == len(patches) else " (scaled from a sample)", len(patches) / len(sample)
    name, stock = measure_fastest_stock(sample, templates)
    exact = measure_call(partial(ftorch.ops.lp_fit, sample, templates), device)
    stock, exact = (replace(t, first_ms=t.first_ms * scale, warm_ms=t.warm_ms * scale) for t in (stock, exact))
    workload = "256x256, 16 templates of 16x16"
    yield Row(f"`lp_fit`, the whole cost map, {workload}{note}", exact, name, stock)
    yield Row(f"`MatchingPursuit`, 10 steps, {workload}", ours, f"one cost map, {name}{note}", stock)
    module.exhaustive = True
    exhaustive = measure_call(partial(module, scene.image[None, None].to(device)), device)
    yield Row(f"`MatchingPursuit`, 10 steps, {workload}", ours, "`exhaustive=True`", exhaustive)


def measure_single_crops(generator: SceneGenerator, device: torch.device) -> Iterator[Row]:
    """One crop of a VGA image, to the stopping point, in that image and in white noise."""
    photo, noise = generator.photos[0][:480, :640].clone(), torch.rand(480, 640, generator=generator.torch_generator)
    for size, name, image in ((16, "its image", photo), (64, "its image", photo), (64, "noise", noise)):
        scene = Scene(image, photo[None, 200 : 200 + size, 300 : 300 + size].clone(), [])
        call = partial(ftorch.matching_pursuit, image[None, None].to(device), scene.templates.to(device))
        workload = f"`matching_pursuit`, 640x480, one {size}x{size} crop in {name}"
        peer = measure_call(partial(match_with_opencv, scene), device)
        yield Row(workload, measure_call(call, device), "`cv2.matchTemplate`", peer)


def measure_pursuits(generator: SceneGenerator, device: torch.device, quick: bool) -> Iterator[Row]:
    cases = [(1, 32, 120, 6, {}), (64, 32, 120, 6, {}), (1, 128, 128, 6, {"offset": True}), (1, 64, 64, 100, {})]
    cases += [] if quick else [(1, 480, 640, 16, {}), (1, 1080, 1920, 4, {})]
    cases += [(64, 256, 256, 16, {})] if device.type == "cuda" else []
    for batch, height, width, count, options in cases:
        templates = generator.make_empty_scene(16, 16, 0, count).templates
        images = torch.stack(
            [generator.photos[n % len(generator.photos)][None, -height:, -width:] for n in range(batch)]
        )
        images[..., 8:24, 8:24] = 0.8 * templates[0]
        images += 0.01 * torch.randn(images.shape, generator=generator.torch_generator)
        call = partial(ftorch.matching_pursuit, images.to(device), templates.to(device), **options)
        workload = f"`matching_pursuit`, batch {batch}, {width}x{height}, {count} templates of 16x16"
        yield Row(", ".join([workload, *options]), measure_call(call, device))


def measure_correlation(scene: Scene, device: torch.device) -> Row:
    ours = partial(
        match_with_pursuit, Scene(scene.image.to(device), scene.templates.to(device), []), p=2, offset=True, steps=1
    )
    if ours() != match_with_opencv(scene):
        raise AssertionError("the two correlations found different matches")
    (count, size, _), side = scene.templates.shape, len(scene.image)
    workload = f"`matching_pursuit`, p = 2, 1 step, {side}x{side}, {count} templates of {size}x{size}"
    return Row(
        workload,
        measure_call(ours, device),
        "`cv2.matchTemplate`",
        measure_call(partial(match_with_opencv, scene), device),
    )


def measure_command(scene: Scene, device: torch.device) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        paths = [str(Path(directory, f"{index}.png")) for index in range(1 + len(scene.templates))]
        for path, image in zip(paths, [scene.image, *scene.templates], strict=True):
            cv2.imwrite(path, (image * 255).round().byte().numpy())
        output_path = str(Path(directory, "atoms.jsonl"))
        arguments = ["pursue", *paths, "--steps", "10", "--device", str(device), "-o", output_path]
        return Row(
            "`ftorch pursue`, 10 steps, 256x256, 16 templates of 16x16", measure_call(partial(main, arguments), device)
        )


def rows(device: torch.device, quick: bool) -> Iterator[Row]:
    generator = SceneGenerator(load_photos(None), seed=0)
    scene = generator.make_stacked_scene(16, 256, 0.01, template_count=16)
    yield from measure_fits(generator, device, quick)
    yield from measure_against_cost_map(scene, device)
    yield from measure_single_crops(generator, device)
    yield from measure_pursuits(generator, device, quick)
    for correlated in (
        scene,
        generator.make_stacked_scene(8, 256, 0.01, template_count=64),
        generator.make_stacked_scene(48, 400, 0.01, template_count=4),
    ):
        yield measure_correlation(correlated, device)
    yield measure_command(scene, device)


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    print(format_table(rows(args.device, args.quick)))
