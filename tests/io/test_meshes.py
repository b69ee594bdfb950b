import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ftorch.core.limits import LIMITS
from ftorch.io import load_mesh, load_meshes, write_mesh
from ftorch.io.formats.polygons import Polygons, triangulate_polygons
from tests.io.files import write_ply, write_step_cylinder

SUFFIXES = [".obj", ".stl", ".ply", ".off", ".glb"]
TETRAHEDRON = "v 0 0 0\nv 1 0 0\nv 0 2 0\nv 0 0 3\nf 1 2 3\nf 1 2 4\nf 1 3 4\nf 2 3 4\n"


def write_box(path, center=(0, 0, 0)):
    path.write_bytes(export_bytes(trimesh.creation.box([400, 200, 100]).apply_translation(center), path.suffix))
    return path


def export_bytes(mesh, suffix):
    data = mesh.export(file_type=suffix[1:].lower())
    return data.encode() if isinstance(data, str) else data


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_loads_in_meters_about_its_center(tmp_path, suffix):
    mesh = load_mesh(write_box(tmp_path / f"Boîte 1{suffix.upper()}", (5000, 0, 0)), units="mm", up="z")
    assert (mesh.label, len(mesh.faces)) == ("Boîte 1", 12)
    assert_allclose(mesh.extents, [0.4, 0.2, 0.1], rtol=1e-6)
    assert_allclose(mesh.from_file[:3, 3], [-5, 0, 0])


def test_gltf_is_meters_with_y_up_and_applies_its_nodes(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.box([1, 2, 3]), transform=np.diag([2, 2, 2, 1]))
    scene.export(tmp_path / "a.glb")
    assert_allclose(load_mesh(tmp_path / "a.glb").extents, [2, 6, 4])


def test_length_sets_the_longest_side(tmp_path):
    assert_allclose(load_mesh(write_box(tmp_path / "a.stl"), length=2).extents, [2, 1, 0.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"a\.ply.*400.*--units.*--length"),
        ({"units": "mm", "length": 1}, "not both"),
        ({"units": "yards"}, "units must be"),
        ({"length": -1}, "positive"),
        ({"units": "m", "up": "w"}, "up must be"),
    ],
)
def test_units_are_never_guessed(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load_mesh(write_box(tmp_path / "a.ply"), **options)


def test_lists_take_paths_and_meshes_but_no_label_twice(tmp_path):
    (first,) = load_meshes(str(write_box(tmp_path / "a.ply")), units="mm")
    assert load_meshes([first, write_box(tmp_path / "b.ply")], units="mm")[0] is first
    with pytest.raises(ValueError, match="label 'a'"):
        load_meshes([first, write_box(tmp_path / "a.stl")], units="mm")


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + TETRAHEDRON.replace("\n", "\r\n").encode(),
        "# créé\nmtllib gone.mtl\nusemtl béton\n".encode("cp1252") + TETRAHEDRON.encode(),
        TETRAHEDRON.replace(" ", "\t").encode(),
    ],
)
def test_obj_as_people_save_it(tmp_path, data):
    (tmp_path / "a.obj").write_bytes(data)
    mesh = load_mesh(tmp_path / "a.obj", units="m")
    assert (mesh.extents.tolist(), len(mesh.faces)) == ([1, 2, 3], 4)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("data", [b"", b"not a mesh\n" * 20])
def test_garbage_is_named(tmp_path, suffix, data):
    (tmp_path / f"bad{suffix}").write_bytes(data)
    with pytest.raises(ValueError, match=r"bad\.\w+: .*damaged"):
        load_mesh(tmp_path / f"bad{suffix}", units="m")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_too_many_faces_are_refused_before_loading(tmp_path, suffix, monkeypatch):
    path = write_box(tmp_path / f"a{suffix}")
    monkeypatch.setitem(LIMITS, "faces", 11)
    monkeypatch.delattr(trimesh, "load_mesh")
    monkeypatch.delattr(trimesh, "Trimesh")
    with pytest.raises(ValueError, match="12 faces is more than the limit"):
        load_mesh(path, units="m")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_written_mesh_keeps_the_frame_of_its_poses(tmp_path, suffix):
    mesh = load_mesh(write_box(tmp_path / "a.ply", (100, 200, 300)), units="mm", up="y")
    write_mesh(mesh, tmp_path / f"b{suffix}")
    assert_allclose(load_mesh(tmp_path / f"b{suffix}", units="m", up="y").from_file, mesh.from_file, atol=1e-6)


def compute_area(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces).area


