"""Ray casting against depth maps, and the ICP that is built on it."""

import math

import pytest
import torch

from ftorch.geometry.poses import axis_angle_to_matrix, compute_rotation_angle, make_poses
from ftorch.matching.templates.depth_atlas import DepthMapAtlas
from ftorch.ops import use_backend
from ftorch.ops.icp import IcpTargets, refine_poses
from ftorch.ops.render import DepthMaps, cast_rays
from ftorch.synthesis import RayCaster
from tests.kernels.harness import DEVICE, assert_compiles, record_launches
from tests.matching.scene_fixtures import bracket

POSE_COUNT = 6


@pytest.fixture(scope="module")
def maps(bracket_detector):
    return DepthMapAtlas(bracket_detector.bank).maps


def make_scene(ray_count):
    """Random poses of the bracket, random rays around each, and the exact ranges, with a background 20 cm behind."""
    poses = make_poses(
        axis_angle_to_matrix(torch.randn(POSE_COUNT, 3)), torch.randn(POSE_COUNT, 3) / 20 + torch.tensor([0, 0, 0.8])
    )
    directions = torch.nn.functional.normalize(poses[:, :3, 3:] + 0.035 * torch.randn(POSE_COUNT, 3, ray_count), dim=1)
    to_object = poses.inverse()
    ranges = RayCaster(bracket()).distances(to_object[:, None, :3, 3], (to_object[:, :3, :3] @ directions).mT)
    return poses, torch.zeros(POSE_COUNT, dtype=torch.long), directions, ranges.nan_to_num(1.0)


def perturb_poses(poses):
    return poses @ make_poses(
        axis_angle_to_matrix(0.08 * torch.randn(len(poses), 3)), 0.003 * torch.randn(len(poses), 3)
    )


def make_targets(directions, ranges, is_background=None):
    errors = ranges.new_full((len(ranges),), 0.04)
    is_background = torch.zeros_like(ranges, dtype=torch.bool) if is_background is None else is_background
    return IcpTargets(directions, ranges, is_background, errors, errors / 2, 10 * errors)


def move_to_device(values):
    return [value.to(DEVICE) for value in values]


def test_hits_agree_with_the_mesh(maps):
    poses, labels, directions, ranges = make_scene(1000)
    hits, is_hit = cast_rays(maps, poses, labels, directions, ranges), ranges < 1
    assert ((hits.signed_distances < 0) == is_hit).float().mean() > 0.95
    assert hits.depth_residuals[is_hit].abs().quantile(0.85) * maps.radii < 0.0005


def test_hits_equal_a_loop(maps):
    poses, labels, directions, ranges = make_scene(5)
    ranges[0, 0] = math.nan
    hits, radius, size = cast_rays(maps, poses, labels, directions, ranges), maps.radii[0], maps.texels.shape[1]
    for row, pose in enumerate(poses):
        index = (maps.rotations[:, 2] @ pose[:3, :3].T @ pose[:3, 3]).argmax()
        rotation, (center, texel_size) = maps.rotations[index] @ pose[:3, :3].T, maps.windows[index].split(2)
        camera = -rotation @ pose[:3, 3] / radius
        for ray, direction in enumerate((rotation @ directions[row]).T):
            measured_depth = camera[2] + direction[2] * ranges[row, ray] / radius
            depth = measured_depth.nan_to_num().clamp(-1, 1)
            for _ in range(2):
                xy = (camera + direction * (depth - camera[2]) / direction[2])[:2]
                cell = ((xy - center) / texel_size + size / 2).clamp(0, size - 1).long()
                texel = maps.texels[index, cell[1], cell[0]].float()
                depth = texel[0]
            offset = xy - center - (cell + 0.5 - size / 2) * texel_size
            expected = (measured_depth - texel[0] - texel[1:3] @ offset) / direction[2], texel[3] + texel[4:] @ offset
            actual = hits.depth_residuals[row, ray], hits.signed_distances[row, ray]
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_icp_converges(maps):
    poses, labels, directions, ranges = make_scene(600)
    scales = [2, 1.5, 1, 1, 0.7, 0.5, 0.5, 0.5]
    refined = refine_poses(
        maps, perturb_poses(poses), labels, make_targets(directions, ranges), tolerance_scales=scales
    )
    assert (refined[:, :3, 3] - poses[:, :3, 3]).norm(dim=1).max() < 0.0015
    assert compute_rotation_angle(refined[:, :3, :3], poses[:, :3, :3]).max() < 0.03


