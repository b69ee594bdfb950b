import math

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from ftorch import Mesh, PinholeSensor, SphericalSensor
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.synthesis import RayCaster, render_depth, vehicle
from ftorch.synthesis.assets.solids import make_box
from ftorch.synthesis.rendering.frame import DepthBuffer, Instance, Material
from ftorch.synthesis.rendering.surfaces import Cube, MeshSurface, Plate
from ftorch.synthesis.rendering.viewport import Viewport

SIZE = 40, 90
PINHOLE = PinholeSensor(50, 55, 40.3, 22)
SENSORS = [PINHOLE, SphericalSensor(0.03, 0.02, 50, 8), SphericalSensor(math.tau / 90, 0.06, 10, 20)]
TRUCK = vehicle("truck")


def cast_all_rays(mesh, pose, sensor):
    inverse = torch.from_numpy(mesh.from_file).float() @ pose.inverse()
    return RayCaster(mesh).distances(inverse[:3, 3], sensor.ray_grid(SIZE) @ inverse[:3, :3].T)


def assert_same_image(first, second):
    """Rays along an outline may round either way."""
    assert (~torch.isclose(first, second, rtol=1e-3, equal_nan=True)).sum() <= 2


def draw(*instances):
    buffer = DepthBuffer(Viewport(PinholeSensor(100, 100, 49.5, 49.5), (100, 100)), np.random.default_rng(0))
    return buffer.draw(instances, np.eye(4)), buffer.get_depth()


def make_square(x, z, side, **options):
    placement = np.diag([side, side, 1.0, 1.0])
    placement[:3, 3] = x, 0, z
    return Instance(Plate(), placement, **options)


@pytest.mark.parametrize("sensor", SENSORS)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32))
def test_windowed_rendering_equals_casting_all_rays(sensor, seed):
    generator = torch.Generator().manual_seed(seed)
    axis_angles, translations = torch.randn(2, 2, 3, generator=generator)
    poses = make_poses(axis_angle_to_matrix(axis_angles), translations * torch.tensor([5, 2, 6]))
    expected = torch.fmin(*(cast_all_rays(TRUCK, pose, sensor) for pose in poses))
    assert_same_image(render_depth([TRUCK, TRUCK], poses, sensor, SIZE)[0], expected)


def test_poses_are_in_the_files_coordinates():
    crate = trimesh.creation.box((1, 1, 2)).apply_translation((0, 0, 7))
    mesh = Mesh.from_arrays("crate", crate.vertices, crate.faces, up="y")
    assert render_depth([mesh], torch.eye(4)[None], PinholeSensor(9, 9, 0, 0), (1, 1)).item() == pytest.approx(6)


def test_no_meshes_give_no_returns_and_poses_must_match_meshes():
    assert render_depth([], torch.zeros(0, 4, 4), PINHOLE, (3, 2)).isnan().all()
    with pytest.raises(ValueError, match="poses must have shape"):
        render_depth([TRUCK], torch.eye(4), PINHOLE, SIZE)


@pytest.mark.parametrize(("surface", "thickness"), [(Cube(), 0.5), (Plate(), 0)])
def test_closed_forms_agree_with_embree(surface, thickness):
    mesh = MeshSurface(make_box((-0.5, 0.5), (-0.5, 0.5), (-thickness, thickness)).to_mesh("box"))
    directions = np.random.default_rng(0).standard_normal((3, 5000), np.float32)
    origin = np.float32([[0.3], [-0.8], [0.9]])
    actual, expected = (torch.from_numpy(each.cast_rays(origin, directions)) for each in (surface, mesh))
    assert actual.isfinite().sum() > 100
    assert_same_image(actual, expected)


def test_visibility_accounts_for_occlusion_and_truncation():
    unoccluded, half_occluded, truncated = (
        make_square(-3, 10, 2, label=0),
        make_square(0, 10, 2, label=0),
        make_square(5.5, 10, 2, label=1),
    )
    visibility, _ = draw(unoccluded, half_occluded, truncated, make_square(0.5, 5, 1), make_square(-6, 20, 1, label=0))
    assert [(each.instance_index, each.fraction) for each in visibility] == [(0, 1), (1, 0.5), (2, 0.25)]
    assert [each.box for each in visibility] == [
        (9.5, 39.5, 29.5, 59.5),
        (39.5, 39.5, 59.5, 59.5),
        (94.5, 39.5, 99.5, 59.5),
    ]


def test_foliage_transmits_and_scatters_rays():
    (visibility,), ranges = draw(
        make_square(0, 10, 10, label=0), make_square(0, 2, 9, material=Material(porosity=0.3, scatter=0.2))
    )
    assert visibility.fraction == pytest.approx(0.3, abs=0.02)
    assert ranges[ranges < 9].mean() == pytest.approx(2.2, abs=0.02)


def test_glass_changes_only_the_windows_and_not_the_visibility():
    side_on = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 6], [0, 0, 0, 1]])
    car = Instance(MeshSurface(vehicle("car")), side_on, label=0)
    (_, plain), ((visibility,), with_glass) = draw(car), draw(car._replace(material=Material(glass=1)))
    changed = ~np.isclose(plain, with_glass, equal_nan=True)
    assert changed[:50].sum() > 100
    assert not changed[50:].any()
    assert not (with_glass < plain).any()
    assert visibility.fraction == 1
