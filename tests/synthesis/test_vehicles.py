import numpy as np
import pytest
import torch
import trimesh

from ftorch.synthesis import VEHICLES, RayCaster, resolve_meshes, vehicle

SIZES = {
    "car": (4.3, 1.8, 1.45),
    "van": (5.1, 2.0, 2.0),
    "carrier": (4.9, 2.7, 2.5),
    "truck": (6.7, 2.4, 2.9),
    "tank": (9.3, 3.6, 3.3),
}


@pytest.mark.parametrize("name", VEHICLES)
def test_a_vehicle_is_a_small_closed_mesh_of_true_size(name):
    mesh = vehicle(name)
    solid = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    assert mesh.label == name
    assert len(mesh.faces) < 500
    assert solid.is_watertight
    assert solid.is_winding_consistent
    assert solid.volume > 0
    np.testing.assert_allclose(mesh.extents, SIZES[name], rtol=0.03)
    np.testing.assert_allclose(solid.bounds.sum(0), 0, atol=1e-5)
    np.testing.assert_array_equal(mesh.from_file, np.eye(4))


@pytest.mark.parametrize("name", VEHICLES)
def test_the_front_is_slimmer_than_the_back(name):
    mesh = vehicle(name)
    x, z = (torch.linspace(-0.5, 0.5, 80) * float(side) for side in mesh.extents[::2])
    origins = torch.cartesian_prod(x, torch.tensor([-10.0]), z)
    side_view = RayCaster(mesh).distances(origins, torch.tensor([0.0, 1, 0])).isfinite().view(80, 80)
    assert side_view[-16:].sum() < 0.9 * side_view[:16].sum()


def test_built_in_names_mix_with_files_and_meshes(tmp_path):
    trimesh.creation.box((100, 200, 300)).export(tmp_path / "crate.stl")
    tank = vehicle("tank")
    car, crate, same = resolve_meshes(["builtin:car", tmp_path / "crate.stl", tank], units="mm")
    np.testing.assert_array_equal(car.vertices, vehicle("car").vertices)
    np.testing.assert_allclose(crate.extents, [0.1, 0.2, 0.3], rtol=1e-6)
    assert same is tank
    assert [mesh.label for mesh in resolve_meshes("builtin:van")] == ["van"]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="car, van, carrier, truck, tank, not 'bus'"):
        resolve_meshes(["builtin:bus"])
