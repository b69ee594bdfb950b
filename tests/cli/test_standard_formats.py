"""`detect --format` and the official scores of `evaluate`, on synthetic data sets in BOP's and KITTI's layouts."""

import csv
import json
import math

import numpy as np
import pytest
import torch

import ftorch
from ftorch.cli.main import main
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.io import write_mesh
from ftorch.io.datasets.kitti import KittiCalibration
from ftorch.io.writers.kitti import KittiLabeler
from ftorch.synthesis import Scenes, render_depth, vehicle
from tests.io.files import write_cloud, write_image, write_json

CALIBRATION = (
    "P2: 720 0 610 0 0 720 173 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0\n"
)


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def bop_root(tmp_path_factory):
    """One frame of a toy tank, in scene 3, and the model file `model.pt`."""
    root, tank = tmp_path_factory.mktemp("bop"), vehicle("tank")
    mesh = ftorch.Mesh.from_arrays("obj_000005", tank.vertices * 0.03 + 0.02, tank.faces)
    scene = Scenes([mesh], {"preset": "table", "distance": (0.7, 0.8), "objects": (1, 1)}, seed=1)[0]
    sensor, (pose,) = scene.sensor, scene.target["poses"]
    write_image(
        root / "test/000003/depth/000007.png", (scene.depth[0].nan_to_num() * 1000).round().numpy().astype("u2")
    )
    camera = {"cam_K": [sensor.fx, 0, sensor.cx, 0, sensor.fy, sensor.cy, 0, 0, 1], "depth_scale": 1}
    instance = {"obj_id": 5, "cam_R_m2c": pose[:3, :3].flatten().tolist(), "cam_t_m2c": (1000 * pose[:3, 3]).tolist()}
    write_json(root / "test/000003/scene_camera.json", {"7": camera})
    write_json(root / "test/000003/scene_gt.json", {"7": [instance]})
    write_json(root / "models/models_info.json", {"5": {"diameter": 2000 * mesh.radius}})
    write_mesh(ftorch.Mesh.from_arrays(mesh.label, tank.vertices * 30 + 20, tank.faces), root / "models/obj_000005.ply")
    ftorch.RangeDetector(ftorch.render_templates([mesh], views="table")).save(root / "model.pt")
    return root


@pytest.fixture(scope="module")
def kitti_root(tmp_path_factory):
    """Three equal scans of a car on the ground, an empty one, and the model file `model.pt`."""
    root, car = tmp_path_factory.mktemp("kitti"), vehicle("car")
    length, width, height = car.extents.tolist()
    ground = ftorch.Mesh("ground", np.float32([[-90, -90, 0], [90, -90, 0], [0, 150, 0]]), np.int32([[0, 1, 2]]))
    to_camera = make_poses(torch.tensor([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]]), torch.zeros(3))
    rotations = axis_angle_to_matrix(torch.tensor([[0, 0, 0], [0, 0, 0.6]]))
    poses = to_camera @ make_poses(rotations, torch.tensor([[0, 0, -1.7], [12, 2, height / 2 - 1.7]]))
    sensor = ftorch.SphericalSensor(math.radians(0.2), math.radians(0.4), 150, 8)
    for index in range(4):
        count = 2 if index < 3 else 1
        depth = render_depth([ground, car][:count], poses[:count], sensor, (48, 300))
        points = sensor.unproject(depth[0]).reshape(-1, 3) @ to_camera[:3, :3]
        write_cloud(root / f"velodyne/{index:06d}.bin", points[points.isfinite().all(1)].numpy())
        label = f"Car 0 0 0 400 170 600 280 {height} {width} {length} -2 1.7 12 {-0.6 - math.pi / 2}\n"
        for directory, text in ("calib", CALIBRATION), ("label_2", label * (count - 1)):
            (root / directory).mkdir(exist_ok=True)
            (root / directory / f"{index:06d}.txt").write_text(text)
    ftorch.RangeDetector(ftorch.render_templates([car], views="ground")).save(root / "model.pt")
    return root


