import torch
import trimesh

from ftorch.geometry.mesh import Mesh
from ftorch.shapes.contours import compute_boxes
from ftorch.synthesis.rendering.caster import RayCaster
from ftorch.synthesis.templates.outlines import render_outlines


def trace_outlines(vertices, faces, directions):
    mesh = Mesh.from_arrays("thing", vertices, faces)
    return render_outlines([RayCaster(mesh)], torch.tensor(directions), torch.zeros(1)), mesh.radius


def test_a_sphere_is_round_to_half_a_pixel_in_200():
    sphere = trimesh.creation.icosphere(4)
    actual, _ = trace_outlines(sphere.vertices, sphere.faces, [[0.3, 0.2]])
    assert (actual["contours"].float().norm(dim=-1) - 1).square().mean().sqrt() * 100 < 0.5
    assert actual["inner"][..., 3].sum() == 0


def test_a_box_shows_its_near_edge():
    box = trimesh.creation.box([2, 2, 1])
    actual, radius = trace_outlines(box.vertices, box.faces, [[torch.pi / 4, 0.0]])
    corners = compute_boxes(actual["contours"][0, 0].float()) * radius
    assert torch.allclose(corners, torch.tensor([-(2**0.5), -0.5, 2**0.5, 0.5]), atol=0.02)
    x, _, angles, lengths = actual["inner"][0, 0].float().T
    assert x.abs().max() < 0.02
    assert angles.sin().abs().max() < 0.05
    assert 0.8 < lengths.sum() * radius < 1


def test_a_sheet_seen_edge_on_is_a_line():
    actual, _ = trace_outlines([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]], [[0.0, 0.0]])
    assert actual["contours"][..., 1].abs().max() < 0.01 < actual["contours"][..., 0].max()
    assert not actual["surface"][..., 2:].any()


def test_a_spheres_surface_is_sampled_evenly_with_its_curvature():
    sphere = trimesh.creation.icosphere(4)
    surface = trace_outlines(sphere.vertices, sphere.faces, [[0.3, 0.2]])[0]["surface"][0, 0].float()
    radii = surface[:, :2].norm(dim=1)
    assert surface[:, :2].mean(0).abs().max() < 0.03
    assert 0.85 < radii.max() < 0.94
    assert torch.allclose(surface[:, [2, 3, 5, 6]].mean(0), torch.tensor([-2.0, 0, 0, -2]), atol=0.1)
