"""Rendering meshes into a template bank."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ftorch.core.files import PathLike
from ftorch.core.limits import check_limit
from ftorch.geometry.mesh import Mesh
from ftorch.geometry.poses import make_view_rotations
from ftorch.geometry.sensors import SphericalSensor
from ftorch.geometry.views import sample_viewpoints
from ftorch.matching.templates.bank import PAPER_DISTANCE, TemplateBank, stack_symmetries
from ftorch.ops.detection.objects import RELIEF_PIXEL, SILHOUETTE_PIXELS
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.synthesis.templates.depth_maps import cast_view_rays, render_depth_maps
from ftorch.synthesis.templates.outlines import render_outlines
from ftorch.synthesis.templates.reduction import reduce_mesh
from ftorch.synthesis.templates.surface_points import find_extreme_points, find_revolution_axis, sample_surface_points
from ftorch.synthesis.templates.symmetries import find_mesh_symmetries
from ftorch.synthesis.vehicles import resolve_meshes

_PAPER_SIZE, _PAPER_ANGLE = (20, 40), 0.003
_MASK_WIDTH = 28
_MAX_DIAMETER_PIXELS = 40
_SIZE_GROUP_RATIO = 1.5
_SURFACE_POINT_COUNT = 562
_VIEWS_PER_TASK = 240


def render_templates(
    meshes: Sequence[PathLike | Mesh],
    *,
    units: str | None = None,
    length: float | None = None,
    up: str | None = None,
    views: str | None = None,
    classes: Sequence[str] | None = None,
) -> TemplateBank:
    """Render meshes into a template bank.

    Args:
        meshes: Mesh files, `Mesh` objects, or built-in vehicles such as `"builtin:car"`. A file's stem is its label.
        units: The files' units: `"m"`, `"cm"`, `"mm"` or `"in"`.
        length: In place of `units`, the length in meters of each mesh's longest side.
        up: The files' up axis, such as `"y"` or `"-z"`. The default is z, or y for glTF.
        views: `"ground"` for upright objects seen from near the horizon, `"table"` for the upper hemisphere with roll
            to 45 degrees either way, `"sphere"` for any orientation, or `"paper"`. The default is `"sphere"`, which
            assumes nothing.
        classes: A class for each mesh, or one for all, such as `["Car"]`. Truth may name a class in place of a label.

    >>> bank = render_templates(["builtin:tank"], views="paper")
    >>> bank.names, tuple(bank.masks.shape)
    (('tank',), (1800, 20, 40))
    """
    views = views or "sphere"
    directions, rolls = sample_viewpoints(views)
    check_limit(len(meshes) * len(directions) * len(rolls), "templates", "meshes")
    if classes is not None and (isinstance(classes, str) or len(classes) not in (1, len(meshes))):
        raise ValueError(f"classes must list one class, or one for each of the {len(meshes)} meshes, not {classes!r}")
    bank = render_bank(resolve_meshes(meshes, units=units, length=length, up=up), views)
    if classes:
        bank.classes = tuple(classes) * (len(bank.names) // len(classes))
    return bank


def render_bank(meshes: Sequence[Mesh], views: str, *, with_outlines: bool = True) -> TemplateBank:
    """Render loaded meshes. The outlines take half of the time, and only the shape search reads them."""
    directions, rolls = sample_viewpoints(views)
    radii = torch.tensor([mesh.radius for mesh in meshes])
    mask_pixel = _PAPER_ANGLE * PAPER_DISTANCE if views == "paper" else 2 * float(radii.max()) / _MASK_WIDTH
    rotations = make_view_rotations(directions[:, :1], directions[:, 1:], rolls).flatten(0, 1)
    extreme_points = [find_extreme_points(mesh) for mesh in meshes]
    mask_rays = (
        _make_paper_rays()
        if views == "paper"
        else _make_orthographic_rays(_compute_mask_size(torch.cat(extreme_points), rotations, mask_pixel), mask_pixel)
    )
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        casters = [RayCaster(reduce_mesh(mesh, mesh.radius * RELIEF_PIXEL / 2)) for mesh in meshes]
        depth_map_tasks = [
            pool.submit(render_depth_maps, caster, directions, points)
            for caster, points in zip(casters, extreme_points, strict=True)
        ]
        mask_tasks = [
            pool.submit(_render_masks, caster, chunk, *mask_rays)
            for caster in casters
            for chunk in rotations.split(_VIEWS_PER_TASK)
        ]
        outlines = render_outlines(casters, directions, rolls) if with_outlines else {}
    maps = [task.result() for task in depth_map_tasks]
    tensors = {name: torch.stack([views[name] for views in maps]) for name in maps[0]}
    tensors |= {
        "directions": directions,
        "rolls": rolls,
        "from_file": torch.from_numpy(np.stack([mesh.from_file for mesh in meshes])),
        "extents": torch.from_numpy(np.stack([mesh.extents for mesh in meshes])),
        "radii": radii,
        "pixel_sizes": _compute_pixel_sizes(meshes, tensors["clearances"], radii),
        "points": torch.stack(
            [
                torch.cat([points, sample_surface_points(mesh, _SURFACE_POINT_COUNT)])
                for mesh, points in zip(meshes, extreme_points, strict=True)
            ]
        ),
        "symmetries": stack_symmetries([find_mesh_symmetries(mesh) for mesh in meshes]),
        "spin_axes": torch.stack([find_revolution_axis(mesh) for mesh in meshes]),
        "masks": torch.cat([task.result() for task in mask_tasks]),
        "mask_pixel": torch.tensor(mask_pixel),
    }
    return TemplateBank([mesh.label for mesh in meshes], views, outlines, tensors)


def _make_orthographic_rays(size: tuple[int, int], pixel: float) -> tuple[Tensor, Tensor]:
    """The `(h, w, 3)` points of an orthographic camera's rays in the plane z = 0, and their common direction."""
    y, x = torch.meshgrid(*((torch.arange(n) - (n - 1) / 2) * pixel for n in size), indexing="ij")
    return torch.stack([x, y, torch.zeros_like(x)], -1), torch.tensor([[[0.0, 0.0, 1.0]]])


