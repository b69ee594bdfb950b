"""Ray casting against posed objects that are stored as depth maps, so that no mesh is needed.

Each object has one orthographic depth map for each of `D` view directions. A ray is intersected with the map whose
direction is nearest to the line of sight, by one fixed-point iteration from the measured depth, as in parallax mapping
(Kaneko et al., "Detailed shape representation with parallax mapping", ICAT 2001). Results are in the frame of that
map's camera, with the object's origin at zero and lengths in object radii.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ftorch.ops.backend import should_use_triton
from ftorch.ops.registry import register_op


class DepthMaps(NamedTuple):
    """`V = L * D` depth maps of `L` objects. Map `label * D + direction` shows one object from one direction.

    Attributes:
        texels: `(V, S, S, 6)` float16: the depth, its x and y derivatives, the signed distance to the silhouette's
            boundary (negative inside), and its x and y derivatives.
        windows: `(V, 4)` the x and y of each map's center, and a texel's width and height.
        rotations: `(V, 3, 3)` from the object frame to each map's camera. Row 2 is the same for every label.
        radii: `(L,)` in meters.
    """

    texels: Tensor
    windows: Tensor
    rotations: Tensor
    radii: Tensor


@dataclass(frozen=True)
class RayHits:
    """`P` rays against each of `N` posed objects.

    Attributes:
        rotations: `(N, 3, 3)` from the sensor's frame to the frame of the values below.
        camera_centers: `(N, 3, 1)` the sensor's position.
        plane_points: `(N, 2, P)` where each ray crosses the plane z = 0.
        points: `(N, 3, P)` where it meets the object or, outside the silhouette, the depth of the nearest boundary.
        measured_points: `(N, 3, P)`, NaN for no return.
        depth_residuals: `(N, P)` the distance along the ray from `points` to `measured_points`.
        texels: `(6, N, P)` the values of `DepthMaps.texels` at `points`.
    """

    rotations: Tensor
    camera_centers: Tensor
    plane_points: Tensor
    points: Tensor
    measured_points: Tensor
    depth_residuals: Tensor
    texels: Tensor

    @property
    def signed_distances(self) -> Tensor:
        """`(N, P)` from the silhouette's boundary, negative inside."""
        return self.texels[3]

    @cached_property
    def incidence_cosines(self) -> Tensor:
        """`(N, P)` the cosine of the angle between the surface normal and the view direction."""
        return self.texels[1].square().addcmul_(self.texels[2], self.texels[2]).add_(1).rsqrt_()


def cast_rays(maps: DepthMaps, poses: Tensor, labels: Tensor, directions: Tensor, ranges: Tensor) -> RayHits:
    """Intersect each pose's own rays with its object, and compare the result with the measured ranges.

    Args:
        maps: The objects.
        poses: `(N, 4, 4)` from the object frame to the sensor's, in meters.
        labels: `(N,)` indices into `maps.radii`.
        directions: `(N, 3, P)` unit vectors in the sensor's frame.
        ranges: `(N, P)` measured along them, in meters, with NaN for no return.

    >>> texels = torch.tensor([-1.0, 0, 0, -1, 0, 0]).half().expand(1, 2, 2, 6)  # a wall, one radius before the origin
    >>> maps = DepthMaps(texels, torch.tensor([[0.0, 0, 1, 1]]), torch.eye(3)[None], torch.tensor([0.5]))
    >>> pose, forward = torch.eye(4)[None], torch.tensor([[[0.0], [0], [1]]])
    >>> pose[0, 2, 3] = 3
    >>> cast_rays(maps, pose, torch.tensor([0]), forward, torch.tensor([[2.75]])).depth_residuals
    tensor([[0.5000]])
    """
    return RayHits(*_cast_rays_op(list(maps), poses, labels, directions, ranges))