def write_polygons(path, vertices, faces):
    if path.suffix == ".ply":
        properties = [f"double {axis}" for axis in "xyz"], ["list uchar int vertex_indices", "uchar red"]
        return write_ply(path, {"vertex": (properties[0], vertices), "face": (properties[1], [[f, 7] for f in faces])})
    rows = [" ".join(map(str, vertex)) for vertex in vertices]
    if path.suffix == ".obj":
        lines = [f"v {row}" for row in rows] + ["f " + " ".join(f"{index + 1}//1" for index in f) for f in faces]
    else:
        lines = [f"OFF\n{len(rows)} {len(faces)} 0", *rows, *(" ".join(map(str, [len(f), *f, 255])) for f in faces)]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("suffix", [".obj", ".ply", ".off"])
def test_concave_and_mixed_polygons_keep_their_area(tmp_path, suffix):
    frame = [(0, 0), (4, 0), (4, 4), (0, 4), (0, 0), (1, 1), (1, 3), (3, 3), (3, 1), (1, 1)]  # bridged to its hole
    dart, triangle = [(0, 0), (2, 1), (0, 2), (1, 1)], [(0, 0), (1, 0), (0, 1)]
    vertices = [(x, z, y) for z, outline in enumerate([frame, dart, triangle]) for x, y in outline]
    path = write_polygons(tmp_path / f"a{suffix}", vertices, [range(10), range(10, 14), range(14, 17)])
    assert compute_area(load_mesh(path, units="m")) == pytest.approx(12 + 1 + 0.5)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.integers(0, 30), st.booleans(), st.integers(0, 2))
def test_triangles_cover_a_histogram_exactly(heights, start, is_reversed, axis):
    tops = [(x + side, height, 0) for x, height in enumerate(heights) for side in (0, 1)]
    outline = np.roll(np.array([(0, 0, 0), *tops, (len(heights), 0, 0)], float), (start, axis), (0, 1))
    indices = np.arange(len(outline))[:: -1 if is_reversed else 1]
    faces = triangulate_polygons(Polygons(outline, indices, np.array([len(outline)])))
    assert trimesh.triangles.area(outline[faces]).sum() == pytest.approx(sum(heights))


@pytest.mark.parametrize("chunk_size", [10, 1000])
def test_relative_obj_indices_refer_to_their_own_body(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr("ftorch.io.formats.text_meshes._CHUNK_SIZE", chunk_size)
    body = "o part\nv {0} 0 0\nv {0} 1 0 # note\nv {0} 0 1 1 0 0\nvn 1 0 0\nf -3//-1 \\\n -2//-1 -1//-1\n"
    (tmp_path / "a.obj").write_text(body.format(0) + body.format(5))
    mesh = load_mesh(tmp_path / "a.obj", units="m")
    assert (mesh.extents.tolist(), compute_area(mesh)) == ([5, 1, 1], 1)


def test_compressed_gltf_is_refused_by_name(tmp_path):
    (tmp_path / "a.gltf").write_text('{"extensionsRequired": ["KHR_draco_mesh_compression"]}')
    with pytest.raises(ValueError, match=r"a\.gltf: uses Draco"):
        load_mesh(tmp_path / "a.gltf")


@pytest.mark.parametrize(("prefix", "unit", "options"), [(".MILLI.", 0.001, {"units": "mm"}), ("$", 1, {})])
def test_step_is_tessellated_in_its_own_units(tmp_path, capfd, prefix, unit, options):
    path = write_step_cylinder(tmp_path / "a.STEP", radius=0.02 / unit, height=0.1 / unit, prefix=prefix)
    mesh = load_mesh(path, **options)
    assert_allclose(mesh.extents, [0.04, 0.04, 0.1], rtol=0.005)
    assert_allclose(mesh.from_file[:3, 3], [0, 0, -0.05], atol=1e-4)
    assert compute_area(mesh) == pytest.approx(2 * np.pi * 0.02 * 0.12, rel=0.005)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", [".obj", ".ply", ".off"])
def test_survey_coordinates_lose_no_precision(tmp_path, suffix):
    center = np.array([512_345.678, 5_412_345.789, 321.5])
    box = trimesh.creation.box([0.4, 0.2, 0.1])
    mesh = load_mesh(write_polygons(tmp_path / f"a{suffix}", box.vertices + center, box.faces), units="m")
    write_mesh(mesh, tmp_path / f"b{suffix}")
    for actual in mesh, load_mesh(tmp_path / f"b{suffix}", units="m"):
        assert_allclose(actual.extents, [0.4, 0.2, 0.1], atol=1e-6)
        assert_allclose(actual.from_file[:3, 3], -center, atol=1e-6, rtol=0)
    with pytest.raises(ValueError, match="float32"):
        write_mesh(mesh, tmp_path / "b.stl")
