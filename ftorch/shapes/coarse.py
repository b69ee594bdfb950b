"""The coarse level: correlate templates with every position and size on a grid of cells, and propose hypotheses."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.constants import make_constant
from ftorch.ops.direction_energy import compute_landmark_energies
from ftorch.ops.levels import Levels, average_levels, dilate_levels, pad_levels, pool_levels, pool_table_rows
from ftorch.ops.sparse_correlation import max_sparse_correlation
from ftorch.ops.topk import stable_topk
from ftorch.shapes.config import Energy, ShapeSearchConfig
from ftorch.shapes.gradients import compute_gradients
from ftorch.shapes.hypotheses import Hypotheses
from ftorch.shapes.templates import CoarseTemplates, SparseFilters

_MEASURED_BIN_COUNT = 64  # in half a turn
_MAX_CONFIDENCE = 31  # the quantized squared norm of a normalized gradient
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 2**22, 2**26


class _CellMaps(NamedTuple):
    """Each size's agreement with each direction and its mean gradient, padded by half a window."""

    agreements: Levels
    gradients: Levels


class _Peaks(NamedTuple):
    """`(B, L, N)` positions on the grids of all sizes.

    Attributes:
        is_valid: Whether the position is a peak with a positive score.
        sizes: The outline's size, in pixels.
        centers: `(B, L, N, 2)` pixels.
        window_starts: The index of the window's first cell, in the concatenation of the flattened, padded grids.
        row_strides: The width of the padded grid.
    """

    is_valid: Tensor
    sizes: Tensor
    centers: Tensor
    window_starts: Tensor
    row_strides: Tensor


def propose_hypotheses(
    gray: Tensor,
    templates: CoarseTemplates,
    *,
    sizes: Sequence[float],
    cells_per_size: float,
    peak_count: int,
    peak_tolerance: float,
    views_per_peak: int,
    prototypes_only: bool = False,
    energy: Energy,
    config: ShapeSearchConfig,
) -> tuple[Hypotheses, int]:
    """Correlate the prototypes with every cell, and rank the templates at each label's highest peaks.

    The maps of pooled direction agreement follow Hinterstoisser et al., "Gradient response maps for real-time
    detection of textureless objects", TPAMI 2012.

    Args:
        gray: `(B, 1, H, W)`.
        templates: The templates of `L` labels.
        sizes: The sizes to search, in pixels.
        cells_per_size: The resolution of the grids.
        peak_count: The peaks to keep for each label and image.
        peak_tolerance: The fraction by which a peak may be lower than its highest neighbor.
        views_per_peak: The templates to keep at each peak.
        prototypes_only: Rank only the prototypes at the peaks.
        energy: What counts as agreement.
        config: The tuned values.

    Returns:
        `(B, L, peak_count * views_per_peak)` hypotheses; and the number of
        templates and positions that were scored in each image.
    """
    prototypes = templates.make_filters(cells_per_size, prototypes_only=True)
    candidates = prototypes if prototypes_only else templates.make_filters(cells_per_size, prototypes_only=False)
    window_size = prototypes.window_size
    maps = _compute_cell_maps(
        gray, sizes=sizes, cells_per_size=cells_per_size, padding=window_size // 2, energy=energy, config=config
    )
    correlations = max_sparse_correlation(maps.agreements, prototypes.taps, prototypes.weights, window_size)
    peaks = _select_peaks(
        correlations,
        maps.agreements.layouts,
        sizes=sizes,
        image_size=gray.shape[2:],
        count=peak_count,
        peak_tolerance=peak_tolerance,
        config=config,
    )
    scores, indices = _rank_templates(maps, peaks, candidates, count=views_per_peak, config=config)
    labels = torch.arange(len(templates.views), device=gray.device)[:, None, None]
    if prototypes_only:
        indices = templates.prototypes[labels, indices]
    linear_parts = templates.rotations[labels, indices] * peaks.sizes[..., None, None, None]
    translations = peaks.centers[..., None, :, None].expand(*indices.shape, 2, 1)
    scores = scores * peaks.sizes[..., None] ** config.coarse_size_exponent
    hypotheses = Hypotheses(
        views=templates.views[labels, indices].flatten(2),
        transforms=torch.cat([linear_parts, translations], -1).flatten(2, 3),
        scores=scores.where(peaks.is_valid[..., None], -math.inf).flatten(2),
    )
    cell_count = correlations.values.shape[2]
    return hypotheses, cell_count * templates.prototypes.numel() + peaks.sizes.shape[2] * candidates.is_padding.numel()


