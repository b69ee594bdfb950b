"""Each step of the detector's stages, on an input that fails without it."""

import math
from dataclasses import replace

import pytest
import torch
import trimesh

import ftorch
from ftorch.geometry.poses import axis_angle_to_matrix, compute_rotation_angle, make_poses
from ftorch.matching.config import PruningConfig
from ftorch.matching.hypotheses import Hypotheses, ScoredPoses
from ftorch.matching.pose.pruning import HypothesisPruner
from ftorch.matching.proposals.hole_filling import fill_dark_patches, fill_dropouts
from ftorch.matching.results import to_object_poses
from ftorch.ops.detection.oriented_points import compute_oriented_points, smooth_depth
from ftorch.synthesis.templates.render import render_bank
from tests.matching.scene_fixtures import CAMERA, assert_pose, bracket, make_boxes, preprocess, render_floor_scene

pytestmark = pytest.mark.usefixtures("disable_gradients")


@pytest.fixture
def disable_gradients():
    with torch.no_grad():
        yield


def make_rows(poses, bank, label=0):
    zeros = torch.zeros(len(poses), dtype=torch.long)
    poses = to_object_poses(poses, zeros + label, bank)
    return ScoredPoses(batch=zeros, batch_size=1, labels=zeros + label, poses=poses, scores=zeros.float())


def make_hypotheses(images, rows, bank):
    return Hypotheses.from_rows(images, rows, label_count=len(bank.names), slot_count=len(rows))


def is_near(poses, expected, meters):
    angles = compute_rotation_angle(poses[..., :3, :3], expected[:3, :3])
    return ((poses[..., :3, 3] - expected[:3, 3]).norm(dim=-1) < meters) & (angles < math.radians(20))


def test_an_empty_margin_is_out_of_view_not_free_space(bracket_detector):
    depth, poses = render_floor_scene([(bracket(), 0, 0, 130)])
    depth[..., 175:] = 0
    cropped = bracket_detector.verifier.verify_rows(
        preprocess(depth[..., :174], CAMERA), make_rows(poses, bracket_detector.bank)
    )
    padded = bracket_detector.verifier.verify_rows(preprocess(depth, CAMERA), make_rows(poses, bracket_detector.bank))
    assert 0.5 < cropped.visible_fractions < 0.9
    torch.testing.assert_close(padded.visible_fractions, cropped.visible_fractions, atol=0.02, rtol=0)


@pytest.mark.parametrize("deviation", [0.0005, 0.004])
def test_noise_is_estimated(deviation):
    depth, _ = render_floor_scene([(bracket(), 0, 0, 0)])
    assert preprocess(depth + deviation * torch.randn_like(depth), CAMERA).noise.item() == pytest.approx(
        deviation, rel=0.15
    )


