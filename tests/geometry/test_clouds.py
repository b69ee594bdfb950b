import json
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from ftorch import PinholeSensor
from ftorch.geometry.clouds import project_cloud
from ftorch.geometry.poses import transform_points

BEAMS = {
    "16": (np.linspace(-15, 15, 16), 1800),
    "32, uneven": (
        np.r_[-25, -15.6, -11.3, -8.8, -7.3, -6.1, -5.3, -4.7, np.linspace(-4, 1.7, 18), 2.3, 3.3, 4.7, 7, 10.3, 15],
        1800,
    ),
    "64, two blocks": (np.r_[np.linspace(-24.3, -8.8, 32), np.linspace(-8.3, 2, 32)], 2000),
    "128, coarse columns": (np.linspace(-22.5, 22.5, 128), 512),
}


def cast_room_rays(azimuth, elevation):
    """Where rays meet a round wall at 12 m or the floor 1.8 m below."""
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], -1)
    return (rays * np.minimum(12, 1.8 / np.maximum(-rays[..., 2:], 1e-9))).reshape(-1, 3)


def make_lidar_scan(kind, seed=0):
    """A shuffled revolution in which each beam fires at its own phase."""
    elevations, columns = BEAMS[kind]
    random = np.random.default_rng(seed)
    azimuth = (np.arange(columns) + random.random((len(elevations), 1))) * math.tau / columns
    return random.permutation(
        cast_room_rays(azimuth, np.radians(elevations[:, None] + random.normal(0, 0.005, azimuth.shape)))
    )


def unproject_image(depth, sensor, to_cloud):
    points = transform_points(to_cloud, sensor.unproject(depth).double().reshape(-1, 3))
    return points[points.isfinite().all(1)]


def compute_room_distances(points):
    """Distances to the wall or the floor, but for the corner between them, which sparse beams cut."""
    distances = torch.stack([points[:, :2].norm(dim=1) - 12, points[:, 2] + 1.8], 1).abs()
    return distances[distances.norm(dim=1) > 0.6].amin(1)


def compute_hole_fraction(depth):
    """The fraction of pixels with no return that have one both above and below."""
    valid = depth[0].isfinite()
    return (~valid & valid.cummax(0).values & valid.flip(0).cummax(0).values.flip(0)).float().mean()


@pytest.mark.parametrize("kind", BEAMS)
def test_a_revolution_is_a_level_image_that_wraps_without_holes(kind):
    depth, sensor, to_cloud = project_cloud(make_lidar_scan(kind))
    assert sensor.wraps(depth.shape[-1])
    assert depth.shape[-1] == pytest.approx(BEAMS[kind][1], rel=0.12)
    assert to_cloud[:3, 1].tolist() == [0, 0, -1]
    assert to_cloud.det() == pytest.approx(1)
    assert compute_hole_fraction(depth) < 0.002
    assert compute_room_distances(unproject_image(depth, sensor, to_cloud)).max() < 0.05


@pytest.mark.parametrize("kind", BEAMS)
def test_scans_of_one_sensor_can_batch(kind):
    assert (
        len({(depth.shape, sensor) for depth, sensor, _ in (project_cloud(make_lidar_scan(kind, s)) for s in range(3))})
        == 1
    )


def test_order_second_echoes_and_missing_points_do_not_matter():
    points = make_lidar_scan("16")
    noisy = np.concatenate([points[::-1] * 1.5, np.zeros((50, 3)), points[::-1], np.full((5, 3), np.nan)])
    assert_close(project_cloud(noisy)[0], project_cloud(points)[0], equal_nan=True, atol=0.02, rtol=0)


@pytest.mark.parametrize("center", [0, 100, 180, -170])
def test_a_sector_is_cropped_about_itself(center):
    points = make_lidar_scan("16")
    points = points[np.cos(np.arctan2(points[:, 1], points[:, 0]) - math.radians(center)) > math.cos(math.radians(30))]
    depth, sensor, to_cloud = project_cloud(points)
    assert 60 <= math.degrees(depth.shape[-1] * sensor.azimuth_step) < 70
    assert_close(
        unproject_image(depth, sensor, to_cloud)[:, :2].mean(0), torch.tensor(points[:, :2].mean(0)), atol=0.3, rtol=0
    )


