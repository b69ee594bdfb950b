import math

import pytest
import torch
from torch.nn import functional as F

import ftorch
from ftorch.geometry.poses import make_view_rotations
from ftorch.shapes import ShapeModel, ShapeSearch
from ftorch.shapes.shading import compute_shading_bases
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.synthesis.vehicles import vehicle
from tests.shapes.figures import compute_iou, make_mesh_model, make_photo

SIZE = (60, 80)


@pytest.fixture(scope="module")
def caster():
    return RayCaster(vehicle("truck"))


@pytest.fixture(scope="module")
def model(caster):
    return make_mesh_model(caster.mesh, directions=[[0.7, 0.6], [2.4, 0.6]], rolls=[0.0, 1.0])


def render_shaded(caster, angles, light):
    """A Lambertian mesh on a gray ground, and its mask."""
    rotation, mesh = make_view_rotations(*angles), caster.mesh
    grid = torch.stack(torch.meshgrid(torch.arange(-50, 50), torch.arange(-50, 50), indexing="xy"), -1)
    faces = caster.faces(grid * mesh.radius / 40 @ rotation[:2] - 2 * mesh.radius * rotation[2], rotation[2]).long()
    first, second, third = torch.from_numpy(mesh.vertices[mesh.faces.T])
    normals = F.normalize(torch.linalg.cross(second - first, third - first)) @ rotation.T
    brightness = (normals * normals[:, 2:].sign()) @ torch.tensor(light)
    return make_photo(brightness[faces].where(faces >= 0, -1.0), noise=0.005), faces >= 0


def test_bases_are_orthonormal_unless_the_view_is_flat():
    fields = compute_shading_bases(10 * torch.randn(2, 128, 8)).flatten(2)
    assert torch.allclose(fields @ fields.mT, torch.eye(3), atol=0.03)
    assert not compute_shading_bases(torch.zeros(1, 128, 8)).any()


def test_a_roll_rotates_the_surface(model):
    rotation = torch.tensor([[math.cos(1), -math.sin(1), 0], [math.sin(1), math.cos(1), 0], [0, 0, 1]])
    level_surface, rolled_surface = model.surface[:2]
    derivatives = rotation[:2, :2] @ level_surface[:, 2:].view(-1, 2, 3) @ rotation.T
    assert torch.allclose(rolled_surface[:, 2:], derivatives.flatten(1), atol=1e-3)
    assert torch.allclose(
        F.normalize(rolled_surface[:, :2]), F.normalize(level_surface[:, :2]) @ rotation[:2, :2].T, atol=1e-3
    )


class HandCraftedSearch(ShapeSearch):
    def verify_hypotheses(self, hypotheses, **_):
        return hypotheses


@pytest.mark.parametrize(("roll", "light"), [(0.0, (0.5, -0.6, 0.6)), (1.0, (-0.6, 0.3, 0.7)), (1.5, (0.5, -0.6, 0.6))])
def test_shading_adds_to_the_score_and_a_flat_object_loses_nothing(caster, model, light, roll):
    image, mask = render_shaded(caster, torch.tensor([0.7, 0.6, roll]), light)
    unshaded = ShapeModel(model.names, model.labels, model.angles, model.landmarks, model.inner, model.surface[:, :0])
    images = torch.cat([image, make_photo(mask)])
    matches, baseline = (HandCraftedSearch(one, size=SIZE, top=1, turn=0.6)(images) for one in (model, unshaded))
    assert all(compute_iou(actual, mask) > 0.85 for actual in matches.masks)
    assert matches.scores[0] > baseline.scores[0] + 0.5
    assert abs(matches.scores[1] - baseline.scores[1]) < 0.1


def test_the_surface_and_the_geometry_are_saved(model, tmp_path):
    model.save(tmp_path / "truck.pt")
    torch.testing.assert_close(ftorch.ShapeModel.load(tmp_path / "truck.pt").state_dict(), model.state_dict())
    assert "mesh_to_view" in model.state_dict()