def test_the_floor_is_a_support_plane_and_the_tops_of_parts_are_not():
    block = make_boxes("block", [[0, 0, 0], [11, 11, 3]])
    depth, _ = render_floor_scene(
        [(block, 0.17 * (n // 4 - 1), 0.17 * (n % 4 - 1.5), 0) for n in range(12)], look_down=90
    )
    points = CAMERA.unproject(depth[:, 0]).flatten(1, 2).mT
    planes = preprocess(depth + 0.0003 * torch.randn_like(depth), CAMERA).planes
    is_support = planes.find_inliers(torch.tensor([0]), points, planes.regions.flatten(1), block.radius).any(1)
    assert torch.equal(is_support[0] & (points[0, 2] < 0.69), torch.zeros_like(is_support[0]))
    assert is_support[0, points[0, 2] > 0.6999].all()


def test_holes_are_filled_from_the_right_side():
    gap, sensor = math.inf, ftorch.SphericalSensor(0.01, 0.01, 0, 0)
    depth = torch.tensor([[[gap, gap, 7, gap, gap, 9, 9], [5, gap, 9, 9, 9, 9, 9], [9, 9, 9, gap, gap, gap, 5]]])
    assert fill_dropouts(depth)[0, 1].tolist() == [5, 9, 9, 9, 9, 9, 9]
    assert fill_dark_patches(depth, sensor, 1.0)[0, 2].tolist() == [9, 9, 9, 5, 5, 5, 5]
    assert torch.equal(fill_dark_patches(depth, sensor, 1.0)[0, :2], depth[0, :2])  # nothing returns above these gaps
    assert torch.equal(fill_dark_patches(depth, sensor, 0.1), depth)


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(slice(1, -1, 2), slice(38, 39)), (slice(0, 1), slice(38, 39)), (slice(18, 22), slice(37, 42))],
)
def test_templates_see_dropouts_and_dark_patches_filled(detector, rows, columns):
    """Only dropout filling closes the hole in the first row, and only dark-patch filling closes the wide one."""
    depth = torch.full((1, 1, 40, 80), 85.0)
    depth[..., rows, columns] = 0
    image, _ = detector.proposer.templates.build_pyramids(
        preprocess(depth, ftorch.SphericalSensor(0.003, 0.003, 40, 20))
    )
    assert (image.ranges[0, :-1, :-1] == 85).all()


def test_normals_face_the_sensor_and_edges_get_the_walls_normals():
    depth = torch.full((1, 1, 120, 160), 0.7)
    depth[..., 40:80, 60:100] = 0.69
    sensor = ftorch.PinholeSensor(fx=600, fy=600, cx=79.5, cy=59.5)
    images = preprocess(depth, sensor)
    surface = compute_oriented_points(images, smooth_depth(images), diameter=0.05, normal_radius=0.025)
    normals, voting_normals = (field.view(3, 120, 160) for field in (surface.normals, surface.voting_normals))
    assert (normals[2] < -0.999).all()
    assert (voting_normals[0, 45:75, 99] > 0.99).sum() == (voting_normals[1, 40, 65:95] < -0.99).sum() == 20
    assert surface.points.view(3, 120, 160)[2].isfinite().nonzero().aminmax(dim=0).max.tolist() == [79, 99]


def test_smoothing_lowers_the_noise_and_keeps_a_step():
    depth = torch.full((1, 1, 60, 80), 0.7)
    depth[..., 40:] = 0.6
    errors = smooth_depth(preprocess(depth + 0.002 * torch.randn_like(depth), CAMERA)).depth - depth[:, 0]
    assert errors.std() < 0.0012
    assert errors[..., 39:41].mean(1).abs().max() < 0.001


@pytest.mark.parametrize("source", ["templates", "voting"])
def test_each_source_proposes_the_pose(bracket_detector, source):
    depth, poses = render_floor_scene([(bracket(), 0, 0, 20)])
    proposals = getattr(bracket_detector.proposer, source)(preprocess(depth, CAMERA))
    best = proposals.poses[0, 0, proposals.scores[0, 0].topk(10).indices]
    assert is_near(best, make_rows(poses, bracket_detector.bank).poses[0], 0.015).any()


def test_pruning_drops_duplicates_and_symmetric_copies_and_spreads_its_slots():
    bank = render_bank([make_boxes("box", [[0, 0, 0], [9, 6, 3]])], "table", with_outlines=False)
    rotations = axis_angle_to_matrix(
        torch.tensor([[0.1, 0, 0], [0.11, 0, 0], [0.1, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]])
    )
    poses = make_poses(rotations, torch.tensor([[0, 0, 1.0]] * 4 + [[0.2, 0, 1], [0.4, 0, 1]]))
    poses[2] @= bank.symmetries[0, 1]
    hypotheses = Hypotheses(None, poses[None, None], torch.tensor([[[6.0, 5, 4, 3, 2, -1]]]))
    config = PruningConfig(count=4, min_score=0, min_distance=0.1, crowding_penalty=2)
    assert HypothesisPruner(bank)(hypotheses, config).scores.tolist() == [[[6, 2, 3, -math.inf]]]


def test_a_reversed_heading_is_corrected(detector, scenes):
    sample = scenes[0]
    rows = make_rows(sample.target["poses"], detector.bank, int(sample.target["labels"]))
    reversed_rows = replace(rows, poses=rows.poses * torch.tensor([-1, -1, 1, 1]))
    hypotheses = make_hypotheses(preprocess(sample.depth[None], sample.sensor), reversed_rows, detector.bank)
    best = detector.suppressor(detector.verifier(detector.refiner(hypotheses)))
    assert_pose(best.poses[0], rows.poses[0], meters=0.3, degrees=5)


def test_a_round_body_is_rotated_to_its_handle():
    parts = trimesh.creation.cylinder(0.04, 0.1) + trimesh.creation.box(
        bounds=[[0.035, -0.006, -0.02], [0.075, 0.006, 0.025]]
    )
    mug = ftorch.Mesh.from_arrays("mug", parts.vertices, parts.faces)
    detector = ftorch.RangeDetector(render_bank([mug], "table", with_outlines=False))
    torch.testing.assert_close(
        detector.bank.spin_axes[0, :, :2], torch.tensor([[-0.0175, 0], [0, 0]]), atol=1e-3, rtol=0
    )
    depth, poses = render_floor_scene([(mug, 0, 0, 60)])
    rotated = poses @ make_poses(axis_angle_to_matrix(torch.tensor([0, 0, 1.5])), torch.zeros(3)).double()
    hypotheses = make_hypotheses(preprocess(depth, CAMERA), make_rows(rotated, detector.bank), detector.bank)
    best = detector.suppressor(detector.verifier(detector.refiner(hypotheses)))
    assert_pose(best.poses[0], make_rows(poses, detector.bank).poses[0], meters=0.004, degrees=8)
    for heading in range(-100, 101, 40):
        depth, poses = render_floor_scene([(mug, 0, 0, heading)])
        assert_pose(detector(depth, CAMERA).poses[0], poses[0], meters=0.004, degrees=8)


def test_the_verifier_separates_right_poses_from_wrong(bracket_detector):
    depth, poses = render_floor_scene([(bracket(), 0, 0, 20)])
    rows = make_rows(poses.expand(4, 4, 4), bracket_detector.bank)
    errors = make_poses(
        axis_angle_to_matrix(torch.tensor([[0, 0, 0], [0, 0, 0.8], [0, 0, 3.14], [1.57, 0, 0]])), torch.zeros(4, 3)
    )
    verified = bracket_detector.verifier.verify_rows(
        preprocess(depth, CAMERA), replace(rows, poses=rows.poses @ errors)
    )
    assert verified.scores[0].sigmoid() > 0.9
    assert verified.scores[1:].sigmoid().max() < 0.1


def test_suppression_is_greedy(bracket_detector):
    """In a chain of 8 poses, each of which overlaps only its neighbors, every second one stays."""
    depth, true_poses = render_floor_scene([(bracket(), 0, 0, 20)])
    rows = make_rows(true_poses.expand(8, 4, 4), bracket_detector.bank)
    verified = bracket_detector.verifier.verify_rows(preprocess(depth, CAMERA), rows)
    offsets = torch.arange(8.0)
    homographies, poses = torch.eye(3).repeat(8, 1, 1), verified.poses.clone()
    homographies[:, 0, 2], poses[:, 0, 3] = -0.5 * offsets, 0.02 * offsets
    x = torch.linspace(-0.45, 0.45, 48) + 0.5 * offsets[:, None]
    chain = replace(
        verified,
        poses=poses,
        scores=-offsets,
        homographies=homographies,
        inlier_directions=torch.stack([x, 0 * x, 0 * x + 1], 1),
        inlier_masks=((torch.arange(32) - 15.5).abs() < 8).repeat(8, 32),
    )
    assert bracket_detector.suppressor(chain).scores.tolist() == [0, -2, -4, -6]


def test_proposals_and_refinement_have_static_shapes(bracket_detector):
    depth, _ = render_floor_scene([(bracket(), 0, 0, 20)])
    empty, occupied = (bracket_detector.proposer(preprocess(image, CAMERA)) for image in (0 * depth, depth))
    assert empty.poses.shape == occupied.poses.shape
    assert bracket_detector.refiner(empty).poses.shape == bracket_detector.refiner(occupied).poses.shape
    assert (empty.scores == -math.inf).all()
