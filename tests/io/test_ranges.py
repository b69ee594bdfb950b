import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pypcd4 import Encoding
from torch.testing import assert_close

from ftorch import SphericalSensor
from ftorch.core.limits import LIMITS
from ftorch.geometry.poses import transform_points
from ftorch.io import read_range, read_raw, read_sensor, write_sensor
from tests.io.files import (
    CAMERA,
    CAMERA_JSON,
    CLOUD_SUFFIXES,
    IMAGE_SUFFIXES,
    make_depth,
    make_depth_mm,
    make_scan,
    write_cloud,
    write_image,
    write_json,
)


def assert_equals_depth(sample):
    assert sample.sensor == CAMERA
    assert_close(sample.depth, make_depth(), equal_nan=True)
    assert_close(sample.to_input, torch.eye(4).double())


def unproject_sample(sample):
    points = transform_points(sample.to_input, sample.sensor.unproject(sample.depth).double().reshape(-1, 3))
    return points[points.isfinite().all(1)]


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES)
def test_each_image_format_gives_the_same_meters(tmp_path, suffix):
    write_json(tmp_path / "sensor.json", CAMERA_JSON)
    path = write_image(tmp_path / f"scène 1{suffix.upper()}", make_depth_mm())
    assert_equals_depth(read_range(path))
    assert read_range(path).path == str(path)


@pytest.mark.parametrize("missing", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8"])
def test_byte_order_and_the_mark_of_no_return_do_not_matter(tmp_path, missing, dtype):
    values = np.where(make_depth_mm() > 0, make_depth_mm() / 1000, missing).astype(dtype)
    assert_equals_depth(read_range(write_image(tmp_path / "a.npy", values), sensor=CAMERA, depth_units="m"))


def test_big_endian_tiff_and_pfm(tmp_path):
    Image.fromarray(make_depth_mm().astype(">u2")).save(tmp_path / "a.tif")
    (tmp_path / "a.pfm").write_bytes(b"Pf\n32 24\n1.0\n" + make_depth_mm()[::-1].astype(">f4").tobytes())
    assert (tmp_path / "a.tif").read_bytes()[:2] == b"MM"
    for name in ("a.tif", "a.pfm"):
        assert_equals_depth(read_range(tmp_path / name, sensor=CAMERA, depth_units="mm"))


def test_pgm_values_are_not_rescaled(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 32 24 4095\n" + make_depth_mm().astype(">u2").tobytes())
    assert_equals_depth(read_range(tmp_path / "a.pgm", sensor=CAMERA, depth_units="mm"))


@pytest.mark.parametrize("shape", [(24, 32, 1), (1, 24, 32), (1, 1, 24, 32), (24, 32, 3)])
def test_spare_axes_and_equal_channels_are_dropped(tmp_path, shape):
    values = np.broadcast_to(make_depth_mm()[..., None] if shape[0] == 24 else make_depth_mm(), shape)
    assert_equals_depth(read_range(write_image(tmp_path / "a.npy", values), sensor=CAMERA, depth_units="mm"))


def test_options_override_the_file_beside(tmp_path):
    path = write_image(tmp_path / "a.png", make_depth_mm())
    write_json(tmp_path / "sensor.json", CAMERA_JSON | {"fx": 1, "meters_per_unit": 0.01})
    assert_equals_depth(read_range(path, sensor=write_json(tmp_path / "other.json", CAMERA_JSON)))
    assert_equals_depth(read_range(path, sensor=CAMERA, depth_units="0.001"))
    assert_close(read_range(path, sensor=CAMERA).depth, make_depth() * 10, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "values", "options", "message"),
    [
        ("a.png", make_depth_mm(), {"depth_units": "mm"}, "--sensor"),
        ("a.npy", make_depth_mm() / 1000, {"sensor": CAMERA}, "--depth-units"),
        ("a.png", np.ones((4, 4), np.uint8), {"sensor": CAMERA, "depth_units": "mm"}, "8 bits.*--depth-units"),
        ("a.jpg", np.ones((4, 4), np.uint8), {"sensor": CAMERA}, "8 bits"),
        ("a.png", np.arange(48, dtype=np.uint8).reshape(4, 4, 3), {}, "color picture"),
        ("a.npy", np.ones((2, 5, 5)), {}, r"\(2, 5, 5\), not a range image"),
        ("a.npy", np.array([[{}]]), {}, "holds object"),
        ("a.npy", make_scan().reshape(-1, 3) * 1000, {}, "may not be meters.*--depth-units"),
        ("a.bmp", np.ones((4, 4), np.uint8), {}, "not a known kind"),
    ],
)
def test_errors_name_the_file_and_the_remedy(tmp_path, name, values, options, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read_range(write_image(tmp_path / name, values), **options)


def test_eight_bits_are_ranges_if_their_step_is_given(tmp_path):
    path = write_image(tmp_path / "a.png", np.full((1, 1), 8, np.uint8))
    assert read_range(path, sensor=CAMERA, depth_units=0.5).depth.tolist() == [[[4]]]


def test_an_archive_of_several_images_must_name_the_depth(tmp_path):
    np.savez(tmp_path / "a.npz", one=make_depth_mm(), two=make_depth_mm())
    np.savez(tmp_path / "b.npz", mask=make_depth_mm() * 0, depth=make_depth_mm())
    assert_equals_depth(read_range(tmp_path / "b.npz", sensor=CAMERA, depth_units="mm"))
    with pytest.raises(ValueError, match="name it `depth`"):
        read_raw(tmp_path / "a.npz")


@pytest.mark.parametrize("suffix", CLOUD_SUFFIXES)
def test_each_cloud_format_gives_its_surface_back(tmp_path, suffix):
    write_json(tmp_path / "sensor.json", CAMERA_JSON)  # which is for images, and so must not scale a cloud
    points = unproject_sample(read_range(write_cloud(tmp_path / f"a{suffix}", make_scan().reshape(-1, 3))))
    assert len(points) >= 16 * 360
    assert (points[:, :2].norm(dim=1) - 10).abs().max() < 0.05


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_an_organized_cloud_needs_no_sensor(tmp_path, encoding):
    path = write_cloud(tmp_path / "a.pcd", CAMERA.unproject(make_depth()[0]).numpy(), encoding)
    if encoding == Encoding.ASCII:
        path.write_bytes(path.read_bytes().replace(b"\n", b" \r\n"))
    assert_equals_depth(read_range(path))


def test_an_organized_ply_keeps_its_grid(tmp_path):
    header = "ply\nformat binary_big_endian 1.0\nobj_info num_cols 32\nobj_info num_rows 24\nelement vertex 768\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz") + "end_header\n"
    (tmp_path / "a.ply").write_bytes(header.encode() + CAMERA.unproject(make_depth()).numpy().astype(">f4").tobytes())
    assert read_raw(tmp_path / "a.ply").values.shape == (24, 32, 3)
    assert_equals_depth(read_range(tmp_path / "a.ply"))


def test_survey_coordinates_need_the_scanner_position(tmp_path):
    origin = [512_345.6, 5_412_345.7, 321.0]
    path = write_cloud(tmp_path / "a.laz", make_scan() + origin)
    with pytest.raises(ValueError, match=r"a\.laz: .*survey.*origin"):
        read_range(path)
    write_json(tmp_path / "sensor.json", {"kind": "cloud", "origin": origin})
    offsets = unproject_sample(read_range(path)) - torch.tensor(origin, dtype=torch.float64)
    assert (offsets[:, :2].norm(dim=1) - 10).abs().max() < 0.05


@pytest.mark.parametrize(("suffix", "module", "extra"), [(".exr", "OpenEXR", "exr"), (".laz", "laspy", "las")])
def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, suffix, module, extra):
    (tmp_path / f"a{suffix}").touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'ftorch\[{extra}\]'"):
        read_raw(tmp_path / f"a{suffix}")


