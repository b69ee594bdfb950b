import math
from itertools import product

import pytest
import torch
import trimesh

from ftorch.geometry.poses import axis_angle_to_matrix, compute_rotation_angle, make_poses, transform_points
from ftorch.geometry.symmetries import compute_mssd, find_symmetries

POSE = make_poses(axis_angle_to_matrix(torch.tensor([0.4, -1.1, 0.7])), torch.tensor([3.0, -20, 5]))
SOLIDS = {
    "box": (trimesh.creation.box((1, 2, 3)), 4),
    "square prism": (trimesh.creation.box((1, 1, 2)), 8),
    "cube": (trimesh.creation.box(), 24),
    "icosahedron": (trimesh.creation.icosahedron(), 60),
    "hexagonal prism": (trimesh.creation.cylinder(1, 1.5, sections=6), 12),
    "pyramid": (trimesh.creation.cone(1, 1.5, sections=5), 5),
    "cylinder": (trimesh.creation.cylinder(1, 3, sections=24), 72),
    "cone": (trimesh.creation.cone(1, 2), 36),
    "sphere": (trimesh.creation.icosphere(3), 128),
    "irregular": (trimesh.convex.convex_hull([[0, 0, 0], [1, 0, 0], [0.2, 2, 0], [0.3, 0.4, 1.4]]), 1),
}


def sample_points(solid, point_count):
    points = trimesh.sample.sample_surface(solid, point_count, seed=0)[0]
    return transform_points(POSE, torch.tensor(points).float())


def make_random_poses(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    axis_angles, translations = torch.randn(2, *shape, 3, generator=generator)
    return make_poses(axis_angle_to_matrix(axis_angles), translations)


@pytest.mark.parametrize("name", SOLIDS)
def test_finds_the_group_of_sparse_points_in_any_frame(name):
    solid, expected_count = SOLIDS[name]
    symmetries = find_symmetries(sample_points(solid, 3000))
    assert (symmetries.shape, symmetries.dtype) == ((expected_count, 4, 4), torch.float32)
    assert torch.equal(symmetries[0], torch.eye(4))
    angles = compute_rotation_angle(symmetries[:, None, :3, :3], symmetries[:, :3, :3])
    assert (angles < math.radians(5)).sum() == expected_count
    # The solids are convex, so the distance outside them is the largest offset from a face's plane.
    vertices = transform_points(POSE.inverse() @ symmetries @ POSE, torch.tensor(solid.vertices).float()).numpy()
    offsets = vertices @ solid.face_normals.T - (solid.face_normals * solid.triangles_center).sum(1)
    assert offsets.max() < 0.015 * solid.scale


def test_is_deterministic():
    points = sample_points(SOLIDS["box"][0], 3000)
    assert torch.equal(find_symmetries(points), find_symmetries(points))


def test_tolerance_sets_the_largest_deviation():
    points = sample_points(trimesh.creation.box((1, 1.12, 2)), 5000)
    assert [len(find_symmetries(points, tolerance=tolerance)) for tolerance in (0.015, 0.04)] == [4, 8]


@pytest.mark.parametrize("points", [torch.rand(5, 3), torch.ones(200, 3), torch.rand(200, 3) / 0, torch.rand(200, 2)])
def test_rejects_degenerate_points(points):
    with pytest.raises(ValueError, match="points must"):
        find_symmetries(points)


def test_mssd_matches_a_loop_and_broadcasts():
    poses, references, symmetries = make_random_poses(3, 1), make_random_poses(2), make_random_poses(2, 4)
    points = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    actual = compute_mssd(poses, references, points, symmetries)
    for i, j in product(range(3), range(2)):
        homogeneous = [torch.cat([point, torch.ones(1)]) for point in points[j]]
        expected = min(
            max((poses[i, 0] @ x - references[j] @ s @ x).norm() for x in homogeneous) for s in symmetries[j]
        )
        torch.testing.assert_close(actual[i, j], expected)
