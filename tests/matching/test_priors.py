"""What surrounds a detection: masks, given poses, several sensors and views, and tracking."""

import math

import numpy as np
import pytest
import torch

import ftorch
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses, make_view_rotations
from ftorch.synthesis import render_depth, vehicle
from ftorch.synthesis.templates.render import render_bank
from tests.matching.scene_fixtures import (
    CAMERA,
    assert_pose,
    bracket,
    make_boxes,
    make_floor,
    make_floor_pose,
    render_floor_scene,
)

WALL = make_boxes("wall", [[0, 0, 0], [2, 22, 22]])


@pytest.fixture(scope="module")
def two_brackets():
    return render_floor_scene([(bracket(), 0, -0.12, 20), (bracket(), 0, 0.12, 130)])


def test_a_mask_limits_the_search(bracket_detector, two_brackets):
    depth, poses = two_brackets
    masks = torch.stack([render_depth([bracket()], pose[None], CAMERA, (240, 320)).isfinite() for pose in poses])
    detections = bracket_detector(depth.expand(3, -1, -1, -1), CAMERA, mask=torch.cat([masks, masks[:1] & False]))
    assert detections.batch.tolist() == [0, 1]
    for actual, expected in zip(detections.poses, poses, strict=True):
        assert_pose(actual, expected, meters=0.003)


def test_masks_visible_fractions_and_residuals(bracket_detector):
    post = make_boxes("post", [[0, 0, 0], [1, 3, 30]])
    depth, poses = render_floor_scene([(bracket(), 0, 0, 70), (post, 0.12, 0.02, 0)])
    alone = render_depth([bracket()], poses[:1], CAMERA, (240, 320))[0]
    expected = (alone - depth[0, 0]).abs() < 1e-4
    noisy = depth + 0.001 * torch.randn_like(depth)
    detections = bracket_detector(noisy, CAMERA)
    (mask,) = bracket_detector.render_masks(detections, noisy, CAMERA)
    assert (mask & expected).sum() / (mask | expected).sum() > 0.9
    assert detections.visible_fractions.item() == pytest.approx(
        float(expected.sum() / alone.isfinite().sum()), abs=0.05
    )
    assert 0.0005 < detections.residuals.item() < 0.0015


def test_given_poses_are_refined_and_scored_in_their_order(bracket_detector, two_brackets):
    depth, poses = two_brackets
    errors = make_poses(
        axis_angle_to_matrix(torch.tensor([0.2, -0.2, 0.2])), torch.tensor([0.012, 0.012, -0.012])
    ).double()
    in_the_air = make_poses(torch.eye(3), torch.tensor([0, 0, 0.4])).double()
    given = torch.stack([poses[1] @ errors, in_the_air, poses[0] @ errors])
    refined = bracket_detector.refine(
        depth.expand(2, -1, -1, -1),
        [CAMERA, ftorch.PinholeSensor(300, 300, 159.5, 119.501)],
        poses=given,
        labels=torch.zeros(3, dtype=torch.long),
        batch=torch.tensor([1, 0, 0]),
    )
    assert refined.batch.tolist() == [1, 0, 0]
    assert (refined.scores > 0.5).tolist() == [True, False, True]
    assert_pose(refined.poses[0], poses[1], meters=0.003)
    assert_pose(refined.poses[2], poses[0], meters=0.003)


def test_bad_priors_are_named(bracket_detector, two_brackets):
    depth, poses = two_brackets
    with pytest.raises(ValueError, match="labels must hold integers from 0 to 0"):
        bracket_detector.refine(depth, CAMERA, poses=poses, labels=torch.tensor([0, 1]), batch=torch.tensor([0, 0]))
    with pytest.raises(ValueError, match="mask must have shape"):
        bracket_detector(depth, CAMERA, mask=depth[0] > 0)
    with pytest.raises(ValueError, match="2 sensors for 1 images"):
        bracket_detector(depth, [CAMERA, CAMERA])