def test_a_real_hole_stays_open():
    points = make_lidar_scan("64, two blocks")
    depth, sensor, _ = project_cloud(points[(points[:, 0] < 11.9) | (np.abs(points[:, 2] + 0.6) > 0.4)])
    x, y, _ = sensor.project(torch.tensor([0, 0.6, 12]))
    assert depth[0, round(y.item()), round(x.item())].isnan()


def test_closing_gaps_puts_no_point_between_two_surfaces():
    points = make_lidar_scan("16")
    points = points[points[:, 2] > -1]
    depth, _, _ = project_cloud(np.where(points[:, 2:] < 1, points / 2, points))
    assert not ((depth > 6.1) & (depth < 11.9)).any()


def test_a_scan_with_no_rows_still_gives_a_dense_image():
    random = np.random.default_rng(0)
    depth, sensor, to_cloud = project_cloud(cast_room_rays(*random.uniform(-0.5, 0.5, (2, 20000))))
    assert compute_hole_fraction(depth) < 0.1
    assert compute_room_distances(unproject_image(depth, sensor, to_cloud)).quantile(0.95) < 0.05


@pytest.mark.parametrize("axes", [[1, 1, 1], [1, -1, -1]])
def test_a_cameras_shuffled_points_give_its_image_back(axes):
    camera, image = PinholeSensor(fx=300, fy=310, cx=79.25, cy=61.5), 1 + torch.rand(120, 160)
    image[40:42, 30:90] = math.nan
    points = camera.unproject(image).reshape(-1, 3)[torch.randperm(120 * 160)] * torch.tensor(axes)
    depth, sensor, to_cloud = project_cloud(points)
    assert (sensor, to_cloud.diag()[:3].tolist()) == (camera, axes)
    assert_close(depth[0], image, equal_nan=True)


def test_a_camera_with_lens_distortion_is_resampled():
    rays = PinholeSensor(fx=150, fy=150, cx=80, cy=60).ray_grid((120, 160))
    rays[..., :2] *= 1 + 0.1 * rays[..., :2].square().sum(-1, keepdim=True)
    depth, sensor, _ = project_cloud(2 * rays)
    assert 150 <= sensor.fx <= 300
    assert compute_hole_fraction(depth) < 0.02
    assert_close(depth.nan_to_num(2), torch.full_like(depth, 2))


@given(arrays(np.float32, st.tuples(st.integers(0, 40), st.just(3)), elements=st.floats(-100, 100, width=32)))
def test_any_small_cloud_gives_a_small_image(points):
    depth, _, _ = project_cloud(points)
    assert depth.numel() < 2_000_000
    assert depth.isfinite().any() or np.abs(points).sum() < 1e-15


def test_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"\(N, 3\)"):
        project_cloud(torch.ones(3, 500))


def make_street_scan():
    """A 32-beam scan, with range noise, from 1.8 m above the floor of a rectangular room that is off center."""
    elevation, azimuth = np.meshgrid(np.radians(np.linspace(-25, 6, 32)), np.arange(600) * math.tau / 600 + 0.001)
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], -1).reshape(-1, 3)
    distances = (np.where(rays > 0, [25, 6, 50], [-15, -9, -1.8]) / np.where(rays, rays, -1e-9)).min(1, keepdims=True)
    return rays * (distances + np.random.default_rng(0).normal(0, 0.02, distances.shape))


def make_pose(rotation_vector, translation):
    return np.vstack([np.column_stack([Rotation.from_rotvec(rotation_vector).as_matrix(), translation]), [0, 0, 0, 1]])


@pytest.mark.parametrize("stray", [[0, 0, -1], [5, 0, 0.1], [2.5, 2.5, 1], [0.0101, 0.0213, 2], [0.31, 0, 1]])
def test_a_stray_point_does_not_change_a_camera_image(stray):
    camera, image = PinholeSensor(fx=300, fy=310, cx=79.25, cy=61.5), 1 + torch.rand(120, 160)
    points = torch.cat([camera.unproject(image).reshape(-1, 3), torch.tensor([stray])])
    depth, sensor, _ = project_cloud(torch.cat([points, torch.rand(len(points), 3)], 1))
    assert sensor == camera
    assert_close(depth[0, :, :160], image)


def test_a_stray_point_does_not_change_a_scan():
    points = make_street_scan()
    assert_close(project_cloud(np.vstack([points, [0, 0.1, 30]]))[0], project_cloud(points)[0], equal_nan=True)


