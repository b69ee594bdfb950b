"""The 3D boxes of vehicles that only resemble their meshes.

The box's heading comes from an L-shape fit (Zhang et al., "Efficient L-shape fitting for vehicle detection using laser
scanners", IV 2017). Each face that the sensor sees lies at the measured points, and a hidden face lies at the mesh's
size from the opposite one, or farther if points require it.
"""

import torch
from torch import Tensor

from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.matching.hypotheses import ScoredPoses
from ftorch.matching.proposals.preprocessing import PreprocessedDepth
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.ops.detection.crops import render_crops
from ftorch.ops.detection.objects import EXTREME_POINT_COUNT

# Lengths are fractions of the mesh's height.
_MARGIN = 0.25  # around the mesh's box, within which points may belong to the vehicle
_GROUND_BAND, _GROUND_CLEARANCE, _MAX_BODY_HEIGHT = 0.25, 0.15, 0.62
_FACE_TOLERANCE = 0.06
_MAX_HEADING_CHANGE, _HEADING_COUNT, _HEADING_PRIOR = 0.14, 15, 0.05  # in radians; candidates; in fractions of points
_BODY_QUANTILE, _POINT_QUANTILE = 0.02, 0.02  # these leave out mirrors and antennas, and stray returns
_ROOF_QUANTILE = 0.995
_MIN_POINT_COUNT = 12
# Relative to the mesh. Points that are missing are no evidence of a small size.
_MAX_SHRINKAGE, _MAX_GROWTH = 0.05, 0.15
# A vehicle with this fraction of its points within this distance of the mesh has the mesh's own box.
_EXACT_FRACTION, _EXACT_TOLERANCE = 0.9, 0.025
_MAX_SHIFT = 0.4


def estimate_boxes(images: PreprocessedDepth, atlas: DepthMapAtlas, rows: ScoredPoses) -> tuple[Tensor, Tensor]:
    """Fit a box to the points around each vehicle. Any other object has the bounding box of its mesh.

    Returns:
        The `(N, 4, 4)` poses of the boxes' centers, with the object frame's axes, and their `(N, 3)` sides in meters.
    """
    bank = atlas.bank
    if not bank.grounded or not len(rows):
        return rows.poses, bank.extents[rows.labels]
    crops = render_crops(images, atlas.models, rows)
    to_object, extents = rows.poses[:, :3, :3].mT, bank.extents[rows.labels]
    sensor_positions, unit = -to_object @ rows.poses[:, :3, 3:], extents[:, 2:]
    points = sensor_positions + to_object @ crops.points
    is_near = (points[:, :2].abs() < (extents[:, :2] / 2 + _MARGIN * unit)[..., None]).all(1)
    heights = points[:, 2] / unit + 0.5
    ground = _compute_quantile(heights, ~is_near & (heights.abs() < _GROUND_BAND), 0.4).nan_to_num()
    is_object = is_near & (heights > ground + _GROUND_CLEARANCE) & (heights < 1 + _MARGIN)
    is_body = is_object & (heights < ground + _MAX_BODY_HEIGHT)

    rotations = _fit_headings(points, sensor_positions, is_body, unit)
    points, sensor_positions = rotations.mT @ points, (rotations.mT @ sensor_positions)[..., 0]
    surface_points = bank.points[:, EXTREME_POINT_COUNT:, :2]
    body_sizes = (surface_points.quantile(1 - _BODY_QUANTILE, 1) - surface_points.quantile(_BODY_QUANTILE, 1))[
        rows.labels
    ]
    low, high = (
        _compute_quantile(points[:, :2], is_body[:, None], q)[..., 0] for q in (_POINT_QUANTILE, 1 - _POINT_QUANTILE)
    )
    sides = (high - low).clamp(body_sizes * (1 - _MAX_SHRINKAGE), body_sizes * (1 + _MAX_GROWTH))
    centers = torch.where(sensor_positions[:, :2] < low, low + sides / 2, (low + high) / 2)
    centers = torch.where(sensor_positions[:, :2] > high, high - sides / 2, centers)
    is_measured = (is_body.sum(1, keepdim=True) >= _MIN_POINT_COUNT) & (centers.abs() < _MAX_SHIFT * unit)
    centers, sides = centers.where(is_measured, 0), sides.where(is_measured, body_sizes)

    # The highest return lies half a beam spacing below the roof, on average.
    beam_gaps = rows.poses[:, :3, 3].norm(dim=1, keepdim=True) * images.sensor.widest_gap / unit
    top = (_compute_quantile(heights, is_object, _ROOF_QUANTILE) + beam_gaps / 2).nan_to_num(1)
    top = top.clamp(ground + 1 - _MAX_SHRINKAGE, ground + 1 + _MAX_GROWTH)
    centers = torch.cat([centers, ((ground + top) / 2 - 0.5) * unit], 1)
    box_poses = rows.poses @ make_poses(rotations, (rotations * centers[:, None]).sum(2))
    sides = torch.cat([sides, (top - ground) * unit], 1)
    errors = crops.depth_residuals.abs() * atlas.maps.radii[rows.labels, None]
    is_on_mesh = is_object & (errors < _EXACT_TOLERANCE * unit)
    is_exact = is_on_mesh.sum(1) >= _EXACT_FRACTION * is_object.sum(1).clamp(min=_MIN_POINT_COUNT)
    return rows.poses.where(is_exact[:, None, None], box_poses), extents.where(is_exact[:, None], sides)


def _fit_headings(points: Tensor, sensor_positions: Tensor, mask: Tensor, unit: Tensor) -> Tensor:
    """The `(N, 3, 3)` rotation about z that puts the most points on the two faces toward the sensor."""
    angles = torch.linspace(-_MAX_HEADING_CHANGE, _MAX_HEADING_CHANGE, _HEADING_COUNT, device=points.device)
    rotations = axis_angle_to_matrix(torch.nn.functional.pad(angles[:, None], (2, 0)))
    depths = rotations.mT[:, :2] @ points[:, None] * -sensor_positions[:, None, :2].sign()
    distances = (depths - _compute_quantile(depths, mask[:, None, None], 0.1)).abs().amin(2) / (
        _FACE_TOLERANCE * unit[..., None]
    )
    closeness = (1 / (1 + distances.square())).where(mask[:, None], 0).sum(2) / (
        mask.sum(1, keepdim=True) + _MIN_POINT_COUNT
    )
    return rotations[(closeness - _HEADING_PRIOR * (angles / _MAX_HEADING_CHANGE).square()).argmax(1)]


def _compute_quantile(values: Tensor, mask: Tensor, quantile: float) -> Tensor:
    """Along the last dimension, which is kept; NaN where `mask` is empty."""
    return values.where(mask, torch.nan).nanquantile(quantile, -1, keepdim=True)
