import pytest
import torch
import trimesh

from ftorch import PinholeSensor
from ftorch.cli.main import main
from ftorch.io import RangeFolder
from ftorch.synthesis import Scenes


def test_the_folder_holds_the_data_sets_scenes(tmp_path):
    assert main(["scenes", "builtin:car", "builtin:tank", "-o", str(tmp_path), "--count", "4", "--seed", "5"]) == 0
    actual, expected = RangeFolder(tmp_path), Scenes(["builtin:car", "builtin:tank"], "ground", count=4, seed=5)
    assert len(actual) == 4
    assert any(sample.target["names"] for sample in expected)
    for index, sample in enumerate(expected):
        torch.testing.assert_close(actual[index].depth, sample.depth, equal_nan=True, atol=0.02, rtol=0)
        assert actual[index].path.endswith(sample.path)
        assert actual[index].target["names"] == sample.target["names"]
        for key in ("poses", "ignore"):
            torch.testing.assert_close(actual[index].target[key], sample.target[key], atol=1e-5, rtol=0)


def test_a_small_mesh_goes_on_a_table(tmp_path):
    trimesh.creation.box((50, 80, 120)).export(tmp_path / "carton.stl")
    output_directory = tmp_path / "out"
    assert (
        main(["scenes", str(tmp_path / "carton.stl"), "--units", "mm", "-o", str(output_directory), "--count", "1"])
        == 0
    )
    assert isinstance(RangeFolder(output_directory)[0].sensor, PinholeSensor)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["builtin:bus"], "bus"),
        (["missing.stl", "--units", "m"], "missing.stl"),
        (["builtin:car", "--config", "moon"], "presets"),
        (["builtin:car", "--count", "0"], "--count"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, capsys, arguments, cause):
    assert main(["scenes", *arguments, "-o", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())
