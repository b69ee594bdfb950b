import numpy as np
import pytest
import torch
import trimesh

from ftorch import Mesh, PinholeSensor
from ftorch.synthesis import render_depth


@pytest.mark.parametrize("distortion", [(-0.3, 0.05, 0.004, -0.003), (0.4, 0.1, 0, 0)])
@pytest.mark.parametrize(("center", "side"), [((0.4, 0.25), 0.4), ((0, 0), 0.7), ((0, 0), 50), ((9, 0), 1)])
def test_a_distorted_sensor_renders_a_plate_along_its_own_rays(distortion, center, side):
    sensor, plate = PinholeSensor(150, 150, 79.5, 59.5, distortion), trimesh.creation.box([side, side, 1e-6])
    pose = torch.eye(4)[None]
    pose[0, :3, 3] = torch.tensor([*center, 1])
    depth = render_depth([Mesh.from_arrays("plate", plate.vertices, plate.faces)], pose, sensor, (120, 160))[0]
    expected = (sensor.ray_grid((120, 160))[..., :2] - torch.tensor(center)).abs().amax(-1) < side / 2
    assert (depth.isfinite() != expected).sum() <= 2
    np.testing.assert_allclose(depth[depth.isfinite()], 1, atol=1e-4)