def _make_paper_rays() -> tuple[Tensor, Tensor]:
    height, width = _PAPER_SIZE
    rays = SphericalSensor(_PAPER_ANGLE, _PAPER_ANGLE, (width - 1) / 2, (height - 1) / 2).ray_grid(_PAPER_SIZE)
    return (rays - torch.tensor([0, 0, 1])) * PAPER_DISTANCE, rays


def _render_masks(caster: RayCaster, rotations: Tensor, plane_points: Tensor, directions: Tensor) -> Tensor:
    distances = cast_view_rays(caster, rotations, plane_points.flatten(0, 1), directions.flatten(0, 1))
    return distances.view(-1, *plane_points.shape[:2]).isfinite()


def _compute_mask_size(points: Tensor, rotations: Tensor, pixel: float) -> tuple[int, int]:
    """The `(height, width)` of a window that contains every view with a margin of two pixels."""
    width, height = (rotations[:, :2] @ points.T).abs().amax((0, 2)).div(pixel).ceil().mul(2).add(4).int().tolist()
    return height, width


def _compute_pixel_sizes(meshes: Sequence[Mesh], signed_distances: Tensor, radii: Tensor) -> Tensor:
    """Pixel sizes that give a mean silhouette `SILHOUETTE_PIXELS`. Similar sizes are merged, to share a pyramid."""
    areas = (signed_distances < 0).flatten(2).sum(2).float().mean(1) * (radii * RELIEF_PIXEL).square()
    for mesh, area in zip(meshes, areas, strict=True):
        if area == 0:
            raise ValueError(
                f"{mesh.label}: the mesh is thinner than a fiftieth of its length, or has stray parts far from it"
            )
    ideal_sizes = (areas / SILHOUETTE_PIXELS).sqrt().maximum(2 * radii / _MAX_DIAMETER_PIXELS)
    sizes = torch.zeros_like(ideal_sizes)
    while (unassigned := sizes == 0).any():
        group = unassigned & (ideal_sizes <= _SIZE_GROUP_RATIO * ideal_sizes[unassigned].min())
        sizes[group] = ideal_sizes[group].log().mean().exp()
    return sizes