def test_bop_results(bop_root, tmp_path, capsys):
    for _ in range(2):  # a result file may be replaced
        assert (
            run("detect", bop_root, "--model", bop_root / "model.pt", "--format", "bop", "-o", tmp_path / "a.csv") == 0
        )
    row = next(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    (instance,) = json.loads((bop_root / "test/000003/scene_gt.json").read_text())["7"]
    assert list(row.values())[:3] == ["3", "7", "5"]
    assert list(row) == ["scene_id", "im_id", "obj_id", "score", "R", "t", "time"]
    assert list(map(float, row["R"].split())) == pytest.approx(instance["cam_R_m2c"], abs=0.05)
    assert list(map(float, row["t"].split())) == pytest.approx(instance["cam_t_m2c"], abs=5)
    assert float(row["time"]) > 0
    assert run("evaluate", bop_root, "--model", bop_root / "model.pt", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert min(scores[name] for name in ("ar", "ar_vsd", "ar_mssd", "ar_mspd")) > 0.7


def test_kitti_results(kitti_root, tmp_path, capsys):
    for _ in range(2):
        assert run("detect", kitti_root, "--model", kitti_root / "model.pt", "--format", "kitti", "-o", tmp_path) == 0
    assert (tmp_path / "000003.txt").read_text() == ""
    name, *actual = (tmp_path / "000000.txt").read_text().split()
    _, *expected = (kitti_root / "label_2/000000.txt").read_text().split()
    assert (name, len(actual)) == ("Car", 15)
    assert list(map(float, actual[7:14])) == pytest.approx(list(map(float, expected[7:])), abs=0.2)
    assert run("evaluate", kitti_root, "--model", kitti_root / "model.pt", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["ap40_3d"] == scores["ap40_bev"] == 2 / 40  # three objects fill two of the sampled recalls


def test_kitti_boxes_follow_the_mesh_frame_and_the_estimated_size():
    calibration = KittiCalibration(np.eye(4), np.array([[700.0, 0, 600, 0], [0, 700, 180, 0], [0, 0, 1, 0]]))
    from_file = make_poses(axis_angle_to_matrix(torch.tensor([1.0, 2, 3])), torch.tensor([5.0, 6, 7]))
    facing_right = torch.tensor([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]).expand(3, 3, 3)
    poses = make_poses(facing_right, torch.tensor([[2.0, 0, 11], [0, 0, -11], [30, 0, 11]])) @ from_file
    prediction = {"labels": torch.zeros(3).long(), "scores": torch.ones(3), "poses": poses}
    labeler, sizes = KittiLabeler(("Car",), from_file[None], torch.ones(1, 3)), torch.tensor([[4.0, 2, 1]] * 3)
    fields = labeler.make_labels(prediction | {"sizes": sizes}, torch.eye(4), calibration)["fields"]
    expected = [-1, -1, -math.atan2(2, 11), 600, 145, 880, 215, 1, 2, 4, 2, 0.5, 11, 0]
    assert fields[0].tolist() == pytest.approx(expected, abs=1e-3)
    assert not fields[1:, 3:7].any()  # behind the camera, and beside its view


def test_unsuitable_inputs_and_outputs_are_refused(bop_root, kitti_root, model_file, scene_folder, tmp_path, capsys):
    (tmp_path / "000000.txt").write_text(label := (kitti_root / "label_2/000000.txt").read_text())
    cases = [
        (bop_root, "bop", [], "-o FILE"),
        (bop_root, "bop", ["-o", tmp_path / "a.csv"], "obj_000001"),
        (bop_root, "bop", ["-o", tmp_path / "000000.txt"], "not a BOP result file"),
        (scene_folder, "bop", ["-o", tmp_path / "a.csv"], "numbered scenes"),
        (kitti_root, "kitti", [], "-o DIR"),
        (kitti_root, "kitti", ["-o", kitti_root / "label_2"], "ground truth"),
        (kitti_root, "kitti", ["-o", kitti_root / "calib"], "not a KITTI result file"),
        (kitti_root, "kitti", ["-o", tmp_path], "not a KITTI result file"),
        (scene_folder, "kitti", ["-o", tmp_path], "calib"),
    ]
    for dataset, name, options, message in cases:
        assert run("detect", dataset, "--model", model_file, "--format", name, *options) == 1
        assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == [label]


def test_evaluate_refuses_a_model_of_other_objects(kitti_root, scene_folder, capsys):
    assert run("evaluate", scene_folder, "--model", kitti_root / "model.pt") == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert "(car) name none of the data set's objects, such as tank, truck" in output.err
