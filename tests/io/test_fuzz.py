"""A damaged file is read or refused by name: nothing else is raised, and nothing is printed."""

import os

import numpy as np
import pytest
import trimesh

from ftorch.io import load_mesh, open_dataset, read_photo, read_range, read_sensor
from tests.io.files import (
    CAMERA,
    CAMERA_JSON,
    CLOUD_SUFFIXES,
    IMAGE_SUFFIXES,
    make_depth_mm,
    make_scan,
    write_bop,
    write_cloud,
    write_image,
    write_json,
    write_kitti,
    write_ply,
    write_step_cylinder,
)

ROUND_COUNT = int(os.environ.get("FTORCH_FUZZ_ROUNDS", "30"))

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning:PIL.TiffImagePlugin")


def corrupt_bytes(data, random):
    data = bytearray(data)
    if random.random() < 0.3:
        return data[: random.integers(len(data))]
    for index in random.integers(min(len(data), random.choice([100, 400, len(data)])), size=random.integers(1, 4)):
        data[index] = random.integers(256)
    return data


def fuzz_file(path, read, capfd):
    original, random, errors = path.read_bytes(), np.random.default_rng(0), []
    for _ in range(ROUND_COUNT):
        path.write_bytes(corrupt_bytes(original, random))
        try:
            read(path)
        except (ValueError, OSError) as error:
            errors.append(str(error))
    assert errors
    assert [error for error in errors if str(path.parent) not in error] == []
    printed = capfd.readouterr()
    assert printed.out == ""
    assert printed.err == "" or path.suffix == ".exr"  # OpenEXR's C core cannot be told to keep quiet


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES)
def test_range_images(tmp_path, suffix, capfd):
    path = write_image(tmp_path / f"a{suffix}", make_depth_mm())
    fuzz_file(path, lambda path: read_range(path, sensor=CAMERA, depth_units="mm"), capfd)


@pytest.mark.parametrize("suffix", CLOUD_SUFFIXES)
def test_clouds(tmp_path, suffix, capfd):
    fuzz_file(write_cloud(tmp_path / f"a{suffix}", make_scan(columns=30).reshape(-1, 3)), read_range, capfd)


@pytest.mark.parametrize(("suffix", "dtype"), [(".jpg", np.uint8), (".png", np.uint16), (".tif", np.uint8)])
def test_photos(tmp_path, suffix, dtype, capfd):
    fuzz_file(write_image(tmp_path / f"a{suffix}", np.dstack([make_depth_mm()] * 3).astype(dtype)), read_photo, capfd)


@pytest.mark.parametrize("suffix", [".obj", ".stl", ".ply", ".off", ".glb"])
def test_meshes(tmp_path, suffix, capfd):
    trimesh.creation.box().export(tmp_path / f"a{suffix}")
    fuzz_file(tmp_path / f"a{suffix}", lambda path: load_mesh(path, length=1), capfd)


@pytest.mark.parametrize(
    "name",
    [
        "sensor.json",
        "truth.jsonl",
        "calib/000000.txt",
        "label_2/000000.txt",
        "test/000003/scene_gt.json",
        "test/000003/scene_camera.json",
    ],
)
def test_text_files(tmp_path, name, capfd):
    if name.endswith(".txt"):
        write_kitti(tmp_path)
    elif name.startswith("test"):
        write_bop(tmp_path, [(1, np.eye(3), [0, 0, 900])])
    else:
        write_image(tmp_path / "a.png", make_depth_mm())
        write_json(tmp_path / "sensor.json", CAMERA_JSON)
        write_json(tmp_path / "truth.jsonl", {"image": "a.png", "label": "a", "pose": np.eye(4).tolist()})
    fuzz_file(tmp_path / name, lambda _: list(open_dataset(tmp_path)), capfd)


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_mixed_polygons(tmp_path, encoding, capfd):
    vertices = ([f"float {axis}" for axis in "xyz"], np.random.default_rng(0).random((8, 3)))
    faces = (["list int int vertex_indices"], [[range(count)] for count in (3, 8, 4)])
    path = write_ply(tmp_path / "a.ply", {"vertex": vertices, "face": faces}, encoding)
    fuzz_file(path, lambda path: load_mesh(path, length=1), capfd)


@pytest.mark.parametrize(("old", "new"), [("ISO", "ABC"), ("(#36,#37,#38)", "(#36,#99,#38)"), ("#37=", "#37(")])
def test_damaged_step_is_refused_not_partly_read(tmp_path, old, new, capfd):
    path = write_step_cylinder(tmp_path / "a.step", radius=2, height=5, prefix=".MILLI.")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"a\.step: damaged"):
        load_mesh(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("text", ["width: 4\nheight: 4\nK: [6, 0, 2, 0, 6, 2, 0, 0, 1]\n", "6 0 2\n0 6 2\n0 0 1\n"])
def test_calibrations(tmp_path, text, capfd):
    (tmp_path / "camera.txt").write_text(text)
    fuzz_file(tmp_path / "camera.txt", read_sensor, capfd)
