import math

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftorch import PinholeSensor, SphericalSensor
from ftorch.geometry.poses import axis_angle_to_matrix
from ftorch.ops.detection.spherical_image import make_ray_frames


@pytest.mark.parametrize("sensor", [PinholeSensor(50, 60, 3.5, 2), SphericalSensor(0.1, 0.05, 3.5, 2)])
def test_projection_undoes_unprojection(sensor):
    depth = torch.rand(5, 8) + 1
    y, x = torch.meshgrid(torch.arange(5.0), torch.arange(8.0), indexing="ij")
    torch.testing.assert_close(sensor.project(sensor.unproject(depth)), (x, y, depth), atol=1e-4, rtol=0)


@given(st.floats(-3, 3), st.floats(-1.5, 1.5))
def test_spherical_rays_follow_their_formula(a, e):
    expected = torch.tensor([math.cos(e) * math.sin(a), math.sin(e), math.cos(e) * math.cos(a)])
    torch.testing.assert_close(SphericalSensor(1, 1, 0, 0).rays(torch.tensor(a), torch.tensor(e)), expected)
    frame = make_ray_frames(torch.tensor(a), torch.tensor(e))
    torch.testing.assert_close((frame[:, 2], frame @ frame.T, frame.det()), (expected, torch.eye(3), torch.tensor(1.0)))


@given(st.tuples(*[st.floats(-3, 3)] * 3))
def test_rotation_is_the_matrix_exponential(vector):
    x, y, z = vector
    expected = torch.tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]], dtype=torch.float64).matrix_exp()
    torch.testing.assert_close(axis_angle_to_matrix(torch.tensor(vector, dtype=torch.float64)), expected)


@pytest.mark.parametrize("fx", [0, -1, math.nan])
def test_bad_scale_is_named(fx):
    with pytest.raises(ValueError, match="fx"):
        PinholeSensor(fx, 1, 0, 0)


DISTORTIONS = [
    (-0.3, 0, 0, 0),
    (0.2624, -0.9531, -0.0054, 0.0026, 1.1633),
    (-0.28, 0.07, 0.01, -0.01, 0),
    (3.4, 2.1, 5e-5, -1e-4, 0.11, 3.7, 3.2, 0.57),
    (-0.1, 0.02, 0.001, 0.002, 0, 0, 0, 0, 0.003, -0.001, 0.002, 0.001),
]


@pytest.mark.parametrize("distortion", DISTORTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-4), (torch.float32, 1e-3)])
def test_distortion_agrees_with_opencv(distortion, dtype, tolerance):
    sensor, matrix = (
        PinholeSensor(600, 610, 322, 236, distortion),
        np.array([[600, 0, 322], [0, 610, 236], [0, 0, 1.0]]),
    )
    pixels = torch.cartesian_prod(torch.linspace(0, 639, 33), torch.tensor([0, 100, 236, 479.0])).to(dtype)
    rays = sensor.rays(*pixels.T)
    expected, _ = cv2.projectPoints(rays.double().numpy(), np.zeros(3), np.zeros(3), matrix, np.array(distortion))
    np.testing.assert_allclose(expected[:, 0], pixels, atol=tolerance)
    np.testing.assert_allclose(torch.stack(sensor.project(2 * rays)[:2], 1), pixels, atol=tolerance)


@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_a_point_outside_the_field_of_view_never_folds_into_the_image(distortion):
    sensor, slopes = PinholeSensor(1, 1, 0, 0, distortion), torch.linspace(0, 20, 500, dtype=torch.float64)
    x, y, _ = sensor.project(torch.stack([slopes, 0 * slopes, 1 + 0 * slopes], 1))
    assert (x[slopes > 1] > 0.65).all()
    torch.testing.assert_close(sensor.rays(x, y)[slopes > 3, 0], slopes[slopes > 3], rtol=0.01, atol=0)


def test_zero_distortion_is_no_distortion():
    assert PinholeSensor(1, 1, 0, 0, distortion=np.zeros((1, 5))) == PinholeSensor(1, 1, 0, 0)
