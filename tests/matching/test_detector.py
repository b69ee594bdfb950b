import copy
import math
import pickle

import pytest
import torch
import trimesh

import ftorch
from ftorch.geometry.clouds import project_cloud
from ftorch.geometry.poses import make_poses, make_view_rotations
from ftorch.io import collate_ranges
from ftorch.matching import detector as detector_module
from ftorch.matching.scale import find_scale_mismatches
from ftorch.synthesis import render_depth, vehicle
from tests.matching.scene_fixtures import CAMERA, assert_pose, bracket, make_floor, render_floor_scene


@pytest.fixture(scope="module")
def parts():
    return ftorch.RangeDetector(ftorch.render_templates([bracket(), bracket("large", scale=2)], views="table"))


@pytest.fixture
def batch(scenes):
    return collate_ranges(scenes)[0]


def assert_detections_equal(detections, expected, tolerance=1e-3):
    torch.testing.assert_close(
        detections.columns(), expected.columns(), atol=tolerance, rtol=tolerance, check_device=False
    )


@pytest.mark.parametrize("exhaustive", [False, True])
def test_one_detection_for_one_vehicle(detector, batch, exhaustive):
    detector.exhaustive = exhaustive
    detections = detector(batch.depth, batch.sensor)
    assert detections.batch.tolist() == list(range(7))
    assert ((detections.scores >= 0.5) & (detections.scores <= 1)).all()
    for one, target in zip(detections.to_dicts(), batch.targets, strict=True):
        assert torch.equal(one["labels"], target["labels"])
        assert_pose(one["poses"][0], target["poses"][0], meters=0.3, degrees=5)
        torch.testing.assert_close(one["boxes"], target["boxes"], atol=2.5, rtol=0)


def test_several_objects_of_several_sizes_on_a_table(parts):
    placed = [(bracket(), 0.1, -0.16, 20), (bracket(), 0.12, 0.1, 200), (bracket("large", scale=2), -0.1, 0, 100)]
    depth, poses = render_floor_scene(placed)
    detections = parts(depth, CAMERA)
    assert sorted(detections.labels.tolist()) == [0, 0, 1]
    for pose in poses:
        assert_pose(detections.poses[(detections.poses - pose).flatten(1).norm(dim=1).argmin()], pose, meters=0.004)


def test_object_cut_by_the_border(parts):
    depth, poses = render_floor_scene([(bracket(), 0, 0.345, 130)])
    detections = parts(depth, CAMERA)
    assert detections.boxes[0, 2] == 319.5
    assert_pose(detections.poses[0], poses[0], meters=0.005)


def test_any_orientation_with_a_far_origin_on_a_table_or_before_nothing():
    mesh = bracket(offset=25.0)
    detector = ftorch.RangeDetector(ftorch.render_templates([mesh], views="sphere"))
    for angles in ([0.4, -0.9, 2.5], [3.5, 0.5, -1.2]):
        centered = make_poses(make_view_rotations(*torch.tensor(angles)), torch.tensor([0.1, -0.05, 0.6])).double()
        from_file = torch.from_numpy(mesh.from_file)
        detections = detector(render_depth([mesh], (centered @ from_file)[None], CAMERA, (240, 320))[None], CAMERA)
        assert len(detections) == 1
        assert_pose(detections.poses[0].double() @ from_file.inverse(), centered, meters=0.002)
    assert detector(render_floor_scene([(mesh, 0, 0, 70)])[0], CAMERA).scores.gt(0.9).tolist() == [True]


@pytest.mark.parametrize("look_down", [15, 45, 90])
def test_nothing_on_a_bare_wall(parts, look_down):
    depth, _ = render_floor_scene([(make_floor(0.01), 5, 5, 0)], look_down=look_down)
    assert len(parts(depth + 0.002 * torch.randn_like(depth), CAMERA)) == 0


def test_a_crowd_of_one_object(parts):
    placed = [(bracket(), 0.16 * (n // 5 - 1.5), 0.17 * (n % 5 - 2), 40 * n) for n in range(20)]
    sensor = ftorch.PinholeSensor(fx=500, fy=500, cx=319.5, cy=239.5)
    depth, poses = render_floor_scene(placed, sensor, (480, 640), distance=1.1, look_down=60)
    detections = parts(torch.cat([depth * 0, depth]), sensor)
    assert detections.batch.tolist() == [1] * 20
    assert torch.cdist(poses[:, :3, 3].float(), detections.poses[:, :3, 3]).amin(1).max() < 0.005


def test_the_floor_of_a_tray_may_lie_on_the_table():
    walls = [[[0, 0, 0], [16, 10, 0.3]], [[0, 0, 0], [16, 2, 4]], [[0, 0, 0], [3, 10, 4]], [[14, 0, 0], [16, 10, 3]]]
    whole = trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in walls])
    tray = ftorch.Mesh.from_arrays("tray", whole.vertices / 100, whole.faces)
    depth, poses = render_floor_scene([(tray, 0, 0, 30)], look_down=80)
    detections = ftorch.RangeDetector(ftorch.render_templates([tray], views="table"))(depth, CAMERA)
    assert_pose(detections.poses[0], poses[0], meters=0.005)


def test_a_flat_object_is_not_found_in_the_table():
    plate = trimesh.creation.box([0.2, 0.12, 0.006])
    detector = ftorch.RangeDetector(
        ftorch.render_templates([ftorch.Mesh.from_arrays("plate", plate.vertices, plate.faces)], views="table")
    )
    depth, _ = render_floor_scene([(make_floor(0.01), 5, 5, 0)])
    assert len(detector(depth + 0.001 * torch.randn_like(depth), CAMERA)) == 0


def test_full_turn_has_no_seam(detector):
    sensor = ftorch.SphericalSensor(math.tau / 1024, 0.007, cx=511.5, cy=12)
    behind = [(vehicle("truck"), 18, 0, 60)]
    depth, poses = render_floor_scene(behind, sensor, (48, 1024), distance=0.0, look_down=0, floor=60)
    lowered = make_poses(torch.eye(3), torch.tensor([0, 2.0, 0])).double()
    floor = make_poses(make_view_rotations(*torch.zeros(3)), torch.zeros(3)).double()
    depth = render_depth([behind[0][0], make_floor(60)], lowered @ torch.stack([poses[0], floor]), sensor, (48, 1024))
    detections = detector(depth[None], sensor)
    assert depth[0, 12, [0, -1]].isfinite().all()
    assert len(detections) == 1
    assert_pose(detections.poses[0], lowered @ poses[0], meters=0.2)
    assert detections.boxes[0, 2] - detections.boxes[0, 0] < 100


@pytest.mark.filterwarnings("ignore:the image lies")
@pytest.mark.parametrize("method", ["default", "paper"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 50), (1, 50, 1), (1, 3, 2), (0, 8, 8), (1, 0, 4), (2, 40, 80)])
@pytest.mark.parametrize("value", [85.0, 0.0])
def test_any_size(detector, batch, method, shape, value):
    detector.method = method
    for sensor in (batch.sensor, CAMERA):
        detections = detector(torch.full((shape[0], 1, *shape[1:]), value), sensor)
        assert len(detections) == 0
        assert len(detections.to_dicts()) == shape[0]


