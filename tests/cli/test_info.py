import json

import numpy as np
import pytest
import trimesh

from ftorch.cli.main import main
from tests.io.files import CAMERA_JSON, make_scan, write_cloud, write_image, write_json


def run_info(path, capsys):
    assert main(["info", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_range_image_in_raw_units_with_or_without_its_sensor(tmp_path, capsys):
    path = write_image(tmp_path / "a.npy", np.array([[1, 2, 0], [np.nan, 4, 9]]))
    description = run_info(path, capsys)
    assert (description["shape"], description["valid"], description["median"]) == ([2, 3], 4, 3)
    assert "--sensor" in description["needs"]
    write_json(tmp_path / "sensor.json", CAMERA_JSON)
    assert run_info(path, capsys)["sensor"]["fx"] == 60


def test_an_image_with_no_return_has_no_median(tmp_path, capsys):
    assert run_info(write_image(tmp_path / "a.png", np.zeros((2, 2), np.uint16)), capsys)["median"] is None


def test_ply_is_a_mesh_if_it_has_faces(tmp_path, capsys):
    trimesh.creation.box([1, 2, 3]).export(tmp_path / "box.ply")
    mesh, cloud = (
        run_info(tmp_path / "box.ply", capsys),
        run_info(write_cloud(tmp_path / "scan.ply", make_scan()), capsys),
    )
    assert (mesh["kind"], mesh["faces"], mesh["extents"]) == ("mesh", 12, [1, 2, 3])
    assert (cloud["kind"], cloud["shape"], cloud["median"]) == ("point cloud", [5760], pytest.approx(0))


def test_text_has_one_fact_a_line(tmp_path, capsys):
    assert main(["info", str(write_cloud(tmp_path / "a.bin", make_scan()))]) == 0
    assert ["valid", "5760"] in [line.split() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("name", ["gone.png", "gone.obj", "a.pfm"])
def test_bad_input_is_one_line(tmp_path, capsys, name):
    (tmp_path / "a.pfm").write_bytes(b"P8\n1 1\n255\n\0\0\0\0")
    assert main(["info", str(tmp_path / name)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
