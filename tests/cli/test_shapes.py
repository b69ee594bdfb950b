import json

import numpy as np
import pytest
import torch
from PIL import Image

import ftorch
from ftorch.cli.main import main
from ftorch.geometry.poses import make_view_rotations
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.synthesis.vehicles import vehicle


@pytest.fixture(scope="module")
def truck(tmp_path_factory):
    path, mesh = tmp_path_factory.mktemp("shapes") / "truck.pt", vehicle("truck")
    ftorch.RangeDetector(ftorch.render_templates([mesh], views="ground")).save(path)
    rotation = make_view_rotations(*torch.tensor([0.9, 0.2, 0.0]))
    grid = torch.stack(torch.meshgrid(torch.arange(-60, 60), torch.arange(-35, 35), indexing="xy"), -1)
    ranges = RayCaster(mesh).distances(grid * mesh.radius / 32 @ rotation[:2] - 30 * rotation[2], rotation[2])
    return str(path), ranges.nan_to_num().numpy()


def test_finds_a_banks_view_in_photos_and_ranges_and_skips_a_damaged_file(truck, tmp_path, capsys):
    model, ranges = truck
    files = [tmp_path / name for name in ("gray.png", "bad.png", "ranges.npy")]
    Image.fromarray(np.uint8(ranges > 0) * 100 + 50).save(files[0])
    files[1].write_text("not a picture")
    np.save(files[2], ranges)
    pictures = ["--overlay", str(tmp_path / "out"), "--modes", str(tmp_path / "out")]
    assert main(["shapes", *map(str, files), "--model", model, "--size", "45", "75", "--top", "1", *pictures]) == 1
    output = capsys.readouterr()
    assert "bad.png" in output.err
    records = [json.loads(line) for line in output.out.splitlines()]
    assert [record["image"] for record in records] == [str(files[0]), str(files[2])]
    y, x = ranges.nonzero()
    for record in records:
        assert {"score", "label", "box", "center", "contour", "view", "energy"} <= record.keys()
        assert np.allclose(record["box"], [x.min(), y.min(), x.max(), y.max()], atol=2)
    assert abs(records[1]["view_deg"][0] - np.degrees(0.9)) < 8
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"gray.png", "ranges.png", "modes_0.png"}


def test_a_sensor_beside_a_color_photo_gives_a_pose(truck, tmp_path, capsys):
    model, ranges = truck
    focal_length, radius = 2000, vehicle("truck").radius
    sensor = {"kind": "pinhole", "fx": focal_length, "fy": focal_length, "cx": 60, "cy": 35}
    (tmp_path / "sensor.json").write_text(json.dumps(sensor))
    Image.fromarray(np.uint8(ranges > 0) * 100).convert("RGB").save(tmp_path / "photo.png")
    options = ["--model", model, "--size", "45", "75", "--sensor", str(tmp_path / "sensor.json")]
    assert main(["shapes", str(tmp_path / "photo.png"), *options]) == 0
    (record,) = map(json.loads, capsys.readouterr().out.splitlines())
    assert record["probability"] == pytest.approx(1 - np.exp(-record["score"]))
    assert record["pose"][2][3] == pytest.approx(focal_length * radius / 32, rel=0.06)


def test_a_sensor_needs_a_model_of_meshes(tmp_path, capsys):
    ftorch.ShapeModel.from_masks(torch.ones(1, 9, 9)).save(tmp_path / "square.pt")
    (tmp_path / "camera.json").write_text(json.dumps({"kind": "pinhole", "fx": 9, "fy": 9, "cx": 4, "cy": 4}))
    options = ["--model", str(tmp_path / "square.pt"), "--sensor", str(tmp_path / "camera.json")]
    assert main(["shapes", "photo.png", *options]) == 1
    assert "needs a model of meshes" in capsys.readouterr().err