def _compute_cell_maps(
    gray: Tensor,
    *,
    sizes: Sequence[float],
    cells_per_size: float,
    padding: int,
    energy: Energy,
    config: ShapeSearchConfig,
) -> _CellMaps:
    """How much better each direction agrees with the image near each cell than in the cell's surroundings."""
    cell_shapes, pixel_shapes = [], []
    for size in sizes:
        cell_pixels = min(config.pixels_per_cell, math.ceil(size / cells_per_size))
        rows, columns = (max(1, round(side * cells_per_size / size)) for side in gray.shape[2:])
        cell_shapes.append((rows, columns))
        pixel_shapes.append((rows * cell_pixels, columns * cell_pixels))
    cells, pixels = tuple(cell_shapes), tuple(pixel_shapes)
    gradients = compute_gradients(gray, pixels, sigma=config.coarse_blur_sigma, energy=energy, config=config)
    normalized = gradients.normalize(contrast_window=config.coarse_contrast_window)
    dx, dy = normalized.split(1, 1)
    directions = dy.atan2(dx).mul_(_MEASURED_BIN_COUNT / math.pi).round_().add_(_MEASURED_BIN_COUNT)
    confidences = (dx * dx).addcmul_(dy, dy).mul_(_MAX_CONFIDENCE).round_()
    entries = directions.add_(confidences, alpha=2 * _MEASURED_BIN_COUNT + 1).nan_to_num_().int()
    max_entry = 255 // config.pixels_per_cell**2
    table = _make_agreement_table(energy.signed, max_entry, config, gray.device)
    agreements = pool_table_rows(Levels(entries, pixels), table, cells).values.div_(max_entry)
    agreements.sub_(agreements.mean(1, keepdim=True), alpha=config.isotropic_discount)
    agreements.sub_(average_levels(Levels(agreements, cells), config.surround_cells).values)
    mean_gradients = pool_levels(Levels(gradients.normalize(), pixels), cells)
    return _CellMaps(pad_levels(Levels(agreements, cells), padding), pad_levels(mean_gradients, padding))


@cache
def _make_agreement_table(signed: bool, max_entry: int, config: ShapeSearchConfig, device: torch.device) -> Tensor:
    """A row for each confidence and measured direction from -pi to pi: its agreement with each expected direction."""
    measured = torch.arange(-_MEASURED_BIN_COUNT, _MEASURED_BIN_COUNT + 1) / _MEASURED_BIN_COUNT
    expected = torch.arange(config.direction_bins * (1 + signed)) / config.direction_bins
    normals = torch.view_as_real(torch.polar(torch.ones(()), math.pi * (measured[:, None] - expected)))[None]
    unit_gradient, hidden = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1), config.occlusion_probability
    energies = compute_landmark_energies(
        unit_gradient, torch.zeros_like(normals), normals, sigma=config.coarse_sigma, hidden=hidden, signed=signed
    )
    confidences = torch.linspace(0, max_entry, _MAX_CONFIDENCE + 1)[:, None, None]
    return (confidences * (1 + energies / math.log(hidden))).round().byte().flatten(0, 1).to(device)


