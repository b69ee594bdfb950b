from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from ftorch.synthesis import RayCaster, Scenes, make_random_shape, scene_config
from ftorch.synthesis.assets.solids import make_box, revolve_profile
from ftorch.synthesis.scenes.bins import Pile
from ftorch.synthesis.scenes.builder import SceneBuilder
from ftorch.synthesis.scenes.rigid_body import CELLS_PER_DIAMETER, RigidBody
from ftorch.synthesis.scenes.sampling import SceneGenerator
from ftorch.synthesis.scenes.table import arrange_table

BRICK = make_box((0, 0.12), (0, 0.06), (0, 0.02)).to_mesh("brick")
SMALL_IMAGE = {"size": (96, 128), "pixel_angles": 1 / 115, "distance": 0.8}


def make_pile(mesh, part_count):
    body, rng, side = RigidBody(mesh), np.random.default_rng(0), 4 * mesh.radius
    pile = Pile(np.array([side, side]), 2 * mesh.radius / CELLS_PER_DIAMETER, rng)
    return np.stack([pile.drop(body, np.ones(3), rng.normal(0, side / 4, (1, 2))) for _ in range(part_count)]), side


def transform(pose, points):
    return torch.from_numpy(points @ pose[:3, :3].T + pose[:3, 3])


@pytest.mark.parametrize("family", ["bracket", "bolt", "carton", "bowl", "figurine"])
def test_parts_are_inside_the_container_supported_and_do_not_intersect(family):
    mesh = make_random_shape(1, family=family)
    (poses, side), caster = make_pile(mesh, 12), RayCaster(mesh)
    vertices = torch.stack([transform(pose, mesh.vertices) for pose in poses])
    assert vertices[..., :2].abs().max() < side / 2 + 1e-6
    gaps = vertices[..., 2].amin(1)
    assert gaps.min() > -1e-6
    assert (gaps > 0.1 * mesh.radius).sum() >= 2  # some parts lie on others
    body = RigidBody(mesh)
    surface = body.dense_points.T + body.center_of_mass
    for first, second in permutations(range(len(poses)), 2):
        to_second = np.linalg.inv(poses[second]) @ poses[first]
        triangles = transform(to_second, mesh.vertices[mesh.faces])
        assert not (caster.distances(triangles, triangles.roll(1, 1) - triangles) < 1).any()
    for index in range(1, len(poses)):
        below = KDTree(torch.cat([transform(pose, surface) for pose in poses[:index]]))
        distances = below.query(transform(poses[index], surface), distance_upper_bound=0.1 * mesh.radius)[0]
        assert min(gaps[index], distances.min()) < 0.1 * mesh.radius  # it touches the floor or an earlier part


def test_settling_lowers_the_pile(monkeypatch):
    settled = make_pile(BRICK, 25)[0][:, 2, 3].mean()
    monkeypatch.setattr("ftorch.synthesis.scenes.bins._STEP_SIZES", (0.0,))
    assert settled < 0.8 * make_pile(BRICK, 25)[0][:, 2, 3].mean()


def test_a_brick_rests_on_each_face_in_proportion_to_its_solid_angle():
    up_directions, probabilities = RigidBody(BRICK).stable_poses
    np.testing.assert_allclose(np.abs(up_directions).max(1), 1)
    rays = np.random.default_rng(0).normal(size=(20_000, 3))
    expected = np.bincount(np.abs(rays / BRICK.extents).argmax(1)) / len(rays)
    np.testing.assert_allclose(probabilities @ np.abs(up_directions), expected, atol=0.02)


def test_a_cone_topples_off_its_tip_and_a_sheet_lies_flat():
    cone = revolve_profile([(0, 1), (3, 1e-4)], side_count=32).to_mesh("cone")
    assert RigidBody(cone).stable_poses.up_directions[:, 2].min() > -0.4
    sheet = make_box((0, 2), (0, 1), (0, 0)).to_mesh("sheet")
    up_directions, probabilities = RigidBody(sheet).stable_poses
    assert probabilities @ np.abs(up_directions[:, 2]) > 0.99


def test_objects_in_stable_poses_rest_on_the_table():
    mesh = make_random_shape(1, family="drill")
    config = scene_config({"preset": "table", "stable_poses": 1, "objects": 8, "size_change": 0.1}).fitted([mesh])
    builder = SceneBuilder([RigidBody(mesh)], config, SceneGenerator(np.random.PCG64(0)), length=0.2)
    arrange_table(builder)
    placements = [instance.placement for instance in builder.build_instances() if instance.label == 0]
    assert len(np.unique([placement[2, :3].round() for placement in placements], axis=0)) > 1
    for placement in placements:
        heights = transform(placement, mesh.vertices)[:, 2]
        assert heights.min() > -1e-5
        assert (heights < 1e-5).sum() >= 3


def test_bins_and_stable_poses_need_all_views():
    expected = {"ground": "ground", "street": "ground", "table": "table", "kinect": "sphere", "bin": "sphere"}
    assert {name: scene_config(name).views for name in expected} == expected


def test_an_industrial_scanner_has_low_independent_noise():
    config = {"preset": "bin", "objects": 0, "clutter": 0, "noise": (0, 0.004), "industrial": 1, **SMALL_IMAGE}
    for sample in Scenes([BRICK], config, count=4):
        corner = sample.depth[0, :20, :20]
        assert corner.diff(n=2).abs().nanmedian() < 0.002
        assert corner.diff(n=2).abs().nanmedian() > 0.4 * corner.diff(n=3).abs().nanmedian()
