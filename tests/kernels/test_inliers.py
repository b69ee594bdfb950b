import pytest
import torch

from ftorch.ops import use_backend
from ftorch.ops.inliers import find_inliers
from tests.kernels.harness import DEVICE, assert_compiles, record_launches
from tests.ops.test_inliers import OPTIONS, make_inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes with NaN in NumPy


@pytest.mark.parametrize(("height", "width", "patch_count"), [(1, 1, 1), (5, 7, 3), (23, 24, 1)])
def test_kernel_matches_torch(height, width, patch_count):
    inputs = [images[:patch_count].mT.to(DEVICE) for images in make_inputs(height, width)]
    with record_launches() as recorded_launches:
        actual = find_inliers(*inputs, **OPTIONS)
    with use_backend("torch"):
        assert torch.equal(actual, find_inliers(*inputs, **OPTIONS))
    assert len(recorded_launches) == 1


def test_compiles_and_empty_input_launches_nothing():
    patches = torch.rand(2, 16, 16, device=DEVICE)
    with record_launches(run=False) as recorded_launches:
        assert find_inliers(patches[:0], patches[:0], patches[:0], **OPTIONS).shape == (0, 16, 16)
        assert not recorded_launches
        find_inliers(patches, patches, patches, **OPTIONS)
    assert_compiles(recorded_launches)
