"""The templates as int8 correlation filters: what each view expects of the signed pixel pairs."""

import math

import torch
from torch import Tensor

from ftorch.core.precision import FixedDtypeModule
from ftorch.matching.templates.bank import TemplateBank
from ftorch.ops.detection.objects import RELIEF_PIXEL, RELIEF_SIZE
from ftorch.ops.detection.pyramid import WindowShape
from ftorch.ops.detection.signed_pairs import CELL_SIZE, HALO, encode_signed_pairs, has_edge, sum_cells
from ftorch.ops.filters import box_sum

_MAX_WEIGHT = 31  # times a cell's count of at most 4, this fits int8
_BLUR_FRACTION = 0.25
_VIEW_CHUNK_SIZE = 128


class TemplateFilters(FixedDtypeModule):
    """The templates of the labels that share a pixel size, on a grid of cells of 2x2 pixels.

    A weight is positive where a view expects a bit, and negative elsewhere on and around its silhouette. Each plane's
    weights sum to zero, so a uniform texture, such as ground or foliage, scores zero.

    Attributes:
        labels: `(G,)` the group's labels in the bank.
        weights: `(G * V, h, w, 16)` int8.
        divisors: `(G * V,)` turn a product into a score, which is near 1 for a typical view matched to itself.
        pixel_size: Meters per pixel.
        radius: Of the largest object, in meters.
        window: What a pyramid must know of them.
    """

    labels: Tensor
    weights: Tensor
    divisors: Tensor

    def __init__(self, bank: TemplateBank, labels: list[int]) -> None:
        super().__init__()
        self.pixel_size, self.radius = float(bank.pixel_sizes[labels[0]]), float(bank.radii[labels].max())
        rotations = bank.rotations
        axes = rotations[:, :2].flatten(0, 1)
        half_sides = torch.stack([(axes @ bank.points[label].T).abs_().amax(1).view(-1, 2).amax(0) for label in labels])
        half_cells = (half_sides.amax(0) / (CELL_SIZE * self.pixel_size)).tolist()
        width, height = (2 * math.ceil(cells + 0.1) + 1 for cells in half_cells)
        chunks = [
            _compute_weights(*_render_views(bank, label, views, rotations[views], (height, width)))
            for label in labels
            for views in torch.arange(len(rotations), device=rotations.device).split(_VIEW_CHUNK_SIZE)
        ]
        weights, self_products, coverage, edge_counts = (torch.cat(column) for column in zip(*chunks, strict=True))
        self_products = self_products.clamp(min=1).view(len(labels), -1)
        # Halfway between a fraction of the view's own bits, which favors small views, and a count, which favors large.
        divisors = (self_products * self_products.mean(1, keepdim=True)).sqrt()
        self.window = WindowShape(
            self.pixel_size, self.radius, height, width, *_fit_core(coverage), _estimate_occluded_count(edge_counts)
        )
        self.register_buffer("labels", torch.tensor(labels, device=weights.device), persistent=False)
        self.register_buffer("weights", weights, persistent=False)
        self.register_buffer("divisors", divisors.flatten(), persistent=False)

    @property
    def size(self) -> tuple[int, int]:
        """The window's `(height, width)` in cells. Both are odd."""
        return self.weights.shape[1], self.weights.shape[2]

    @property
    def view_count(self) -> int:
        """`V`, the number of templates of each label."""
        return len(self.weights) // len(self.labels)


