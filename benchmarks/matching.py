"""Speed of the exact co-occurrence match, beside stock PyTorch, and of rendering templates."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv2d

import ftorch
from benchmarks.harness import Row, format_table, measure_call, parse_arguments
from ftorch import ops
from ftorch.ops.cooccurrence import OFFSETS, encode_image_pairs, encode_template_pairs
from ftorch.ops.correlation import find_used_cells
from ftorch.ops.integer_product import make_int8_matmul

VEHICLES = ["builtin:carrier", "builtin:truck", "builtin:tank"]
STEP = 4.0
STOCK_BYTES = 1 << 29  # the stock implementations work in chunks of this size, to stay under 2 GB as ours does
# Batch, height, width and templates. The second list is for a GPU.
CASES = [(1, 32, 120, 100), (1, 32, 120, 5400), (64, 32, 120, 100), (1, 64, 2048, 100), (1, 480, 640, 100)]
LARGE_CASES = [(1, 32, 120, 50_000), (1, 1080, 1920, 100)]
GPU_CASES = [(1, 480, 640, 5400), (64, 32, 120, 5400), (1, 64, 2048, 5400), (1, 480, 640, 50_000)]


def rows(device: torch.device, quick: bool) -> Iterator[Row]:
    render = partial(ftorch.render_templates, VEHICLES, views="paper")
    yield Row("`render_templates`, 5,400 templates", measure_call(render, torch.device("cpu")))
    all_masks = render().masks.to(device)
    for batch, height, width, count in CASES + LARGE_CASES * (not quick) + GPU_CASES * (device.type == "cuda"):
        masks = all_masks[torch.arange(count) * max(1, len(all_masks) // count) % len(all_masks)]
        ranges = torch.rand(batch, 1, height, width, generator=torch.Generator().manual_seed(0)).to(device) * 12 + 80
        yield _compare_with_stock(ranges, masks, f"`ops.best_matches`, {batch} x {width}x{height}, {count:,} templates")
    ranges = ranges[:1, :, :32, :120]
    yield Row(
        "`ops.match_scores`, 1 x 120x32, 5,400 templates",
        measure_call(partial(ops.match_scores, ranges, all_masks, step=STEP), device),
    )
    yield _compare_with_int8_peak(all_masks, (480, 640) if device.type == "cuda" else (96, 160))


def _compare_with_stock(ranges: Tensor, masks: Tensor, work: str) -> Row:
    """Beside the fastest stock implementation that gives equal results. A short trial picks it."""
    call = partial(ops.best_matches, ranges, masks, step=STEP)
    implementations = {
        "conv2d": _match_by_convolution,
        "unfold, int8 product": _match_by_unfolding,
        "FFT": _match_by_fft,
    }
    sample = ranges[:1], masks[:: max(1, len(masks) // (512 if ranges.is_cuda else 32))]
    trials = {
        name: measure_call(partial(implementation, *sample), ranges.device, seconds=0).warm_ms
        for name, implementation in implementations.items()
    }
    expected = call()
    for name in sorted(trials, key=trials.__getitem__):
        if all(map(torch.equal, implementations[name](ranges, masks), expected)):
            return Row(
                work,
                measure_call(call, ranges.device),
                name,
                measure_call(partial(implementations[name], ranges, masks), ranges.device),
            )
    raise AssertionError(f"no stock implementation agrees: {work}")


def _compare_with_int8_peak(masks: Tensor, size: tuple[int, int]) -> Row:
    """Beside the time that a plain int8 matrix product would take for the products that the op really does."""
    device, side = masks.device, 8192 if masks.is_cuda else 2048
    ranges, square = (
        torch.rand(1, 1, *size, device=device) * 12,
        torch.ones(side, side, dtype=torch.int8, device=device),
    )
    tile = 128 if masks.is_cuda else 384
    windows = (size[0] - masks.shape[1] + 1) * (size[1] - masks.shape[2] + 1)
    products = windows * tile * 16 * int(find_used_cells(encode_template_pairs(masks)[0], tile).sum())
    multiply = partial(torch._int_mm, mat2=square.T) if masks.is_cuda else make_int8_matmul(square)
    peak = measure_call(partial(multiply, square), device)
    scaled = type(peak)(*(time * products / side**3 for time in (peak.first_ms, peak.warm_ms)), peak.peak_mb)
    call = measure_call(partial(ops.best_matches, ranges, masks, step=STEP), device)
    return Row(
        f"`ops.best_matches`, 1 x {size[1]}x{size[0]}, 5,400 templates",
        call,
        "as many products at the int8 peak",
        scaled,
    )


def _encode_operands(ranges: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weights, totals = encode_template_pairs(masks)
    return encode_image_pairs(ranges[:, 0], STEP), weights, totals.float()


def _reduce_maximum(count: Callable[[slice], Tensor], totals: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """The maximum over templates of `(B, T, H, W)` counts, which are made `chunk` templates at a time."""
    best = index = None
    for start in range(0, len(totals), chunk):
        scores, indices = (count(slice(start, start + chunk)) / totals[start : start + chunk, None, None]).max(1)
        index = indices if best is None else index.where(best >= scores, indices + start)
        best = scores if best is None else best.maximum(scores)
    return best, index


def _match_by_convolution(ranges: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    planes, weights, totals = _encode_operands(ranges, masks)
    dtype, used = (torch.float16, 16) if ranges.is_cuda else (torch.float32, len(OFFSETS))
    planes, weights = (part[..., :used].to(dtype).permute(0, 3, 1, 2) for part in (planes, weights))
    chunk = max(8, STOCK_BYTES // (4 * ranges.numel()) // 8 * 8)
    return _reduce_maximum(lambda templates: conv2d(planes, weights[templates]).float(), totals, chunk)


def _match_by_fft(ranges: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    planes, weights, totals = _encode_operands(ranges, masks)
    planes, weights = (part[..., : len(OFFSETS)].permute(0, 3, 1, 2) for part in (planes, weights))
    size, spectrum = ranges.shape[2:], torch.fft.rfft2(planes.float())

    def count(templates: slice) -> Tensor:
        kernels = torch.fft.rfft2(weights[templates].float(), size).conj()
        sums = sum(spectrum[:, None, plane] * kernels[:, plane] for plane in range(len(OFFSETS)))
        return torch.fft.irfft2(sums, size)[..., : size[0] - masks.shape[1] + 1, : size[1] - masks.shape[2] + 1].round()

    return _reduce_maximum(count, totals, max(1, STOCK_BYTES // (100 * ranges.numel())))


def _match_by_unfolding(ranges: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    planes, weights, totals = _encode_operands(ranges, masks)
    planes, weights = (part[..., : len(OFFSETS)].contiguous() for part in (planes, weights))
    right = torch.nn.functional.pad(weights.flatten(1), (0, 0, 0, -len(masks) % 8))
    windows = planes.unfold(1, masks.shape[1], 1).unfold(2, masks.shape[2], 1).permute(0, 1, 2, 4, 5, 3)
    budget = STOCK_BYTES if ranges.is_cuda else 1 << 24
    lines = max(1, budget // (windows.shape[2] * (right.shape[1] + 8 * len(right))))
    parts = [
        (torch._int_mm(part.reshape(-1, right.shape[1]), right.T)[:, : len(masks)] / totals).max(1)
        for image in windows
        for part in image.split(lines)
    ]
    scores, templates = (torch.cat(column).view(windows.shape[:3]) for column in zip(*parts, strict=True))
    return scores, templates


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    print(format_table(rows(arguments.device, arguments.quick)))
