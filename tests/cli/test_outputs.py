"""No command destroys a file, and a failure or a signal loses no other result."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
import trimesh
from PIL import Image

import ftorch
from ftorch.cli.main import main


def read_tree(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def workspace(tmp_path, monkeypatch, scene_folder, model_file):
    """The working directory of a user with two range folders, a mesh, models and other files."""
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        shutil.copytree(scene_folder, name)
    shutil.copy(model_file, "vehicles.pt")
    torch.save({"weight": torch.ones(3)}, "other.pt")
    trimesh.creation.box().export("box.ply")
    Path("link.pt").symlink_to("vehicles.pt")
    Path("notes.txt").write_text("notes")
    Path("config.yaml").write_text("data: {meshes: [builtin:van]}")
    Path("labels.jsonl").write_text(Path("a/truth.jsonl").read_text())
    Path("photos").mkdir()
    for name in ("000000.png", "000000.matches.png", "modes_0.png"):
        Image.new("RGB", (32, 32), "red").save(f"photos/{name}")


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("detect a --model vehicles.pt --overlay b", "is not a picture that ftorch drew"),
        ("detect a --model vehicles.pt --overlay photos", "is not a picture that ftorch drew"),
        ("detect a --model vehicles.pt --overlay notes.txt", "is not a directory"),
        ("detect a --model vehicles.pt -o a/sensor.json", "is not a JSON Lines file"),
        ("detect a --model vehicles.pt -o a/truth.jsonl", "is not a JSON Lines file"),
        ("detect a --model vehicles.pt -o labels.jsonl", "is not a JSON Lines file"),
        ("detect a --model vehicles.pt -o notes.txt", "is not a JSON Lines file"),
        ("detect a --model vehicles.pt -o a/000001.png", "is one of the inputs"),
        ("detect a --model vehicles.pt -o link.pt", "is one of the inputs"),
        ("detect a --model vehicles.pt -o b", "is a directory"),
        ("detect a --model vehicles.pt -o new --overlay new", "both as an output file and as an output directory"),
        ("detect a --model vehicles.pt -o new/000000.png --overlay new", "two outputs"),
        ("templates box.ply --units m -o new.pt --preview box.ply", "is one of the inputs"),
        ("templates box.ply --units m -o new.pt --preview ./new.pt", "two outputs"),
        ("templates box.ply --units m -o other.pt", "is not an ftorch model"),
        ("scenes builtin:van -o photos", "did not write"),
        ("demo --out .", "vehicles.pt: exists"),
        ("features a/000000.png --overlay photos", "is not a picture"),
        ("features a/000000.png --decompose b", "is not a picture"),
        ("features a/000000.png -o box.ply", "is not a JSON Lines file"),
        ("pursue a/000000.png photos/000000.png --overlay photos", "is not a picture"),
        ("pursue a/000000.png photos/000000.png -o b/sensor.json", "is not a JSON Lines file"),
        ("locate a/000000.png --reference photos/000000.png --overlay photos", "is one of the inputs"),
        ("locate a/000000.png --reference photos/modes_0.png --overlay b", "is not a picture"),
        ("locate a/000000.png --reference photos/000000.png -o b/sensor.json", "is not a JSON Lines file"),
        ("shapes a/000000.png --model vehicles.pt --modes photos", "is not a picture"),
        ("shapes a/000000.png --model vehicles.pt --overlay b", "is not a picture"),
        ("predict --data.folder a --model.start_from vehicles.pt -o a/000000.png", "is not a JSON Lines file"),
        ("fit --data.folder a --model.start_from vehicles.pt -o vehicles.pt", "is one of the inputs"),
        ("fit --config smoke --model_file box.ply", "is not an ftorch model"),
        ("fit --config config.yaml --trainer.logger false", "is one of the inputs"),
        ("validate --config smoke --trainer.logger false", "is not a config that Lightning saved"),
    ],
)
def test_an_unsafe_output_is_refused_before_anything_is_written(command, message, capsys):
    expected = read_tree()
    assert main(shlex.split(command)) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert read_tree() == expected


@pytest.mark.usefixtures("workspace")
def test_a_command_replaces_its_own_outputs_and_keeps_their_modes():
    command = shlex.split("detect a/000000.png --model vehicles.pt -o out/results.txt --overlay out")
    assert main(command) == 0
    expected = read_tree("out")
    for path in expected:
        path.chmod(0o600)
    assert main(command) == 0
    assert read_tree("out") == expected
    assert [path.stat().st_mode & 0o777 for path in expected] == [0o600] * 2


@pytest.mark.usefixtures("workspace")
def test_scenes_keeps_the_files_that_a_user_added(capsys):
    shutil.copy("a/000000.png", "a/20240101.png")
    Path("a/000000.png").chmod(0o600)
    assert main(shlex.split("scenes builtin:van -o a --count 2")) == 0
    assert sorted(path.name for path in Path("a").glob("*.png")) == ["000000.png", "000001.png", "20240101.png"]
    assert Path("a/000000.png").stat().st_mode & 0o777 == 0o600

    shutil.copy("photos/000000.png", "a/000002.png")
    shutil.copy("photos/000000.png", "b/000003.png")
    expected = read_tree()
    assert main(shlex.split("scenes builtin:van -o a --count 3")) == 1
    assert "000002.png: exists" in capsys.readouterr().err
    assert main(shlex.split("scenes builtin:van -o b --count 1")) == 1
    assert "was edited" in capsys.readouterr().err
    assert read_tree() == expected


@pytest.mark.usefixtures("workspace")
def test_sigterm_leaves_no_temporary_file(monkeypatch):
    def terminate(*args, **kwargs):
        assert list(Path().glob(".*.part"))
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    expected = read_tree()
    monkeypatch.setattr(ftorch.RangeDetector, "forward", terminate)
    with pytest.raises(SystemExit, match="143"):
        main(shlex.split("detect a --model vehicles.pt -o results.jsonl"))
    assert read_tree() == expected
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    "command", ["detect a --model vehicles.pt", "predict --data.folder a --model.start_from vehicles.pt"]
)
def test_an_image_that_runs_out_of_memory_loses_no_other_result(command, monkeypatch, capsys):
    forward, large = ftorch.RangeDetector.forward, ftorch.io.read_range("a/000002.png").depth.nan_to_num()

    def allocate(self, depth, *args, **kwargs):
        if any(torch.equal(image.nan_to_num(), large) for image in depth):
            torch.empty(1 << 60, dtype=torch.uint8)
        return forward(self, depth, *args, **kwargs)

    monkeypatch.setattr(ftorch.RangeDetector, "forward", allocate)
    assert main(shlex.split(f"{command} -o results.jsonl")) == 1
    assert "000002.png: out of memory" in capsys.readouterr().err
    images = {Path(json.loads(line)["image"]).stem for line in Path("results.jsonl").read_text().splitlines()}
    assert images == {f"{index:06d}" for index in range(7) if index != 2}


@pytest.mark.usefixtures("workspace")
def test_a_file_name_that_is_not_utf8_can_be_a_label():
    mesh = os.fsdecode(b"pi\xe8ce.ply")
    ftorch.io.write_mesh(ftorch.synthesis.vehicle("tank"), mesh)
    assert main(["templates", mesh, *shlex.split("--units m --views ground -o new.pt --preview out/views.png")]) == 0
    assert main(shlex.split("info new.pt")) == 0
    assert main(shlex.split("shapes a/000000.png --model new.pt --top 1 --modes out --overlay out -o new.jsonl")) == 0
    assert json.loads(Path("new.jsonl").read_text())["label"] == Path(mesh).stem
    assert len(read_tree("out")) == 3
