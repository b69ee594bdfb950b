import torch
from torch.nn import functional as F

from ftorch.ops import use_backend
from ftorch.ops.contour_alignment import find_correspondences, update_poses
from ftorch.ops.similarity import make_poses
from tests.kernels.harness import DEVICE, assert_compiles, record_launches


def take_step():
    torch.manual_seed(0)
    gradients = F.avg_pool2d(3 * torch.randn(2, 24, 31), 2, stride=1).to(DEVICE)
    points, normals = 8 * torch.randn(2, 50).T.to(DEVICE), F.normalize(torch.randn(50, 2)).to(DEVICE)
    poses = make_poses(torch.tensor([0.3, 4.0]), 0.8, torch.tensor([[12.0, 10], [25, 3]])).to(DEVICE)
    options = {"radius": 3.5, "gradient_noise": 0.3, "sigma": 0.5}
    matches = find_correspondences(gradients, gradients / 2, points, normals, points[:, 0] > 0, poses, **options)
    return matches, update_poses(poses, points, matches, radius=3.5, rim_radius=10.0)


def test_kernels_equal_the_reference():
    with use_backend("torch"):
        expected = take_step()
    with record_launches() as launches:
        actual = take_step()
    assert len(launches) == 2
    assert 0.1 < expected[0].agreements.mean() < 0.9
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_compiles():
    with record_launches(run=False) as launches:
        take_step()
    assert_compiles(launches, architectures=[90])
