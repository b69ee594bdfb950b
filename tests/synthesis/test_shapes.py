import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from ftorch.synthesis import SHAPE_FAMILIES, make_random_shape
from ftorch.synthesis.assets.extrusion import extrude_polygon, make_circle, make_rectangle
from ftorch.synthesis.assets.implicit import Capsule, blend_capsules


def to_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)


@pytest.mark.parametrize("name", [name for names in SHAPE_FAMILIES.values() for name in names])
def test_shapes_are_closed_outward_facing_and_small(name):
    for seed in range(8):
        mesh = make_random_shape(seed, family=name)
        solid = to_trimesh(mesh)
        assert sorted(solid.edges.tolist()) == sorted(solid.edges[:, ::-1].tolist())
        assert solid.volume > 0
        assert len(mesh.faces) < 3500
        low, high = (3.3, 12) if name == "vehicle" else (0.04, 0.3)
        assert low <= mesh.extents.max() <= high


def test_the_seed_determines_the_shape_and_the_default_has_no_vehicles():
    meshes = [make_random_shape(seed) for seed in range(40)]
    np.testing.assert_array_equal(make_random_shape(7).vertices, meshes[7].vertices)
    names = {mesh.label.rpartition("_")[0] for mesh in meshes}
    assert [family for family, members in SHAPE_FAMILIES.items() if names.isdisjoint(members)] == ["vehicle"]
    assert len({mesh.radius for mesh in meshes}) == 40


def test_an_unknown_family_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"family must be one of machined, .*gear"):
        make_random_shape(0, family="furniture")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.floats(0.2, 1), min_size=5, max_size=20))
def test_an_extrusion_has_the_volume_of_its_polygon(radii):
    outline = make_circle(radii, len(radii))
    x, y = outline.T
    area = (x * np.roll(y, -1) - y * np.roll(x, -1)).sum() / 2
    solid = to_trimesh(extrude_polygon(outline, (1, 3), [make_rectangle(0.2, 0.1)]))
    assert solid.is_watertight
    assert solid.volume == pytest.approx(2 * (area - 0.02))


def test_a_single_capsule_has_its_radius():
    vertices = blend_capsules([Capsule((0, 0, 0), (0, 0, 2), 0.5, 0.5)], 0.05).vertices
    np.testing.assert_allclose(np.linalg.norm(vertices - vertices.clip(0, [0, 0, 2]), axis=1), 0.5, atol=0.01)
