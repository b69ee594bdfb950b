import itertools
import math
import pickle

import pytest
import torch
import trimesh

from ftorch import Mesh, PinholeSensor
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.io.datasets.bop import ObjectModel
from ftorch.io.formats.symmetries import parse_symmetries
from ftorch.metrics import BopAverageRecall
from ftorch.metrics.bop import compute_vsd
from ftorch.synthesis import render_depth

CAMERA, SIZE = PinholeSensor(fx=80, fy=80, cx=23.5, cy=15.5), (32, 48)
BOX = trimesh.creation.box([0.2, 0.1, 0.05]).apply_translation([0.05, 0, 0])
MESH = Mesh.from_arrays("box", BOX.vertices, BOX.faces)
HALF_TURN = [-1, 0, 0, 100, 0, -1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]
SYMMETRIES = parse_symmetries({"symmetries_discrete": [HALF_TURN]}, meters_per_unit=0.001)
MODEL = ObjectModel(torch.tensor(BOX.vertices), math.hypot(0.2, 0.1, 0.05), True, SYMMETRIES, MESH)
THRESHOLDS = [index / 20 for index in range(1, 11)]


def sample_scene(seed):
    """Three boxes, estimates of them in descending score, and depth with an occluder and a hole."""
    torch.manual_seed(seed)
    noise = torch.randn(4, 3, 3, dtype=torch.float64)
    truth = make_poses(axis_angle_to_matrix(noise[0]), 0.08 * noise[1] + torch.tensor([0, 0, 1]))
    poses = truth @ make_poses(axis_angle_to_matrix(0.15 * noise[2]), 0.015 * noise[3]) @ SYMMETRIES[[0, 1, 0]]
    depth = render_depth([MESH] * 3, truth, CAMERA, SIZE).nan_to_num(1.5)
    depth[:, :, :20], depth[:, 14:17] = 0.5, math.nan
    return poses[torch.randperm(3)], truth, depth


def make_objects(poses, **columns):
    scores = torch.linspace(0.9, 0.1, len(poses))
    return {"labels": torch.zeros(len(poses), dtype=torch.long), "poses": poses, "scores": scores} | columns


def compute_vsd_by_loop(pose, reference, depth, tolerance):
    lengths = CAMERA.ray_grid(SIZE).norm(dim=-1)
    images = [render_depth([MESH], transform[None], CAMERA, SIZE) for transform in (pose, reference)]
    costs = []
    for estimated, true, measured in zip(
        *((image * lengths).flatten().tolist() for image in (*images, depth)), strict=True
    ):
        true_visible, visible = (
            value > 0 and (math.isnan(measured) or value - measured <= 0.015) for value in (true, estimated)
        )
        visible = visible or (true_visible and estimated > 0)
        if visible or true_visible:
            costs.append(not (visible and true_visible and abs(estimated - true) < tolerance * MODEL.diameter))
    return sum(costs) / len(costs) if costs else 1


def compute_recall_by_loop(poses, truth, project, thresholds):
    def compute_error(pose, reference):
        points = torch.nn.functional.pad(MODEL.points, (0, 1), value=1)
        return min(max(math.dist(project(pose @ x), project(reference @ s @ x)) for x in points) for s in SYMMETRIES)

    errors, match_count = [[compute_error(pose, reference) for reference in truth] for pose in poses], 0
    for threshold in thresholds:
        free = set(range(len(truth)))
        for row in errors:
            if free and row[best := min(free, key=row.__getitem__)] < threshold:
                free.remove(best)
                match_count += 1
    return match_count / len(truth) / len(thresholds)


@pytest.mark.parametrize("seed", range(3))
def test_vsd_against_a_loop(seed):
    poses, truth, depth = sample_scene(seed)
    actual = compute_vsd(poses, truth, MODEL, depth[0].double(), CAMERA, visibility_margin=0.015)
    assert actual.min() < 0.9
    for index, row, column in itertools.product([0, 3], range(3), range(3)):
        expected = compute_vsd_by_loop(poses[row], truth[column], depth, THRESHOLDS[index])
        assert actual[index, row, column] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_mssd_and_mspd_recalls_against_a_loop(seed):
    poses, truth, depth = sample_scene(seed)
    scores = BopAverageRecall({0: MODEL})([make_objects(poses)], [make_objects(truth)], depth[None], CAMERA)
    mssd = compute_recall_by_loop(poses, truth, lambda point: point[:3] / MODEL.diameter, THRESHOLDS)
    mspd = compute_recall_by_loop(poses, truth, lambda point: 80 * point[:2] / point[2] * 640 / 48 / 100, THRESHOLDS)
    assert (scores["ar_mssd"], scores["ar_mspd"]) == pytest.approx((mssd, mspd), abs=1e-6)
    assert scores["ar"] == pytest.approx((mssd + mspd + scores["ar_vsd"].item()) / 3, abs=1e-6)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [({}, 2 / 3), ({"visible": torch.tensor([0.09, 0.1, 1])}, 0.5), ({"ignore": torch.tensor([False, True, True])}, 0)],
)
def test_only_as_many_detections_as_targets_are_used(columns, expected):
    truth = make_poses(torch.eye(3).expand(3, 3, 3), torch.tensor([[-0.3, 0, 2], [0.0, 0, 2], [0.3, 0, 2]]))
    poses = truth[[2, 2, 1, 0]] @ SYMMETRIES[1].float()
    metric = BopAverageRecall({0: MODEL})
    metric.update([make_objects(poses)], [make_objects(truth, **columns)], torch.full((1, 1, *SIZE), math.nan), CAMERA)
    assert pickle.loads(pickle.dumps(metric)).compute() == pytest.approx(dict.fromkeys(metric.compute(), expected))


def test_a_continuous_symmetry_keeps_its_axis_and_composes_with_the_discrete_ones():
    entry = {"symmetries_continuous": [{"axis": [1, 0, 0], "offset": [0, 20, 0]}]}
    symmetries = parse_symmetries(entry, meters_per_unit=0.001)
    on_axis = torch.tensor([5, 0.02, 0, 1], dtype=torch.float64)
    torch.testing.assert_close(symmetries @ on_axis, on_axis.expand(315, 4))
    assert len(parse_symmetries(entry | {"symmetries_discrete": [HALF_TURN]})) == 630