def test_background_rays_push_the_silhouette_and_attract_nothing(maps):
    poses, labels, directions, ranges = make_scene(600)
    start, scales = perturb_poses(poses), [2.0] * 4
    hits = cast_rays(maps, poses, labels, directions, ranges)
    nearer = (ranges - 0.002).where(hits.depth_residuals.abs() < 0.01, math.nan)
    # Beside a depth edge, the shifted point can sample the other surface and so appear to lie behind the object.
    nearer = nearer.where(cast_rays(maps, poses, labels, directions, nearer).depth_residuals < 0, math.nan)
    for is_background, expected_shift in ((ranges > 0, 0), (ranges < 0, -0.002)):
        moved = refine_poses(
            maps, poses, labels, make_targets(directions, nearer, is_background), tolerance_scales=scales
        )
        torch.testing.assert_close(
            (moved - poses)[:, 2, 3], torch.full((POSE_COUNT,), float(expected_shift)), atol=4e-4, rtol=0
        )
    targets = make_targets(directions, ranges.where(ranges == 1, math.nan), ranges == 1)
    pushed = refine_poses(maps, start, labels, targets, tolerance_scales=scales)
    violations = [
        ((cast_rays(maps, p, labels, directions, ranges).signed_distances < -0.02) & (ranges == 1)).sum()
        for p in (start, pushed)
    ]
    assert violations[1] < violations[0] / 2


@pytest.mark.parametrize("ray_count", [1, 131])
def test_cast_kernel_equals_the_reference(maps, ray_count):
    poses, labels, directions, ranges = make_scene(ray_count)
    ranges[torch.rand_like(ranges) < 0.1] = math.nan
    arguments = (
        DepthMaps(*move_to_device(maps)),
        *move_to_device([perturb_poses(poses), labels, directions.mT.contiguous().mT, ranges]),
    )
    with use_backend("torch"):
        expected = cast_rays(*arguments)
    with record_launches() as launches:
        actual = cast_rays(*arguments)
    assert len(launches) == 1
    torch.testing.assert_close(vars(actual), vars(expected), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("ground_weight", [0.0, 0.5])
def test_icp_kernel_equals_the_reference(maps, ground_weight):
    poses, labels, directions, ranges = make_scene(131)
    ranges = ranges.where(ranges < 1, 0.8 + 0.02 * torch.randn_like(ranges)).where(
        torch.rand_like(ranges) > 0.1, math.nan
    )
    targets = IcpTargets(*move_to_device(make_targets(directions, ranges, torch.rand_like(ranges) < 0.2)))
    (start, labels), scales = move_to_device([perturb_poses(poses)[:3], labels[:3]]), (2.0, 0.7)
    arguments = DepthMaps(*move_to_device(maps)), start, labels, IcpTargets(*(values[:3] for values in targets))
    with use_backend("torch"):
        expected = refine_poses(*arguments, tolerance_scales=scales, ground_weight=ground_weight)
    with record_launches() as launches:
        actual = refine_poses(*arguments, tolerance_scales=scales, ground_weight=ground_weight)
    assert len(launches) == 1
    assert (expected - start).abs().max() > 0.02
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


def test_kernels_compile(maps):
    maps, (poses, labels, directions, ranges) = DepthMaps(*move_to_device(maps)), move_to_device(make_scene(96))
    with record_launches(run=False) as launches:
        cast_rays(maps, poses, labels, directions, ranges)
        refine_poses(maps, poses, labels, make_targets(directions, ranges), tolerance_scales=(1.0, 1.0))
    assert len(assert_compiles(launches)) == 6


@pytest.mark.parametrize("pose_count", [0, 2])
def test_opcheck(maps, pose_count):
    poses, labels, directions, ranges = (values[:pose_count].contiguous() for values in make_scene(7))
    torch.library.opcheck(torch.ops.ftorch.cast_rays, (list(maps), poses, labels, directions, ranges))
    targets = list(make_targets(directions, ranges))
    torch.library.opcheck(torch.ops.ftorch.refine_poses, (list(maps), poses, labels, targets, [1.0], 0.5))