def _select_peaks(
    correlations: Levels,
    padded_layouts: Tensor,
    *,
    sizes: Sequence[float],
    image_size: Sequence[int],
    count: int,
    peak_tolerance: float,
    config: ShapeSearchConfig,
) -> _Peaks:
    """The `count` highest peaks of each label over the correlations of all sizes."""
    values, layouts, device = correlations.values, correlations.layouts, padded_layouts.device
    factors = correlations.broadcast(make_constant(tuple(size**config.coarse_size_exponent for size in sizes), device))
    scores = (values * factors).mul_(values >= (1 - peak_tolerance) * dilate_levels(correlations).values)
    indices = stable_topk(scores, count)
    levels = torch.bucketize(indices, layouts[1:, 0].contiguous(), right=True)
    (starts, _, columns), (padded_starts, _, row_strides) = layouts.T[:, levels], padded_layouts.T[:, levels]
    y, x = (indices - starts) // columns, (indices - starts) % columns
    grids = tuple(
        (size, image_size[1] / width, image_size[0] / height)
        for size, (height, width) in zip(sizes, correlations.shapes, strict=True)
    )
    peak_grids = make_constant(grids, device)[levels]
    return _Peaks(
        is_valid=scores.gather(2, indices) > 0,
        sizes=peak_grids[..., 0],
        centers=(torch.stack([x, y], -1) + 0.5) * peak_grids[..., 1:] - 0.5,
        window_starts=padded_starts + y * row_strides + x,
        row_strides=row_strides,
    )


def _rank_templates(
    maps: _CellMaps, peaks: _Peaks, filters: SparseFilters, *, count: int, config: ShapeSearchConfig
) -> tuple[Tensor, Tensor]:
    """The `(B, L, N, count)` scores and indices of the best templates in the window of each peak."""
    agreements, gradients = (levels.values.mT.contiguous() for levels in maps)
    (batch_size, cell_count, bin_count), device = agreements.shape, agreements.device
    label_count, template_count = filters.is_padding.shape
    offsets = torch.arange(filters.window_size, device=device)
    starts = peaks.window_starts + cell_count * torch.arange(batch_size, device=device)[:, None, None]
    chunk_elements = _CPU_CHUNK_ELEMENTS if agreements.is_cpu else _GPU_CHUNK_ELEMENTS
    chunk_size = max(1, chunk_elements // max(filters.window_size**2 * bin_count, template_count))
    best_scores, best_indices = [], []
    for label in range(label_count):
        chunks = (column[:, label].reshape(-1, 1, 1).split(chunk_size) for column in (starts, peaks.row_strides))
        for start, row_stride in zip(*chunks, strict=True):
            cells = start + offsets[:, None] * row_stride + offsets
            scores = _correlate(_gather_windows(agreements, cells), filters.taps[label], filters.weights[label])
            if filters.shading_taps.numel():
                windows = _gather_windows(gradients, cells)
                # The norm of the projection onto the three lights is the correlation under the best light.
                first, second, third = (
                    _correlate(windows, filters.shading_taps[label], weights)
                    for weights in filters.shading_weights[label]
                )
                scores += (first.hypot(second).hypot(third) - config.coarse_shading_baseline).relu_()
            scores.masked_fill_(filters.is_padding[label, :, None], -math.inf)
            maxima = [scores.max(0, keepdim=True)]
            while len(maxima) < count:  # for a few, cheaper than a sort
                maxima.append(scores.scatter_(0, maxima[-1].indices, -math.inf).max(0, keepdim=True))
            best_scores.append(torch.cat([maximum.values for maximum in maxima]).T)
            best_indices.append(torch.cat([maximum.indices for maximum in maxima]).T)
    shape = label_count, batch_size, starts.shape[2], -1
    return torch.cat(best_scores).view(shape).transpose(0, 1), torch.cat(best_indices).view(shape).transpose(0, 1)


def _gather_windows(maps: Tensor, cells: Tensor) -> Tensor:
    """The `(side * side * C, N)` values of `(B, cell_count, C)` maps at the `(N, side, side)` cells of N windows."""
    return F.embedding(cells, maps.flatten(0, 1)).flatten(1).T.contiguous()


def _correlate(windows: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(taps, windows, mode="sum", per_sample_weights=weights)
