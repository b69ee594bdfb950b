"""The hash table of an object's oriented point pairs."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftorch.core.precision import FixedDtypeModule
from ftorch.geometry.poses import make_normal_frames
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.ops.voting import MODEL_POINT_COUNT, build_hash_table, hash_point_pairs

DISTANCE_STEP = 0.05  # in nominal diameters
_DIAMETER_RATIO = 1.5
_MIN_VOXEL_SIZE, _VOXEL_GROWTH = 0.04, 1.12  # in diameters
_PARTNER_COUNT = 640
_SAMPLES_PER_VIEW = 96
_MIN_INCIDENCE_COSINE = 0.35  # more oblique texels have unreliable normals


class PairTable(FixedDtypeModule):
    """The point pairs of one label, taken from its depth maps, so that no hidden face of the mesh is among them.

    Of the points that a symmetry maps onto each other, one is a reference point, so that their votes add up.

    Attributes:
        diameter: The object's diameter in meters, rounded to a power of 1.5. Objects with the same one share the
            scene's pairs.
        points: `(MODEL_POINT_COUNT, 3)` the reference points in the object frame.
        frames: `(MODEL_POINT_COUNT, 3, 3)` their tangents and normals, as rows.
        buckets: See `ftorch.ops.voting.build_hash_table`.
    """

    points: Tensor
    frames: Tensor
    buckets: Tensor

    def __init__(self, atlas: DepthMapAtlas, label: int) -> None:
        super().__init__()
        diameter = 2 * float(atlas.bank.radii[label])
        self.diameter = _DIAMETER_RATIO ** round(math.log(diameter, _DIAMETER_RATIO))
        # On the CPU, so that a model has the same table on every device.
        points, normals = (values.cpu() for values in _collect_oriented_points(atlas, label))
        partners = _sample_voxels(points, normals, diameter, _PARTNER_COUNT)
        symmetries = atlas.bank.get_symmetries(label).cpu()
        if atlas.bank.upright:  # the bank has no views from below
            symmetries = symmetries[symmetries[:, 2, 2] > 0.99]
        reference_points, reference_normals = _fold_symmetries(points, normals, symmetries)
        references = _sample_voxels(reference_points, reference_normals, diameter, MODEL_POINT_COUNT - 1)
        reference_points, frames = reference_points[references], make_normal_frames(reference_normals[references])
        offsets = frames @ (points[partners].T - reference_points[..., None])
        buckets = build_hash_table(
            *hash_point_pairs(offsets, frames @ normals[partners].T, DISTANCE_STEP * self.diameter)
        )
        padding = MODEL_POINT_COUNT - len(references)
        frames = torch.cat([frames, torch.eye(3, device=frames.device).expand(padding, 3, 3)])
        tensors = {"points": pad(reference_points, (0, 0, 0, padding)), "frames": frames, "buckets": buckets}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.to(atlas.samples.device), persistent=False)


def _collect_oriented_points(atlas: DepthMapAtlas, label: int) -> tuple[Tensor, Tensor]:
    """`(N, 3)` points and normals, those that face their view's camera most directly first."""
    views = slice(label * len(atlas.bank.directions), (label + 1) * len(atlas.bank.directions))
    points, normals = (table[views, :, :_SAMPLES_PER_VIEW].mT for table in (atlas.samples, atlas.normals))
    cosines = -(normals * atlas.rotations[views, None, 2]).sum(2).flatten()
    # Near 1 the slope may be unknown rather than zero, as on a wall that is one texel wide.
    order = (cosines - 0.85).abs().argsort(stable=True)
    order = order[cosines[order] > _MIN_INCIDENCE_COSINE]
    return points.flatten(0, 1)[order], normals.flatten(0, 1)[order]


def _fold_symmetries(points: Tensor, normals: Tensor, symmetries: Tensor) -> tuple[Tensor, Tensor]:
    """Map each point to the symmetric copy that lies farthest along one generic direction."""
    direction = points.new_tensor([0.69, 0.55, 0.47])
    chosen = symmetries[(points @ (direction @ symmetries[:, :3, :3]).T + symmetries[:, :3, 3] @ direction).argmax(1)]
    rotations = chosen[:, :3, :3]
    return (rotations * points[:, None]).sum(2) + chosen[:, :3, 3], (rotations * normals[:, None]).sum(2)


def _sample_voxels(points: Tensor, normals: Tensor, diameter: float, max_count: int) -> Tensor:
    """The index of the first point in each voxel and dominant normal direction, so that both sides of a wall stay."""
    directions, voxel_size = torch.cat([normals, -normals], 1).argmax(1), _MIN_VOXEL_SIZE * diameter
    while True:
        x, y, z = (points / voxel_size).floor().long().T
        keys, order = (((x * 256 + y) * 256 + z) * 6 + directions).sort(stable=True)
        indices = order[keys.diff(prepend=keys[:1] - 1) != 0]
        if len(indices) <= max_count:
            return indices
        voxel_size *= max(_VOXEL_GROWTH, (len(indices) / max_count) ** 0.45)