@pytest.mark.parametrize("origin", [(0, 0, 1.8), (1.2, 0, 2), (64, -37, 4.2), (30, 20, 150)])
def test_a_scan_in_another_frame_needs_its_origin(origin):
    points = make_street_scan()
    with pytest.raises(ValueError, match='"origin": ') as error:
        project_cloud(points + origin)
    assert json.loads(re.search(r'"origin": (\[.*\])', str(error.value))[1]) == pytest.approx(origin, abs=0.1)
    depth, sensor, to_cloud = project_cloud(points + origin, origin=origin)
    assert (sensor, to_cloud[:3, 3].tolist()) == (project_cloud(points)[1], list(origin))
    assert compute_hole_fraction(depth) < 0.01


def test_a_cloud_without_beams_that_hides_its_own_points_needs_its_origin():
    floor = np.random.default_rng(0).normal([0.6, 0, 0], [0.2, 0.2, 0.001], (5000, 3))
    with pytest.raises(ValueError, match=r"behind others.*origin"):
        project_cloud(floor)


@pytest.mark.parametrize("in_world_frame", [False, True])
def test_a_viewpoint_is_used_only_if_the_points_agree(in_world_frame):
    points, viewpoint = make_street_scan(), make_pose([0.1, 0.2, 2], [6, -3, 2])
    pose = viewpoint if in_world_frame else np.eye(4)
    _, sensor, to_cloud = project_cloud(points @ pose[:3, :3].T + pose[:3, 3], viewpoint=viewpoint)
    _, expected_sensor, to_sensor = project_cloud(points)
    assert sensor == expected_sensor
    assert_close(to_cloud, torch.from_numpy(pose) @ to_sensor)


def test_an_organized_cloud_in_any_frame_gives_its_camera_back():
    camera, image = PinholeSensor(fx=60, fy=62, cx=19.25, cy=14.5), 1 + torch.rand(30, 40)
    pose = torch.from_numpy(make_pose([2, 0.5, -1], [0.4, -0.2, 0.9]))
    depth, sensor, to_cloud = project_cloud(transform_points(pose, camera.unproject(image).double()))
    assert sensor == camera
    assert_close((depth[0], to_cloud), (image, pose), atol=1e-4, rtol=0)


def thin_on_voxel_grid(points, size):
    """The grid is oblique to the camera, as one in a world frame is."""
    cells = np.floor(Rotation.from_rotvec([0.3, 0.2, 0.1]).apply(points) / size)
    _, voxels = np.unique(cells @ [1e8, 1e4, 1], return_inverse=True)
    return np.column_stack([np.bincount(voxels, column) for column in points.T]) / np.bincount(voxels)[:, None]


@pytest.mark.parametrize("axes", [[[1, 0, 0], [0, 1, 0], [0, 0, 1]], [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]])
@pytest.mark.parametrize("is_merged", [False, True])
def test_a_voxel_thinned_cloud_gives_its_visible_surfaces(axes, is_merged):
    """A tilted disk in front of a wall. Another view adds the part of the wall that the disk hides."""
    rays = PinholeSensor(fx=700, fy=700, cx=100, cy=80).ray_grid((160, 200)).double().numpy().reshape(-1, 3)
    radii = np.hypot(*rays[:, :2].T)
    expected = np.where(radii < 0.07, 0.6 / (1 + 0.5 * rays[:, 0]), 0.7)
    points = np.vstack([rays * expected[:, None], 0.7 * rays[(radii < 0.07) & is_merged]])
    depth, sensor, to_cloud = project_cloud(thin_on_voxel_grid(points, 0.003) @ np.transpose(axes))
    x, y, values = sensor.project(torch.from_numpy(rays * expected[:, None] @ np.transpose(axes)) @ to_cloud[:3, :3])
    rows, columns = y.round().long().clamp(0, depth.shape[1] - 1), x.round().long().clamp(0, depth.shape[2] - 1)
    errors = (depth[0, rows, columns] - values).abs().nan_to_num(1).numpy()
    is_interior = (np.abs(radii - 0.07) > 0.004) & (radii < 0.11)
    assert (errors[is_interior] < 0.001).mean() > 0.995
    assert (errors[np.abs(radii - 0.07) <= 0.004] < 0.002).mean() > 0.8