def test_each_image_has_its_own_sensor(bracket_detector):
    sensors = [CAMERA, ftorch.PinholeSensor(fx=420, fy=400, cx=120, cy=140)]
    depths, poses = zip(*(render_floor_scene([(bracket(), 0, 0, 20)], sensor) for sensor in sensors), strict=True)
    detections = bracket_detector(torch.cat(depths), sensors)
    assert detections.batch.tolist() == [0, 1]
    for pose in detections.poses:
        assert_pose(pose, poses[0][0], meters=0.003)


def test_two_views_give_one_pose_for_each_object(bracket_detector):
    """The wall hides the second bracket from the low view."""
    objects = [(bracket(), 0, -0.17, 20), (bracket(), 0, 0.12, 130), (WALL, 0.12, 0.11, 0)]
    (low, low_poses), (high, high_poses) = (render_floor_scene(objects, look_down=angle) for angle in (20, 85))
    assert len(bracket_detector(low, CAMERA)) == 1
    to_world = torch.stack([torch.eye(4, dtype=torch.float64), low_poses[0] @ high_poses[0].inverse()])
    detections = ftorch.detect_multiview(bracket_detector, torch.cat([low, high]), CAMERA, to_world)
    assert len(detections) == 2
    for pose, expected in zip(detections.poses[detections.poses[:, 0, 3].argsort()], low_poses, strict=False):
        assert_pose(pose, expected, meters=0.003)


def test_tracks_keep_their_ids_through_an_occlusion(bracket_detector, monkeypatch):
    tracker, searches, histories = ftorch.PoseTracker(bracket_detector), [], {}
    find_objects = bracket_detector.find_objects
    monkeypatch.setattr(bracket_detector, "find_objects", lambda images: searches.append(1) or find_objects(images))
    for frame in range(14):
        objects = [(bracket(), 0, -0.2 + 0.004 * frame, 20 + 4 * frame), (bracket(), 0, 0.06 + 0.008 * frame, 130)]
        depth, poses = render_floor_scene(objects + [(WALL, 0.12, 0.11, 0)] * (4 <= frame < 8), look_down=25)
        detections = tracker(depth, CAMERA)
        for track_id, pose in zip(detections.track_ids.tolist(), detections.poses, strict=True):
            nearest = int((poses[:2, :3, 3] - pose[:3, 3]).norm(dim=1).argmin())
            assert_pose(pose, poses[nearest], meters=0.004)
            histories.setdefault((track_id, nearest), []).append(frame)
    assert sorted(histories.values(), key=len) == [[0, 1, 2, 3, *range(8, 14)], list(range(14))]
    assert len(searches) == 4  # the first frame, and every second frame from the loss to the recovery


def test_a_new_object_is_found_on_schedule(bracket_detector, two_brackets):
    tracker = ftorch.PoseTracker(bracket_detector, detection_interval=2)
    frames = [
        render_floor_scene([(bracket(), 0, -0.12, 20)])[0],
        two_brackets[0],
        two_brackets[0],
        two_brackets[0] * math.nan,
    ]
    assert [sorted(tracker(depth, CAMERA).track_ids.tolist()) for depth in frames] == [[0], [0], [0, 1], []]


def test_a_vehicle_that_differs_from_its_mesh_gets_its_own_box():
    car, sensor = vehicle("car"), ftorch.SphericalSensor(0.003, 0.007, cx=160, cy=10)
    actual = ftorch.Mesh("longer", car.vertices * np.float32([1.1, 0.97, 1.08]), car.faces)
    to_sensor = make_poses(make_view_rotations(*torch.zeros(3)), torch.tensor([0, 1.7, 12])).double()
    pose = to_sensor @ make_floor_pose(actual, 0, 0, 55)
    depth = render_depth([actual, make_floor(60)], torch.stack([pose, to_sensor]), sensor, (48, 320))[None]
    detections = ftorch.RangeDetector(render_bank([car], "ground", with_outlines=False))(depth, sensor)
    errors = np.abs(detections.sizes[0].numpy() - actual.extents)
    assert (errors < 0.75 * np.abs(car.extents - actual.extents)).all()
    assert_pose(detections.box_poses[0], pose, meters=0.04 * car.extents[0])
