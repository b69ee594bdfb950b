"""From files to poses, through lens distortion and survey coordinates."""

import json

import numpy as np
import pytest
import torch

import ftorch
from ftorch.cli.main import main
from ftorch.geometry.poses import make_poses, make_view_rotations
from ftorch.io import write_mesh, write_sensor
from ftorch.synthesis import render_depth, vehicle


def detect_pose(directory, model, depth, sensor, capsys):
    np.save(directory / "depth.npy", depth.numpy())
    write_sensor(directory / "sensor.json", sensor, 1.0)
    assert main(["detect", str(directory / "depth.npy"), "--model", str(model)]) == 0
    return np.array(json.loads(capsys.readouterr().out.splitlines()[0])["pose"])


def make_pose(translation):
    return make_poses(make_view_rotations(*torch.tensor([0.7, 0.15, 0.0])), torch.tensor(translation))


def test_a_pose_is_accurate_near_the_border_of_a_distorted_image(tmp_path, model_file, capsys):
    sensor, pose = (
        ftorch.PinholeSensor(200, 200, 119.5, 49.5, distortion=(-0.3, 0.05, 0, 0)),
        make_pose([14, 0.5, 30.0]),
    )
    depth = render_depth([vehicle("tank")], pose[None], sensor, (100, 240))
    assert detect_pose(tmp_path, model_file, depth, sensor, capsys)[:3, 3] == pytest.approx(pose[:3, 3], abs=0.1)


def test_a_mesh_in_survey_coordinates_gets_an_exact_pose(tmp_path, capsys):
    tank, center = vehicle("tank"), np.array([512_345.678, 5_412_345.789, 321.5])
    write_mesh(ftorch.Mesh.from_arrays("tank", tank.vertices + center, tank.faces), tmp_path / "tank.ply")
    options = ["--units", "m", "--views", "ground", "-o", str(tmp_path / "tank.pt")]
    assert main(["templates", str(tmp_path / "tank.ply"), *options]) == 0
    sensor, pose = ftorch.PinholeSensor(400, 400, 79.5, 39.5), make_pose([0.5, 0.2, 30.0])
    depth = render_depth([tank], pose[None], sensor, (80, 160))
    actual = detect_pose(tmp_path, tmp_path / "tank.pt", depth, sensor, capsys)
    assert (actual @ [*center, 1])[:3] == pytest.approx(pose[:3, 3], abs=0.02)