def find_nearest_maps(maps: DepthMaps, poses: Tensor, labels: Tensor) -> Tensor:
    """The `(N,)` index of the map whose direction is nearest to the line of sight of each of `(N, 4, 4)` poses."""
    direction_count = len(maps.rotations) // len(maps.radii)
    lines_of_sight = (poses[:, :3, 3, None] * poses[:, :3, :3]).sum(1)
    return labels * direction_count + (lines_of_sight @ maps.rotations[:direction_count, 2].T).argmax(1)


def _cast_rays(tables: list[Tensor], poses: Tensor, labels: Tensor, directions: Tensor, ranges: Tensor) -> list[Tensor]:
    maps = DepthMaps(*(table.contiguous() for table in tables))
    if should_use_triton(ranges) and ranges.numel():
        from ftorch.kernels import render as kernels

        outputs = _allocate_outputs(tables, poses, labels, directions, ranges)
        kernels.cast_rays(maps, poses, labels, directions, ranges, outputs)
        return outputs
    indices, radii = find_nearest_maps(maps, poses, labels), maps.radii[labels, None]
    rotations = maps.rotations[indices] @ poses[:, :3, :3].mT
    camera_centers = (rotations @ poses[:, :3, 3:]).div_(-radii[:, None])
    directions = rotations @ directions
    measured_points = torch.addcmul(camera_centers, directions, (ranges / radii)[:, None])
    axial_components = directions[:, 2].clamp(min=0.05)
    ray_slopes = directions[:, :2] / axial_components[:, None]
    plane_points = torch.addcmul(camera_centers[:, :2], ray_slopes, -camera_centers[:, 2:])

    # The measured depth is the exact solution wherever the object and the measurement agree.
    depths = measured_points[:, 2:].nan_to_num().clamp_(-1, 1)
    texel_indices, _ = _locate_texels(maps, indices, torch.addcmul(plane_points, ray_slopes, depths))
    depths = maps.texels.view(-1).index_select(0, texel_indices * 6).view_as(depths).float()
    xy = torch.addcmul(plane_points, ray_slopes, depths)
    texel_indices, offsets = _locate_texels(maps, indices, xy)
    texels = ranges.new_empty(6, *ranges.shape)
    texels.view(6, -1).copy_(maps.texels.view(-1, 6).index_select(0, texel_indices).T)
    for value, x_derivative, y_derivative in texels.unflatten(0, (2, 3)):
        value.addcmul_(x_derivative, offsets[:, 0]).addcmul_(y_derivative, offsets[:, 1])
    depth_residuals = (measured_points[:, 2] - texels[0]).div_(axial_components)
    points = torch.cat([xy, texels[0, :, None]], 1)
    return [rotations, camera_centers, plane_points, points, measured_points, depth_residuals, texels]


def _locate_texels(maps: DepthMaps, indices: Tensor, xy: Tensor) -> tuple[Tensor, Tensor]:
    """The flat index of the texel nearest to each of `(N, 2, P)` points, and the offsets from those texels' centers."""
    size, (centers, texel_sizes) = maps.texels.shape[1], maps.windows[indices, :, None].split(2, 1)
    corners = centers - texel_sizes * (size / 2)
    coordinates = (xy - corners).div_(texel_sizes).nan_to_num_()
    cells = coordinates.clamp(0, size - 1).floor_()
    texel_indices = cells[:, 0].add(cells[:, 1], alpha=size).long().add_(indices[:, None] * size**2)
    return texel_indices.flatten(), coordinates.sub_(cells).sub_(0.5).mul_(texel_sizes)


def _allocate_outputs(
    tables: list[Tensor], poses: Tensor, labels: Tensor, directions: Tensor, ranges: Tensor
) -> list[Tensor]:
    rows, rays = ranges.shape
    shapes = (rows, 3, 3), (rows, 3, 1), (rows, 2, rays), (rows, 3, rays), (rows, 3, rays), (rows, rays)
    return [ranges.new_empty(shape) for shape in (*shapes, (6, rows, rays))]


_cast_rays_op = register_op("cast_rays", _cast_rays, _allocate_outputs)