def test_every_format_checks_its_limit(tmp_path, monkeypatch):
    paths = [write_image(tmp_path / f"image{suffix}", make_depth_mm()) for suffix in IMAGE_SUFFIXES]
    paths += [write_cloud(tmp_path / f"cloud{suffix}", make_scan().reshape(-1, 3)) for suffix in CLOUD_SUFFIXES]
    monkeypatch.setitem(LIMITS, "pixels", 100)
    monkeypatch.setitem(LIMITS, "points", 100)
    for path in paths:
        with pytest.raises(ValueError, match=r"(768 pixels|5,760 points) is more than the limit"):
            read_raw(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sensor_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "s.json").write_text(json.dumps(CAMERA_JSON, indent=2), encoding, newline="\r\n")
    assert read_sensor(tmp_path / "s.json")[:2] == (CAMERA, 0.001)


@pytest.mark.parametrize(
    "sensor", [CAMERA, SphericalSensor(0.003, 0.004, 59.5, 15.5), SphericalSensor(0.1, 0.1, 1, 2, 4)]
)
def test_a_written_sensor_reads_back(tmp_path, sensor):
    write_sensor(tmp_path / "s.json", sensor, 0.01)
    assert vars(read_sensor(tmp_path / "s.json").sensor) == pytest.approx(vars(sensor))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "pinhole"}, "'fx' is missing"),
        (CAMERA_JSON | {"kind": "fisheye"}, "kind must be"),
        (CAMERA_JSON | {"fx": 0}, "fx must be"),
        (CAMERA_JSON | {"meters_per_unit": -1}, "meters_per_unit must be"),
        ({"kind": "cloud", "origin": [1, 2]}, "three numbers"),
        ([1], "not a valid sensor"),
    ],
)
def test_a_bad_sensor_file_names_the_field(tmp_path, fields, message):
    with pytest.raises(ValueError, match=rf"s\.json: .*{message}"):
        read_sensor(write_json(tmp_path / "s.json", fields))


def test_reading_a_data_set_loads_no_heavy_library(tmp_path):
    write_json(tmp_path / "sensor.json", CAMERA_JSON)
    write_image(tmp_path / "a.png", make_depth_mm())
    heavy = "{'trimesh', 'pytorch_lightning', 'torchvision', 'torchmetrics', 'scipy'}"
    code = f"import sys, ftorch; ftorch.io.open_dataset(sys.argv[1])[0]; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "set()\n"
