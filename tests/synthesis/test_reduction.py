import math

import numpy as np
import pytest
import torch
import trimesh

from ftorch import Mesh, PinholeSensor
from ftorch.geometry.poses import axis_angle_to_matrix, make_poses
from ftorch.synthesis import reduce_mesh, render_depth, vehicle
from ftorch.synthesis.templates import reduction


def to_mesh(solid, **options):
    return Mesh.from_arrays("thing", solid.vertices, solid.faces, **options)


def render_views(mesh, radius):
    """From directions other than those that the reduction checks."""
    rotations = axis_angle_to_matrix(torch.randn(6, 3, generator=torch.Generator().manual_seed(1)))
    poses = make_poses(rotations, torch.tensor([0, 0, 10 * radius])).double() @ torch.from_numpy(mesh.from_file)
    return torch.cat([render_depth([mesh], p[None], PinholeSensor(500, 500, 55, 55), (111, 111)) for p in poses])


def make_sphere_with_barrel():
    barrel = trimesh.creation.cylinder(0.03, 3, sections=8).apply_translation((0, 0, 2))
    return trimesh.util.concatenate(trimesh.creation.icosphere(5), barrel)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_dense_mesh_shrinks_and_looks_the_same(scale):
    mesh = to_mesh(trimesh.creation.torus(1, 0.4, 160, 80).apply_translation([3, 0, 0]).apply_scale(scale), up="y")
    reduced = reduce_mesh(mesh, 0.1 * scale)
    before, after = render_views(mesh, mesh.radius), render_views(reduced, mesh.radius)
    assert len(reduced.faces) < len(mesh.faces) / 5
    assert (before.isnan() ^ after.isnan()).sum() < 0.02 * before.isfinite().sum()
    assert (before - after).abs().nanquantile(0.97) < 0.05 * scale
    assert (reduced.label, reduced.vertices.dtype, reduced.faces.dtype) == ("thing", np.float32, np.int32)
    np.testing.assert_array_equal(reduced.from_file, mesh.from_file)


def test_loose_triangles_are_welded_first():
    sphere = trimesh.creation.icosphere(5)
    soup = Mesh.from_arrays("soup", sphere.triangles.reshape(-1, 3), np.arange(sphere.faces.size))
    reduced = reduce_mesh(soup, 0.15)
    assert len(reduced.faces) < 2000
    assert trimesh.Trimesh(reduced.vertices, reduced.faces, process=False).is_watertight


def test_a_thin_barrel_survives():
    mesh = to_mesh(make_sphere_with_barrel())
    assert reduce_mesh(mesh, 0.16).extents[2] == pytest.approx(mesh.extents[2], abs=0.08)


def test_a_decimation_that_loses_the_barrel_is_rejected(monkeypatch):
    mesh = to_mesh(make_sphere_with_barrel())
    body = Mesh("thing", mesh.vertices, mesh.faces[: 20 * 4**5])
    monkeypatch.setattr(reduction, "_decimate", lambda *_: body)
    assert reduce_mesh(mesh, 0.16) is mesh


def test_a_mesh_that_cannot_be_reduced_is_returned_unchanged():
    tank, sphere = vehicle("tank"), to_mesh(trimesh.creation.icosphere(4))
    assert reduce_mesh(tank, 0.25) is tank
    assert reduce_mesh(sphere, 1e-4) is sphere


@pytest.mark.parametrize("pixel_size", [0, -1, math.nan, math.inf])
def test_the_pixel_size_must_be_a_length(pixel_size):
    with pytest.raises(ValueError, match="pixel_size"):
        reduce_mesh(vehicle("car"), pixel_size)
