"""Small scenes with known poses."""

import math

import torch
import trimesh

from ftorch import Mesh, PinholeSensor
from ftorch.geometry.poses import compute_rotation_angle, make_poses, make_view_rotations
from ftorch.io.samples import RangeSample, make_target
from ftorch.matching.proposals.preprocessing import RangeImages, preprocess_depth
from ftorch.synthesis import render_depth

CAMERA = PinholeSensor(fx=300, fy=300, cx=159.5, cy=119.5)


def preprocess(depth, sensor):
    return preprocess_depth(RangeImages(depth, sensor))


def make_boxes(label, *bounds):
    """The union of boxes, each given by its two corners in centimeters."""
    mesh = trimesh.util.concatenate([trimesh.creation.box(bounds=corners) for corners in bounds])
    return Mesh.from_arrays(label, mesh.vertices / 100, mesh.faces)


def bracket(label="bracket", offset=0.0, scale=1.0):
    """A part of 12 cm with no symmetry."""
    corners = [[[0, 0, 0], [12, 6, 2]], [[0, 0, 2], [3, 6, 9]], [[8, 0, 2], [12, 2.5, 5]]]
    mesh = trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in corners])
    return Mesh.from_arrays(label, mesh.vertices * scale / 100 + offset, mesh.faces)


def make_floor(side):
    return Mesh.from_arrays(
        "slab", [[-side, -side, 0], [side, -side, 0], [side, side, 0], [-side, side, 0]], [[0, 1, 2], [0, 2, 3]]
    )


def render_floor_scene(placed, sensor=CAMERA, size=(240, 320), *, distance=0.7, look_down=40, floor=2.0):
    """The image of (mesh, x, y, heading in degrees) on a floor, and their poses."""
    angles = torch.tensor([0.0, look_down, 0.0]).deg2rad()
    to_sensor = make_poses(make_view_rotations(*angles), torch.tensor([0, 0, distance])).double()
    poses = torch.stack([to_sensor @ make_floor_pose(*one) for one in placed] + [to_sensor])
    return render_depth([one[0] for one in placed] + [make_floor(floor)], poses, sensor, size)[None], poses[:-1]


def make_floor_pose(mesh, x, y, heading):
    pose = trimesh.transformations.rotation_matrix(math.radians(heading), [0, 0, 1])
    pose[:3, 3] = x, y, mesh.extents[2] / 2
    return torch.from_numpy(pose @ mesh.from_file)


def assert_pose(actual, expected, *, meters, degrees=3):
    assert (actual[:3, 3] - expected[:3, 3]).norm() < meters
    assert compute_rotation_angle(actual[:3, :3].double(), expected[:3, :3].double()).rad2deg() < degrees


def make_bracket_samples():
    """Four labelled views of the bracket, for training the models in tests/data."""
    samples = []
    for heading in (-30, -20, -40, -25):
        depth, poses = render_floor_scene([(bracket(), 0, 0, heading)])
        target = make_target(["bracket"], poses, [1.0], [False])
        samples.append(RangeSample(depth[0], CAMERA, torch.eye(4, dtype=torch.float64), f"{heading}.png", target))
    return samples


def render_scan(mesh, sensor, size, *, distance, height):
    """The `(1, 1, H, W)` scan of a mesh that stands on a floor behind a level sensor."""
    to_sensor = make_poses(make_view_rotations(*torch.zeros(3)), torch.tensor([0, height, 0])).double()
    pose = to_sensor @ make_floor_pose(mesh, distance, 0, 60)
    return render_depth([mesh, make_floor(1.3 * distance)], torch.stack([pose, to_sensor]), sensor, size)[None]
