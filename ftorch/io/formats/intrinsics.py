"""Pinhole intrinsics under the keys that ROS, OpenCV, Open3D, RealSense, MegaPose and BOP give them.

Each function removes the keys that it interprets from `fields`, so that the caller can check the remaining ones.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftorch.geometry.distortion import COEFFICIENT_NAMES
from ftorch.geometry.sensors import PinholeSensor

Fields = dict[str, Any]

_MATRIX_KEYS = ("camera_matrix", "cameramatrix", "intrinsic_matrix", "cam_k", "k")
_DISTORTION_KEYS = ("distortion", "distortion_coefficients", "dist_coeffs", "distcoeffs", "coeffs", "d")
# librealsense's "inverse" and "modified" variants evaluate the tangential term after the radial one. For the
# coefficients of its cameras, that differs from OpenCV's model by hundredths of a pixel.
_BROWN_CONRADY_MODELS = ("plumb_bob", "rational_polynomial", "radtan", "opencv", "brown_conrady", "pinhole")
_REALSENSE_VARIANTS = ("inverse_brown_conrady", "modified_brown_conrady")
_MODEL_KEYS = ("distortion_model", "model", "camera_model", "cam_model", "lens_model", "type")
_FISHEYE_WORDS = ("fish", "equi", "kannala", "theta", "omni", "spher", "unified", "ortho")
_MAX_SKEW = 0.2  # pixels per unit of y / z


def pop_pinhole_sensor(fields: Fields) -> PinholeSensor:
    """The sensor that lower-case `fields` describe: by a camera matrix or by `fx`, `fy`, `cx` and `cy`."""
    matrix = _pop_camera_matrix(fields)
    distortion = _pop_distortion(fields)
    sensor = PinholeSensor(fx=matrix[0, 0], fy=matrix[1, 1], cx=matrix[0, 2], cy=matrix[1, 2], distortion=distortion)
    _check_unrectified(fields, matrix, is_distorted=any(distortion))
    return sensor


def pop_image_size(fields: Fields) -> tuple[int, int] | None:
    """The `(height, width)` that the calibration is for, if `fields` state it."""
    height, width = _pop_first(fields, "height", "image_height"), _pop_first(fields, "width", "image_width")
    if "k" in fields and isinstance(fields.get("resolution"), list):  # MegaPose
        height, width = fields.pop("resolution")
    if height is None and width is None:
        return None
    if height is None or width is None or min(float(height), float(width)) < 1:
        raise ValueError(f"width and height must both be positive, not {width} and {height}")
    return round(float(height)), round(float(width))


def _pop_first(fields: Fields, *keys: str) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _to_array(value: Any) -> NDArray[np.float64]:
    """A flat array from a list, nested lists, or the `{rows, cols, data}` of ROS and OpenCV."""
    return np.asarray(value["data"] if isinstance(value, dict) else value, np.float64).ravel()


def _pop_camera_matrix(fields: Fields) -> NDArray[np.float64]:
    value = _pop_first(fields, *_MATRIX_KEYS)
    if value is None:
        fx, fy = (float(fields.pop(key)) for key in ("fx", "fy"))
        cx, cy = (float(fields.pop(key)) for key in (("ppx", "ppy") if "ppx" in fields else ("cx", "cy")))
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    values = _to_array(value)
    if values.size != 9:
        raise ValueError(f"the camera matrix must have 9 values, not {values.size}")
    matrix = values.reshape(3, 3)
    matrix = matrix.T if matrix[2, :2].any() else matrix  # Open3D and MATLAB store it column by column
    if not np.allclose([matrix[1, 0], *matrix[2]], [0, 0, 0, 1]):
        raise ValueError(f"the camera matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], not {matrix.tolist()}")
    if not abs(matrix[0, 1]) <= _MAX_SKEW:
        raise ValueError(f"the camera matrix has skew {matrix[0, 1]}, which is not supported")
    for key, index in {"fx": (0, 0), "fy": (1, 1), "cx": (0, 2), "cy": (1, 2)}.items():
        if key in fields and not abs(float(fields[key]) - matrix[index]) < 0.1:
            raise ValueError(f"{key} is {fields[key]}, which disagrees with the camera matrix's {matrix[index]}")
    return matrix


def _pop_distortion(fields: Fields) -> tuple[float, ...]:
    value = _pop_first(fields, *_DISTORTION_KEYS)
    if value is None:
        coefficients = tuple(float(fields.pop(name, 0)) for name in COEFFICIENT_NAMES)
    elif isinstance(value, dict) and value.keys() <= set(COEFFICIENT_NAMES):
        coefficients = tuple(float(value.get(name, 0)) for name in COEFFICIENT_NAMES)
    else:
        coefficients = tuple(_to_array(value).tolist())
    for key in _MODEL_KEYS:
        _check_distortion_model(key, fields.pop(key, None), is_distorted=any(coefficients))
    return coefficients


def _check_distortion_model(key: str, value: Any, *, is_distorted: bool) -> None:
    """A key such as `model` may also hold a product's name, or RealSense's number of a distortion model."""
    model = str(value or "opencv").lower().replace(" ", "_").removeprefix("distortion.").removeprefix("rs2_distortion_")
    if model in (*_BROWN_CONRADY_MODELS, *_REALSENSE_VARIANTS) or (model == "none" and not is_distorted):
        return
    if key == "distortion_model" or model in ("none", "3", "5") or any(word in model for word in _FISHEYE_WORDS):
        raise ValueError(f"the {key} {model!r} is not supported; use OpenCV's model, or undistort the images")


def _check_unrectified(fields: Fields, matrix: NDArray, *, is_distorted: bool) -> None:
    """A ROS calibration describes the raw and the rectified image. Refuse it where depth could be either of them."""
    rectification = _pop_first(fields, "rectification_matrix", *(["r"] if "p" in fields else []))
    projection = _pop_first(fields, "projection_matrix", "p")
    rotation = np.eye(3) if rectification is None else _to_array(rectification).reshape(3, 3)
    rectified = matrix if projection is None else _to_array(projection).reshape(3, 4)[:, :3]
    is_rotated = rotation.any() and not np.allclose(rotation, np.eye(3), atol=1e-4)
    if is_rotated or (not is_distorted and rectified.any() and not np.allclose(rectified, matrix, atol=0.1)):
        raise ValueError(
            "its rectification or projection matrix describes another camera than its camera matrix; for rectified "
            "depth, write a sensor.json with the fx, fy, cx and cy of the projection matrix"
        )
    binning = [float(fields.pop(key, 0)) for key in ("binning_x", "binning_y")]
    if max(binning) > 1:
        raise ValueError(f"binning {binning} is not supported; state the intrinsics of the binned image")
