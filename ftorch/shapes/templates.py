"""The sparse templates of the coarse level, and the prototypes that represent them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.precision import FixedDtypeModule
from ftorch.ops.contour_features import OUTLINE_SAMPLE_COUNT
from ftorch.ops.sampling import sample_farthest_points
from ftorch.shapes.config import ShapeSearchConfig
from ftorch.shapes.contours import compute_sizes, rotate_points
from ftorch.shapes.model import ShapeModel
from ftorch.shapes.samples import ContourSamples, group_by_label

_MEDOID_ITERATIONS = 3


@dataclass(frozen=True, kw_only=True)
class SparseFilters:
    """`T` templates of each of `L` labels, as flat indices into a window of cells and their weights.

    Attributes:
        window_size: The window's side, in cells.
        taps, weights: `(L, T, P)` for a `(window_size, window_size, directions)` window of agreements.
        shading_taps: `(L, T, 2S)` for a `(window_size, window_size, 2)` window of gradients.
        shading_weights: `(L, 3, T, 2S)` the gradients expected there under three lights.
        is_padding: `(L, T)` the mask of the templates that only pad their label.
    """

    window_size: int
    taps: Tensor
    weights: Tensor
    shading_taps: Tensor
    shading_weights: Tensor
    is_padding: Tensor


class CoarseTemplates(FixedDtypeModule):
    """Every view at every in-plane rotation, grouped by label.

    Args:
        model: The views.
        samples: Their samples.
        max_rotation: The in-plane rotation beyond the rolls of the views, in radians.
        signed: Whether opposite gradient directions disagree.
        method: The search method, which determines the prototypes.
        config: The tuned values.

    Attributes:
        views: `(L, T)` indices into the shape model.
        rotations: `(L, T, 2, 2)` maps that rotate a view, and scale its size back to 1.
        points: `(L, T, P, 2)` the rotated edge samples.
        bins: `(L, T, P)` their quantized directions.
        weights: `(L, T, P)`.
        surface_points: `(L, T, S, 2)` the rotated surface samples.
        shading_weights: `(L, T, 3, 2S)` the gradients expected there under three lights.
        is_padding: As in `SparseFilters`.
        prototypes: `(L, C)` indices into `T` of the templates that are correlated with the whole image.
    """

    views: Tensor
    rotations: Tensor
    points: Tensor
    bins: Tensor
    weights: Tensor
    surface_points: Tensor
    shading_weights: Tensor
    is_padding: Tensor
    prototypes: Tensor

    def __init__(
        self,
        model: ShapeModel,
        samples: ContourSamples,
        *,
        max_rotation: float,
        signed: bool,
        method: str,
        config: ShapeSearchConfig,
    ) -> None:
        super().__init__()
        views, angles = _list_rotated_views(model, max_rotation=max_rotation, step=config.rotation_step)
        indices, is_padding = group_by_label(model.labels[views])
        views, angles = views[indices], angles[indices]
        points, normals = (rotate_points(table[views], angles) for table in (samples.points, samples.coarse_normals))
        sizes = compute_sizes(points[..., :OUTLINE_SAMPLE_COUNT, :])[..., None, None]
        bins = (normals[..., 1].atan2(normals[..., 0]) * (config.direction_bins / math.pi)).round().int()
        shading = rotate_points(samples.shading_bases[views].mT, angles[..., None]).flatten(3)
        shading_scale = config.coarse_shading_weight / math.sqrt(max(1, samples.surface_points.shape[1]))
        self.bin_count = config.direction_bins * (1 + signed)
        self._cached_key: tuple[float, torch.device] | None = None
        self._cached_filters: dict[bool, SparseFilters] = {}
        self.radius = float((points / sizes).abs().max())
        buffers = {
            "views": views,
            "rotations": rotate_points(torch.eye(2, device=angles.device), angles).mT / sizes,
            "points": points / sizes,
            "bins": bins % self.bin_count,
            "weights": samples.weights[views] * samples.edge_counts[views, None] ** config.coarse_edge_exponent,
            "surface_points": rotate_points(samples.surface_points[views], angles) / sizes,
            "shading_weights": shading * shading_scale,
            "is_padding": is_padding,
            "prototypes": _select_prototypes(model, views, angles, method=method, config=config),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def make_filters(self, cells_per_size: float, *, prototypes_only: bool) -> SparseFilters:
        """Rasterize the templates, or only the prototypes, on a grid with `cells_per_size` cells along an outline."""
        key = cells_per_size, self.points.device
        if self._cached_key != key:
            self._cached_key, self._cached_filters = key, {}
        if prototypes_only not in self._cached_filters:
            self._cached_filters[prototypes_only] = self._rasterize(cells_per_size, prototypes_only=prototypes_only)
        return self._cached_filters[prototypes_only]

    def _rasterize(self, cells_per_size: float, *, prototypes_only: bool) -> SparseFilters:
        window_size = 2 * math.ceil(self.radius * cells_per_size) + 1

        def select_rows(table: Tensor) -> Tensor:
            if not prototypes_only:
                return table
            return table[torch.arange(len(table), device=table.device)[:, None], self.prototypes]

        def compute_cell_indices(points: Tensor) -> Tensor:
            cells = (select_rows(points) * cells_per_size).round().int() + window_size // 2
            x, y = cells.clamp(0, window_size - 1).unbind(-1)
            return y * window_size + x

        surface_cells = compute_cell_indices(self.surface_points)
        return SparseFilters(
            window_size=window_size,
            taps=compute_cell_indices(self.points) * self.bin_count + select_rows(self.bins),
            weights=select_rows(self.weights),
            shading_taps=torch.stack([2 * surface_cells, 2 * surface_cells + 1], -1).flatten(2),
            shading_weights=select_rows(self.shading_weights).transpose(1, 2).contiguous(),
            is_padding=torch.zeros_like(self.prototypes, dtype=torch.bool) if prototypes_only else self.is_padding,
        )


def _list_rotated_views(model: ShapeModel, *, max_rotation: float, step: float) -> tuple[Tensor, Tensor]:
    """View indices and in-plane angles: every view at 0, and the views of the extreme rolls rotated further."""
    rolls = model.angles[:, 2]
    min_roll, max_roll = float(rolls.min()), float(rolls.max())
    max_rotation = min(max_rotation, math.pi - (max_roll - min_roll) / 2)
    step_count = math.ceil(max_rotation / step - 1e-6)
    views, angles = [torch.arange(len(rolls), device=rolls.device)], [torch.zeros_like(rolls)]
    for roll, sign in ((min_roll, -1), (max_roll, 1)):
        extreme_views = (rolls == roll).nonzero()[:, 0]
        for index in range(1, step_count + 1):
            views.append(extreme_views)
            angles.append(rolls.new_full(extreme_views.shape, sign * max_rotation * index / step_count))
    return torch.cat(views), torch.cat(angles)


def _select_prototypes(
    model: ShapeModel, views: Tensor, angles: Tensor, *, method: str, config: ShapeSearchConfig
) -> Tensor:
    """Cluster `(L, T)` templates in the modes that move a landmark by a cell, and in their in-plane angle.

    The paper's method has one prototype for each angle: the view nearest the mean.
    """
    template_count = views.shape[1]
    if method == "exhaustive":
        return torch.arange(template_count, device=views.device).expand_as(views)
    is_relevant = model.relevant_modes(config.cells_per_size)
    is_used = is_relevant.any(0)
    shapes = model.weights[:, is_used][views] * is_relevant[:, None, is_used] / math.sqrt(model.landmarks.shape[1])
    rms_radius = model.landmarks.square().sum(2).mean(1).sqrt().mean()
    embeddings = torch.cat(
        [shapes * (method != "paper"), rms_radius * torch.stack([angles.cos(), angles.sin()], -1)], 2
    )
    # Sampling starts at index 0 and breaks ties by index, so in this order it prefers views near the mean.
    order = shapes.norm(dim=2).argsort(dim=1, stable=True)
    max_count = min(template_count, config.max_prototypes * math.ceil(views.numel() / len(model)))
    prototypes = order.gather(1, sample_farthest_points(embeddings.take_along_dim(order[..., None], 1), max_count))
    selected = embeddings.take_along_dim(prototypes[..., None], 1)
    is_near = torch.cdist(selected, selected) * config.cells_per_size <= config.prototype_radius
    prototypes = prototypes[:, : int((~is_near.tril(-1).any(2)).sum(1).max())]
    if method == "paper":
        return prototypes
    return torch.stack(
        [_move_to_medoids(indices, points) for indices, points in zip(prototypes, embeddings, strict=True)]
    )


def _move_to_medoids(prototypes: Tensor, embeddings: Tensor) -> Tensor:
    """Farthest points are outliers, so move each of `(C,)` prototypes to the center of its cluster in `(T, D)`."""
    clusters = torch.arange(len(prototypes), device=prototypes.device)[:, None]
    for _ in range(_MEDOID_ITERATIONS):
        is_member = torch.cdist(embeddings, embeddings[prototypes]).argmin(1) == clusters
        prototypes = torch.cdist(F.normalize(is_member.float(), p=1) @ embeddings, embeddings).argmin(1)
    return prototypes
