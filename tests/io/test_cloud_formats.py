"""Point clouds as PCL, RealSense, ROS and the driving data sets write them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from ftorch.io import describe_file, open_dataset, read_range, read_raw
from tests.io.files import CAMERA, make_depth, make_depth_mm, make_scan, write_cloud, write_image, write_ply

POINTS = (make_scan(columns=120) * np.random.default_rng(0).uniform(0.5, 2, (16, 120, 1))).reshape(-1, 3).astype("f4")
GRID = CAMERA.unproject(make_depth()[0]).numpy()
XYZ = ["float x", "float y", "float z"]
POSE = np.eye(4)
POSE[:3] = np.column_stack([Rotation.from_rotvec([0.3, -2, 1]).as_matrix(), [4, -3, 2]])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("column_count", range(3, 8))
def test_the_columns_of_a_bin_file_are_inferred(tmp_path, column_count, shuffle):
    random = np.random.default_rng(0)
    points = random.permutation(POINTS) if shuffle else POINTS
    attributes = random.integers(0, 32, (len(points), 4)) * [1 / 32, 1, 8, 0]
    np.hstack([points, attributes])[:, :column_count].astype("<f4").tofile(tmp_path / "a.bin")
    assert_array_equal(read_raw(tmp_path / "a.bin").values, points)


@pytest.mark.parametrize("column_count", [4, 6, 9])
@pytest.mark.parametrize("points", [POINTS, GRID])
def test_an_array_may_have_attribute_columns(tmp_path, points, column_count):
    values = np.concatenate([points, np.ones((*points.shape[:-1], column_count - 3))], -1)
    raw = read_raw(write_image(tmp_path / "a.npy", values))
    assert raw.is_cloud
    assert_array_equal(raw.values, points)


def test_a_structured_array_gives_its_xyz(tmp_path):
    rows = np.rec.fromarrays([np.ones(len(POINTS), "u2"), *POINTS.T], names="ring,x,y,z")
    assert_array_equal(read_raw(write_image(tmp_path / "a.npy", rows)).values, POINTS)


@pytest.mark.parametrize(
    ("header", "padding"),
    [
        ("VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 1920\nHEIGHT 1\nPOINTS 1920", 0),
        ("# .PCD v.5\nCOLUMNS x y z\nPOINTS 1920", 0),
        ("FIELDS x y z _ i _\nSIZE 4 4 4 1 4 1\nTYPE F F F U F U\nCOUNT 1 1 1 0 1 0\nWIDTH 1920", 1),
        ("FIELDS x y z _ i _\nSIZE 4 4 4 1 4 1\nTYPE F F F U F U\nCOUNT 1 1 1 4 1 12\nPOINTS 1920", 5),
    ],
)
def test_old_and_padded_pcd(tmp_path, header, padding):
    body = np.pad(POINTS, [(0, 0), (0, padding)]).tobytes() + bytes(100)  # PCL pads a file to whole pages
    (tmp_path / "a.pcd").write_bytes(f"{header}\nDATA binary\n".encode() + body)
    assert_array_equal(read_raw(tmp_path / "a.pcd").values, POINTS)


@pytest.mark.parametrize("in_world_frame", [False, True])
@pytest.mark.parametrize("unit", [1, 0.001])
def test_a_pcd_viewpoint_is_used_only_if_the_points_agree(tmp_path, in_world_frame, unit):
    pose = POSE if in_world_frame else np.eye(4)
    points = (GRID[np.isfinite(GRID[..., 0])] @ pose[:3, :3].T + pose[:3, 3]) / unit
    viewpoint = [*POSE[:3, 3] / unit, *Rotation.from_matrix(POSE[:3, :3]).as_quat()[[3, 0, 1, 2]]]
    header = f"FIELDS x y z\nVIEWPOINT {' '.join(map(str, viewpoint))}\nPOINTS {len(points)}\nDATA binary\n"
    (tmp_path / "a.pcd").write_bytes(header.encode() + points.astype("f4").tobytes())
    sample = read_range(tmp_path / "a.pcd", depth_units=unit)
    assert_allclose(sample.to_input, pose, atol=1e-6)
    assert_allclose(sample.depth, make_depth(), atol=1e-5)


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_pcl_ply_with_a_camera(tmp_path, encoding):
    names = [f"view_p{axis}" for axis in "xyz"] + [f"{row}_axis{axis}" for row in "xyz" for axis in "xyz"]
    properties = [f"float {name}" for name in names] + ["int viewportx", "int viewporty"]
    camera = (properties, [[*POSE[:3, 3], *POSE[:3, :3].ravel(), 32, 24]])
    elements = {"vertex": (XYZ, GRID.reshape(-1, 3)), "face": ([], []), "camera": camera}
    raw = read_raw(write_ply(tmp_path / "a.ply", elements, encoding))
    assert_allclose(raw.values, GRID)
    assert_allclose(raw.viewpoint, POSE, atol=1e-6)


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_ply_with_a_range_grid(tmp_path, encoding):
    valid = np.isfinite(GRID[..., 0])
    cells = [[[index - 1] if is_valid else []] for index, is_valid in zip(valid.cumsum(), valid.ravel(), strict=True)]
    elements = {"vertex": (XYZ, GRID[valid]), "range_grid": (["list uchar int vertex_indices"], cells)}
    path = write_ply(tmp_path / "a.ply", elements, encoding, notes=["obj_info num_cols 32", "obj_info num_rows 24"])
    assert_allclose(read_raw(path).values, GRID)


def test_a_triangulated_scan_is_listed_and_an_object_mesh_is_not(tmp_path):
    points = CAMERA.unproject(make_depth()[0].nan_to_num(1)).reshape(-1, 3).numpy() * [1, -1, -1]
    faces = [[index, index + 32, index + 1] for index in range(23 * 32) if index % 32 < 31]
    trimesh.Trimesh(points, faces, process=False).export(tmp_path / "capture.ply")
    trimesh.creation.box().apply_translation([0, 0, 2]).export(tmp_path / "part.ply")
    write_cloud(tmp_path / "other.pcd", POINTS)
    assert open_dataset(tmp_path).paths == [str(tmp_path / name) for name in ("capture.ply", "other.pcd")]
    assert describe_file(tmp_path / "capture.ply").items() >= {"faces": len(faces), "image_size": [24, 32]}.items()


def test_the_documented_ros_conversions():
    page, namespace = (Path(__file__).parents[2] / "docs/formats.md").read_text(encoding="utf-8"), {}
    exec(page.partition("## ROS messages")[2].split("```")[1].removeprefix("python"), namespace)
    layout = {"height": 24, "width": 32, "is_bigendian": False}
    image = SimpleNamespace(**layout, encoding="16UC1", data=np.pad(make_depth_mm(), [(0, 0), (0, 2)]).tobytes())
    depth, sensor = namespace["convert_depth_image"](image, SimpleNamespace(p=[60, 0, 15.5, 0, 0, 62, 11.25, 0]))
    assert sensor == CAMERA
    assert_allclose(depth[0], make_depth().nan_to_num(), rtol=1e-6)
    fields = [SimpleNamespace(name=name, offset=4 * index) for index, name in enumerate(["x", "y", "z", "rgb"])]
    data = np.pad(GRID, [(0, 0), (0, 0), (0, 1)]).tobytes()
    cloud = SimpleNamespace(**layout, fields=fields, data=data, point_step=16, row_step=512)
    depth, sensor, _ = namespace["convert_point_cloud"](cloud)
    assert sensor == CAMERA
    assert_allclose(depth[0], make_depth())