def _render_views(
    bank: TemplateBank, label: int, views: Tensor, rotations: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """`(H, W, V)` depths, in pixel sizes, of the views and of a plane that they rest on; and the silhouettes."""
    pixel_size, rolls = bank.pixel_sizes[label], bank.rolls[views % len(bank.rolls)]
    sides = [CELL_SIZE * cell_count + 2 * HALO for cell_count in size]
    y, x = (torch.arange(side, device=views.device) - (side - 1) / 2 for side in sides)
    x, y = x[:, None], y[:, None, None]
    cos, sin = (factor * pixel_size / (bank.radii[label] * RELIEF_PIXEL) for factor in (rolls.cos(), rolls.sin()))
    rotated = cos * x + sin * y, cos * y - sin * x
    column, row = ((axis + RELIEF_SIZE / 2).clamp_(0, RELIEF_SIZE - 1).int() for axis in rotated)
    sources = (row.add_(views.int() // len(bank.rolls) * RELIEF_SIZE).mul_(RELIEF_SIZE) + column).flatten()
    is_inside = bank.clearances[label].flatten().index_select(0, sources).view(row.shape) < 0
    depth = bank.reliefs[label].flatten().index_select(0, sources).view(row.shape).float() * bank.radii[label]
    if not bank.upright:
        return depth / pixel_size, (rotations[:, 2] @ bank.points[label].T).amax(1) / pixel_size, is_inside
    up_x, up_y, up_z = rotations[..., 2].T
    base = (bank.extents[label, 2] / 2 / pixel_size + up_x * x + up_y * y) / (-up_z).clamp(min=0.03)
    return depth / pixel_size, base, is_inside


def _compute_weights(depth: Tensor, support: Tensor, is_inside: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The views' weights, their products with their own bits, the cells that they cover, and their edge counts."""
    coverage, side = sum_cells(is_inside[HALO:-HALO, HALO:-HALO].byte()), CELL_SIZE + 2 * HALO
    y, x, views = coverage.nonzero().unbind(1)
    steps, (_, width, view_count) = torch.arange(side, device=depth.device), depth.shape
    pixels = ((steps[:, None] * width + steps)[..., None] + CELL_SIZE * (y * width + x)) * view_count + views
    mask = is_inside.take(pixels[HALO:-HALO, HALO:-HALO])
    # Where an object meets its support there may be no edge, so a bit counts half unless both backgrounds set it.
    isolated, supported = (
        sum_cells(encode_signed_pairs(depth.where(is_inside, background).take(pixels), mask))[:, 0, 0]
        for background in (math.inf, support)
    )
    expected = depth.new_zeros(len(isolated), *coverage.shape)
    expected[:, y, x, views] = (isolated + supported) / 2
    region = (box_sum(coverage, (3, 3), dims=(0, 1)) > 0).float()
    weights = _blur_cells(expected - region * expected.sum((1, 2), keepdim=True) / region.sum((0, 1)).clamp(min=1))
    weights = weights.mul_(_MAX_WEIGHT / CELL_SIZE**2).round_()
    self_products, edge_counts = (
        (weights * expected).sum((0, 1, 2)),
        views[has_edge(supported)].bincount(minlength=view_count),
    )
    is_covered = (coverage >= 2).permute(2, 0, 1)
    return weights.to(torch.int8).permute(3, 1, 2, 0).contiguous(), self_products, is_covered, edge_counts


def _blur_cells(cells: Tensor) -> Tensor:
    """Spread `(16, h, w, V)` weights to the neighboring cells, since an object may lie anywhere within a cell."""
    for dim in (1, 2):
        length, blurred = cells.shape[dim] - 1, cells * (1 - _BLUR_FRACTION)
        blurred.narrow(dim, 1, length).add_(cells.narrow(dim, 0, length), alpha=_BLUR_FRACTION / 2)
        blurred.narrow(dim, 0, length).add_(cells.narrow(dim, 1, length), alpha=_BLUR_FRACTION / 2)
        cells = blurred
    return cells


def _fit_core(coverage: Tensor) -> tuple[int, int]:
    """The radius of the smallest central square that holds half of nearly every view, and its minimum coverage."""
    y, x = ((torch.arange(side, device=coverage.device) - side // 2).abs() for side in coverage.shape[1:])
    distances, areas = y[:, None].maximum(x), coverage.sum((1, 2)).clamp(min=1)
    for radius in range(1, int(distances.max()) + 1):
        covered_counts = (coverage & (distances <= radius)).sum((1, 2))
        if (covered_counts / areas).quantile(0.1) >= 0.5:
            break
    return radius, max(1, _estimate_occluded_count(covered_counts))


def _estimate_occluded_count(counts: Tensor) -> int:
    """What remains of one of the smallest `counts` when two thirds of the object are occluded."""
    return round(float(counts.float().quantile(0.05)) / 3)
