"""The points at which the search compares each view with an image, and their weights."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.precision import FixedDtypeModule
from ftorch.ops.atlas import Contours, Surface
from ftorch.ops.contour_features import OUTLINE_SAMPLE_COUNT
from ftorch.ops.topk import stable_topk
from ftorch.shapes.config import ShapeSearchConfig
from ftorch.shapes.contours import compute_blurred_normals, compute_normals
from ftorch.shapes.model import ShapeModel
from ftorch.shapes.outlines import LANDMARK_COUNT
from ftorch.shapes.shading import compute_shading_bases

_VIEW_CHUNK_SIZE = 128
_DISTANCE_MODE_COUNT = 32  # the modes in which the distance between views is measured


class Deformation(NamedTuple):
    """The change of `(B, L, N)` hypotheses' views that an affine map cannot express.

    Attributes:
        viewpoint: `(B, L, N, 3)` the coefficients of `compute_viewpoint_modes`.
        mode_weights: `(B, L, N, M)` the changes of the first modal weights. They move only the outline.
    """

    viewpoint: Tensor
    mode_weights: Tensor

    def move_points(self, points: Tensor, depths: Tensor) -> Tensor:
        """`(B, L, N, P, 2)` points at `(B, L, N, P)` depths, as seen from the changed viewpoint."""
        tilts, inverse_distances = self.viewpoint[..., None, :].split(2, -1)
        return points.addcmul(depths[..., None], tilts.addcmul(points, inverse_distances, value=-1))

    def move_landmarks(self, model: ShapeModel, views: Tensor) -> Tensor:
        """The `(B, L, N, K, 2)` deformed landmarks of `(B, L, N)` views."""
        landmarks = model.landmarks[views]
        if model.depths is not None:
            landmarks = self.move_points(landmarks, model.depths[:, :LANDMARK_COUNT][views])
        modes = model.modes[:, : self.mode_weights.shape[-1]].flatten(2)
        return landmarks + (self.mode_weights @ modes).unflatten(-1, (-1, 2))


def compute_viewpoint_modes(points: Tensor, depths: Tensor) -> Tensor:
    """The first-order motion of an orthographic view's points under a change of viewpoint.

    Args:
        points: `(..., P, 2)`.
        depths: `(..., P)`.

    Returns:
        `(..., P, 2, 3)` the motion per radian of rotation about the y axis and about the x axis, and per unit of
        inverse distance: perspective divides a point by `1 + depth / distance`.
    """
    identity = torch.eye(2, device=points.device).expand(*points.shape, 2)
    return torch.cat([identity, -points[..., None]], -1) * depths[..., None, None]


class ContourSamples(FixedDtypeModule):
    """The `P` edge samples and `S` surface samples of each of a model's `V` views.

    A view's first edge samples are every second landmark. The rest lie on its inner edges.

    One straight edge in an image satisfies every sample along a straight side, so those samples weigh less than
    samples on curves and corners. That keeps rectangular views from matching every man-made structure.

    Args:
        model: The views.
        use_inner_edges: Whether to sample the edges inside the outlines.
        use_shading: Whether to sample the surfaces.
        config: The tuned values.

    Attributes:
        points: `(V, P, 2)`.
        normals, coarse_normals: `(V, P, 2)` the expected gradient directions, at a fine and a coarse resolution.
        weights: `(V, P)`, summing to 1.
        edge_counts: `(V,)` the effective number of independent edges.
        surface_points: `(V, S, 2)`. `S` may be 0.
        depths, surface_depths: `(V, P)` and `(V, S)`; 0 if the model has none.
        surface_normals: `(V, S, 3)`; 0 if the model has none.
        modes: `(L, P, 2, M)` the first modes, which are 0 on the inner edges.
        shading_bases: `(V, 3, 2, S)` the gradients that three lights give there.
        neighbors: `(V, n)` each view and the nearest others of its label, in the space of the modes.
        label_views: `(L, M)` each label's views. A label with fewer than `M` repeats its last.
    """

    points: Tensor
    normals: Tensor
    coarse_normals: Tensor
    weights: Tensor
    edge_counts: Tensor
    surface_points: Tensor
    depths: Tensor
    surface_depths: Tensor
    surface_normals: Tensor
    modes: Tensor
    shading_bases: Tensor
    neighbors: Tensor
    label_views: Tensor

    def __init__(
        self, model: ShapeModel, *, use_inner_edges: bool, use_shading: bool, config: ShapeSearchConfig
    ) -> None:
        super().__init__()
        outlines = model.landmarks[:, ::2].split(_VIEW_CHUNK_SIZE)
        inner_edges = (model.inner[:, ::2] if use_inner_edges else model.inner[:, :0]).split(_VIEW_CHUNK_SIZE)
        chunks = [_sample_edges(outline, inner, config) for outline, inner in zip(outlines, inner_edges, strict=True)]
        buffers = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        surface = model.surface if use_shading else model.surface[:, :0]
        buffers |= {"surface_points": surface[..., :2].clone(), "shading_bases": compute_shading_bases(surface)}
        point_count, surface_count = buffers["points"].shape[1], surface.shape[1]
        edge_point_count = LANDMARK_COUNT + model.inner.shape[1]
        depths, normals = model.depths, model.surface_normals
        if depths is None or normals is None:
            depths, normals = surface.new_zeros(len(model), edge_point_count + surface_count), 0 * surface[..., :3]
        modes = model.modes[:, : config.mode_count, ::2].movedim(1, -1)
        buffers |= {
            "depths": depths[:, : 2 * point_count : 2].clone(),
            "surface_depths": depths[:, edge_point_count : edge_point_count + surface_count].clone(),
            "surface_normals": normals[:, :surface_count].clone(),
            "modes": F.pad(modes, (0, 0, 0, 0, 0, point_count - OUTLINE_SAMPLE_COUNT)),
        }
        buffers["label_views"], _ = group_by_label(model.labels)
        buffers["neighbors"] = _find_neighboring_views(model, count=config.neighbor_count)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def select_edge_samples(
        self, views: Tensor, *, stride: int = 1, deformation: Deformation | None = None
    ) -> Contours:
        """Every `stride`-th edge sample of `(B, L, N)` views, with weights that sum to 1."""
        points, normals, weights = (table[:, ::stride][views] for table in (self.points, self.normals, self.weights))
        if deformation is not None:
            displacements = (deformation.mode_weights @ self.modes[:, ::stride].flatten(1, 2).mT).view_as(points)
            points = deformation.move_points(points, self.depths[:, ::stride][views]) + displacements
        return Contours(points, normals, weights if stride == 1 else F.normalize(weights, p=1, dim=-1))

    def select_surface_samples(self, views: Tensor, *, deformation: Deformation | None = None) -> Surface:
        """The surface samples of `(B, L, N)` views."""
        points = self.surface_points[views]
        if deformation is not None:
            points = deformation.move_points(points, self.surface_depths[views])
        return Surface(points, self.shading_bases[views])


def group_by_label(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The `(L, M)` indices of each label in `(V,)` `labels`, padded with its last, and the mask of the padding.

    >>> group_by_label(torch.tensor([0, 1, 0]))[0]
    tensor([[0, 2],
            [1, 1]])
    """
    counts = labels.bincount()[:, None]
    ranks = torch.arange(int(counts.max()), device=labels.device)
    return labels.argsort(stable=True)[counts.cumsum(0) - counts + ranks.minimum(counts - 1)], ranks >= counts