@pytest.mark.parametrize("method", ["default", "paper"])
def test_an_image_gets_the_same_alone_as_in_any_batch(detector, batch, method, monkeypatch):
    detector.method, detector.min_score = method, 0.3
    depth = torch.cat([torch.zeros_like(batch.depth[:1]), batch.depth[:3]])
    together = detector(depth, batch.sensor)
    monkeypatch.setattr(detector_module, "_CPU_CHUNK_LIMITS", (1, 1, 1))
    assert together.batch.unique().tolist() == [1, 2, 3]
    assert_detections_equal(detector(depth, batch.sensor), together)


@pytest.mark.parametrize("missing", [0, -1, math.inf])
def test_every_way_to_say_no_return(detector, batch, missing):
    depth = batch.depth[:2].where(torch.rand(2, 1, 40, 80) > 0.05, math.nan)
    assert_detections_equal(detector(depth.nan_to_num(missing), batch.sensor), detector(depth, batch.sensor), 0)


def test_survives_pytorch_pipelines(detector, batch, model_file):
    depth, sensor = batch.depth[:2], batch.sensor
    expected = detector(depth, sensor)
    assert len(expected) == 2
    from_weights = ftorch.RangeDetector(detector.bank, weights=detector.state_dict())
    copies = [copy.deepcopy(detector).half(), pickle.loads(pickle.dumps(detector)).double().eval(), from_weights]
    for other in [*copies, ftorch.RangeDetector.load(model_file), torch.compile(detector, backend="aot_eager")]:
        assert_detections_equal(other(depth, sensor), expected, 0)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_detections_equal(detector(depth.mT.contiguous().mT.double(), sensor), expected, 0)


def test_every_tensor_is_made_on_the_input_device(detector, batch):
    expected = detector(batch.depth[:1], batch.sensor)
    with torch.device("meta"):  # a tensor made without a device would land here, and fail
        assert_detections_equal(detector(batch.depth[:1], batch.sensor), expected, 0)
        detector.method = "paper"
        assert len(detector(batch.depth[:1], batch.sensor))


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_wrong_units_are_named(detector, batch, factor):
    assert find_scale_mismatches(batch.depth, batch.sensor, detector.bank.radii) == [None] * 7
    with pytest.warns(UserWarning, match="--depth-units.*--units"):
        detector(batch.depth[:1] * factor, batch.sensor)


def test_bad_input_is_named(detector, batch):
    with pytest.raises(ValueError, match=r"\(B, 1, H, W\)"):
        detector(batch.depth[0], batch.sensor)
    with pytest.raises(TypeError, match="meters"):
        detector(batch.depth.int(), batch.sensor)
    with pytest.raises(TypeError, match="PinholeSensor"):
        detector(batch.depth, None)
    with pytest.raises(ValueError, match="limit"):
        detector(torch.zeros(()).expand(1, 1, 20_000, 20_000), batch.sensor)
    with pytest.raises(ValueError, match="default, paper"):
        ftorch.RangeDetector(detector.bank, method="fast")


def test_rings_of_a_sparse_scanner_on_bare_ground_are_not_cars():
    detector = ftorch.RangeDetector(ftorch.render_templates(["builtin:car"], views="ground"))
    sensor = ftorch.SphericalSensor(math.tau / 3600, math.radians(2), 1799.5, 7.5)
    rays = sensor.ray_grid((16, 3600))
    for height, tilt in [(2.3, 0.02), (1.8, 0.01), (1.5, 0.03)]:
        ranges = height / (rays[..., 1] + tilt * rays[..., 0]) + 0.02 * torch.randn(16, 3600)
        ranges = ranges.where((ranges > 0) & (ranges < 100), math.nan)
        right, down, forward = sensor.unproject(ranges).view(-1, 3).T
        image, grid, _ = project_cloud(torch.stack([forward, -right, -down], 1))
        assert grid.widest_gap == pytest.approx(math.radians(2), rel=0.15)
        assert not len(detector(ranges[None, None], sensor))
        assert not len(detector(image[None], grid))
