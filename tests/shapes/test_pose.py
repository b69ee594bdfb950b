import math

import pytest
import torch
from torch.nn import functional as F

from ftorch import Mesh, PinholeSensor, SphericalSensor
from ftorch.geometry.poses import axis_angle_to_matrix, compute_rotation_angle, make_poses, make_view_rotations
from ftorch.shapes import ShapeSearch, ShapeSearchConfig
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.synthesis.vehicles import vehicle
from tests.shapes.figures import compute_iou, make_mesh_model, make_photo

IMAGE_SIZE, SIZE = (150, 260), (85, 140)
PINHOLE = PinholeSensor(fx=250, fy=235, cx=70, cy=75)
SPHERICAL = SphericalSensor(azimuth_step=1 / 250, elevation_step=1 / 250, cx=70, cy=75)


@pytest.fixture(scope="module")
def mesh():
    """A truck whose file has y up and its origin away from the center."""
    truck = vehicle("truck")
    return Mesh.from_arrays("truck", truck.vertices[:, [1, 2, 0]] + [0.5, 1, -2], truck.faces, up="y")


@pytest.fixture(scope="module")
def model(mesh):
    return make_mesh_model(mesh, directions=[[0.7, 0.6], [0.9, 0.45], [2.4, 0.6]], rolls=[0.0, 0.3])


def render_close_up(mesh, sensor):
    """A photo from 4.5 radii, 0.3 radians off the axis and between the views; its mask; and the object's pose."""
    to_ray = axis_angle_to_matrix(torch.tensor([0, 0.3, 0]))
    rotation, position = to_ray @ make_view_rotations(*torch.tensor([0.8, 0.65, 0.2])), to_ray[:, 2] * 4.5 * mesh.radius
    faces = RayCaster(mesh).faces(-position @ rotation, sensor.ray_grid(IMAGE_SIZE) @ rotation)
    first, second, third = torch.from_numpy(mesh.vertices[mesh.faces.T])
    normals = F.normalize(torch.linalg.cross(second - first, third - first)) @ rotation.T
    brightness = (normals * normals[:, 2:].sign()) @ torch.tensor([0.5, -0.6, 0.6])
    return (
        make_photo(brightness[faces].where(faces >= 0, -1.0), noise=0.005),
        faces >= 0,
        make_poses(rotation, position),
    )


@pytest.mark.parametrize("sensor", [PINHOLE, SPHERICAL])
def test_the_pose_maps_the_mesh_files_coordinates_to_the_camera(mesh, model, sensor):
    image, _, expected = render_close_up(mesh, sensor)
    (pose,) = ShapeSearch(model, size=SIZE)(image, sensor).poses
    actual = pose @ torch.from_numpy(mesh.from_file).float().inverse()
    torch.testing.assert_close(pose[:3, :3] @ pose[:3, :3].T, torch.eye(3))
    assert compute_rotation_angle(actual[:3, :3], expected[:3, :3]) < math.radians(3)
    assert (actual[:3, 3] - expected[:3, 3]).norm() < 0.025 * expected[:3, 3].norm()


def test_the_viewpoint_fit_follows_perspective(mesh, model):
    image, mask, _ = render_close_up(mesh, PINHOLE)
    configs = ShapeSearchConfig(), ShapeSearchConfig(perspective_stiffness=1e3, tilt_stiffness=1e3)
    perspective, affine = (ShapeSearch(model, size=SIZE, top=1, config=config)(image) for config in configs)
    assert perspective.poses is None
    assert compute_iou(perspective.masks[0], mask) > max(0.95, compute_iou(affine.masks[0], mask) + 0.005)


@pytest.mark.parametrize("anchor", ["lowest", "paper"])
def test_the_lifted_surface_points_lie_on_the_mesh(mesh, model, anchor):
    model, caster = model.with_anchor(anchor), RayCaster(mesh)
    for view in range(len(model)):
        to_object = (torch.from_numpy(mesh.from_file) @ model.mesh_to_view[view].inverse()).float()
        origins = F.pad(model.surface[view, :, :2], (0, 1), value=-2) @ to_object[:3, :3].T + to_object[:3, 3]
        expected = caster.distances(origins, to_object[:3, 2]) - 2
        assert (model.depths[view, -len(expected) :] - expected).abs().quantile(0.75) < 0.01


def test_a_flat_image_has_no_poses(model):
    assert ShapeSearch(model)(torch.zeros(2, 1, 40, 40), PINHOLE).poses.shape == (0, 4, 4)
