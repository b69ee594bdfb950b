"""The outlines of views, from a template bank's stored tensors to the normalized ones of a shape model."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from ftorch.core.checks import check_choice
from ftorch.geometry.poses import make_poses, make_view_rotations
from ftorch.geometry.views import DEPTH_MAP_SPAN
from ftorch.shapes.contours import ANCHORS, compute_centroids, compute_sizes, rotate_points, sample_landmarks

LANDMARK_COUNT = 128


class Outlines(TypedDict):
    """`V` views, as `ShapeModel` describes them. Only views of meshes have the last three."""

    landmarks: Tensor
    inner: Tensor
    surface: Tensor
    depths: NotRequired[Tensor]
    surface_normals: NotRequired[Tensor]
    mesh_to_view: NotRequired[Tensor]


def read_bank_outlines(stored: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> tuple[Outlines, Tensor]:
    """Lift a bank's outlines to 3D with its depth maps, and repeat them for each roll.

    Args:
        stored: The bank's `outlines`, of `L` meshes from `D` directions.
        tensors: Its `reliefs`, `radii` and `from_file`.

    Returns:
        The `V = L * D * R` outlines, in radii and not yet rolled, and their `(V, 3)` azimuth, elevation and roll.
    """
    directions, rolls, radii = stored["directions"].cpu(), stored["rolls"].cpu(), tensors["radii"].cpu()
    contours, inner, surface = (stored[name].cpu().float().flatten(0, 1) for name in ("contours", "inner", "surface"))
    depth_maps = tensors["reliefs"].cpu().float().flatten(0, 1)[:, None]
    slopes = torch.gradient(depth_maps, spacing=DEPTH_MAP_SPAN / depth_maps.shape[-1], dim=(3, 2))
    normal_maps = F.normalize(torch.cat([-slopes[0], -slopes[1], torch.ones_like(depth_maps)], 1))

    def sample_maps(maps: Tensor, points: Tensor) -> Tensor:
        grid = points[:, None] * (2 / DEPTH_MAP_SPAN)
        return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)[:, :, 0].mT

    rotations = make_view_rotations(directions[:, 0], directions[:, 1], torch.zeros(())).double()
    to_view = make_poses(rotations / radii[:, None, None, None], rotations.new_zeros(3))
    unrolled = {
        "landmarks": contours,
        "inner": inner,
        "surface": surface,
        "depths": sample_maps(depth_maps, torch.cat([contours, inner[..., :2], surface[..., :2]], 1))[..., 0],
        "surface_normals": F.normalize(sample_maps(normal_maps, surface[..., :2]), dim=-1),
        "mesh_to_view": (to_view @ tensors["from_file"].cpu()[:, None]).flatten(0, 1),
    }
    angles = torch.cat([directions.repeat_interleave(len(rolls), 0), rolls.repeat(len(directions))[:, None]], 1)
    outlines = {name: tensor.repeat_interleave(len(rolls), 0) for name, tensor in unrolled.items()}
    return cast(Outlines, outlines), angles.repeat(len(radii), 1)


def normalize_outlines(outlines: Outlines, *, anchor: str, rolls: Tensor | None = None) -> Outlines:
    """Roll, center and scale outlines with what lies inside them, and sample their landmarks.

    Args:
        outlines: With evenly sampled contours of any length as their `landmarks`.
        anchor: As for `sample_landmarks`.
        rolls: `(V,)` angles.
    """
    check_choice(anchor, "anchor", ANCHORS)
    contours, inner, surface = outlines["landmarks"], outlines["inner"], outlines["surface"]
    rolls = contours.new_zeros(len(contours)) if rolls is None else rolls
    contours = rotate_points(contours, rolls)
    centroids, point_count = compute_centroids(contours)[:, None], contours.shape[1]
    contour_depths = outlines["depths"][:, :point_count, None] if "depths" in outlines else contours[..., :0]
    landmarks = sample_landmarks(torch.cat([contours - centroids, contour_depths], 2), LANDMARK_COUNT, anchor=anchor)
    sizes = compute_sizes(landmarks[..., :2])[:, None, None]
    inner_points, surface_points = (
        (rotate_points(part[..., :2], rolls) - centroids) / sizes for part in (inner, surface)
    )
    # A roll rotates both the image axes along which the normal is differentiated, and the normal itself.
    derivatives = rotate_points(surface[..., 2:].unflatten(-1, (2, 3)).mT, rolls[:, None]).mT
    normalized = Outlines(
        landmarks=landmarks[..., :2] / sizes,
        inner=torch.cat([inner_points, inner[..., 2:3] + rolls[:, None, None], inner[..., 3:] / sizes], -1),
        surface=torch.cat([surface_points, _rotate_about_z(derivatives, rolls[:, None]).flatten(2)], -1),
    )
    if "depths" in outlines:
        origin_depths = landmarks[..., 2].mean(1, keepdim=True)
        depths = torch.cat([landmarks[..., 2], outlines["depths"][:, point_count:]], 1)
        rotations = _rotate_about_z(torch.eye(3, device=rolls.device).expand(len(rolls), 3, 3), rolls).mT
        similarities = make_poses(rotations / sizes, -torch.cat([centroids[:, 0], origin_depths], 1) / sizes[:, 0])
        normalized["depths"] = (depths - origin_depths) / sizes[:, 0]
        normalized["surface_normals"] = _rotate_about_z(outlines["surface_normals"], rolls)
        normalized["mesh_to_view"] = similarities.double() @ outlines["mesh_to_view"]
    return normalized


def _rotate_about_z(vectors: Tensor, angles: Tensor) -> Tensor:
    return torch.cat([rotate_points(vectors[..., :2], angles), vectors[..., 2:]], -1)
