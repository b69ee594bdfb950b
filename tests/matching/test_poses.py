"""Objects in any pose and in piles, at default options."""

import math

import pytest
import torch
import trimesh

import ftorch
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.geometry.symmetries import compute_mssd
from ftorch.matching.results import to_object_poses
from ftorch.synthesis import Scenes, render_depth
from ftorch.synthesis.templates.render import render_bank
from tests.matching.scene_fixtures import CAMERA, assert_pose, bracket, make_boxes, render_floor_scene

FINE_CAMERA = ftorch.PinholeSensor(fx=600, fy=600, cx=199.5, cy=149.5)


def make_detector(mesh):
    return ftorch.RangeDetector(render_bank([mesh], "sphere", with_outlines=False))


def compute_errors(detector, detections, true_poses):
    """`(detections, objects)` MSSD in diameters."""
    bank, label = detector.bank, torch.zeros(1, dtype=torch.long)
    actual, expected = (to_object_poses(poses, label, bank) for poses in (detections.poses, true_poses))
    return compute_mssd(actual[:, None], expected, bank.points[0, ::8], bank.symmetries[0]) / (2 * bank.radii)


def test_a_thin_bracket_lying_on_a_table():
    mesh = make_boxes("angle", [[0, 0, 0], [8, 4, 0.3]], [[0, 0, 0], [0.3, 4, 3]])
    detector = make_detector(mesh)
    for look_down, heading in ((90, 10), (60, 140), (45, 250)):
        depth, poses = render_floor_scene(
            [(mesh, 0, 0, heading)], FINE_CAMERA, (300, 400), distance=0.5, look_down=look_down
        )
        detections = detector(depth, FINE_CAMERA)
        assert len(detections) == 1
        assert compute_errors(detector, detections, poses) < 0.03


def test_a_thin_rod():
    cylinder = trimesh.creation.cylinder(0.005, segment=[[0, 0, 0], [0.3, 0, 0]])
    rod = ftorch.Mesh.from_arrays("rod", cylinder.vertices, cylinder.faces)
    detector = make_detector(rod)
    assert len(detector.bank.get_symmetries(0)) == 72
    for look_down, heading in ((85, 10), (60, 140), (40, 70)):
        depth, poses = render_floor_scene([(rod, 0, 0, heading)], FINE_CAMERA, (300, 400), look_down=look_down)
        detections = detector(depth + 0.0005 * torch.randn_like(depth), FINE_CAMERA)
        assert len(detections) == 1
        assert compute_errors(detector, detections, poses) < 0.03


def test_a_pile(bracket_detector):
    settings = {"preset": "bin", "objects": (25, 25), "industrial": 1, "size": (300, 400), "distance": (0.9, 0.9)}
    sample = Scenes([bracket()], settings, seed=3)[0]
    errors = compute_errors(
        bracket_detector, bracket_detector(sample.depth[None], sample.sensor), sample.target["poses"]
    )
    is_visible = sample.target["visible"] > 0.6
    assert is_visible.sum() >= 10
    assert (errors[:, is_visible].amin(0) < 0.05).float().mean() >= 0.9
    assert (errors.amin(1) < 0.1).all()


def test_more_objects_than_one_pass_has_slots_for(bracket_detector):
    objects = [(bracket(), 0.15 * (n // 8 - 2.5), 0.15 * (n % 8 - 3.5), 40 * n) for n in range(48)]
    sensor = ftorch.PinholeSensor(fx=600, fy=600, cx=319.5, cy=239.5)
    depth, poses = render_floor_scene(objects, sensor, (480, 640), distance=1.3, look_down=80)
    errors = compute_errors(bracket_detector, bracket_detector(depth, sensor), poses)
    assert len(errors) == 48 > bracket_detector.config.fine_pruning.count
    assert errors.amin(0).max() < 0.05


def test_an_object_that_is_mostly_occluded(bracket_detector):
    screen = make_boxes("screen", [[0, 0, 0], [0.5, 8, 22]])
    depth, poses = render_floor_scene([(bracket(), 0, 0, 250), (screen, 0.1, 0.037, 0)], FINE_CAMERA, (300, 400))
    detections = bracket_detector(depth, FINE_CAMERA)
    assert detections.visible_fractions.item() < 0.42
    assert_pose(detections.poses[0], poses[0], meters=0.004)


def test_cropping_padding_and_resampling_change_no_pose(bracket_detector):
    depth, poses = render_floor_scene([(bracket(), 0, 0, 200)])
    variants = [
        (depth[..., 1:, 41:], ftorch.PinholeSensor(300, 300, 118.5, 118.5)),
        (torch.nn.functional.pad(depth, (33, 0, 0, 70)), ftorch.PinholeSensor(300, 300, 192.5, 119.5)),
        (depth[..., ::2, ::2], ftorch.PinholeSensor(150, 150, 79.75, 59.75)),
        (depth.repeat_interleave(2, 2).repeat_interleave(2, 3), ftorch.PinholeSensor(600, 600, 319.5, 239.5)),
    ]
    for image, sensor in variants:
        detections = bracket_detector(image, sensor)
        assert len(detections) == 1
        assert_pose(detections.poses[0], poses[0], meters=0.004)


@pytest.mark.parametrize("scale", [0.9, 1.1])
def test_an_object_of_another_size_gives_its_pose_or_nothing(bracket_detector, scale):
    mesh = bracket(scale=scale)
    for heading in (20, 130, 250):
        depth, poses = render_floor_scene([(mesh, 0, 0, heading)])
        true_poses = poses @ torch.from_numpy(mesh.from_file).inverse() @ bracket_detector.bank.from_file
        assert (compute_errors(bracket_detector, bracket_detector(depth, CAMERA), true_poses) < 0.2).all()


def test_a_mesh_in_survey_coordinates():
    mesh = bracket(offset=5e6)
    object_pose = make_poses(
        axis_angle_to_matrix(torch.tensor([0.4, -0.9, 2.5])), torch.tensor([0.05, 0, 0.6])
    ).double()
    from_file = torch.from_numpy(mesh.from_file)
    depth = render_depth([bracket()], (object_pose @ torch.from_numpy(bracket().from_file))[None], CAMERA, (240, 320))
    (pose,) = make_detector(mesh)(depth[None], CAMERA).poses
    assert_pose(pose @ from_file.inverse(), object_pose, meters=0.002)
    rigid_inverse = make_poses(pose[:3, :3].T, -pose[:3, 3] @ pose[:3, :3])
    assert math.dist((rigid_inverse @ object_pose)[:3, 3], from_file.inverse()[:3, 3]) < 0.002
