import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from ftorch.cli.main import main
from ftorch.io import write_mesh
from ftorch.synthesis import vehicle


def run_ftorch(*arguments):
    return main([str(word) for word in arguments])


def test_from_a_mesh_to_poses(scene_folder, scenes, tmp_path, capsys):
    write_mesh(vehicle("tank"), tmp_path / "tank.ply")
    model, preview = tmp_path / "tank.pt", tmp_path / "preview.png"
    assert (
        run_ftorch(
            "templates", tmp_path / "tank.ply", "--units", "m", "--views", "ground", "-o", model, "--preview", preview
        )
        == 0
    )
    assert run_ftorch("detect", scene_folder, "--model", model, "--overlay", tmp_path / "out") == 0
    records = {record["image"]: record for record in map(json.loads, capsys.readouterr().out.splitlines())}
    tanks = [scene for scene in scenes if scene.target["names"] == ["tank"]]
    assert tanks
    for scene in tanks:
        record = records[str(scene_folder / scene.path)]
        assert set(record) == {
            "image",
            "score",
            "label",
            "class",
            "box",
            "center",
            "pose",
            "visible",
            "residual",
            "size",
            "box_pose",
        }
        torch.testing.assert_close(torch.tensor(record["pose"]).double(), scene.target["poses"][0], atol=0.3, rtol=0)
    assert len(list((tmp_path / "out").iterdir())) == len(scenes)
    assert Image.open(preview).getextrema()[0][1] == 255
    assert run_ftorch("info", model, "--json") == 0
    assert json.loads(capsys.readouterr().out)["templates"] == 1080


def test_evaluate(scene_folder, model_file, capsys):
    assert run_ftorch("evaluate", scene_folder, "--model", model_file, "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["targets"], scores["top1"], scores["ap"]) == (7, 1, 1)


def test_a_damaged_file_is_named_and_the_rest_are_kept(scene_folder, model_file, tmp_path, capsys):
    directory = shutil.copytree(scene_folder, tmp_path / "copy")
    (directory / "000002.png").write_bytes(b"\x89PNG")
    assert (
        run_ftorch("detect", directory, tmp_path / "absent", "--model", model_file, "-o", tmp_path / "found.jsonl") == 1
    )
    absent, damaged = capsys.readouterr().err.splitlines()
    assert "absent" in absent
    assert "000002.png" in damaged
    assert len((tmp_path / "found.jsonl").read_text().splitlines()) == 6


def test_results_never_replace_the_model(scene_folder, model_file, capsys):
    assert run_ftorch("detect", scene_folder, "--model", model_file, "-o", model_file) == 1
    assert run_ftorch("predict", "--data.folder", scene_folder, "--model.start_from", model_file, "-o", model_file) == 1
    assert capsys.readouterr().err.count("is one of the inputs") == 2


def test_a_negative_up_axis(tmp_path):
    write_mesh(vehicle("van"), tmp_path / "van.ply")
    assert (
        run_ftorch(
            "templates", tmp_path / "van.ply", "--units", "m", "--up", "-y", "--views", "table", "-o", tmp_path / "m"
        )
        == 0
    )


def test_wrong_units_are_an_error_that_loses_no_results(scene_folder, model_file, tmp_path, capsys):
    (tmp_path / "found.jsonl").write_text("earlier results")
    arguments = "--model", model_file, "--depth-units", "m", "-o", tmp_path / "found.jsonl"
    assert run_ftorch("detect", scene_folder / "000000.png", *arguments) == 1
    assert "--depth-units" in capsys.readouterr().err
    assert (tmp_path / "found.jsonl").read_text() == "earlier results"


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [("", ["--units", "m"], "empty.obj"), ("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3", [], "--units")],
)
def test_bad_meshes_get_one_line(tmp_path, capsys, content, options, cause):
    (tmp_path / "empty.obj").write_text(content)
    assert run_ftorch("templates", tmp_path / "empty.obj", "-o", tmp_path / "model.pt", *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "model.pt").exists()


@pytest.mark.parametrize(
    ("command", "excluded_modules"),
    [("help", "torch numpy"), ("detect", "trimesh pytorch_lightning embreex torchvision torch._dynamo")],
)
def test_commands_load_only_what_they_need(scene_folder, model_file, command, excluded_modules):
    arguments = (
        ["--help"] if command == "help" else ["detect", str(scene_folder / "000000.png"), "--model", str(model_file)]
    )
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ftorch", *arguments], capture_output=True, text=True, check=True
    )
    loaded = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.stdout
    assert loaded.isdisjoint(excluded_modules.split())
