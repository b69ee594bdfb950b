"""Orthographic depth maps of a mesh, with the signed distances to their silhouettes' boundaries."""

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from ftorch.geometry.poses import make_view_rotations
from ftorch.matching.templates.bank import CLEARANCE_UNIT
from ftorch.ops.detection.objects import RELIEF_PIXEL, RELIEF_SIZE
from ftorch.synthesis.rendering.caster import RayCaster

_ROLL_COUNT = 36  # candidates in a quarter turn
_MARGIN = 2.5  # in pixels
_MIN_WINDOW_SIDE = 0.1  # in object radii
_MAX_DISTANCE = 4.0  # in object radii: the signed distance everywhere in an empty view


def render_depth_maps(caster: RayCaster, directions: Tensor, extreme_points: Tensor) -> dict[str, Tensor]:
    """One object's views from `(D, 2)` directions, under the names of `TemplateBank`'s attributes."""
    rolls, windows = _fit_windows(directions, extreme_points / caster.mesh.radius)
    uniform_windows = torch.tensor([0, 0, RELIEF_PIXEL, RELIEF_PIXEL]).expand_as(windows)
    reliefs, clearances = _render_windows(caster, directions, torch.zeros_like(rolls), uniform_windows)
    depth_maps, signed_distances = _render_windows(caster, directions, rolls, windows)
    return {
        "reliefs": reliefs.half(),
        "clearances": (clearances / CLEARANCE_UNIT).round().clamp(-127, 127).to(torch.int8),
        "depth_maps": depth_maps.half(),
        "signed_distances": signed_distances.half(),
        "map_rolls": rolls,
        "map_windows": windows,
    }


def cast_view_rays(caster: RayCaster, rotations: Tensor, plane_points: Tensor, directions: Tensor) -> Tensor:
    """The `(V, N)` distances beyond `(N, 3)` or `(V, N, 3)` points of `(V, 3, 3)` views; NaN for a miss."""
    standoff = 2 * caster.mesh.radius
    return caster.distances((plane_points - standoff * directions) @ rotations, directions @ rotations) - standoff


def _fit_windows(directions: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The roll and the window of the smallest rectangle around each view's silhouette, its long side along x."""
    rolls = torch.arange(2 * _ROLL_COUNT) * (torch.pi / 2 / _ROLL_COUNT)
    low, high = (make_view_rotations(directions[:, :1], directions[:, 1:], rolls)[..., :2, :] @ points.T).aminmax(dim=3)
    sides = (high - low).clamp(min=_MIN_WINDOW_SIDE)
    best = sides.prod(2).where(sides[..., 0] >= 0.999 * sides[..., 1], torch.inf).argmin(1)
    windows = torch.cat([(low + high) / 2, sides / (RELIEF_SIZE - 2 * _MARGIN)], 2)
    return rolls[best], windows[torch.arange(len(best)), best]


def _render_windows(caster: RayCaster, directions: Tensor, rolls: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """`(D, S, S)` depths, extended outward from the silhouette's boundary, and signed distances, both in radii."""
    steps, radius = torch.arange(RELIEF_SIZE) - (RELIEF_SIZE - 1) / 2, caster.mesh.radius
    xy = windows[:, None, :2] + torch.cartesian_prod(steps, steps).flip(1) * windows[:, None, 2:]
    rotations = make_view_rotations(directions[:, 0], directions[:, 1], rolls)
    distances = cast_view_rays(caster, rotations, torch.nn.functional.pad(xy * radius, (0, 1)), torch.eye(3)[2:])
    depths = (distances / radius).view(-1, RELIEF_SIZE, RELIEF_SIZE).numpy()
    signed_distances = np.full(depths.shape, _MAX_DISTANCE, np.float32)
    for depth, signed_distance, (width, height) in zip(depths, signed_distances, windows[:, 2:].tolist(), strict=True):
        if not (is_outside := np.isnan(depth)).all():
            outer, nearest = distance_transform_edt(is_outside, (height, width), return_indices=True)
            inner, half_pixel = distance_transform_edt(~is_outside, (height, width)), min(width, height) / 2
            depth[:], signed_distance[:] = depth[*nearest], np.where(is_outside, outer - half_pixel, half_pixel - inner)
    return torch.from_numpy(depths).nan_to_num(), torch.from_numpy(signed_distances)