def _find_neighboring_views(model: ShapeModel, *, count: int) -> Tensor:
    """A label with fewer than `count` views repeats the farthest."""
    count = min(count, int(model.labels.bincount().max()))
    neighbors, ranks = model.labels.new_empty(len(model), count), torch.arange(count, device=model.labels.device)
    for label in range(len(model.names)):
        views = (model.labels == label).nonzero()[:, 0]
        weights = model.weights[views, :_DISTANCE_MODE_COUNT]
        for chunk in views.split(_VIEW_CHUNK_SIZE):
            distances = torch.cdist(model.weights[chunk, :_DISTANCE_MODE_COUNT], weights)
            nearest = stable_topk(-distances.masked_fill_(chunk[:, None] == views, -1), count)
            neighbors[chunk] = views[nearest[:, ranks.clamp(max=len(views) - 1)]]
    return neighbors


def _sample_edges(outlines: Tensor, inner_edges: Tensor, config: ShapeSearchConfig) -> dict[str, Tensor]:
    inner_normals = torch.stack([inner_edges[..., 2].cos(), inner_edges[..., 2].sin()], -1)
    fine = compute_blurred_normals(outlines, config.fine_normal_sigma)
    coarse = compute_blurred_normals(outlines, config.coarse_normal_sigma)
    # The two sides of a very thin part cancel, and so do those of a line that joins two parts.
    outline_lengths = compute_normals(outlines).norm(dim=-1) * (4 * fine.norm(dim=-1)).clamp(1e-3, 1)
    lengths = torch.cat([outline_lengths, 2 * config.inner_edge_weight * inner_edges[..., 3]], 1)
    points = torch.cat([outlines, inner_edges[..., :2]], 1)
    normals = torch.cat([F.normalize(fine, dim=-1), inner_normals], 1)
    correlations = _compute_edge_correlations(points, normals, config)
    weights = F.normalize(lengths * ((lengths[:, None] @ correlations)[:, 0] + 1e-9).rsqrt(), p=1)
    return {
        "points": points,
        "normals": normals,
        "coarse_normals": torch.cat([F.normalize(coarse, dim=-1), inner_normals], 1),
        "weights": weights,
        "edge_counts": 1 / ((weights[:, None] @ correlations)[:, 0] * weights).sum(1),
    }


def _compute_edge_correlations(points: Tensor, normals: Tensor, config: ShapeSearchConfig) -> Tensor:
    """`(V, P, P)` a Gaussian kernel on the samples' tangent lines: 1 for two samples of the same straight edge."""
    tangential_length, normal_length, angular_length = config.edge_correlation_lengths
    x, y = normals.unbind(-1)
    line_offsets = (points * normals).sum(-1, keepdim=True) * normals
    doubled_angles = torch.stack([x * x - y * y, 2 * x * y], -1)
    lines = torch.cat([points / tangential_length, line_offsets / normal_length, doubled_angles / angular_length], -1)
    return torch.cdist(lines, lines).square_().mul_(-0.5).clamp_(min=-30).exp_()
