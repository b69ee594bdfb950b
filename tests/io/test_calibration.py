import json

import cv2
import numpy as np
import pytest
import yaml

from ftorch import PinholeSensor
from ftorch.io import read_range, read_sensor, write_sensor
from tests.io.files import CAMERA, CAMERA_JSON, make_depth_mm, write_image, write_json

K = np.array([[60, 0, 15.5], [0, 62, 11.25], [0, 0, 1]])
P = np.pad(K, [(0, 0), (0, 1)])
D = [-0.2, 0.05, 1e-05, -0.002, 0.01]
DISTORTED = PinholeSensor(60, 62, 15.5, 11.25, distortion=D)
SIZE = {"width": 32, "height": 24}
ROS_FILE = {
    "image_width": 32,
    "image_height": 24,
    "camera_name": "depth",
    "camera_matrix": {"rows": 3, "cols": 3, "data": K.ravel().tolist()},
    "distortion_model": "plumb_bob",
    "distortion_coefficients": {"rows": 1, "cols": 5, "data": D},
    "rectification_matrix": {"rows": 3, "cols": 3, "data": np.eye(3).ravel().tolist()},
    "projection_matrix": {"rows": 3, "cols": 4, "data": (P * [[0.9], [0.9], [1]]).ravel().tolist()},
}
ROS_MESSAGE = SIZE | {
    "header": {"stamp": {"sec": 5, "nanosec": 0}, "frame_id": "optical"},
    "distortion_model": "rational_polynomial",
    "d": [*D, 0, 0, 0],
    "k": K.ravel().tolist(),
    "r": np.eye(3).ravel().tolist(),
    "p": P.ravel().tolist(),
    "binning_x": 0,
    "binning_y": 0,
    "roi": {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False},
}
OPEN3D = SIZE | {"intrinsic_matrix": K.T.ravel().tolist()}
REALSENSE = SIZE | {"fx": 60, "fy": 62, "ppx": 15.5, "ppy": 11.25, "model": "distortion.brown_conrady", "coeffs": D}


@pytest.mark.parametrize(
    ("fields", "sensor", "meters_per_unit"),
    [
        (CAMERA_JSON | SIZE | {"distortion": D, "serial": 123, "units": "mm", "model": "D435"}, DISTORTED, 0.001),
        (CAMERA_JSON | SIZE | dict(zip(("k1", "k2", "p1", "p2", "k3"), D, strict=True)), DISTORTED, 0.001),
        (OPEN3D | {"depth_scale": 4000, "fps": 30}, CAMERA, 0.00025),
        ({"class_name": "PinholeCameraParameters", "extrinsic": [1] * 16, "intrinsic": OPEN3D}, CAMERA, None),
        (REALSENSE | {"depth_scale": 0.001}, DISTORTED, 0.001),
        (REALSENSE | {"model": "Inverse Brown Conrady", "coeffs": [0] * 5}, CAMERA, None),
        ({"K": K.tolist(), "resolution": [24, 32]}, CAMERA, None),
        (SIZE | {"fx": 60, "fy": 62, "cx": 15.5, "cy": 11.25, "depth_scale": 0.1}, CAMERA, 0.0001),
        (ROS_FILE, DISTORTED, None),
    ],
)
def test_reads_the_json_of_each_tool(tmp_path, fields, sensor, meters_per_unit):
    assert read_sensor(write_json(tmp_path / "a.json", fields)) == (sensor, meters_per_unit, None, (24, 32))


@pytest.mark.parametrize("fields", [ROS_FILE, ROS_MESSAGE, {key.upper(): value for key, value in ROS_MESSAGE.items()}])
def test_reads_ros_yaml_and_echoed_messages(tmp_path, fields):
    (tmp_path / "a.yaml").write_text(yaml.dump(fields).replace("1.0e-05", "1e-05") + "---\n")
    assert read_sensor(tmp_path / "a.yaml") == (DISTORTED, None, None, (24, 32))


def test_reads_opencv_storage(tmp_path):
    storage = cv2.FileStorage(str(tmp_path / "a.yml"), cv2.FILE_STORAGE_WRITE)
    storage.write("camera_matrix", K)
    storage.write("distortion_coefficients", np.array([D]))
    storage.release()
    assert read_sensor(tmp_path / "a.yml").sensor == DISTORTED


@pytest.mark.parametrize("options", [{}, {"delimiter": ",", "header": "K: depth", "newline": "\r\n"}])
def test_reads_a_camera_matrix_as_text(tmp_path, options):
    np.savetxt(tmp_path / "cam_K.txt", K, **options)
    assert read_sensor(tmp_path / "cam_K.txt").sensor == CAMERA


def test_distortion_and_notes_survive_writing(tmp_path):
    write_sensor(tmp_path / "a.json", DISTORTED, 0.01, operator=7)
    assert read_sensor(tmp_path / "a.json")[:2] == (DISTORTED, 0.01)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (CAMERA_JSON | {"skew": 3}, "'skew' would change the geometry"),
        (CAMERA_JSON | {"depth_offset": 0.01}, "'depth_offset'"),
        (CAMERA_JSON | {"radialDistortion": [0.1, 0.2]}, "'radialdistortion'"),
        (CAMERA_JSON | {"distortion": D, "k4": 0.1}, "'k4'"),
        (CAMERA_JSON | {"rotation": [0, 0, 1]}, "'rotation'"),
        (CAMERA_JSON | {"distortion": [0.1, 0.2]}, "distortion must be"),
        (CAMERA_JSON | {"model": "fisheye"}, "'fisheye' is not supported"),
        (CAMERA_JSON | {"camera_model": "OPENCV_FISHEYE"}, "is not supported"),
        (CAMERA_JSON | {"cam_K": (2 * K - np.diag([0, 0, 1])).tolist()}, "disagrees"),
        ({"kind": "cloud", "units": "mm"}, "'units'"),
        ({"kind": "cloud", "orientation": [0, 0, 1, 0]}, "'orientation'"),
        ({"K": [[60, 2, 15], [0, 60, 11], [0, 0, 1]]}, "skew"),
        (REALSENSE | {"model": "distortion.ftheta"}, "'ftheta' is not supported"),
        (ROS_MESSAGE | {"distortion_model": "equidistant", "d": [0] * 4}, "'equidistant' is not supported"),
        (ROS_MESSAGE | {"binning_x": 2}, "binning"),
        (ROS_MESSAGE | {"roi": {"x_offset": 4, "width": 16}}, "'roi'"),
        (ROS_MESSAGE | {"r": cv2.Rodrigues(np.array([0, 0.02, 0]))[0].tolist()}, "rectification"),
    ],
)
def test_geometry_that_cannot_be_applied_is_refused(tmp_path, fields, message):
    with pytest.raises(ValueError, match=rf"a\.json: .*{message}"):
        read_sensor(write_json(tmp_path / "a.json", fields))


def test_a_calibration_for_another_size_is_refused(tmp_path):
    path = write_image(tmp_path / "a.png", np.tile(make_depth_mm(), (5, 5)))
    write_json(tmp_path / "sensor.json", CAMERA_JSON | SIZE)
    with pytest.raises(ValueError, match=r"is 160x120 pixels, but its calibration is for 32x24"):
        read_range(path)
    fields = CAMERA_JSON | {"cx": 321.5, "cy": 237.5}
    (tmp_path / "sensor.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=r"suits about 644x476.*crop"):
        read_range(path)
    write_json(tmp_path / "sensor.json", fields | {"width": 160, "height": 120})
    assert read_range(path).sensor.cx == 321.5
